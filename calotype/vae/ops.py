"""The memory-bound chains of a picture VAE, in torch here and as Triton kernels in `triton_ops`.

`x` is [n, channels, height, width], best with its channels last in memory, as results have theirs.
`offset` is [channels] or None. It is the bias of the convolution that made `x`, and is added before all else.
"""

import importlib
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional as F

_SHORTEST_LENGTH = 1e-12  # that of `F.normalize`, which the stock RMS norm calls

_kernels: ModuleType | None = None


def use_triton(enabled: bool) -> None:
    """Choose for the whole process."""
    global _kernels
    _kernels = importlib.import_module("calotype.vae.triton_ops") if enabled else None


def is_fused() -> bool:
    """Whether an `offset` takes no pass of its own."""
    return _kernels is not None


def group_norm(
    x: Tensor, offset: Tensor | None, groups: int, weight: Tensor, bias: Tensor, eps: float, silu: bool
) -> Tensor:
    if _kernels is not None:
        return _kernels.group_norm(x, offset, groups, weight, bias, eps, silu)
    normed = channels_last(F.group_norm(_plus(x, offset), groups, weight, bias, eps))  # CUDA's has them first
    return F.silu(normed, inplace=True) if silu else normed


def rms_norm(x: Tensor, offset: Tensor | None, weight: Tensor, silu: bool) -> Tensor:
    """Over the channels of each pixel."""
    channels = len(weight)
    eps = _SHORTEST_LENGTH**2 / channels
    if _kernels is not None:
        return _kernels.rms_norm(x, offset, weight, eps, silu)
    pixels = _plus(x, offset).permute(0, 2, 3, 1)
    if x.dtype == torch.float32 and not x.is_cuda:  # torch has no fused RMS norm for CPUs
        lengths = torch.linalg.vector_norm(pixels, dim=-1, keepdim=True).clamp_(min=_SHORTEST_LENGTH)
        normed = (pixels * lengths.reciprocal_().mul_(channels**0.5)).mul_(weight)
    else:
        normed = F.rms_norm(pixels, (channels,), weight, eps)
    if silu:
        F.silu(normed, inplace=True)
    return normed.permute(0, 3, 1, 2)


def add_residual(x: Tensor, offset: Tensor | None, residual: Tensor) -> Tensor:
    """The sum, which may overwrite `x`."""
    if _kernels is not None and offset is not None:
        return _kernels.add_residual(x, offset, residual)
    return _plus(x, offset).add_(residual)


def add_doubled(x: Tensor, offset: Tensor | None, small: Tensor, sources: Tensor) -> Tensor:
    """As `add_residual`, where each pixel of `small` becomes four.

    `sources` has the channel of `small` that goes to each (row, column, channel) of those four.
    """
    if _kernels is not None and offset is not None:
        return _kernels.add_doubled(x, offset, small, sources)
    x = _plus(x, offset)
    count, channels, height, width = small.shape
    copies = small.permute(0, 2, 3, 1).reshape(-1, channels).index_select(1, sources)
    doubled = x.permute(0, 2, 3, 1).unflatten(2, (width, 2)).unflatten(1, (height, 2))
    doubled.add_(copies.view(count, height, width, 2, 2, -1).transpose(2, 3))
    return x


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _plus(x: Tensor, offset: Tensor | None) -> Tensor:
    return x if offset is None else x + offset[:, None, None]
