"""The chains of `ops` as Triton kernels. Each reads its inputs once, computes in float32 and writes once."""

# Triton reads parameter annotations as kernel types, so tensors and plain integers carry none.
# mypy: allow-untyped-defs

import functools
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from calotype.attention.triton_backend import power_of_two, with_dense_last_dim
from calotype.attention.triton_kernels import INTERPRETED

# The interpreter pays for each operation rather than each element.
_ELEMENTS_PER_PROGRAM = 2**18 if INTERPRETED else 2048
_MOST_COLUMNS = 2**14 if INTERPRETED else 1024


@triton.jit
def tile(num_rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows [ROWS, 1] and columns [1, COLUMNS], and which of their crossings exist."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < num_rows) & (columns < WIDTH)


@triton.jit
def _slots(index, index_stride, rows, num_rows):
    return tl.load(index + rows * index_stride, rows < num_rows, other=0)


@triton.jit
def read(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def _rms_norm(values, eps, WIDTH: tl.constexpr):
    return values * tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)


@triton.jit
def modulated_norm(
    x, rms_weight, scale, shift, index, index_stride, eps, num_rows, x_stride, scale_stride, shift_stride,
    rows, columns, mask, WIDTH: tl.constexpr,
):  # fmt: skip
    """Zero outside `mask`."""
    slots = _slots(index, index_stride, rows, num_rows)
    values = read(x + rows * x_stride + columns, mask)
    if rms_weight is None:
        normed = _rms_norm(tl.where(mask, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0), eps, WIDTH)
    else:
        normed = _rms_norm(values, eps, WIDTH) * read(rms_weight + columns, columns < WIDTH)
    result = normed * (1 + read(scale + slots * scale_stride + columns, mask))
    if shift is not None:
        result += read(shift + slots * shift_stride + columns, mask)
    return result


@triton.jit(do_not_specialize=["num_rows", "index_stride"], do_not_specialize_on_alignment=["index"])
def _norm_modulate(
    output, x, rms_weight, scale, shift, index, index_stride, eps, num_rows, x_stride, scale_stride, shift_stride,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, mask = tile(num_rows, WIDTH, ROWS, COLUMNS)
    result = modulated_norm(
        x, rms_weight, scale, shift, index, index_stride, eps, num_rows, x_stride, scale_stride, shift_stride,
        rows, columns, mask, WIDTH,
    )  # fmt: skip
    tl.store(output + rows * WIDTH + columns, result, mask)


@triton.jit(do_not_specialize=["num_rows", "index_stride"], do_not_specialize_on_alignment=["index"])
def _gated_residual(
    output, x, update, gate, index, index_stride, num_rows, x_stride, update_stride, gate_stride,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, mask = tile(num_rows, WIDTH, ROWS, COLUMNS)
    gates = read(gate + _slots(index, index_stride, rows, num_rows) * gate_stride + columns, mask)
    result = read(x + rows * x_stride + columns, mask) + gates * read(update + rows * update_stride + columns, mask)
    tl.store(output + rows * WIDTH + columns, result, mask)


@triton.jit(do_not_specialize=["num_rows", "index_stride"], do_not_specialize_on_alignment=["index"])
def _normed_residual(
    output, x, update, rms_weight, gate, index, index_stride, eps, num_rows, x_stride, update_stride, gate_stride,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, mask = tile(num_rows, WIDTH, ROWS, COLUMNS)
    normed = _rms_norm(read(update + rows * update_stride + columns, mask), eps, WIDTH)
    normed *= read(rms_weight + columns, columns < WIDTH)
    gates = read(gate + _slots(index, index_stride, rows, num_rows) * gate_stride + columns, mask)
    tl.store(output + rows * WIDTH + columns, read(x + rows * x_stride + columns, mask) + gates * normed, mask)


@triton.jit(do_not_specialize=["num_rows"])
def _swiglu(output, x, num_rows, x_stride, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns, mask = tile(num_rows, WIDTH, ROWS, COLUMNS)
    first_half = x + rows * x_stride + columns
    gates = read(first_half, mask)
    tl.store(output + rows * WIDTH + columns, gates * tl.sigmoid(gates) * read(first_half + WIDTH, mask), mask)


@triton.jit(do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["index"])
def _norm_rope(
    output, index, x, weight, rope, eps, num_rows, x_stride, x_head_stride, rope_stride,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token."""
    rows, columns, mask = tile(num_rows, WIDTH, ROWS, COLUMNS)
    tokens = rows // HEADS
    values = read(x + tokens * x_stride + rows % HEADS * x_head_stride + columns, mask)
    if weight is not None:
        values = _rms_norm(values, eps, WIDTH) * read(weight + columns, columns < WIDTH)
    real, imaginary = tl.split(tl.reshape(values, [ROWS, COLUMNS // 2, 2]))
    cos, sin = tl.split(tl.reshape(read(rope + tokens * rope_stride + columns, mask), [ROWS, COLUMNS // 2, 2]))
    rotated = tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos)
    if index is not None:
        rows = tl.load(index + tokens, rows < num_rows, other=0) * HEADS + rows % HEADS
    tl.store(output + rows * WIDTH + columns, tl.reshape(rotated, [ROWS, COLUMNS]), mask)


def norm_modulate(
    x: Tensor, scale: Tensor, shift: Tensor | None, index: Tensor | None, eps: float, rms_weight: Tensor | None
) -> Tensor:
    output = x.new_empty(x.shape)
    arguments = norm_arguments(x, scale, shift, index, eps, rms_weight)
    launch(_norm_modulate, output.shape, output, *arguments, whole_rows=True)
    return output


def norm_arguments(
    x: Tensor, scale: Tensor, shift: Tensor | None, index: Tensor | None, eps: float, rms_weight: Tensor | None
) -> tuple[object, ...]:
    """Those with which `modulated_norm` begins."""
    x = with_dense_last_dim(x)
    scale = with_dense_last_dim(scale)
    shift = _dense_or_none(shift)
    strides = (x.stride(0), scale.stride(0), 0 if shift is None else shift.stride(0))
    return x, _dense_or_none(rms_weight), scale, shift, *_index_and_stride(index, x.device), eps, x.shape[0], *strides


def gated_residual(x: Tensor, update: Tensor, gate: Tensor, index: Tensor | None) -> Tensor:
    output = x.new_empty(x.shape)
    x, update, gate = map(with_dense_last_dim, (x, update, gate))
    strides = (x.stride(0), update.stride(0), gate.stride(0))
    slots = _index_and_stride(index, x.device)
    launch(_gated_residual, output.shape, output, x, update, gate, *slots, x.shape[0], *strides, whole_rows=False)
    return output


def normed_residual(
    x: Tensor, update: Tensor, gate: Tensor, index: Tensor | None, eps: float, rms_weight: Tensor
) -> Tensor:
    output = x.new_empty(x.shape)
    x, update, rms_weight, gate = map(with_dense_last_dim, (x, update, rms_weight, gate))
    sizes = (x.shape[0], x.stride(0), update.stride(0), gate.stride(0))
    slots = _index_and_stride(index, x.device)
    launch(_normed_residual, output.shape, output, x, update, rms_weight, gate, *slots, eps, *sizes, whole_rows=True)
    return output


def swiglu(x: Tensor) -> Tensor:
    output = x.new_empty(x.shape[0], x.shape[1] // 2)
    x = with_dense_last_dim(x)
    launch(_swiglu, output.shape, output, x, x.shape[0], x.stride(0), whole_rows=False)
    return output


def norm_rope(x: Tensor, weight: Tensor | None, rope: Tensor, eps: float) -> Tensor:
    output = x.new_empty(x.shape)
    norm_rope_into(output, None, x, weight, rope, eps)
    return output


def norm_rope_into(
    output: Tensor, index: Tensor | None, x: Tensor, weight: Tensor | None, rope: Tensor, eps: float
) -> None:
    x = with_dense_last_dim(x)
    rope = with_dense_last_dim(rope.flatten(1))
    tokens, heads, _ = x.shape
    sizes = (tokens * heads, x.stride(0), x.stride(1), rope.stride(0), heads)
    launch(_norm_rope, x.shape, output, index, x, _dense_or_none(weight), rope, eps, *sizes, whole_rows=True)


def _index_and_stride(index: Tensor | None, device: torch.device) -> tuple[Tensor, int]:
    """One slot and many share a kernel, so that the first mixed batch finds it compiled."""
    return (_slot_zero(device), 0) if index is None else (index, index.stride(0))


@functools.cache
def _slot_zero(device: torch.device) -> Tensor:
    return torch.zeros(1, dtype=torch.int64, device=device)


def _dense_or_none(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else with_dense_last_dim(tensor)


def launch(kernel: triton.KernelInterface, shape: Sequence[int], *arguments: object, whole_rows: bool) -> None:
    """Cover a result of `shape` with programs. A kernel that sums along the last dimension needs `whole_rows`."""
    width = shape[-1]
    num_rows = math.prod(shape[:-1])
    if not num_rows:
        return
    columns = power_of_two(width) if whole_rows else min(power_of_two(width), _MOST_COLUMNS)
    rows = max(1, _ELEMENTS_PER_PROGRAM // columns)
    if INTERPRETED:
        rows = min(rows, power_of_two(num_rows))
    grid = (-(-num_rows // rows), -(-width // columns))
    num_warps = min(16, max(4, columns // 512))
    kernel[grid](*arguments, width, rows, columns, num_warps=num_warps, enable_fp_fusion=True)
