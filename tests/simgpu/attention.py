"""Stand-ins for CUDA's fused attention kernels, and for torch's choice among them."""

import torch
from torch.nn.attention import SDPBackend

from tests.simgpu.card import card

aten = torch.ops.aten

_CUDA_ONLY = {
    aten._scaled_dot_product_cudnn_attention,
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_efficient_attention,
}
OPERATORS = {aten.scaled_dot_product_attention, *_CUDA_ONLY}


def choose_kernel(query, key):
    head_size = query.shape[-1]
    if query.dtype is not torch.float32 and head_size <= 256:
        has_cudnn = card.capability >= (9, 0) and head_size % 8 == 0
        return SDPBackend.CUDNN_ATTENTION if has_cudnn else SDPBackend.FLASH_ATTENTION
    if query.shape[1] == key.shape[1] and head_size % 4 == 0:
        return SDPBackend.EFFICIENT_ATTENTION
    return SDPBackend.MATH


def attend(func, query, key, value, *args, **kwargs):
    """One of `OPERATORS`, on CPU or meta tensors."""
    if func.overloadpacket not in _CUDA_ONLY:
        if query.is_meta and query.shape[-1] == value.shape[-1]:
            return torch.empty_like(query)  # laid out like the query, where the meta kernel would lay it out anew
        return func(query, key, value, *args, **kwargs)
    # Torch's own description of the CUDA kernel gives the results their shapes. The CPU's gives them values.
    results = func(query.to("meta"), key.to("meta"), value.to("meta"), *args, **kwargs)
    if query.is_meta:
        return results
    output, lse = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, scale=kwargs.get("scale"))
    padded_lse = torch.full(results[1].shape, torch.nan)
    padded_lse.flatten(2)[:, :, : lse.shape[2]] = lse
    return (output, padded_lse, *results[2:])
