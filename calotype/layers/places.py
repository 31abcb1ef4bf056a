"""Where a model holds each of its checkpoint's tensors, be it one of ours or a stock one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from calotype.layers.linear import Linear, Weight, lengths

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True, eq=False)
class Place:
    """`held` is these rows and columns of the tensor `name`, plus `offset`.

    If the tensor is the weight of a linear layer or a plain convolution, that is `layer`, and `held` gives its outputs
    from `first_output` on.
    """

    name: str
    shape: tuple[int, ...]
    held: Tensor
    rows: Sequence[slice]
    columns: Sequence[slice]
    layer: nn.Module | None = None
    first_output: int = 0
    offset: float = 0.0

    @classmethod
    def whole(cls, name: str, shape: tuple[int, ...], held: Tensor, layer: nn.Module | None = None) -> "Place":
        return cls(name, shape, held, [slice(0, shape[0])], [slice(0, math.prod(shape[1:]))], layer)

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
    def is_quantised(self) -> bool:
        return not self.held.is_floating_point() or self.held.element_size() == 1

    def indices(self) -> tuple[Tensor, Tensor]:
        """Of the rows and of the columns."""
        return _index(self.rows), _index(self.columns)

    def matrix(self) -> Tensor:
        return self.held.reshape(len(self.held), -1).float()


def places_of(model: nn.Module) -> Iterator[Place]:
    for path, module in model.named_modules():
        if isinstance(module, Linear):
            start = 0
            for part in module.parts:
                held = module.weight[start : start + part.width]
                yield Place(f"{part.name}.weight", part.shape, held, part.rows, part.columns, module, start)
                start += part.width
        elif isinstance(module, Weight):
            (piece,) = module.slices()
            columns = [slice(0, math.prod(piece.shape[1:]))]
            yield Place(piece.name, piece.shape, piece.held, piece.where, columns, offset=piece.offset)
        else:
            yield from _stock_places(path, module)


def _stock_places(path: str, module: nn.Module) -> Iterator[Place]:
    if isinstance(module, nn.Linear):  # whose weight, if a library has quantised it, may have any shape
        yield Place.whole(f"{path}.weight", (module.out_features, module.in_features), module.weight, module)
    elif type(module) in _CONVOLUTIONS and module.groups == 1:
        assert isinstance(module.weight, Tensor)
        yield Place.whole(f"{path}.weight", tuple(module.weight.shape), module.weight, module)
    else:
        for name, parameter in module.named_parameters(path, recurse=False):
            if parameter.ndim:
                yield Place.whole(name, tuple(parameter.shape), parameter)


def _index(slices: Sequence[slice]) -> Tensor:
    return torch.cat([torch.arange(piece.start, piece.stop) for piece in slices])
