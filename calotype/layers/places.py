"""Where a model holds each of its checkpoint's tensors, be it one of ours or a stock one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from calotype.layers.linear import Linear, Weight, lengths
from calotype.layers.packing import quantise
from calotype.layers.quant import PackedLinear

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True, eq=False)
class Place:
    """The `attribute` of `module` has these rows and columns of the tensor `name`, plus `offset`.

    With `is_layer`, the module is a linear layer or a plain convolution, and they give its outputs from `first_output`
    on. A place keeps no tensor, because weights move. `device` is where the model computes.
    """

    name: str
    shape: tuple[int, ...]
    module: nn.Module
    attribute: str
    device: torch.device
    rows: Sequence[slice]
    columns: Sequence[slice]
    is_layer: bool = False
    first_output: int = 0
    offset: float = 0.0

    @property
    def layer(self) -> nn.Module | None:
        return self.module if self.is_layer else None

    @property
    def held(self) -> Tensor:
        """A view of the module's memory, wherever that is now. For a packed layer it is a widened copy."""
        if isinstance(self.module, PackedLinear):
            return self.module.matrix_on(self.device)[self.outputs]
        tensor = getattr(self.module, self.attribute)
        return tensor[self.outputs] if isinstance(self.module, Linear) else tensor

    @property
    def dtype(self) -> torch.dtype:
        return self.module.dtype if isinstance(self.module, Linear) else self.held.dtype

    @property
    def outputs(self) -> slice:
        return slice(self.first_output, self.first_output + sum(lengths(self.rows)))

    @property
    def has_all_rows(self) -> bool:
        return sum(lengths(self.rows)) == self.shape[0]

    @property
    def has_all_columns(self) -> bool:
        return sum(lengths(self.columns)) == math.prod(self.shape[1:])

    @property
    def is_opaque(self) -> bool:
        """Whether a library has quantised it, so that its values are not to be had."""
        return not self.dtype.is_floating_point or self.dtype.itemsize == 1

    def indices(self) -> tuple[Tensor, Tensor]:
        """Of the rows and of the columns."""
        return _index(self.rows), _index(self.columns)

    def matrix(self) -> Tensor:
        """In float32, on the device."""
        held = self.held
        return held.reshape(len(held), -1).to(self.device).float()

    def write(self, matrix: Tensor) -> None:
        if isinstance(self.module, PackedLinear):
            self.module.write(self.first_output, quantise(matrix, self.module.format_at(self.first_output)))
        else:
            self.held.copy_(matrix.view(self.held.shape))


def places_of(model: nn.Module, device: torch.device) -> Iterator[Place]:
    for path, module in model.named_modules():
        if isinstance(module, Linear):
            start = 0
            for part in module.parts:
                name = f"{part.name}.weight"
                yield Place(name, part.shape, module, "weight", device, part.rows, part.columns, True, start)
                start += part.width
        elif isinstance(module, Weight):
            (piece,) = module.slices()
            columns = [slice(0, math.prod(piece.shape[1:]))]
            yield Place(piece.name, piece.shape, module, "value", device, piece.where, columns, offset=piece.offset)
        else:
            yield from _stock_places(path, module, device)


def _stock_places(path: str, module: Any, device: torch.device) -> Iterator[Place]:
    def whole(attribute: str, shape: Sequence[int], is_layer: bool) -> Place:
        rows = [slice(0, shape[0])]
        columns = [slice(0, math.prod(shape[1:]))]
        return Place(
            f"{path}.{attribute}".lstrip("."), tuple(shape), module, attribute, device, rows, columns, is_layer
        )

    if isinstance(module, nn.Linear):  # whose weight, if a library has quantised it, may have any shape
        yield whole("weight", (module.out_features, module.in_features), is_layer=True)
    elif type(module) in _CONVOLUTIONS and module.groups == 1:
        yield whole("weight", module.weight.shape, is_layer=True)
    elif isinstance(module, nn.Embedding):  # whose weight is no parameter once it has been offloaded
        yield whole("weight", module.weight.shape, is_layer=False)
    else:
        for attribute, parameter in module.named_parameters(recurse=False):
            if parameter.ndim:
                yield whole(attribute, parameter.shape, is_layer=False)


def _index(slices: Sequence[slice]) -> Tensor:
    return torch.cat([torch.arange(piece.start, piece.stop) for piece in slices])
