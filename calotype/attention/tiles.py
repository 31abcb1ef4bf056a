"""Tile shapes for the attention kernel, by GPU architecture."""

from typing import NamedTuple

import torch

MAX_HEAD_SIZE = 256
TMA_HEAD_SIZES = (16, 32, 64, 128, 256)


class Tiles(NamedTuple):
    """Queries per program and keys per loop step (powers of two from 16), with Triton's launch options."""

    queries: int
    keys: int
    num_warps: int
    num_stages: int


# Keyed by the padded head size that a choice serves up to. They were chosen from the compiler's output (shared
# memory, register spills, instructions per key); none has been timed on a GPU.
_SMALL_SHARED_MEMORY = {64: Tiles(128, 64, 8, 3), 128: Tiles(128, 32, 8, 3), 256: Tiles(64, 32, 8, 2)}
_HALF_PRECISION = {
    80: {64: Tiles(128, 64, 8, 3), 128: Tiles(128, 64, 8, 3), 256: Tiles(64, 32, 8, 2)},
    90: {64: Tiles(128, 128, 8, 3), 128: Tiles(128, 128, 8, 3), 256: Tiles(128, 32, 8, 3)},
    100: {64: Tiles(128, 64, 8, 3), 128: Tiles(128, 64, 8, 3), 256: Tiles(128, 32, 8, 2)},
}
# True float32 products do not run on tensor cores, so one small shape serves every architecture.
_FLOAT32 = {64: Tiles(64, 16, 8, 2), 128: Tiles(16, 16, 8, 1), 256: Tiles(16, 16, 8, 1)}


def tiles_for(architecture: int, dtype: torch.dtype, head_size: int) -> Tiles:
    """`architecture` is the compute capability, such as 90. Unlisted ones get tiles that fit in 99 KiB."""
    choices = _FLOAT32 if dtype is torch.float32 else _HALF_PRECISION.get(architecture, _SMALL_SHARED_MEMORY)
    return next(tiles for largest, tiles in choices.items() if head_size <= largest)
