"""Where tokens lie: cutting latents into patches, their positions, and the rotary code of those."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from calotype.attention.plan import upload
from calotype.segments import Position, SegmentSpec, Text


def patchify(latents: Tensor, patch: Sequence[int]) -> Tensor:
    """[n, channels, *sides] as [n, tokens, channels * patch]. As in a convolution, a ragged edge is lost."""
    for axis, size in enumerate(patch, start=2):
        latents = latents.unfold(axis, size, size)
    return latents.movedim(1, 1 + len(patch)).flatten(1 + len(patch)).flatten(1, len(patch))


def unpatchify(tokens: Tensor, shape: Sequence[int], patch: Sequence[int]) -> Tensor:
    """The inverse of `patchify`. `shape` counts tokens, and one of its sides may be -1."""
    axes = len(patch)
    patches = tokens.unflatten(2, (-1, *patch)).unflatten(1, shape)
    order = [0, 1 + axes]
    sides = []
    for axis in range(1, 1 + axes):
        order += [axis, 1 + axes + axis]
        sides.append(patches.shape[axis] * patch[axis - 1])
    return patches.permute(order).reshape(len(tokens), -1, *sides)


def positions_of(segment: SegmentSpec) -> Tensor:
    """[tokens, axes], on the CPU. Nobody may modify the result."""
    if isinstance(segment, Text):
        return _line(segment.origin, segment.step, segment.length)
    return _grid(segment.origin, segment.spacing, segment.shape)


@functools.lru_cache(256)
def _line(origin: Position, step: Position, length: int) -> Tensor:
    return torch.tensor(origin) + torch.arange(length)[:, None] * torch.tensor(step)


@functools.lru_cache(256)
def _grid(origin: Position, spacing: Position, shape: tuple[int, ...]) -> Tensor:
    frames, rows, columns = (1, *shape)[-3:]
    indices = torch.cartesian_prod(torch.arange(frames), torch.arange(rows), torch.arange(columns))
    positions = torch.tensor(origin, dtype=torch.float32).repeat(len(indices), 1)
    positions[:, :3] += indices * torch.tensor(spacing)
    return positions


def rope_table(positions: Tensor, axes: Sequence[int], theta: float, precision: torch.dtype) -> Tensor:
    """(cos, sin) for every pair of a head, as float32 [tokens, pairs, 2]. Axis i turns `axes[i]` of its channels."""
    pair_axes, frequencies = (upload(part, positions.device) for part in _pairs(tuple(axes), theta, precision))
    angles = positions.to(precision).index_select(1, pair_axes).mul_(frequencies)
    table = angles.new_empty(*angles.shape, 2, dtype=torch.float32)
    table[..., 0] = angles.cos()
    table[..., 1] = angles.sin_()
    return table


@functools.cache
def _pairs(axes: tuple[int, ...], theta: float, precision: torch.dtype) -> tuple[Tensor, Tensor]:
    """The axis and the frequency of each pair."""
    by_axis = [1 / theta ** (torch.arange(0, width, 2).to(precision) / width) for width in axes]
    return torch.cat([torch.full(own.shape, axis) for axis, own in enumerate(by_axis)]), torch.cat(by_axis)
