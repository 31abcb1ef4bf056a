"""Activations, and the features from which a time is embedded."""

import math

import torch
from torch import Tensor, nn

from calotype.attention import ops


class SwiGLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return ops.swiglu(x)


def gelu() -> nn.Module:
    return nn.GELU(approximate="tanh")


class Sinusoid(nn.Module):
    """The usual `width` features of a time, cosines first. They are computed in float32 and returned as `dtype`."""

    def __init__(self, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._half = width // 2
        self._dtype = dtype

    def forward(self, times: Tensor) -> Tensor:
        exponents = torch.arange(self._half, dtype=torch.float32, device=times.device)
        angles = times.float()[:, None] * torch.exp(-math.log(10_000) * exponents / self._half)
        return torch.cat([angles.cos(), angles.sin()], dim=-1).to(self._dtype)
