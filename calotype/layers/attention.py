"""What a block declares about its attention, and the layers that lead up to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.attention import ops
from calotype.kv import SEQUENCE_ROLE
from calotype.layers.linear import Activations, Linear, Weight
from calotype.layers.shards import Heads, ShardGroup, shares


@dataclass(frozen=True)
class AttentionLayer:
    """An attention layer of the whole model, before any sharding.

    With a `stream`, the layer takes only that stream's tokens, as `ForwardBatch.split` gives them. Those of one
    row attend to one another and to nothing else. Each K/V head serves `group_size` neighbouring query heads.
    """

    num_heads: int
    head_size: int
    cache_role: str = SEQUENCE_ROLE
    causal: bool = False
    stream: str | None = None
    group_size: int = 1

    @property
    def softmax_scale(self) -> float:
        return self.head_size**-0.5

    @property
    def width(self) -> int:
        return self.num_heads * self.head_size

    @property
    def num_kv_heads(self) -> int:
        return self.num_heads // self.group_size

    @property
    def query_heads(self) -> Heads:
        """The width of the queries, for `Weights` to divide. A group stays with its K/V head."""
        return Heads(self.num_kv_heads, self.group_size * self.head_size)

    @property
    def kv_heads(self) -> Heads:
        return Heads(self.num_kv_heads, self.head_size)

    def share(self, rank: int, ranks: int) -> "AttentionLayer":
        """The layer with only the heads of one of several ranks."""
        return replace(self, num_heads=self.group_size * shares(self.num_kv_heads, ranks)[rank])


class QKVProjection(nn.Module):
    """Projects tokens to queries, keys and values. Each head of the first two is normalised and rotated."""

    def __init__(self, qkv: Linear, query_norm: Weight, key_norm: Weight, eps: float, group_size: int = 1) -> None:
        super().__init__()
        self.qkv = qkv
        self.query_norm = query_norm
        self.key_norm = key_norm
        self.head_size = len(query_norm.value)
        self.eps = eps
        kv_heads = qkv.out_features // self.head_size // (group_size + 2)
        self._heads = [group_size * kv_heads, kv_heads, kv_heads]

    def forward(self, x: Activations, rope: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = self._project(x)
        query = ops.norm_rope(query, self.query_norm.value, rope, self.eps)
        key = ops.norm_rope(key, self.key_norm.value, rope, self.eps)
        return query, key, value

    def empty(self, tokens: int, like: Tensor) -> list[Tensor]:
        """Room for queries, keys and values that several projections `write` together."""
        return [like.new_empty(tokens, heads, self.head_size) for heads in self._heads]

    def write(self, joint: list[Tensor], index: Tensor, x: Activations, rope: Tensor) -> None:
        """As `forward`, into the tokens `index` of `joint`. That saves joining them afterwards."""
        query, key, value = self._project(x)
        ops.norm_rope_into(joint[0], index, query, self.query_norm.value, rope, self.eps)
        ops.norm_rope_into(joint[1], index, key, self.key_norm.value, rope, self.eps)
        joint[2].index_copy_(0, index, value)

    def _project(self, x: Activations) -> Sequence[Tensor]:
        return self.qkv(x).unflatten(1, (-1, self.head_size)).split(self._heads, dim=1)


class AllHeadsNorm(nn.Module):
    """RMS norms over all heads at once, one for each of `gains`. Ranks that divide the heads share one all-reduce."""

    def __init__(self, gains: list[Weight], width: int, group: ShardGroup, eps: float) -> None:
        super().__init__()
        self.gains: Any = nn.ModuleList(gains)
        self._width = width
        self._group = group
        self._eps = eps

    def forward(self, *parts: Tensor) -> list[Tensor]:
        """Each part is [tokens, this rank's share of the width]."""
        pairs = [(part, gain.value) for part, gain in zip(parts, self.gains, strict=True)]
        if self._group.size == 1:
            return [F.rms_norm(part, gain.shape, gain, self._eps) for part, gain in pairs]
        norms = torch.stack([torch.linalg.vector_norm(part, dim=1, dtype=torch.float32) for part in parts])
        scales = (self._group.all_reduce(norms.square()) / self._width + self._eps).rsqrt()
        return [(part * scales[index, :, None]).mul_(gain).to(part.dtype) for index, (part, gain) in enumerate(pairs)]
