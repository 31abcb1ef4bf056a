"""The modules that hold a transformer's weights. Each knows which part of which checkpoint tensor it holds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.attention import ops
from calotype.attention.fp8_ops import FP8Rows
from calotype.layers.shards import ShardGroup

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


class SideBySide(NamedTuple):
    """Tokens whose features lie in two tensors. A product for each is cheaper than joining them."""

    left: Tensor
    right: Tensor


Activations = Tensor | SideBySide | FP8Rows
"""A layer's input, which may be in FP8 if the layer `takes_fp8`."""


def linear(x: Tensor | SideBySide, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(x, Tensor):
        return F.linear(x, weight, bias)
    left, right = weight.split([x.left.shape[1], x.right.shape[1]], dim=1)
    return F.linear(x.left, left, bias).addmm_(x.right, right.T)


class WeightSlice(NamedTuple):
    """`held` is a view of a module's memory. It holds `tensor[where] + offset`, where `tensor` is the checkpoint's."""

    name: str
    shape: tuple[int, ...]
    where: tuple[slice, ...]
    held: Tensor
    offset: float = 0.0


class Weight(nn.Module):
    """A checkpoint tensor that belongs to no linear layer, such as a norm's gain. `rows` is this rank's share."""

    def __init__(self, name: str, shape: tuple[int, ...], rows: slice, value: Tensor, offset: float = 0.0) -> None:
        super().__init__()
        self.value = frozen(value)
        self.name = name
        self._shape = shape
        self._rows = rows
        self._offset = offset

    def slices(self) -> Iterator[WeightSlice]:
        yield WeightSlice(self.name, self._shape, (self._rows,), self.value, self._offset)


@dataclass(frozen=True)
class LinearPart:
    """These rows and columns of the checkpoint's layer `name`, whose whole weight has `shape`.

    A patch convolution has more than two axes. It is read as a linear layer, with all its columns.
    """

    name: str
    shape: tuple[int, ...]
    rows: tuple[slice, ...]
    columns: tuple[slice, ...]

    @classmethod
    def whole(cls, name: str, shape: tuple[int, ...]) -> LinearPart:
        return cls(name, shape, (slice(0, shape[0]),), (slice(0, math.prod(shape[1:])),))

    @property
    def width(self) -> int:
        """How many of the outputs this rank computes."""
        return sum(lengths(self.rows))

    def wheres(self, rows: slice) -> list[tuple[slice, ...]]:
        """The bounds of the blocks that lie side by side in these rows."""
        return [(rows, columns) if len(self.shape) == 2 else (rows,) for columns in self.columns]


class Correction(Protocol):
    """A LoRA's share in one layer."""

    def add_to(self, y: Tensor, x: Tensor | SideBySide) -> None: ...


class Linear(nn.Module):
    """One or more of the checkpoint's linear layers, side by side. Made by `Weights`.

    A subclass that stores its weight in another form, overrides `matrix_on` or `multiply`. The buffer `matrix_name`
    may be offloaded. If it is not on the device when it is needed, it is copied there for that one product.
    """

    matrix_name = "weight"
    weight: Tensor
    bias: Tensor | None

    def __init__(
        self, weight: Tensor, bias: Tensor | None, parts: Sequence[LinearPart], sum_over: ShardGroup | None = None
    ) -> None:
        super().__init__()
        self.register_buffer(self.matrix_name, weight)
        self.register_buffer("bias", bias)
        self.parts = tuple(parts)
        self.dtype = weight.dtype
        self.in_features = sum(lengths(parts[0].columns))
        self.out_features = sum(part.width for part in parts)
        self.adapt(())
        self._sum_over = sum_over
        # On x86 it beats torch's default by about a tenth on large layers that widen their input, and on no others.
        widens = self.out_features >= max(1024, 2 * self.in_features)
        self._suits_onednn = _HAS_ONEDNN and weight.dtype == torch.float32 and widens

    @property
    def takes_fp8(self) -> bool:
        return False

    def adapt(self, corrections: Sequence[Correction]) -> None:
        self.corrections = corrections
        self.is_adapted = bool(corrections)  # apart, so that a compiled block does not depend on their number

    def matrix_on(self, device: torch.device) -> Tensor:
        return self.weight.to(device, non_blocking=True)

    def multiply(self, x: Tensor | SideBySide) -> Tensor:
        if isinstance(x, SideBySide):
            return linear(x, self.matrix_on(x.left.device), self.bias)
        if self._suits_onednn and x.is_cpu:
            return _onednn_linear(x, self.weight, self.bias)
        return F.linear(x, self.matrix_on(x.device), self.bias)

    def correct(self, y: Tensor, x: Tensor | SideBySide) -> None:
        """Add what LoRAs make of `x` to the product `y`."""
        for correction in self.corrections:
            correction.add_to(y, x)

    def forward(self, x: Tensor | SideBySide) -> Tensor:
        y = self.multiply(x)
        if not isinstance(x, FP8Rows):
            self.correct(y, x)
        return y if self._sum_over is None else self._sum_over.all_reduce(y)

    def gelu(self, x: Tensor) -> Tensor:
        """The GELU of the layer's result. It is part of the product, unless something comes between them."""
        if ops.fuses_gelu(x) and self.bias is not None and not self.is_adapted and self._sum_over is None:
            return ops.linear_gelu(x, self.matrix_on(x.device), self.bias)
        return ops.activate(self(x), "gelu")

    def bands(self) -> Iterator[tuple[LinearPart, slice, slice]]:
        """Each run of a part's rows, with the outputs that it gives."""
        start = 0
        for part in self.parts:
            for rows in part.rows:
                outputs = slice(start, start + rows.stop - rows.start)
                yield part, rows, outputs
                start = outputs.stop

    def slices(self) -> Iterator[WeightSlice]:
        yield from self.weight_slices()
        if self.bias is not None:
            for part, rows, outputs in self.bands():
                yield WeightSlice(f"{part.name}.bias", part.shape[:1], (rows,), self.bias[outputs])

    def weight_slices(self) -> Iterator[WeightSlice]:
        for part, rows, outputs in self.bands():
            blocks = self.weight[outputs].split(lengths(part.columns), dim=1)
            for block, where in zip(blocks, part.wheres(rows), strict=True):
                yield WeightSlice(f"{part.name}.weight", part.shape, where, block)


def weight_slices(model: nn.Module) -> Iterator[WeightSlice]:
    """Everything of the checkpoint that `model` holds on this rank, by the checkpoint's own names."""
    for module in model.modules():
        if isinstance(module, Linear | Weight):
            yield from module.slices()


def lengths(slices: Sequence[slice]) -> list[int]:
    return [piece.stop - piece.start for piece in slices]


def frozen(tensor: Tensor) -> nn.Parameter:
    """A weight that moves with its module."""
    return nn.Parameter(tensor, requires_grad=False)


@torch.library.custom_op("calotype::onednn_linear", mutates_args=())
def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """An operator of our own, because the compiler takes torch's only with constant weights."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


_onednn_linear.register_fake(lambda x, weight, bias: x.new_empty(*x.shape[:-1], len(weight)))
