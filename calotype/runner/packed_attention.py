"""The attention call that a transformer is given. It hides the rows, the pages and sequence parallelism."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from calotype.attention import DiffusionPagedAttentionAdapter, FullAttentionSpans
from calotype.attention.plan import AttentionMetadata
from calotype.kv import SEQUENCE_ROLE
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
        ranks = self.group.size
        if ranks == 1:
            return self._attend(layer, query, key, value)

        # Trade this rank's tokens of all heads for all tokens of its own heads, and afterwards trade back.
        held = [len(query)] * ranks
        rank_tokens = self.stream_rows[layer].rank_tokens if layer in self.stream_rows else self.rank_tokens
        parts = [part.unflatten(1, (ranks, -1)).transpose(0, 1) for part in (query, key, value) if part is not None]
        traded = self.group.exchange(torch.stack(parts, dim=2).flatten(0, 1), held, rank_tokens)
        returned = self.group.exchange(self._attend(layer, *traded.unbind(1)), rank_tokens, held)
        return returned.unflatten(0, (ranks, len(query))).transpose(0, 1).flatten(1, 2)

    def store(self, layer: str, key: Tensor, value: Tensor) -> None:
        """Contexts are short, so every rank projects all their tokens and keeps its own heads."""
        own_key = key.chunk(self.group.size, dim=1)[self.group.rank]
        own_value = value.chunk(self.group.size, dim=1)[self.group.rank]
        self.adapter.store(layer, own_key, own_value)

    def _attend(self, layer: str, query: Tensor, key: Tensor | None = None, value: Tensor | None = None) -> Tensor:
        if layer in self.stream_rows:
            own = self.adapter.layers[layer]
            return own.impl.attend(query, key, value, own.bound_cache(), self.stream_rows[layer].metadata)
        return self.adapter.attend(layer, query, key, value, self.spans)
