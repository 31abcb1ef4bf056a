"""Estimates of the memory that requests take beside the weights and the pool."""

import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from calotype.layers.linear import Linear
from calotype.layers.quant import FP8Linear, PackedLinear

_HIDDEN_STATES_HELD = 6  # the residual and its norm, the embedded input, Q, K and the attention's result
_RESULT_BYTES_WHILE_DECODING = 16  # of one pixel of one frame: four channels of float32
_RESULT_BYTES_WHILE_CONVERTING = 64
_MOST_BATCHED_TOKENS = 8192
_TRAJECTORY_COPIES = 2  # beside the recorded steps, while they are arranged and stacked


class Workload(NamedTuple):
    """One request. `tokens` are those of its first forward, and `frames` those that it decodes, over all outputs."""

    tokens: int
    pages: int
    area: int
    frames: int
    tiled: bool = False
    steps: int = 0
    trajectory_bytes: int = 0

    @property
    def size(self) -> tuple[int, int, bool]:
        """Equal for requests that differ only in their prompts."""
        return self.area, self.frames, self.tiled


@dataclass(frozen=True)
class WorkModel:
    """A step takes `widening_bytes` and `token_bytes` a token. A decoder takes `pixel_bytes` a pixel of one frame.

    All the while, a request holds `schedule_bytes` for each of its steps.
    """

    token_bytes: int
    widening_bytes: int
    pixel_bytes: float
    tile_area: int | None = None
    schedule_bytes: int = 0

    def bytes_for(self, workloads: Collection[Workload]) -> int:
        """Small requests share a forward. Steps and decodes take turns where memory is short."""
        tokens = [workload.tokens for workload in workloads]
        step = self.widening_bytes + self.token_bytes * max(*tokens, min(sum(tokens), _MOST_BATCHED_TOKENS))
        schedules = self.schedule_bytes * sum(workload.steps for workload in workloads)
        trajectories = [workload.trajectory_bytes for workload in workloads]
        rollouts = sum(trajectories) + _TRAJECTORY_COPIES * max(trajectories)
        return schedules + rollouts + max(step, *map(self._decode_bytes, workloads))

    def _decode_bytes(self, workload: Workload) -> int:
        if not workload.frames or not self.pixel_bytes:
            return 0
        area = min(workload.area, self.tile_area) if workload.tiled and self.tile_area else workload.area
        pixels = workload.area * workload.frames
        decoding = int(self.pixel_bytes * area) + _RESULT_BYTES_WHILE_DECODING * pixels
        return max(decoding, _RESULT_BYTES_WHILE_CONVERTING * pixels)


def token_bytes(blocks: Iterable[nn.Module], width: int, dtype: torch.dtype) -> int:
    """A block is at its peak in the feed-forward, which has the widest result and the widest input."""
    layers = _layers_of(blocks)
    outputs = max((layer.out_features for layer in layers), default=0)
    inputs = max((layer.in_features for layer in layers), default=0)
    return (outputs + inputs + _HIDDEN_STATES_HELD * width) * dtype.itemsize


def widening_bytes(blocks: Iterable[nn.Module]) -> int:
    """What the largest quantised layer takes while its weight is widened."""
    sizes = [0]
    for layer in _layers_of(blocks):
        if isinstance(layer, PackedLinear) and not isinstance(layer, FP8Linear):
            per_value = max(form.widening_bytes(layer.dtype) for form in layer.formats)
            sizes.append(layer.in_features * layer.out_features * per_value)
    return max(sizes)


def _layers_of(blocks: Iterable[nn.Module]) -> list[Linear]:
    return [layer for block in blocks for layer in block.modules() if isinstance(layer, Linear)]


def peak_bytes_of(call: Callable[[], object]) -> int:
    """The most that the tensors which `call` makes hold at once. On the meta device that takes no memory."""
    with torch.inference_mode(), _Tally() as tally:
        call()
    return tally.peak


class _Tally(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = {_key(tensor) for tensor in tree_leaves(args) if isinstance(tensor, Tensor)}
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and (key := _key(tensor)) not in inputs and key not in self._sizes:
                self._sizes[key] = tensor.untyped_storage().nbytes()
                weakref.finalize(tensor.untyped_storage(), self._sizes.pop, key)
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result


def _key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
