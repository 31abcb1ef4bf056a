"""What a LoRA does to one tensor, which is seen as a matrix whose rows are its first axis."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

T = TypeVar("T")


@dataclass(frozen=True)
class LowRank:
    """`scale * up @ down`. As in the other forms, `multiply` leaves the scale to its caller."""

    down: Tensor
    up: Tensor
    scale: float = 1.0

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.up), self.down.shape[1]

    def take(self, rows: Tensor, columns: Tensor) -> LowRank:
        return LowRank(self.down[:, columns], self.up[rows], self.scale)

    def multiply(self, x: Tensor) -> Tensor:
        return F.linear(F.linear(x, self.down), self.up)

    def matrix(self) -> Tensor:
        return self.scale * self.up.float() @ self.down.float()


@dataclass(frozen=True)
class Kronecker:
    """A LoKr: these `rows` and `columns` of `scale * kron(left, right)`, which is never written out to multiply."""

    left: Tensor
    right: Tensor
    rows: Tensor
    columns: Tensor
    scale: float = 1.0

    @classmethod
    def whole(cls, left: Tensor, right: Tensor, scale: float) -> Kronecker:
        rows = torch.arange(len(left) * len(right))
        return cls(left, right, rows, torch.arange(left.shape[1] * right.shape[1]), scale)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def take(self, rows: Tensor, columns: Tensor) -> Kronecker:
        """It keeps only the rows of `left` that these need."""
        rows = self.rows[rows]
        first = int(rows.min()) // len(self.right)
        last = int(rows.max()) // len(self.right)
        left = self.left[first : last + 1]
        return Kronecker(left, self.right, rows - first * len(self.right), self.columns[columns], self.scale)

    def multiply(self, x: Tensor) -> Tensor:
        inputs = self.left.shape[1] * self.right.shape[1]
        if len(self.columns) < inputs:
            x = x.new_zeros(*x.shape[:-1], inputs).index_copy_(-1, self.columns, x)
        groups = x.unflatten(-1, (self.left.shape[1], -1))
        mixed = F.linear(groups.transpose(-1, -2), self.left).transpose(-1, -2)
        return F.linear(mixed, self.right).flatten(-2).index_select(-1, self.rows)

    def matrix(self) -> Tensor:
        whole = torch.kron(self.left.float().contiguous(), self.right.float().contiguous())
        return self.scale * whole.index_select(0, self.rows).index_select(1, self.columns)


@dataclass(frozen=True)
class Dense:
    """A difference that is stored whole."""

    values: Tensor
    scale: float = 1.0

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.values.shape[1]

    def take(self, rows: Tensor, columns: Tensor) -> Dense:
        return Dense(self.values[rows][:, columns], self.scale)

    def multiply(self, x: Tensor) -> Tensor:
        return F.linear(x, self.values)

    def matrix(self) -> Tensor:
        return self.scale * self.values.float()


Term = LowRank | Kronecker | Dense


@dataclass(frozen=True)
class Magnitude:
    """A DoRA's lengths, to which each row of the changed weight is scaled or else each input's column.

    Columns run through all the layers that the file's `layer` fuses. A LoRA's strength blends the result with the
    weight, as in ComfyUI. With `as_peft` it scales the terms instead, before the lengths are set.
    """

    lengths: Tensor
    of_rows: bool
    as_peft: bool
    layer: str

    def take(self, rows: Tensor, columns: Tensor) -> Magnitude:
        if self.of_rows:
            return dataclasses.replace(self, lengths=self.lengths[rows])
        if len(columns) < len(self.lengths):
            return dataclasses.replace(self, lengths=self.lengths[columns])
        return self

    def strengths(self, strength: float) -> tuple[float, float]:
        """That of the terms, and that of the blend."""
        return (strength, 1.0) if self.as_peft else (1.0, strength)

    def gains(self, squares: Tensor) -> Tensor:
        """From the sum of squares of each row or column. A convolution has several columns for each input."""
        squares = squares.view(len(self.lengths), -1)
        gains = self.lengths.float() / squares.sum(1).sqrt().clamp(min=1e-12)
        return gains[:, None].expand_as(squares).flatten()


@dataclass(frozen=True)
class Change:
    """At strength 1. The `terms` are added to the weight, and `bias` to the layer's outputs.

    A `replacement` stands in for the whole of a norm's gain, whatever the strength.
    """

    terms: tuple[Term, ...] = ()
    bias: Tensor | None = None
    magnitude: Magnitude | None = None
    replacement: Tensor | None = None

    @property
    def nbytes(self) -> int:
        """Of the terms. The rest are vectors."""
        return sum(value.nbytes for term in self.terms for value in vars(term).values() if isinstance(value, Tensor))

    def take(self, rows: Tensor, columns: Tensor) -> Change:
        """The change to a part of the matrix. `columns` must be in order."""
        return Change(
            tuple(term.take(rows, columns) for term in self.terms),
            None if self.bias is None else self.bias[rows],
            self.magnitude and self.magnitude.take(rows, columns),
            None if self.replacement is None else self.replacement[rows],
        )

    def to(self, device: torch.device, dtype: torch.dtype) -> Change:
        terms = tuple(_moved(term, device, dtype) for term in self.terms)
        magnitude = self.magnitude and _moved(self.magnitude, device, torch.float32)
        return _moved(Change(terms, self.bias, magnitude, self.replacement), device, dtype)

    def difference(self) -> Tensor | float:
        """The sum of the terms, in float32."""
        return sum(term.matrix() for term in self.terms)


def _moved(holder: T, device: torch.device, dtype: torch.dtype) -> T:
    """Always a copy, because a view of a file would change with the file."""
    tensors = {name: value for name, value in vars(holder).items() if isinstance(value, Tensor)}
    for name, tensor in tensors.items():
        tensors[name] = tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True)
    return type(holder)(**vars(holder) | tensors)
