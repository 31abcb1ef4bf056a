"""What one of torch's operators costs as a CUDA kernel."""

import functools
import math
import threading

import torch

from tests.simgpu.attention import OPERATORS as ATTENTION_OPERATORS
from tests.simgpu.card import Kernel, card

aten = torch.ops.aten

_KINDS = {aten.convolution: "conv", aten._scaled_mm: "fp8 gemm"}
_GATHERS = {aten.index_select, aten.embedding, aten.index}
_WITHOUT_KERNEL = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
    aten._unsafe_view,
    aten._local_scalar_dense,
}


@functools.cache
def _flop_formulas():
    from torch.utils.flop_counter import flop_registry  # it imports Triton, which must wait for `install`

    return flop_registry


def bytes_of(tensor):
    """Each element counts once, however often broadcasting repeats it."""
    lengths = (length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(lengths) * tensor.itemsize


def kernel_of(func, args, kwargs, inputs, result, outputs):
    """None for an operator that launches nothing."""
    operator = func.overloadpacket
    if func.is_view or operator in _WITHOUT_KERNEL:
        return None
    written = sum(map(bytes_of, outputs))
    if operator in (aten.copy_, aten._to_copy) and not inputs[-1].is_cuda:
        return Kernel("upload", operator.__name__, 0, written)
    if operator in _GATHERS:
        read = written
    elif operator is aten.index_copy_:
        read = written = bytes_of(args[3])
    elif operator is aten.copy_:
        read = bytes_of(args[1])
    else:
        read = sum(map(bytes_of, inputs))
    if operator in ATTENTION_OPERATORS:
        query, key = args[:2]
        kind, flops = "sdpa", 4 * query.numel() * key.shape[-2]
    elif operator in (aten.addmm_, aten._addmm_activation):
        kind, flops = "gemm", 2 * args[1].numel() * args[2].shape[1]
    elif operator in _flop_formulas():
        kind = _KINDS.get(operator, "gemm")
        flops = _flop_formulas()[operator](*args, **kwargs, out_val=result)
    else:
        kind, flops = "memory", 0
    return Kernel(kind, operator.__name__, flops, read + written, card.thread_in_a_block == threading.get_ident())
