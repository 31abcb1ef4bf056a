"""The chains of `ops` as Triton kernels. A row is the channels of one pixel, and all arithmetic is in float32.

A group norm takes three kernels: the moments of parts of the picture, their sum by group, and the norm itself.
Nothing is added atomically, so every run gives the same bits.
"""

# Triton reads parameter annotations as kernel types, so tensors and plain integers carry none.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from calotype.attention.triton_chains import read, tile
from calotype.attention.triton_ops import launch

_INTERPRETED = bool(triton.knobs.runtime.interpret)
_TILE_ELEMENTS = 2**16 if _INTERPRETED else 4096  # the interpreter pays for each operation rather than each element
_MOST_PARTS = 4 if _INTERPRETED else 512  # about four programs for each multiprocessor of an H100
_MOST_MOMENTS_OF_A_GROUP = 8192  # one program holds them in registers
_WARPS = 8


@triton.jit
def _activate(values, SILU: tl.constexpr):
    if SILU:
        values = values / (1 + tl.exp(-values))
    return values


@triton.jit(do_not_specialize=["num_rows"])
def _channel_moments(output, x, num_rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """`output` is [pictures, parts, 3, WIDTH]: the count, the mean and the sum of squared deviations.

    The parts take the tiles in turn. Each place in a tile has Welford's running moments, in which nothing cancels.
    """
    part = tl.program_id(0)
    parts = tl.num_programs(0)
    picture = tl.program_id(1).to(tl.int64)
    columns = tl.arange(0, COLUMNS)[None, :]
    counts = tl.zeros([ROWS, 1], tl.float32)
    means = tl.zeros([ROWS, COLUMNS], tl.float32)
    squares = tl.zeros([ROWS, COLUMNS], tl.float32)
    start = part * ROWS
    while start < num_rows:
        rows = start + tl.arange(0, ROWS)[:, None]
        mask = (rows < num_rows) & (columns < WIDTH)
        values = read(x + (picture * num_rows + rows) * WIDTH + columns, mask)
        counts += (rows < num_rows).to(tl.float32)
        deviations = tl.where(mask, values - means, 0.0)
        means += deviations * (1 / tl.maximum(counts, 1.0))
        squares += deviations * (values - means)
        start += parts * ROWS
    count = tl.sum(counts)
    mean = tl.sum(counts * means, 0)[None, :] / count
    square = tl.sum(squares + counts * (means - mean) * (means - mean), 0)[None, :]
    moments = output + (picture * parts + part) * 3 * WIDTH + columns
    tl.store(moments, count, columns < WIDTH)
    tl.store(moments + WIDTH, mean, columns < WIDTH)
    tl.store(moments + 2 * WIDTH, square, columns < WIDTH)


@triton.jit(do_not_specialize=["parts"])
def _group_statistics(
    output, moments, offset, weight, eps, parts,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`output` is [pictures, 2, WIDTH]: what to subtract from each channel, and then what to multiply it by."""
    picture = tl.program_id(1).to(tl.int64)
    rows = tl.arange(0, ROWS)[:, None]
    members = tl.arange(0, COLUMNS)[None, :]
    columns = tl.program_id(0) * GROUP + members
    in_group = members < GROUP
    mask = (rows < parts) & in_group
    offsets = tl.zeros([1, COLUMNS], tl.float32)
    if offset is not None:
        offsets = read(offset + columns, in_group)
    own = moments + (picture * parts + rows) * 3 * WIDTH + columns
    counts = read(own, mask)
    means = read(own + WIDTH, mask) + offsets
    count = tl.sum(counts)
    mean = tl.sum(counts * means) / count
    variance = tl.sum(read(own + 2 * WIDTH, mask) + counts * (means - mean) * (means - mean)) / count
    statistics = output + picture * 2 * WIDTH + columns
    tl.store(statistics, mean - offsets, in_group)
    tl.store(statistics + WIDTH, tl.rsqrt(variance + eps) * read(weight + columns, in_group), in_group)


@triton.jit(do_not_specialize=["num_rows"])
def _group_norm(
    output, x, statistics, bias, num_rows,
    SILU: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, mask = tile(num_rows, WIDTH, ROWS, COLUMNS)
    picture = tl.program_id(2).to(tl.int64)
    own = statistics + picture * 2 * WIDTH + columns
    places = (picture * num_rows + rows) * WIDTH + columns
    normed = (read(x + places, mask) - read(own, columns < WIDTH)) * read(own + WIDTH, columns < WIDTH)
    tl.store(output + places, _activate(normed + read(bias + columns, columns < WIDTH), SILU), mask)


@triton.jit(do_not_specialize=["num_rows"])
def _pixel_norm(
    output, x, offset, weight, eps, num_rows,
    SILU: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, mask = tile(num_rows, WIDTH, ROWS, COLUMNS)
    values = read(x + rows * WIDTH + columns, mask)
    if offset is not None:
        values += read(offset + columns, columns < WIDTH)
    normed = values * tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
    tl.store(output + rows * WIDTH + columns, _activate(normed * read(weight + columns, columns < WIDTH), SILU), mask)


@triton.jit(do_not_specialize=["num_rows"])
def _add_residual(
    output, x, offset, residual, num_rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    rows, columns, mask = tile(num_rows, WIDTH, ROWS, COLUMNS)
    places = rows * WIDTH + columns
    total = read(x + places, mask) + read(offset + columns, columns < WIDTH) + read(residual + places, mask)
    tl.store(output + places, total, mask)


@triton.jit(do_not_specialize=["num_rows", "line_length"])
def _add_doubled(
    output, x, offset, small, sources, num_rows, line_length,
    SMALL_WIDTH: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A line of `x` has `line_length` pixels."""
    rows, columns, mask = tile(num_rows, WIDTH, ROWS, COLUMNS)
    lines = rows // line_length
    small_rows = (lines // 2 * line_length + rows % line_length) // 2
    corners = lines % 2 * 2 + rows % 2
    copies = read(small + small_rows * SMALL_WIDTH + tl.load(sources + corners * WIDTH + columns, mask, other=0), mask)
    places = rows * WIDTH + columns
    tl.store(output + places, read(x + places, mask) + read(offset + columns, columns < WIDTH) + copies, mask)


def group_norm(
    x: Tensor, offset: Tensor | None, groups: int, weight: Tensor, bias: Tensor, eps: float, silu: bool
) -> Tensor:
    pixels = _pixels(x)
    count, width = x.shape[:2]
    num_rows = x.shape[2] * x.shape[3]
    columns = triton.next_power_of_2(width)
    rows = max(1, _TILE_ELEMENTS // columns)
    if _INTERPRETED:
        rows = min(rows, triton.next_power_of_2(num_rows))
    tiles = -(-num_rows // rows)
    members = triton.next_power_of_2(width // groups)
    most_parts = min(_MOST_PARTS, max(1, _MOST_MOMENTS_OF_A_GROUP // members))
    parts = min(tiles, most_parts)
    options = {"num_warps": _WARPS, "enable_fp_fusion": True}

    moments = x.new_empty(count, parts, 3, width, dtype=torch.float32)
    _channel_moments[parts, count](moments, pixels, num_rows, width, rows, columns, **options)
    statistics = x.new_empty(count, 2, width, dtype=torch.float32)
    sizes = (parts, width, width // groups, most_parts, members)
    _group_statistics[groups, count](statistics, moments, offset, weight, eps, *sizes, **options)
    output = torch.empty_like(pixels)
    _group_norm[tiles, 1, count](output, pixels, statistics, bias, num_rows, silu, width, rows, columns, **options)
    return output.permute(0, 3, 1, 2)


def rms_norm(x: Tensor, offset: Tensor | None, weight: Tensor, eps: float, silu: bool) -> Tensor:
    pixels = _pixels(x)
    output = torch.empty_like(pixels)
    launch(_pixel_norm, pixels.shape, output, pixels, offset, weight, eps, _count(pixels), silu, whole_rows=True)
    return output.permute(0, 3, 1, 2)


def add_residual(x: Tensor, offset: Tensor, residual: Tensor) -> Tensor:
    pixels = _pixels(x)
    launch(_add_residual, pixels.shape, pixels, pixels, offset, _pixels(residual), _count(pixels), whole_rows=False)
    return pixels.permute(0, 3, 1, 2)


def add_doubled(x: Tensor, offset: Tensor, small: Tensor, sources: Tensor) -> Tensor:
    pixels = _pixels(x)
    sizes = (_count(pixels), x.shape[3], small.shape[1])
    launch(_add_doubled, pixels.shape, pixels, pixels, offset, _pixels(small), sources, *sizes, whole_rows=False)
    return pixels.permute(0, 3, 1, 2)


def _pixels(x: Tensor) -> Tensor:
    """[n, height, width, channels], which is a view if the channels are last already."""
    return x.permute(0, 2, 3, 1).contiguous()


def _count(pixels: Tensor) -> int:
    return pixels.shape[:-1].numel()
