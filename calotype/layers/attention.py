"""What a block declares about its attention, and the layers that lead up to it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.attention import ops
from calotype.kv import SEQUENCE_ROLE
from calotype.layers.linear import Activations, Linear, ShardGroup, Weight


@dataclass(frozen=True)
class AttentionLayer:
    """An attention layer of the whole model, before any sharding.

    With a `stream`, the layer takes only that stream's tokens, as `ForwardBatch.split` gives them. Those of one
    row attend to one another and to nothing else.
    """

    num_heads: int
    head_size: int
    cache_role: str = SEQUENCE_ROLE
    causal: bool = False
    stream: str | None = None

    @property
    def softmax_scale(self) -> float:
        return self.head_size**-0.5

    @property
    def width(self) -> int:
        return self.num_heads * self.head_size


class QKVProjection(nn.Module):
    """Projects tokens to queries, keys and values. Each head of the first two is normalised and rotated."""

    def __init__(self, qkv: Linear, query_norm: Weight, key_norm: Weight, eps: float) -> None:
        super().__init__()
        self.qkv = qkv
        self.query_norm = query_norm
        self.key_norm = key_norm
        self.head_size = len(query_norm.value)
        self.eps = eps

    def forward(self, x: Activations, rope: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = self.qkv(x).unflatten(1, (3, -1, self.head_size)).unbind(1)
        query = ops.norm_rope(query, self.query_norm.value, rope, self.eps)
        key = ops.norm_rope(key, self.key_norm.value, rope, self.eps)
        return query, key, value


class AllHeadsNorm(nn.Module):
    """RMS norms over all heads at once, one for each of `gains`. Ranks that divide the heads share one all-reduce."""

    def __init__(self, gains: list[Weight], group: ShardGroup, eps: float) -> None:
        super().__init__()
        self.gains: Any = nn.ModuleList(gains)
        self._group = group
        self._eps = eps

    def forward(self, *parts: Tensor) -> list[Tensor]:
        """Each part is [tokens, this rank's share of the width]."""
        pairs = [(part, gain.value) for part, gain in zip(parts, self.gains, strict=True)]
        if self._group.size == 1:
            return [F.rms_norm(part, gain.shape, gain, self._eps) for part, gain in pairs]
        width = parts[0].shape[1] * self._group.size
        norms = torch.stack([torch.linalg.vector_norm(part, dim=1, dtype=torch.float32) for part in parts])
        scales = (self._group.all_reduce(norms.square()) / width + self._eps).rsqrt()
        return [(part * scales[index, :, None]).mul_(gain).to(part.dtype) for index, (part, gain) in enumerate(pairs)]
