"""The chains of `fp8_ops` as Triton kernels. A program holds whole tokens, so it finds their scales as it writes."""

# Triton reads parameter annotations as kernel types, so tensors and plain integers carry none.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from calotype.attention.fp8_ops import E4M3, LARGEST, LEAST_PEAK, Activation, FP8Rows
from calotype.attention.triton_backend import power_of_two, with_dense_last_dim
from calotype.attention.triton_kernels import INTERPRETED
from calotype.attention.triton_ops import launch, modulated_norm, norm_arguments, read, tile

_LARGEST = tl.constexpr(LARGEST)
_LEAST_PEAK = tl.constexpr(LEAST_PEAK)
_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def _scales(peaks):
    return tl.maximum(peaks, _LEAST_PEAK)[:, None] / _LARGEST


@triton.jit
def _codes(values):
    if _INTERPRETED:  # its cast loses the carry of a rounding, so it gets values that need none
        exponents = tl.maximum((values.to(tl.int32, bitcast=True) >> 23) & 255, 127 - 6)
        absorber = (((exponents + 20) << 23) | (1 << 22)).to(tl.float32, bitcast=True)
        values = (values + absorber) - absorber
    return values.to(tl.float8e4nv)


@triton.jit(do_not_specialize=["num_rows", "index_stride"], do_not_specialize_on_alignment=["index"])
def _norm_modulate_fp8(
    codes, scales, x, rms_weight, scale, shift, index, index_stride, eps, num_rows,
    x_stride, scale_stride, shift_stride, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, mask = tile(num_rows, WIDTH, ROWS, COLUMNS)
    values = modulated_norm(
        x, rms_weight, scale, shift, index, index_stride, eps, num_rows, x_stride, scale_stride, shift_stride,
        rows, columns, mask, WIDTH,
    )  # fmt: skip
    row_scales = _scales(tl.max(tl.abs(values), 1))
    tl.store(codes + rows * WIDTH + columns, _codes(values / row_scales), mask)
    tl.store(scales + rows, row_scales, rows < num_rows)


@triton.jit(do_not_specialize=["num_rows"])
def _activate_fp8(
    codes, scales, x, before, num_rows, x_stride, before_stride,
    ACTIVATION: tl.constexpr, BEFORE_WIDTH: tl.constexpr, BEFORE_COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`WIDTH` is that of the activation's result."""
    rows, columns, mask = tile(num_rows, WIDTH, ROWS, COLUMNS)
    values = read(x + rows * x_stride + columns, mask)
    if ACTIVATION == "swiglu":
        values *= tl.sigmoid(values) * read(x + rows * x_stride + WIDTH + columns, mask)
    elif ACTIVATION == "gelu":  # the tanh form, as (1 + tanh(u)) / 2 is sigmoid(2u)
        values *= tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    peaks = tl.max(tl.abs(values), 1)
    if before is not None:
        _, first_columns, first_mask = tile(num_rows, BEFORE_WIDTH, ROWS, BEFORE_COLUMNS)
        first = read(before + rows * before_stride + first_columns, first_mask)
        peaks = tl.maximum(peaks, tl.max(tl.abs(first), 1))

    row_scales = _scales(peaks)
    starts = codes + rows * (BEFORE_WIDTH + WIDTH)
    if before is not None:
        tl.store(starts + first_columns, _codes(first / row_scales), first_mask)
    tl.store(starts + BEFORE_WIDTH + columns, _codes(values / row_scales), mask)
    tl.store(scales + rows, row_scales, rows < num_rows)


def norm_modulate(
    x: Tensor, scale: Tensor, shift: Tensor | None, index: Tensor | None, eps: float, rms_weight: Tensor | None
) -> FP8Rows:
    output = _empty(x, x.shape[1])
    arguments = norm_arguments(x, scale, shift, index, eps, rms_weight)
    launch(_norm_modulate_fp8, x.shape, *output, *arguments, whole_rows=True)
    return output


def activate(x: Tensor, activation: Activation, before: Tensor | None) -> FP8Rows:
    width = x.shape[1] // 2 if activation == "swiglu" else x.shape[1]
    x = with_dense_last_dim(x)
    before_width = before_stride = 0
    if before is not None:
        before = with_dense_last_dim(before)
        before_width = before.shape[1]
        before_stride = before.stride(0)
    output = _empty(x, before_width + width)
    sizes = (len(x), x.stride(0), before_stride, activation, before_width, power_of_two(max(1, before_width)))
    launch(_activate_fp8, (len(x), width), *output, x, before, *sizes, whole_rows=True)
    return output


def _empty(x: Tensor, width: int) -> FP8Rows:
    return FP8Rows(x.new_empty(len(x), width, dtype=E4M3), x.new_empty(len(x), 1, dtype=torch.float32))
