"""The kernels behind torch's SDPA, called directly because only then do they return their log-sum-exp."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

aten = torch.ops.aten

Kernel = Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]
"""From [rows, heads, tokens, head_size] inputs and a scale, the output and its [rows, heads, tokens] log-sum-exp."""


def kernel_for(query: Tensor, key: Tensor, value: Tensor) -> Kernel | None:
    """The kernel that SDPA itself would run, and so the one that diffusers gets. None if that is not a fused one."""
    if not query.is_cuda:
        return _cpu_flash
    if query.shape[-1] % 8:  # SDPA pads such heads before it calls a kernel
        return None
    choice = torch._fused_sdp_choice(query, key, value, enable_gqa=query.shape[1] != key.shape[1])
    return _CUDA_KERNELS.get(SDPBackend(choice))


def _cudnn(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    output, lse, *_ = aten._scaled_dot_product_cudnn_attention(query, key, value, None, True, scale=scale)
    return output, lse.flatten(2)


def _flash(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    output, lse, *_ = aten._scaled_dot_product_flash_attention(query, key, value, scale=scale)
    return output, lse


def _efficient(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    output, lse, *_ = aten._scaled_dot_product_efficient_attention(query, key, value, None, True, scale=scale)
    return output, lse[:, :, : query.shape[2]]  # it pads the tokens to a multiple of 32


def _cpu_flash(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, scale=scale)


_CUDA_KERNELS: dict[SDPBackend, Kernel] = {
    SDPBackend.CUDNN_ATTENTION: _cudnn,
    SDPBackend.FLASH_ATTENTION: _flash,
    SDPBackend.EFFICIENT_ATTENTION: _efficient,
}
