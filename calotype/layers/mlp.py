"""Feed-forwards, and the features from which a time is embedded."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from calotype.attention import fp8_ops, ops
from calotype.layers.linear import Activations, Linear, SideBySide


def gelu() -> nn.Module:
    return nn.GELU(approximate="tanh")


def activate_for(
    reader: Linear, x: Tensor, activation: ops.Activation, other: Tensor | None = None, before: Tensor | None = None
) -> Activations:
    """`ops.activate` in the form that the layer `reader` takes best. Its first features are those in `before`."""
    if reader.takes_fp8:
        return fp8_ops.activate(x, activation, other, before)
    x = ops.activate(x, activation, other)
    return x if before is None else SideBySide(before, x)


class Expansion(nn.Module):
    """The first half of a feed-forward: a layer, and a SwiGLU or else a GELU."""

    def __init__(self, layer: Linear, *, gated: bool) -> None:
        super().__init__()
        self.layer = layer
        self._gated = gated

    def forward(self, x: Any, reader: Linear, before: Tensor | None = None) -> Activations:
        """The input of the layer `reader`, whose first features are those in `before`."""
        if self._gated:
            gate, value = self.layer(x).chunk(2, dim=1)
            return activate_for(reader, gate, "silu_gate", value, before)
        if reader.takes_fp8:
            return activate_for(reader, self.layer(x), "gelu", before=before)
        return activate_for(reader, self.layer.gelu(x), "none", before=before)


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
