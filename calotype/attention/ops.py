"""The memory-bound chains of a transformer block, in torch here and as one Triton kernel each in `triton_ops`.

`x` is [tokens, width] unless said otherwise, and results have its dtype. Modulation tensors are [slots, width]
and may be float32 whatever `x` is. `index` picks each token's slot, or is None if there is only one.
"""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, rms_norm, silu

__all__ = ["gated_residual", "norm_modulate", "norm_rope", "swiglu", "use_triton"]

Activation = Literal["none", "gelu", "silu_gate", "sigmoid_gate", "sum"]
"""The last three join `x` with another tensor. A gate is that function of `x`, times the other."""

LARGEST_FLOAT16 = 65504.0

_kernels: ModuleType | None = None


class Residual(NamedTuple):
    """`base + gate * update`, still to be computed, so that the next norm's kernel can do it on the way.

    `slots` is the gate's index. The `update` first gains `second_update`, and passes an RMS norm with `rms_weight`.
    Float16 sums saturate.
    """

    base: Tensor
    update: Tensor
    gate: Tensor | None = None
    slots: Tensor | None = None
    second_update: Tensor | None = None
    rms_weight: Tensor | None = None
    eps: float = 0.0


Hidden = Tensor | Residual


def use_triton(enabled: bool) -> None:
    """Choose for the whole process. `torch.compile` always traces the torch forms, which it fuses itself."""
    global _kernels
    _kernels = importlib.import_module("calotype.attention.triton_ops") if enabled else None


def _fused() -> ModuleType | None:
    return None if torch.compiler.is_compiling() else _kernels


# Residuals and norms.


def settle(hidden: Hidden) -> Tensor:
    """A residual's sum, as a new tensor."""
    if isinstance(hidden, Tensor):
        return hidden
    if kernels := _fused():
        return kernels.settle(hidden)
    update = hidden.update
    if hidden.second_update is not None:
        update = update + hidden.second_update
    if hidden.rms_weight is not None:
        update = _rms_norm(update, hidden.eps) * hidden.rms_weight
    if hidden.gate is None:
        total = hidden.base + update
    else:
        total = torch.addcmul(hidden.base, _by_token(hidden.gate, hidden.slots), update)
    if hidden.base.dtype == torch.float16:
        total = total.clamp(-LARGEST_FLOAT16, LARGEST_FLOAT16)
    return total.to(hidden.base.dtype)


def gated_residual(x: Tensor, update: Tensor, gate: Tensor, index: Tensor | None) -> Tensor:
    """x + gate * update, as a new tensor."""
    return settle(Residual(x, update, gate, index))


