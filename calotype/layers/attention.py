"""What a block declares about its attention, and the layers that lead up to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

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
        self._kv_heads = qkv.out_features // self.head_size // (group_size + 2)
        self._query_heads = group_size * self._kv_heads

    def forward(self, x: Activations, rope: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        heads = self._project(x)
        query, key = ops.norm_rope_qk(heads[:, : -self._kv_heads], self._query_heads, self._weights(), rope, self.eps)
        return query, key, heads[:, -self._kv_heads :]

    def empty(self, tokens: int) -> Tensor:
        """Room for the queries, keys and values that several projections `write` together."""
        heads = self._query_heads + 2 * self._kv_heads
        return self.query_norm.value.new_empty(tokens, heads, self.head_size, dtype=self.qkv.dtype)

    def write(self, joint: Tensor, index: Tensor, x: Activations, rope: Tensor) -> None:
        """As `forward`, into the tokens `index` of `joint`. That saves joining them afterwards."""
        ops.norm_rope_qkv_into(joint, index, self._project(x), self._query_heads, self._weights(), rope, self.eps)

    def split(self, joint: Tensor) -> Sequence[Tensor]:
        return joint.split([self._query_heads, self._kv_heads, self._kv_heads], dim=1)

    def _project(self, x: Activations) -> Tensor:
        return self.qkv(x).unflatten(1, (-1, self.head_size))

    def _weights(self) -> tuple[Tensor, Tensor]:
        return self.query_norm.value, self.key_norm.value


class AllHeadsNorm(nn.Module):
    """RMS norms over all heads at once, one for each of one or two `gains`, and then the rotation of each head.

    Ranks that divide the heads share one all-reduce.
    """

    def __init__(self, gains: list[Weight], attention: AttentionLayer, group: ShardGroup, eps: float) -> None:
        super().__init__()
        self.gains: Any = nn.ModuleList(gains)
        self._width = attention.width
        self._head_size = attention.head_size
        self._group = group
        self._eps = eps

    def forward(self, x: Tensor, rope: Tensor | None = None) -> list[Tensor]:
        """`x` has this rank's share of each part, side by side. Each result is [tokens, heads, head size]."""
        gains = [gain.value for gain in self.gains]
        parts = x.unflatten(1, (len(gains), -1))
        normed: Sequence[Tensor]
        if self._group.size > 1:
            normed = ops.norm_rope(self._norm_over_ranks(parts, gains), None, rope, 0.0).unbind(1)
        elif len(gains) == 2:
            normed = ops.norm_rope_qk(parts, 1, gains, rope, self._eps)
        else:
            normed = [ops.norm_rope(parts, gains[0], rope, self._eps)]
        return [part.flatten(1).unflatten(1, (-1, self._head_size)) for part in normed]

    def _norm_over_ranks(self, parts: Tensor, gains: list[Tensor]) -> Tensor:
        squares = torch.linalg.vector_norm(parts, dim=2, keepdim=True, dtype=torch.float32).square()
        scales = (self._group.all_reduce(squares) / self._width + self._eps).rsqrt()
        return (parts * scales).mul_(torch.stack(gains)).to(parts.dtype)
