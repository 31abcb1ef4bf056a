"""How ranks divide tokens, heads and widths among themselves."""

import math
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

_USUAL_UNIT = 128  # a multiple of what FP8 products and most quantised formats need


class ShardGroup(Protocol):
    """The ranks that share one copy of the weights."""

    rank: int
    size: int

    def all_reduce(self, tensor: Tensor) -> Tensor: ...


class Alone:
    """The group of a layer that every rank holds whole."""

    rank = 0
    size = 1

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor


@dataclass(frozen=True)
class Heads:
    """A width of `count` heads, which ranks divide only between two of them."""

    count: int
    size: int


Width = int | Heads


def shares(total: int, parts: int) -> list[int]:
    """`total` divided as evenly as can be, with the larger shares first."""
    return [total // parts + (part < total % parts) for part in range(parts)]


def length_of(width: Width) -> int:
    return width if isinstance(width, int) else width.count * width.size


def shard_of(width: Width, group: ShardGroup) -> slice:
    """This rank's part of a width."""
    if isinstance(width, Heads):
        unit = width.size
    elif width % group.size == 0:
        unit = width // group.size
    else:
        unit = math.gcd(width, _USUAL_UNIT) if width >= _USUAL_UNIT * group.size else 1
    units = shares(length_of(width) // unit, group.size)
    start = sum(units[: group.rank]) * unit
    return slice(start, start + units[group.rank] * unit)