def settle_and_norm(
    hidden: Hidden,
    scale: Tensor,
    shift: Tensor | None,
    index: Tensor | None,
    eps: float,
    rms_weight: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A residual's sum, which may overwrite its update, and `norm_modulate` of that."""
    if kernels := _fused():
        return kernels.settle_and_norm(hidden, scale, shift, index, eps, rms_weight)
    x = settle(hidden)
    if rms_weight is None:
        return x, _modulated_layer_norm(x, scale, shift, index, eps)
    normed = _rms_norm(x, eps) * _by_token(rms_weight * (scale.float() + 1), index)
    if shift is not None:
        normed.add_(_by_token(shift, index))
    return x, normed.to(x.dtype)


def norm_modulate(
    x: Tensor, scale: Tensor, shift: Tensor | None, index: Tensor | None, eps: float, rms_weight: Tensor | None = None
) -> Tensor:
    """Layer norm without weights, or RMS norm with `rms_weight`; times (1 + scale), plus shift."""
    return settle_and_norm(x, scale, shift, index, eps, rms_weight)[1]


def _modulated_layer_norm(x: Tensor, scale: Tensor, shift: Tensor | None, index: Tensor | None, eps: float) -> Tensor:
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


def _rms_norm(x: Tensor, eps: float) -> Tensor:
    return rms_norm(x.float(), x.shape[-1:], eps=eps)


def _by_token(modulation: Tensor, index: Tensor | None) -> Tensor:
    return modulation if index is None else modulation.index_select(0, index)


# Activations. GELU is always the tanh form.


def activate(x: Tensor, activation: Activation, other: Tensor | None = None) -> Tensor:
    if activation == "none":
        return x
    if kernels := _fused():
        return kernels.activate(x, activation, other)
    if activation == "gelu":
        return gelu(x, approximate="tanh")
    assert other is not None
    if activation == "sum":
        return x + other
    gate = silu(x) if activation == "silu_gate" else x.sigmoid()
    return gate.mul_(other)


def swiglu(x: Tensor) -> Tensor:
    """SiLU of the first half of each token, times the second half."""
    gate, value = x.chunk(2, dim=-1)
    return activate(gate, "silu_gate", value)


def fuses_gelu(x: Tensor) -> bool:
    """Whether `linear_gelu` is a single kernel. The CPU's form of it is not, and has another GELU."""
    return _fused() is not None and x.is_cuda


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """cuBLAS applies the GELU as it writes the product."""
    if fuses_gelu(x):
        return torch._addmm_activation(bias, x, weight.T, use_gelu=True)
    return activate(torch.addmm(bias, x, weight.T), "gelu")


# Queries and keys, as [tokens, heads, head_size].


def norm_rope(x: Tensor, weight: Tensor | None, rope: Tensor | None, eps: float) -> Tensor:
    """RMS norm of each head, unless `weight` is None; then rotation of its pairs, unless `rope` is.

    `rope` is float32 [tokens, pairs, 2] and holds (cos, sin). It repeats along a head that has more pairs.
    """
    if torch.compiler.is_compiling():
        return _traceable_norm_rope(x, weight, rope, eps)
    if _kernels is not None:
        return _kernels.norm_rope(x, x.shape[1], (weight, weight), rope, eps)
    if weight is None:
        result = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    else:
        # vector_norm reads x once and writes no squares; everything after the first product is in place.
        norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        result = (x * norms.square().div_(x.shape[-1]).add_(eps).rsqrt_()).mul_(weight).contiguous()
    if rope is not None:
        torch.view_as_complex(_pairs(result, rope)).mul_(_as_complex(rope)[:, None])
    return result.to(x.dtype)


def norm_rope_qk(
    x: Tensor, query_heads: int, weights: Sequence[Tensor], rope: Tensor | None, eps: float
) -> Sequence[Tensor]:
    """`norm_rope` of queries and of the keys that follow them in `x`, each with its own of two `weights`."""
    heads = [query_heads, x.shape[1] - query_heads]
    if kernels := _fused():
        return kernels.norm_rope(x, query_heads, weights, rope, eps).split(heads, dim=1)
    return [norm_rope(part, weight, rope, eps) for part, weight in zip(x.split(heads, dim=1), weights, strict=True)]


def norm_rope_qkv_into(
    output: Tensor, index: Tensor, x: Tensor, query_heads: int, weights: Sequence[Tensor], rope: Tensor, eps: float
) -> None:
    """As `norm_rope_qk`, with values after the keys. All go to the tokens `index` of `output`, which is contiguous."""
    kv_heads = (x.shape[1] - query_heads) // 2
    if kernels := _fused():
        kernels.norm_rope_into(output, index, x, query_heads, query_heads + kv_heads, weights, rope, eps)
        return
    query, key = norm_rope_qk(x[:, :-kv_heads], query_heads, weights, rope, eps)
    output[:, :query_heads].index_copy_(0, index, query)
    output[:, query_heads:-kv_heads].index_copy_(0, index, key)
    output[:, -kv_heads:].index_copy_(0, index, x[:, -kv_heads:])


def _pairs(x: Tensor, rope: Tensor) -> Tensor:
    """`x` as [tokens, repeats of `rope`, pairs, 2]."""
    return x.flatten(1).unflatten(1, (-1, *rope.shape[1:]))


def _as_complex(pairs: Tensor) -> Tensor:
    *outer_strides, inner_stride = pairs.stride()
    if inner_stride != 1 or pairs.storage_offset() % 2 or any(stride % 2 for stride in outer_strides):
        pairs = pairs.clone(memory_format=torch.contiguous_format)
    return torch.view_as_complex(pairs)


def _traceable_norm_rope(x: Tensor, weight: Tensor | None, rope: Tensor | None, eps: float) -> Tensor:
    """Inductor generates no code for complex numbers."""
    result = x.float()
    if weight is not None:
        result = result * torch.rsqrt(result.square().mean(-1, keepdim=True) + eps) * weight
    if rope is not None:
        real, imaginary = _pairs(result, rope).unbind(-1)
        cos, sin = rope.unsqueeze(1).unbind(-1)
        result = torch.stack((real * cos - imaginary * sin, real * sin + imaginary * cos), dim=-1).view(x.shape)
    return result.to(x.dtype)
