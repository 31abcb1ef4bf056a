"""Packs rows into one token axis, takes this rank's share of it, and hides both behind the attention call."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from calotype.attention import DiffusionPagedAttentionAdapter, DiffusionPagedAttentionRow, FullAttentionSpans
from calotype.attention.plan import upload
from calotype.models.batch import PackedBatch, Segment, TokenLayout
from calotype.models.layers import Transformer
from calotype.models.state import DiffusionRequestState
from calotype.runner.parallel import Group, shares


@dataclass(slots=True)
class Row:
    """One branch of one output in a forward. Its `segments` start at position `origin`, at or before its tokens."""

    state: DiffusionRequestState
    branch: int
    output: int
    attention: DiffusionPagedAttentionRow
    segments: list[Segment]
    origin: int
    writes_pages: bool
    target_len: int = field(init=False)

    def __post_init__(self) -> None:
        self.target_len = sum([segment.positions.shape[0] for segment in self.segments if segment.target])


class PackedAttention:
    """Under sequence parallelism, trades this rank's tokens of all heads for all tokens of its heads, and back."""

    def __init__(
        self,
        adapter: DiffusionPagedAttentionAdapter,
        spans: FullAttentionSpans | None,
        group: Group,
        lengths: list[int],
    ) -> None:
        self._adapter, self._spans, self._group, self._lengths = adapter, spans, group, lengths

    def __call__(self, layer: str, query: Tensor, key: Tensor | None = None, value: Tensor | None = None) -> Tensor:
        spans = None if key is None else self._spans
        ranks = self._group.size
        if ranks == 1:
            return self._adapter.attend(layer, query, key, value, spans)
        tokens, heads, _ = query.shape
        parts = [query] if key is None or value is None else [query, key, value]
        by_rank = torch.stack([part.unflatten(1, (ranks, heads // ranks)).transpose(0, 1) for part in parts], dim=2)
        query, *fresh = self._group.exchange(by_rank.flatten(0, 1), [tokens] * ranks, self._lengths).unbind(1)
        key, value = fresh or (None, None)
        attended = self._adapter.attend(layer, query, key, value, spans)
        returned = self._group.exchange(attended, self._lengths, [tokens] * ranks)
        return returned.unflatten(0, (ranks, tokens)).transpose(0, 1).flatten(1, 2)

    def store(self, layer: str, key: Tensor, value: Tensor) -> None:
        """Contexts are short, so every rank projects all their tokens and keeps its own heads."""
        ranks, rank = self._group.size, self._group.rank
        self._adapter.store(layer, key.chunk(ranks, dim=1)[rank], value.chunk(ranks, dim=1)[rank])


@dataclass(frozen=True)
class Packing:
    """Everything about a forward that does not change from step to step.

    `pieces` lists by stream this rank's (segment number, start, stop). The lengths are by sequence rank.
    """

    layout: TokenLayout
    spans: FullAttentionSpans | None
    pieces: dict[str, list[tuple[int, int, int]]]
    lengths: list[int]
    target_lengths: list[int]


class Packer:
    """With `one_form`, layouts take no short cuts and differ only in their sizes, as compiled blocks need."""

    def __init__(self, group: Group, device: torch.device, *, one_form: bool) -> None:
        self._group, self._device, self._one_form = group, device, one_form
        self._recent: deque[tuple[object, Packing]] = deque(maxlen=4)  # comparing rows is cheaper than hashing them

    def forget(self) -> None:
        """Call when rows are installed or removed: an id may then stand for other tokens."""
        self._recent.clear()

    def pack(
        self, rows: Sequence[Row], transformer: Transformer, adapter: DiffusionPagedAttentionAdapter
    ) -> tuple[PackedBatch, Packing]:
        segments = [segment for row in rows for segment in row.segments]
        slot_of: dict[tuple[float, ...], int] = {}
        slots = [slot_of.setdefault(segment.time, len(slot_of)) for segment in segments]
        key = ([(row.attention, row.state.chunk_index) for row in rows], slots)
        if (packing := next((known for other, known in self._recent if other == key), None)) is None:
            packing = self._lay_out(rows, segments, slots, transformer)
            self._recent.appendleft((key, packing))
        inputs = {}
        for stream, pieces in packing.pieces.items():
            parts = [_features(segments[number], start, stop) for number, start, stop in pieces]
            inputs[stream] = parts[0] if len(parts) == 1 else torch.cat(parts)
        times = upload(np.array(list(slot_of), np.float32), self._device)
        attention = PackedAttention(adapter, packing.spans, self._group, packing.lengths)
        return PackedBatch(inputs, times, packing.layout, attention), packing

    def _lay_out(
        self, rows: Sequence[Row], segments: list[Segment], slots: Sequence[int], transformer: Transformer
    ) -> Packing:
        fresh = _fresh_pieces(rows)
        counts = torch.tensor([stop - start for _, start, stop in fresh])
        lengths = shares(int(counts.sum()), self._group.size)
        first = sum(lengths[: self._group.rank])
        mine = slice(first, first + lengths[self._group.rank])

        pieces: dict[str, list[tuple[int, int, int]]] = {}
        offset = 0
        for number, start, stop in fresh:
            low, high = (min(max(edge - offset, 0), stop - start) for edge in (mine.start, mine.stop))
            pieces.setdefault(segments[number].stream, []).append((number, start + low, start + high))
            offset += stop - start
        if self._one_form:
            pieces = dict(sorted(pieces.items()))

        def per_token(values: Sequence[int]) -> Tensor:
            return torch.tensor(values).repeat_interleave(counts)

        def send(tensor: Tensor) -> Tensor:
            return upload(tensor, self._device)

        streams = per_token([list(pieces).index(segments[number].stream) for number, _, _ in fresh])[mine]
        token_slots = per_token([slots[number] for number, _, _ in fresh])[mine]
        is_target = per_token([segments[number].target for number, _, _ in fresh])
        stream_tokens = {name: (streams == index).nonzero()[:, 0] for index, name in enumerate(pieces)}
        order = torch.cat(list(stream_tokens.values())).argsort()
        targets = is_target[mine].nonzero()[:, 0]
        positions = torch.cat([segments[number].positions[start:stop] for number, start, stop in fresh])[mine]
        brief = not self._one_form
        uniform = brief and max(slots) == 0
        layout = TokenLayout(
            rope=send(transformer.rope(positions)),
            slots=None if uniform else send(token_slots),
            stream_slots={name: None if uniform else send(token_slots[own]) for name, own in stream_tokens.items()},
            stream_tokens={name: send(own) for name, own in stream_tokens.items()},
            merge_order=None if brief and bool((streams.diff() >= 0).all()) else send(order),
            target_tokens=None if brief and len(targets) == len(streams) else send(targets),
            target_slots=None if uniform else send(token_slots[targets]),
        )
        target_lengths = [int(part.sum()) for part in is_target.split(lengths)]
        return Packing(layout, _spans(rows), pieces, lengths, target_lengths)


def _features(segment: Segment, start: int, stop: int) -> Tensor:
    assert segment.features is not None, f"a {segment.stream} segment must be computed but was not encoded"
    return segment.features if stop - start == segment.features.shape[0] else segment.features[start:stop]


def _fresh_pieces(rows: Sequence[Row]) -> list[tuple[int, int, int]]:
    """(segment number, start, stop) of every stretch that the forward computes."""
    pieces = []
    numbers = itertools.count()
    for row in rows:
        position = row.origin
        for segment in row.segments:
            number, length = next(numbers), len(segment.positions)
            if (skipped := max(0, row.attention.kv_start_pos - position)) < length:
                pieces.append((number, skipped, length))
            position += length
        if position != row.attention.seq_len:
            raise AssertionError(f"the worker has {position} tokens where the plan has {row.attention.seq_len}")
    return pieces


def _spans(rows: Sequence[Row]) -> FullAttentionSpans | None:
    """None if every query sees its whole row."""
    all_spans = []
    for row in rows:
        spans, position = [], row.origin
        for span, run in itertools.groupby(row.segments, lambda segment: segment.span):
            length = sum(len(segment.positions) for segment in run)
            if span is not None and length:
                spans.append((position, position + length))
            position += length
        all_spans.append(tuple(spans))
    plain = all(spans == ((row.origin, row.attention.seq_len),) for row, spans in zip(rows, all_spans, strict=True))
    return None if plain else FullAttentionSpans(tuple(all_spans))
