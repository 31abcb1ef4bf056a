"""The kernels of `ops` and `fp8_ops`. Each reads its inputs once, computes in float32 and writes once.

An argument that is None leaves its part out of the compiled kernel. With `scales`, the result is in FP8: a program
then holds whole tokens, and finds their scales as it writes.
"""

# Triton reads parameter annotations as kernel types, so tensors and plain integers carry none.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from calotype.attention import fp8_ops, ops
from calotype.attention.triton_kernels import INTERPRETED

_LARGEST_CODE = tl.constexpr(fp8_ops.LARGEST)
_LEAST_PEAK = tl.constexpr(fp8_ops.LEAST_PEAK)
_LARGEST_FLOAT16 = tl.constexpr(ops.LARGEST_FLOAT16)
_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def tile(num_rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows [ROWS, 1] and columns [1, COLUMNS], and which of their crossings exist."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < num_rows) & (columns < WIDTH)


@triton.jit
def read(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def _slots(index, index_stride, rows, num_rows):
    return tl.load(index + rows * index_stride, rows < num_rows, other=0)


@triton.jit
def _rms_norm(values, eps, WIDTH: tl.constexpr):
    return values * tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)


@triton.jit
def _scales(peaks):
    return tl.maximum(peaks, _LEAST_PEAK)[:, None] / _LARGEST_CODE


@triton.jit
def _codes(values):
    if _INTERPRETED:  # its cast loses the carry of a rounding, so it gets values that need none
        exponents = tl.maximum((values.to(tl.int32, bitcast=True) >> 23) & 255, 127 - 6)
        absorber = (((exponents + 20) << 23) | (1 << 22)).to(tl.float32, bitcast=True)
        values = (values + absorber) - absorber
    return values.to(tl.float8e4nv)


@triton.jit(
    do_not_specialize=["num_rows", "gate_index_stride", "index_stride"],
    do_not_specialize_on_alignment=["gate_index", "index"],
)
def residual_norm(
    output, scales, total, num_rows, x, x_stride,
    update, update_stride, second_update, update_weight, update_eps, gate, gate_stride, gate_index, gate_index_stride,
    rms_weight, eps, scale, scale_stride, shift, shift_stride, index, index_stride,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A residual's sum goes to `total`, and its modulated norm to `output`."""
    rows, columns, mask = tile(num_rows, WIDTH, ROWS, COLUMNS)
    values = read(x + rows * x_stride + columns, mask)
    if update is not None:
        change = read(update + rows * update_stride + columns, mask)
        if second_update is not None:
            change += read(second_update + rows * WIDTH + columns, mask)
        if update_weight is not None:
            change = _rms_norm(change, update_eps, WIDTH) * read(update_weight + columns, columns < WIDTH)
        if gate is not None:
            change *= read(gate + _slots(gate_index, gate_index_stride, rows, num_rows) * gate_stride + columns, mask)
        values += change
        if total.dtype.element_ty == tl.float16:  # comparisons let a NaN through, which `clamp` need not
            values = tl.where(values > _LARGEST_FLOAT16, _LARGEST_FLOAT16, values)
            values = tl.where(values < -_LARGEST_FLOAT16, -_LARGEST_FLOAT16, values)
        tl.store(total + rows * WIDTH + columns, values, mask)

    if output is not None:
        if rms_weight is None:
            values = _rms_norm(tl.where(mask, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0), eps, WIDTH)
        else:
            values = _rms_norm(values, eps, WIDTH) * read(rms_weight + columns, columns < WIDTH)
        slots = _slots(index, index_stride, rows, num_rows)
        values *= 1 + read(scale + slots * scale_stride + columns, mask)
        if shift is not None:
            values += read(shift + slots * shift_stride + columns, mask)
        if scales is None:
            tl.store(output + rows * WIDTH + columns, values, mask)
        else:
            row_scales = _scales(tl.max(tl.abs(values), 1))
            tl.store(output + rows * WIDTH + columns, _codes(values / row_scales), mask)
            tl.store(scales + rows, row_scales, rows < num_rows)


@triton.jit(do_not_specialize=["num_rows"])
def activate(
    output, scales, num_rows, x, x_stride, other, other_stride, before, before_stride,
    ACTIVATION: tl.constexpr, BEFORE_WIDTH: tl.constexpr, BEFORE_COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """In FP8, the features in `before` come first in each token, and share its scale."""
    rows, columns, mask = tile(num_rows, WIDTH, ROWS, COLUMNS)
    values = read(x + rows * x_stride + columns, mask)
    if ACTIVATION == "gelu":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        values *= tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    elif ACTIVATION == "silu_gate":
        values *= tl.sigmoid(values) * read(other + rows * other_stride + columns, mask)
    elif ACTIVATION == "sigmoid_gate":
        values = tl.sigmoid(values) * read(other + rows * other_stride + columns, mask)
    elif ACTIVATION == "sum":
        values += read(other + rows * other_stride + columns, mask)

    starts = output + rows * (BEFORE_WIDTH + WIDTH)
    if scales is None:
        tl.store(starts + columns, values, mask)
    else:
        peaks = tl.max(tl.abs(values), 1)
        if before is not None:
            _, first_columns, first_mask = tile(num_rows, BEFORE_WIDTH, ROWS, BEFORE_COLUMNS)
            first = read(before + rows * before_stride + first_columns, first_mask)
            peaks = tl.maximum(peaks, tl.max(tl.abs(first), 1))
        row_scales = _scales(peaks)
        if before is not None:
            tl.store(starts + first_columns, _codes(first / row_scales), first_mask)
        tl.store(starts + BEFORE_WIDTH + columns, _codes(values / row_scales), mask)
        tl.store(scales + rows, row_scales, rows < num_rows)


@triton.jit(do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["index"])
def norm_rope(
    output, index, num_rows, x, x_stride, x_head_stride, query_weight, key_weight, eps, rope, rope_stride,
    ROPE_WIDTH: tl.constexpr, FIRST_KEY: tl.constexpr, FIRST_VALUE: tl.constexpr, HEADS: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token. The heads are queries, then keys, and then values, which are only copied."""
    rows, columns, mask = tile(num_rows, WIDTH, ROWS, COLUMNS)
    tokens = rows // HEADS
    heads = rows % HEADS
    given = read(x + tokens * x_stride + heads * x_head_stride + columns, mask)
    values = given
    if query_weight is not None:
        query_gains = read(query_weight + columns, columns < WIDTH)
        key_gains = read(key_weight + columns, columns < WIDTH)
        values = _rms_norm(values, eps, WIDTH) * tl.where(heads < FIRST_KEY, query_gains, key_gains)
    if rope is not None:
        turns = read(rope + tokens * rope_stride + columns % ROPE_WIDTH, mask)
        cos, sin = tl.split(tl.reshape(turns, [ROWS, COLUMNS // 2, 2]))
        real, imaginary = tl.split(tl.reshape(values, [ROWS, COLUMNS // 2, 2]))
        values = tl.reshape(tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos), [ROWS, COLUMNS])
    if FIRST_VALUE < HEADS:
        values = tl.where(heads < FIRST_VALUE, values, given)
    if index is not None:
        rows = tl.load(index + tokens, rows < num_rows, other=0) * HEADS + heads
    tl.store(output + rows * WIDTH + columns, values, mask)
