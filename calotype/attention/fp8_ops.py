"""The chains of `ops` that end in FP8, in torch here and as one Triton kernel each in `triton_ops`."""

import importlib
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from calotype.attention import ops

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0
LEAST_PEAK = 1e-12  # so that a row of zeros has a scale

_kernels: ModuleType | None = None


class FP8Rows(NamedTuple):
    """Tokens as `codes * scales`. The scales are float32 [tokens, 1], and make each token's largest code 448."""

    codes: Tensor
    scales: Tensor

    def index_select(self, dim: int, index: Tensor) -> "FP8Rows":
        codes = self.codes.view(torch.uint8).index_select(dim, index)
        return FP8Rows(codes.view(E4M3), self.scales.index_select(dim, index))

    def narrow(self, dim: int, start: int, length: int) -> "FP8Rows":
        scales = self.scales.narrow(dim, start, length)
        if start % 4:  # CUDA's product needs them aligned to 16 bytes
            scales = scales.clone()
        return FP8Rows(self.codes.narrow(dim, start, length), scales)

    def widened(self) -> Tensor:
        return self.codes.float() * self.scales


def use_triton(enabled: bool) -> None:
    """Choose for the whole process. `torch.compile` always traces the torch forms, which it fuses itself."""
    global _kernels
    _kernels = importlib.import_module("calotype.attention.triton_ops") if enabled else None


def settle_and_norm(
    hidden: ops.Hidden,
    scale: Tensor,
    shift: Tensor | None,
    index: Tensor | None,
    eps: float,
    rms_weight: Tensor | None = None,
) -> tuple[Tensor, FP8Rows]:
    if not torch.compiler.is_compiling() and _kernels is not None:
        return _kernels.settle_and_norm(hidden, scale, shift, index, eps, rms_weight, fp8=True)
    total, normed = ops.settle_and_norm(hidden, scale, shift, index, eps, rms_weight)
    return total, _quantise(normed)


def activate(
    x: Tensor, activation: ops.Activation = "none", other: Tensor | None = None, before: Tensor | None = None
) -> FP8Rows:
    """Each token is its features in `before`, if any, followed by the activation's."""
    if not torch.compiler.is_compiling() and _kernels is not None:
        return _kernels.activate(x, activation, other, before, fp8=True)
    x = ops.activate(x, activation, other)
    return _quantise(x if before is None else torch.cat([before, x], dim=1))


def multiply(x: FP8Rows, codes: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A linear layer whose weight is `codes * scales`, with a scale for each output."""
    if not torch.compiler.is_compiling() and not len(x.codes):  # a sequence rank may hold no token of a stream
        return x.scales.new_empty(0, len(codes), dtype=dtype)
    return torch._scaled_mm(x.codes, codes.T, x.scales, scales.view(1, -1), bias, out_dtype=dtype, use_fast_accum=True)


def _quantise(x: Tensor) -> FP8Rows:
    scales = x.abs().amax(1, keepdim=True).float().clamp(min=LEAST_PEAK) / LARGEST
    return FP8Rows((x / scales).to(E4M3, memory_format=torch.contiguous_format), scales)
