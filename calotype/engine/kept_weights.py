"""The updates that a restarted worker must apply to the checkpoint, with only what later ones have not replaced."""

import contextlib
import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from calotype.handle import TensorHandle
from calotype.ipc import memfd
from calotype.logs import get_logger
from calotype.weight_update import WeightUpdate

logger = get_logger(__name__)


@dataclass(eq=False)
class _Kept:
    """`names` maps the model's names of the tensors that are still current to their names in the update."""

    update: WeightUpdate
    names: dict[str, str]
    why_lost: str | None = None


class KeptWeights:
    """It owns the updates' host memory."""

    def __init__(self) -> None:
        self._kept: list[_Kept] = []
        self._warn_once = functools.cache(logger.warning)

    @property
    def updates(self) -> tuple[WeightUpdate, ...]:
        """Oldest first, with handles that own nothing."""
        return tuple(_borrowed(kept.update) for kept in self._kept if not kept.why_lost)

    @property
    def why_lost(self) -> str | None:
        """Why a worker that starts now cannot get the current weights, if it cannot."""
        return next((kept.why_lost for kept in self._kept if kept.why_lost), None)

    @property
    def held_bytes(self) -> int:
        sent = [sent for kept in self._kept for sent in kept.update.tensors.values() if sent.on_gpu is None]
        return sum(own.span.stop - own.span.start for own in sent)

    def make_room(self, update: WeightUpdate, names: Collection[str]) -> tuple[TensorHandle | None, set[str]]:
        """Let go of what `update` will replace, before it takes memory of its own.

        Returns that memory, which is an older update's if one fits, and the names that had been updated before.
        """
        memory = None
        replaced: set[str] = set()
        for kept in list(self._kept):
            if kept.update.component != update.component:
                continue
            replaced |= kept.names.keys() & names
            if not kept.names.keys() <= set(names):
                _trim(kept, names)
                continue
            self._kept.remove(kept)
            if kept.update.memory is not None and kept.update.memory.nbytes == update.host_bytes:
                memory = kept.update.memory  # whose pages are several times quicker to fill than new ones
        return memory, replaced

    def add(self, update: WeightUpdate, names: Mapping[str, str]) -> None:
        self._kept.append(_Kept(update, dict(names)))

    def lose(self, component: str, names: Collection[str], why: str) -> None:
        """The workers have values for these tensors that the engine has no copy of."""
        if names:
            self._kept.append(_Kept(WeightUpdate(component), {name: name for name in names}, why))
            self._warn_once("a worker that fails now cannot get the current weights: %s", why)

    def forget_gpu_memory(self) -> None:
        """For the newest update, whose caller may now change its tensors."""
        kept = self._kept[-1]
        tensors = kept.update.tensors
        on_gpu = {name for name, given in kept.names.items() if given in tensors and tensors[given].on_gpu}
        kept.update = replace(kept.update, tensors={name: sent for name, sent in tensors.items() if not sent.on_gpu})
        kept.names = {name: given for name, given in kept.names.items() if name not in on_gpu}
        if not kept.names:
            self._kept.remove(kept)
        self.lose(kept.update.component, on_gpu, "they were given as CUDA tensors, of which the engine keeps no copy")


def _trim(kept: _Kept, replaced: Collection[str]) -> None:
    """A file stays whole, and is applied before what replaces a part of it."""
    before = set(kept.names.values())
    kept.names = {name: given for name, given in kept.names.items() if name not in replaced}
    gone = before - set(kept.names.values())
    update = kept.update
    if update.memory is not None and gone:
        with contextlib.suppress(OSError):  # without a descriptor to spare, the pages only stay longer
            memfd.discard(update.memory, [update.tensors[name].span for name in gone])
        kept.update = replace(update, tensors={name: sent for name, sent in update.tensors.items() if name not in gone})


def _borrowed(update: WeightUpdate) -> WeightUpdate:
    return update if update.memory is None else replace(update, memory=update.memory.borrowed())
