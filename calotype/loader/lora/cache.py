"""The LoRAs that a worker has loaded, and which of them are in effect."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from calotype.config import is_encoder
from calotype.errors import InvalidRequestError, describe
from calotype.inputs.lora_files import is_unchanged
from calotype.layers.lora import Changes, Mix, updates_of
from calotype.loader.components import Loader
from calotype.loader.layouts import table_of
from calotype.loader.lora.converter import Converter
from calotype.loader.lora.matching import Adaptable
from calotype.loader.lora.reading import LoRA, read_lora
from calotype.memory.held import HeldCache
from calotype.request import LoRAFile

_LONGEST_CAUSE = 1000
_KEPT_MIXES = 4


@dataclass
class _Held:
    changes: Changes
    warnings: list[str]
    adapts_encoders: bool

    @property
    def nbytes(self) -> int:
        return sum(change.nbytes for _, change in self.changes)


class LoRACache:
    """Keeps the `max_loras` most recently used files, sliced for this rank.

    `components` gives the models that may be adapted, and `converter` what diffusers knows of their other names.
    """

    def __init__(
        self,
        loader: Loader,
        components: Callable[[], Mapping[str, nn.Module]],
        converter: Callable[[], Converter | None],
    ) -> None:
        self._loader = loader
        self._components = components
        self._converter = converter
        self._models: dict[str, Adaptable] = {}
        self._loaded: HeldCache[_Held] = HeldCache(loader.config.max_loras)
        self._mixes: HeldCache[Mix] = HeldCache(_KEPT_MIXES)  # stacks take time to make, and a DoRA far more
        self._applied = contextlib.ExitStack()
        self._warnings: list[str] = []
        self.active: tuple[LoRAFile, ...] = ()
        self.of_encoders: tuple[LoRAFile, ...] = ()
        """Those of the active ones that change a text encoder."""
        self.mix_number = 0
        """While this is the same, so are the tensors with which the models are adapted. It is 0 without any."""

    def activate(self, files: tuple[LoRAFile, ...]) -> list[str]:
        """Make the models compute with exactly these. Returns the warnings about them."""
        if files == self.active:
            return self._warnings
        loras = {file: self._load(file) for file in files}
        self._applied.close()
        self.active = self.of_encoders = ()  # in case what follows runs out of memory
        self.mix_number = 0
        self._warnings = []
        if files:
            mix = self._mix(files, loras)
            self._applied = mix.apply()
            self.mix_number = mix.number
        self.active = files
        self.of_encoders = tuple(file for file in files if loras[file].adapts_encoders)
        self._warnings = [warning for lora in loras.values() for warning in lora.warnings]
        return self._warnings

    def clear(self) -> None:
        """Let go of the files, and of the models' tensors, which may then move."""
        self.activate(())
        self._loaded.clear()
        self._mixes.clear()
        self._models = {}

    def keep_only(self, sets: Collection[tuple[LoRAFile, ...]]) -> None:
        """Let go of all but these sets of files, each as `activate` takes it."""
        if self.active not in sets:
            self.activate(())
        self._mixes.keep_only(sets)
        self._loaded.keep_only({(file.fingerprint, file.target) for files in sets for file in files})

    def held_bytes(self) -> int:
        return self._loaded.nbytes + self._mixes.nbytes

    def read(self, file: LoRAFile, device: torch.device) -> LoRA:
        """For models that compute on `device`. Its warnings name the file, and have been logged."""
        self._models = self._models or {
            name: self._adaptable(name, model, device) for name, model in self._components().items()
        }
        try:
            lora = read_lora(file, self._models, self._converter(), is_leader=self._loader.is_leader)
            # Pages are keyed by the fingerprint, so other weights must never run under it.
            if not is_unchanged(file):
                raise ValueError("the file changed after the request was accepted")
        except MemoryError:
            raise
        except Exception as error:  # a tensor or a config of a senseless shape can raise anything
            cause = str(error) if isinstance(error, ValueError) else describe(error)
            raise InvalidRequestError(f"cannot use the LoRA {file.path}: {cause[:_LONGEST_CAUSE]}") from error
        lora.warnings = [f"the LoRA {file.path}: {warning[:_LONGEST_CAUSE]}" for warning in lora.warnings]
        for warning in lora.warnings:
            self._loader.warn(warning)
        return lora

    def _mix(self, files: tuple[LoRAFile, ...], loras: Mapping[LoRAFile, _Held]) -> Mix:
        if files not in self._mixes:
            by_file = [updates_of(loras[file].changes, file.scale, self._loader.shard_group) for file in files]
            self._mixes[files] = Mix([update for updates in by_file for update in updates])
        return self._mixes[files]

    def _adaptable(self, component: str, model: nn.Module, device: torch.device) -> Adaptable:
        checkpoint = self._loader.checkpoint
        table = table_of(checkpoint.index[component][1] if checkpoint.has(component) else "")
        return Adaptable(model, table, device)

    def _load(self, file: LoRAFile) -> _Held:
        key = (file.fingerprint, file.target)
        if key not in self._loaded:
            lora = self.read(file, self._loader.device)
            changes = []
            for placed in lora.changes.values():
                for place, change in placed:
                    dtype = self._loader.dtype if place.is_opaque else place.dtype
                    changes.append((place, change.to(place.device, dtype if place.layer else torch.float32)))
            if self._loaded.is_full:  # a mix would keep the file that now leaves
                self._mixes.clear()
            self._loaded[key] = _Held(changes, lora.warnings, any(map(is_encoder, lora.changes)))
        return self._loaded[key]
