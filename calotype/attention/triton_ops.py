"""The host side of the fused chains: the functions of `ops` and `fp8_ops`, as launches of `triton_chains`."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from calotype.attention import triton_chains
from calotype.attention.fp8_ops import E4M3, FP8Rows
from calotype.attention.ops import Activation, Hidden, Residual
from calotype.attention.triton_backend import power_of_two, with_dense_last_dim
from calotype.attention.triton_kernels import INTERPRETED

# The interpreter pays for each operation rather than each element.
_ELEMENTS_PER_PROGRAM = 2**18 if INTERPRETED else 2048
_MOST_COLUMNS = 2**14 if INTERPRETED else 1024


class _Update(NamedTuple):
    """These and `_Norm` are runs of the arguments of `residual_norm`. The defaults leave that part out."""

    update: Tensor | None = None
    update_stride: int = 0
    second_update: Tensor | None = None
    update_weight: Tensor | None = None
    update_eps: float = 0.0
    gate: Tensor | None = None
    gate_stride: int = 0
    gate_index: Tensor | None = None
    gate_index_stride: int = 0


class _Norm(NamedTuple):
    rms_weight: Tensor | None = None
    eps: float = 0.0
    scale: Tensor | None = None
    scale_stride: int = 0
    shift: Tensor | None = None
    shift_stride: int = 0
    slots: Tensor | None = None
    slots_stride: int = 0


def settle(residual: Residual) -> Tensor:
    x = residual.base
    total = x.new_empty(x.shape)
    arguments = (None, None, total, len(x), *_matrix(x), *_update_arguments(residual), *_Norm())
    launch(triton_chains.residual_norm, x.shape, *arguments, whole_rows=residual.rms_weight is not None)
    return total


def settle_and_norm(
    hidden: Hidden,
    scale: Tensor,
    shift: Tensor | None,
    index: Tensor | None,
    eps: float,
    rms_weight: Tensor | None,
    *,
    fp8: bool = False,
) -> tuple[Tensor, Tensor | FP8Rows]:
    if isinstance(hidden, Residual):
        x = hidden.base
        total = hidden.update.contiguous()
        update = _update_arguments(hidden._replace(update=total))
    else:
        x = hidden
        total = None
        update = _Update()
    output, scales = _empty(x, x.shape[1], fp8)
    norm = _Norm(_vector(rms_weight), eps, *_matrix(scale), *_matrix(shift), *_slots(index, x.device))
    arguments = (output, scales, total, len(x), *_matrix(x), *update, *norm)
    launch(triton_chains.residual_norm, x.shape, *arguments, whole_rows=True)
    return x if total is None else total, _result(output, scales)


def _update_arguments(residual: Residual) -> _Update:
    second_update = None if residual.second_update is None else residual.second_update.contiguous()
    norm = (_vector(residual.rms_weight), residual.eps)
    gate = (*_matrix(residual.gate), *_slots(residual.slots, residual.base.device))
    return _Update(*_matrix(residual.update), second_update, *norm, *gate)


def activate(
    x: Tensor, activation: Activation, other: Tensor | None, before: Tensor | None = None, *, fp8: bool = False
) -> Tensor | FP8Rows:
    before_width = 0 if before is None else before.shape[1]
    output, scales = _empty(x, before_width + x.shape[1], fp8)
    arguments = (output, scales, len(x), *_matrix(x), *_matrix(other), *_matrix(before))
    forms = (activation, before_width, power_of_two(max(1, before_width)))
    launch(triton_chains.activate, x.shape, *arguments, *forms, whole_rows=fp8)
    return _result(output, scales)


def norm_rope(x: Tensor, query_heads: int, weights: Sequence[Tensor | None], rope: Tensor | None, eps: float) -> Tensor:
    output = x.new_empty(x.shape)
    norm_rope_into(output, None, x, query_heads, x.shape[1], weights, rope, eps)
    return output


def norm_rope_into(
    output: Tensor,
    index: Tensor | None,
    x: Tensor,
    first_key: int,
    first_value: int,
    weights: Sequence[Tensor | None],
    rope: Tensor | None,
    eps: float,
) -> None:
    x = with_dense_last_dim(x)
    tokens, heads, _ = x.shape
    rope = None if rope is None else rope.flatten(1)
    arguments = (output, index, tokens * heads, x, *x.stride()[:2], *map(_vector, weights), eps, *_matrix(rope))
    forms = (0 if rope is None else rope.shape[1], first_key, first_value, heads)
    launch(triton_chains.norm_rope, x.shape, *arguments, *forms, whole_rows=True)


def _empty(x: Tensor, width: int, fp8: bool) -> tuple[Tensor, Tensor | None]:
    """Room for a result, and for its scales if it has any."""
    if fp8:
        return x.new_empty(len(x), width, dtype=E4M3), x.new_empty(len(x), 1, dtype=torch.float32)
    return x.new_empty(len(x), width), None


def _result(output: Tensor, scales: Tensor | None) -> Tensor | FP8Rows:
    return output if scales is None else FP8Rows(output, scales)


def _matrix(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """With the stride of its rows."""
    if tensor is None:
        return None, 0
    tensor = with_dense_last_dim(tensor)
    return tensor, tensor.stride(0)


def _vector(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else with_dense_last_dim(tensor)


def _slots(index: Tensor | None, device: torch.device) -> tuple[Tensor, int]:
    """One slot and many share a kernel, so that the first mixed batch finds it compiled."""
    return (_slot_zero(device), 0) if index is None else (index, index.stride(0))


@functools.cache
def _slot_zero(device: torch.device) -> Tensor:
    return torch.zeros(1, dtype=torch.int64, device=device)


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
