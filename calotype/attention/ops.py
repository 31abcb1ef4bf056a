"""The memory-bound chains of a transformer block, in torch here and as one Triton kernel each in `triton_ops`.

`x` is [tokens, width] unless said otherwise, and results have its dtype. Modulation tensors are [slots, width]
and may be float32 whatever `x` is. `index` picks each token's slot, or is None if there is only one.
"""

import importlib
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm, silu

__all__ = ["gated_residual", "norm_modulate", "norm_rope", "norm_rope_into", "normed_residual", "swiglu", "use_triton"]

_kernels: ModuleType | None = None


def use_triton(enabled: bool) -> None:
    """Choose for the whole process. `torch.compile` always traces the torch forms, which it fuses itself."""
    global _kernels
    _kernels = importlib.import_module("calotype.attention.triton_ops") if enabled else None


def norm_modulate(
    x: Tensor, scale: Tensor, shift: Tensor | None, index: Tensor | None, eps: float, rms_weight: Tensor | None = None
) -> Tensor:
    """Layer norm without weights, or RMS norm with `rms_weight`; times (1 + scale), plus shift."""
    if not torch.compiler.is_compiling() and _kernels is not None:
        return _kernels.norm_modulate(x, scale, shift, index, eps, rms_weight)
    if rms_weight is not None:
        result = _rms_norm(x, eps) * _by_token(rms_weight * (scale.float() + 1), index)
        return (result if shift is None else result.add_(_by_token(shift, index))).to(x.dtype)
    dtype = torch.promote_types(x.dtype, scale.dtype)
    width = x.shape[-1]
    gain = scale.to(dtype) + 1
    shift = None if shift is None else shift.to(dtype)
    zeros = gain.new_zeros(width)  # torch's CPU layer norm is vectorised only with both a weight and a bias
    if index is None:  # one slot is an ordinary affine norm, which takes a single pass
        bias = zeros if shift is None else shift.reshape(width)
        return layer_norm(x.to(dtype), (width,), gain.reshape(width), bias, eps).to(x.dtype)
    normed = layer_norm(x.to(dtype), (width,), gain.new_ones(width), zeros, eps)
    if shift is None:
        return normed.mul_(gain.index_select(0, index)).to(x.dtype)
    return shift.index_select(0, index).addcmul_(normed, gain.index_select(0, index)).to(x.dtype)


def gated_residual(x: Tensor, update: Tensor, gate: Tensor, index: Tensor | None) -> Tensor:
    """x + gate * update, as a new tensor."""
    if not torch.compiler.is_compiling() and _kernels is not None:
        return _kernels.gated_residual(x, update, gate, index)
    return torch.addcmul(x, _by_token(gate, index), update).to(x.dtype)


def normed_residual(
    x: Tensor, update: Tensor, gate: Tensor, index: Tensor | None, eps: float, rms_weight: Tensor
) -> Tensor:
    """As `gated_residual`, with an RMS norm on `update`."""
    if not torch.compiler.is_compiling() and _kernels is not None:
        return _kernels.normed_residual(x, update, gate, index, eps, rms_weight)
    return gated_residual(x, _rms_norm(update, eps), gate.float() * rms_weight, index)


def swiglu(x: Tensor) -> Tensor:
    """SiLU of the first half of each token, times the second half."""
    if not torch.compiler.is_compiling() and _kernels is not None:
        return _kernels.swiglu(x)
    gate, value = x.chunk(2, dim=-1)
    return silu(gate).mul_(value)


def norm_rope(x: Tensor, weight: Tensor | None, rope: Tensor, eps: float) -> Tensor:
    """RMS norm of each head of `x` [tokens, heads, head_size], unless `weight` is None; then rotation of its pairs.

    `rope` is float32 [tokens, head_size / 2, 2] and holds (cos, sin).
    """
    if torch.compiler.is_compiling():
        return _traceable_norm_rope(x, weight, rope, eps)
    if _kernels is not None:
        return _kernels.norm_rope(x, weight, rope, eps)
    turns = _as_complex(rope).unsqueeze(1)
    if weight is None:
        rotated = _as_complex(x.float().unflatten(-1, (-1, 2))) * turns
    else:
        # vector_norm reads x once and writes no squares; everything after the first product is in place.
        norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        normed = (x * norms.square().div_(x.shape[-1]).add_(eps).rsqrt_()).mul_(weight)
        rotated = _as_complex(normed.unflatten(-1, (-1, 2))).mul_(turns)
    return torch.view_as_real(rotated).flatten(-2).to(x.dtype)


def norm_rope_into(output: Tensor, index: Tensor, x: Tensor, weight: Tensor | None, rope: Tensor, eps: float) -> None:
    """As `norm_rope`, with the result written to the tokens `index` of `output`, which is contiguous."""
    if not torch.compiler.is_compiling() and _kernels is not None:
        _kernels.norm_rope_into(output, index, x, weight, rope, eps)
    else:
        output.index_copy_(0, index, norm_rope(x, weight, rope, eps))


def _rms_norm(x: Tensor, eps: float) -> Tensor:
    return rms_norm(x.float(), x.shape[-1:], eps=eps)


def _by_token(modulation: Tensor, index: Tensor | None) -> Tensor:
    return modulation if index is None else modulation.index_select(0, index)


def _as_complex(pairs: Tensor) -> Tensor:
    *outer_strides, inner_stride = pairs.stride()
    if inner_stride != 1 or pairs.storage_offset() % 2 or any(stride % 2 for stride in outer_strides):
        pairs = pairs.clone(memory_format=torch.contiguous_format)
    return torch.view_as_complex(pairs)


def _traceable_norm_rope(x: Tensor, weight: Tensor | None, rope: Tensor, eps: float) -> Tensor:
    """Inductor generates no code for complex numbers."""
    normed = x.float()
    if weight is not None:
        normed = normed * torch.rsqrt(normed.square().mean(-1, keepdim=True) + eps) * weight
    real, imaginary = normed.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = rope.unsqueeze(1).unbind(-1)
    return torch.stack((real * cos - imaginary * sin, real * sin + imaginary * cos), dim=-1).flatten(-2).to(x.dtype)
