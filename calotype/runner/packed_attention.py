"""The attention call that a transformer is given. It hides the rows, the pages and sequence parallelism."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from calotype.attention import DiffusionPagedAttentionAdapter, FullAttentionSpans
from calotype.attention.plan import AttentionMetadata
from calotype.kv import SEQUENCE_ROLE
from calotype.layers.shards import shares
from calotype.runner.parallel import Group


class StreamRows(NamedTuple):
    """One stream's tokens, as rows of their own. `rank_tokens` says how many of them each sequence rank holds."""

    metadata: AttentionMetadata
    rank_tokens: list[int]


@dataclass(slots=True)
class PackedAttention:
    """`rank_tokens` says how many of the forward's tokens each rank of `group` holds.

    `stream_rows` has an entry for each layer that attends within one stream.
    """

    adapter: DiffusionPagedAttentionAdapter
    group: Group
    rank_tokens: list[int] = field(default_factory=list)
    spans: FullAttentionSpans | None = None
    stream_rows: Mapping[str, StreamRows] = field(default_factory=dict)
    role: str = SEQUENCE_ROLE

    def __call__(self, layer: str, query: Tensor, key: Tensor | None = None, value: Tensor | None = None) -> Tensor:
        if self.group.size == 1:
            return self._attend(layer, query, key, value)

        # Trade this rank's tokens of all heads for all tokens of its own heads, and afterwards trade back.
        rank_tokens = self.stream_rows[layer].rank_tokens if layer in self.stream_rows else self.rank_tokens
        by_part = [self._by_rank(layer, query, is_query=True)]
        by_part += [self._by_rank(layer, part) for part in (key, value) if part is not None]
        by_rank = list(zip(*by_part, strict=True))
        own_heads = [part.shape[1] for part in by_rank[self.group.rank]]
        traded = self._trade(by_rank, [tokens * sum(own_heads) for tokens in rank_tokens])
        attended = self._attend(layer, *traded.unflatten(0, (-1, sum(own_heads))).split(own_heads, dim=1))

        shapes = [part.shape[:2] for part in by_part[0]]
        lengths = [shape.numel() for shape in shapes]
        returned = self.group.exchange(attended.flatten(0, 1), [n * own_heads[0] for n in rank_tokens], lengths)
        parts = [part.unflatten(0, shape) for part, shape in zip(returned.split(lengths), shapes, strict=True)]
        return torch.cat(parts, dim=1)

    def store(self, layer: str, key: Tensor, value: Tensor) -> None:
        """Contexts are short, so every rank projects all their tokens and keeps its own heads."""
        own = self.group.rank
        self.adapter.store(layer, self._by_rank(layer, key)[own], self._by_rank(layer, value)[own])

    def prepared(self, layer: str) -> AttentionMetadata:
        """What a layer attends over, with its kernels' inputs made. For a rank that holds all tokens."""
        own = self.adapter.layers[layer]
        if layer in self.stream_rows:
            metadata = self.stream_rows[layer].metadata
        else:
            metadata = self.adapter.metadata_of(layer, self.spans)
        if metadata.kernel_inputs is None:
            if metadata.fault:
                raise ValueError(f"{layer}: {metadata.fault}")
            cache = own.bound_cache()
            tokens = sum(row.query_len for row in metadata.rows)
            query = cache.new_empty(tokens, own.num_heads, own.head_size)
            key = None if metadata.cross else query[:, : own.num_kv_heads]
            metadata.kernel_inputs = own.impl.prepare(query, key, cache, metadata)
        return metadata

    def _by_rank(self, layer: str, heads: Tensor, *, is_query: bool = False) -> Sequence[Tensor]:
        """The ranks' shares may differ by one K/V head, with its group of query heads."""
        own = self.adapter.layers[layer]
        group_size = own.num_heads // own.num_kv_heads if is_query else 1
        groups = shares(heads.shape[1] // group_size, self.group.size)
        return heads.split([group_size * count for count in groups], dim=1)

    def _trade(self, by_rank: Sequence[Sequence[Tensor]], receive: list[int]) -> Tensor:
        """Send each rank its parts, side by side. What travels is counted in heads of single tokens."""
        first = by_rank[0][0]
        shapes = [(len(first), sum(part.shape[1] for part in parts)) for parts in by_rank]
        send = [tokens * heads for tokens, heads in shapes]
        outgoing = first.new_empty(sum(send), first.shape[2])
        for parts, shape, place in zip(by_rank, shapes, outgoing.split(send), strict=True):
            torch.cat(list(parts), dim=1, out=place.unflatten(0, shape))
        return self.group.exchange(outgoing, send, receive)

    def _attend(self, layer: str, query: Tensor, key: Tensor | None = None, value: Tensor | None = None) -> Tensor:
        if layer in self.stream_rows:
            own = self.adapter.layers[layer]
            return own.impl.attend(query, key, value, own.bound_cache(), self.stream_rows[layer].metadata)
        return self.adapter.attend(layer, query, key, value, self.spans)
