"""The batch of one forward as a transformer sees it: tokens with positions, whatever rows and ranks they came from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from calotype.attention.fp8_ops import FP8Rows

A = TypeVar("A", Tensor, FP8Rows)


@dataclass(slots=True)
class Segment:
    """A run of one row's tokens that enter the transformer through the same input, or `stream`.

    `features` is [tokens, width], or None if those tokens are already in pages. `positions` is [tokens, axes],
    on the CPU. `time` is whatever conditions the modulation. Neighbours with equal `span` attend to one another
    in both directions, and to all that comes before; `span=None` is causal. A prefix must not end in the span
    with which the step's own segments begin. `target` asks for a prediction. A `vector` of [width] joins `time`
    in the modulation; either all segments have one or none does.
    """

    stream: str
    features: Tensor | None
    positions: Tensor
    time: tuple[float, ...]
    span: int | None = 0
    target: bool = False
    vector: Tensor | None = None


class Attention(Protocol):
    """Tensors are [tokens, heads, head size]. Rows, pages and sequence parallelism are behind these calls."""

    role: str
    """The cache role of the layers that `store` may write."""

    def __call__(self, layer: str, query: Tensor, key: Tensor | None = None, value: Tensor | None = None) -> Tensor:
        """Self-attention or, without a key and value, cross-attention over each row's context."""

    def store(self, layer: str, key: Tensor, value: Tensor) -> None:
        """Write contexts into their pages."""


@dataclass(frozen=True)
class TokenLayout:
    """What stays the same from step to step while the batch does.

    A `slots` tensor gives each token's row in `ForwardBatch.times`, and may be None when there is only one.
    The other index tensors may be None where they would change nothing.
    """

    rope: Tensor
    slots: Tensor | None
    stream_slots: dict[str, Tensor | None]
    stream_tokens: dict[str, Tensor]
    merge_order: Tensor | None
    target_tokens: Tensor | range | None
    target_slots: Tensor | None
    rank_tokens: list[int]
    """How many tokens of the whole forward each sequence rank holds."""
    rank_targets: list[int]


@dataclass(frozen=True)
class ForwardBatch:
    """This rank's share of a forward: the tokens of all rows on one axis, with no padding.

    `inputs` has their features by stream. Tokens with the same time and vector share a modulation slot: `times` is
    float32 [slots, values], and `vectors` is [slots, width].
    """

    inputs: dict[str, Tensor]
    times: Tensor
    layout: TokenLayout
    attention: Attention
    vectors: Tensor | None = None

    @classmethod
    def alone(cls, rope: Tensor) -> "ForwardBatch":
        """For unsharded blocks outside the steps: one row, in one slot, whose tokens all see one another."""
        layout = TokenLayout(rope, None, {}, {}, None, None, None, [len(rope)], [len(rope)])
        return cls({}, rope.new_zeros(1, 1), layout, cast(Attention, _attend_alone))

    def only(self, stream: str, rope: Tensor) -> "ForwardBatch":
        """For a block that is given only the tokens of one stream, whose code is `rope`."""
        return replace(self, layout=replace(self.layout, rope=rope, slots=self.layout.stream_slots[stream]))

    def merge(self, streams: Mapping[str, Tensor]) -> Tensor:
        """Per-stream tensors as one, in the order of the rows, which attention and RoPE expect."""
        parts = [streams[name] for name in self.layout.stream_tokens]
        merged = parts[0] if len(parts) == 1 else torch.cat(parts)
        if self.layout.merge_order is None:
            return merged
        return merged.index_select(0, self.layout.merge_order)

    def split(self, tokens: Tensor) -> dict[str, Tensor]:
        """The inverse of `merge`."""
        streams = self.layout.stream_tokens
        if self.layout.merge_order is None:
            return dict(zip(streams, tokens.split([len(index) for index in streams.values()]), strict=True))
        return {name: tokens.index_select(0, index) for name, index in streams.items()}

    def targets(self, tokens: A) -> A:
        """Only the tokens that need a prediction."""
        targets = self.layout.target_tokens
        if targets is None:
            return tokens
        if isinstance(targets, range):
            return tokens.narrow(0, targets.start, len(targets))
        return tokens.index_select(0, targets)


def attend_within(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Full attention inside each of some equally long rows. Tensors are [rows, tokens, heads, head size]."""
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    is_grouped = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(query, key, value, enable_gqa=is_grouped).transpose(1, 2)


def _attend_alone(layer: str, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return attend_within(query[None], key[None], value[None])[0]
