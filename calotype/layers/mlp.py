"""Feed-forwards, and the features from which a time is embedded."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.attention import fp8_ops, ops
from calotype.layers.linear import Activations, Linear


def gelu() -> nn.Module:
    return nn.GELU(approximate="tanh")


class Expansion(nn.Module):
    """The first half of a feed-forward: a layer, and a SwiGLU or else a GELU."""

    def __init__(self, layer: Linear, *, gated: bool) -> None:
        super().__init__()
        self.layer = layer
        self._activation: fp8_ops.Activation = "swiglu" if gated else "gelu"

    def forward(self, x: Activations, reader: Linear, before: Tensor | None = None) -> Activations:
        """The input of the layer `reader`, whose first features are those in `before`."""
        inner = self.layer(x)
        if reader.takes_fp8:
            return fp8_ops.activate(inner, self._activation, before)
        inner = ops.swiglu(inner) if self._activation == "swiglu" else F.gelu(inner, approximate="tanh")
        return inner if before is None else torch.cat([before, inner], dim=1)


class FeedForward(nn.Module):
    def __init__(self, expansion: Expansion, out: Linear) -> None:
        super().__init__()
        self.expansion = expansion
        self.out = out

    @property
    def takes_fp8(self) -> bool:
        return self.expansion.layer.takes_fp8

    def forward(self, x: Activations) -> Tensor:
        return self.out(self.expansion(x, self.out))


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
