"""Builds a `ForwardBatch`: it packs the rows into one token axis and takes this rank's share of it."""

import contextlib
import itertools
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from calotype.attention import DiffusionPagedAttentionRow, FullAttentionSpans
from calotype.attention.plan import AttentionMetadata, QuerySegment, RowKeys, upload
from calotype.layers.batch import ForwardBatch, Segment, TokenLayout
from calotype.layers.shards import shares
from calotype.layers.transformer import Transformer
from calotype.models.base.family import NativeFamily
from calotype.models.base.state import DiffusionRequestState
from calotype.runner.attention_scope import AttentionScope, LoopScope, StepScope
from calotype.runner.kv_pool import KVPool
from calotype.runner.packed_attention import PackedAttention, StreamRows
from calotype.runner.parallel import Group
from calotype.runner.rows import Row, rows_of


class _Piece(NamedTuple):
    """Tokens `start` to `stop` of a segment. Rows and segments are numbered through the whole forward."""

    row: int
    segment: int
    start: int
    stop: int


class _Packing(NamedTuple):
    """Everything about a forward that does not change from step to step. `pieces` has this rank's, by stream."""

    layout: TokenLayout
    pieces: dict[str, list[_Piece]]
    spans: FullAttentionSpans | None
    stream_rows: dict[str, StreamRows]


class ForwardBatchBuilder:
    """With `one_form`, layouts take no short cuts and differ only in their sizes, as compiled blocks need."""

    def __init__(self, family: NativeFamily, pool: KVPool, group: Group, *, one_form: bool) -> None:
        self._family = family
        self._pool = pool
        self._group = group
        self._one_form = one_form
        self._scope: AttentionScope = StepScope(pool.backend)
        self._recent: deque[tuple[object, _Packing]] = deque(maxlen=4)  # comparing rows is cheaper than hashing them

    def forget(self) -> None:
        """Call when requests come or go: an id may then stand for other tokens."""
        self._recent.clear()

    @contextlib.contextmanager
    def whole_loop(self) -> Iterator[None]:
        """For running all the steps of a batch, with no request coming or going meanwhile."""
        step_scope = self._scope
        try:
            with LoopScope(self._pool.backend) as self._scope:
                yield
        finally:
            self._scope = step_scope
            self.forget()

    def rows(self, states: Sequence[DiffusionRequestState]) -> list[Row]:
        """Those that this rank's guidance group computes."""
        rows: list[Row] = []
        for state in states:
            for sequence in self._pool.own[state.request_id].sequences:
                rows += rows_of(self._family, state, sequence)
        return rows

    def write_contexts(self, states: Sequence[DiffusionRequestState]) -> None:
        """Store the cross-attention K/V that is not in pages yet, in one pass for each cache role."""
        pending: dict[tuple[str, str], dict[DiffusionPagedAttentionRow, Tensor]] = {}
        for state in states:
            for context in self._pool.own[state.request_id].contexts:
                start = state.stored[context.context_id]
                if start < context.num_tokens:
                    expert, features = self._family.context_features(state, context.context_id)
                    row = DiffusionPagedAttentionRow(
                        request_id=state.request_id,
                        context_id=context.context_id,
                        query_len=context.num_tokens - start,
                        seq_len=context.num_tokens,
                        kv_start_pos=start,
                    )
                    pending.setdefault((expert, context.cache_role), {})[row] = features[start:]
        for (expert, role), by_row in pending.items():
            with self._scope(tuple(by_row)) as adapter:
                attention = PackedAttention(adapter, self._group, role=role)
                self._family[expert].write_contexts(torch.cat(list(by_row.values())), attention)

    @contextlib.contextmanager
    def build(self, rows: Sequence[Row], transformer: Transformer) -> Iterator[ForwardBatch]:
        """The batch's attention works until the block ends."""
        segments = [segment for row in rows for segment in row.segments]
        slots, times, vectors = _assign_slots(segments)
        key = (transformer, [(row.attention, row.state.chunk_index) for row in rows], slots)
        packing = next((packing for known, packing in self._recent if known == key), None)
        if packing is None:
            packing = self._pack(rows, segments, slots, transformer)
            self._recent.appendleft((key, packing))

        inputs = {}
        for stream, pieces in packing.pieces.items():
            parts = [_features(segments[piece.segment], piece) for piece in pieces]
            inputs[stream] = parts[0] if len(parts) == 1 else torch.cat(parts)
        on_device = upload(np.array(times, np.float32), self._family.device)
        with self._scope(tuple(row.attention for row in rows)) as adapter:
            layout = packing.layout
            attention = PackedAttention(adapter, self._group, layout.rank_tokens, packing.spans, packing.stream_rows)
            yield ForwardBatch(inputs, on_device, layout, attention, torch.stack(vectors) if vectors else None)

    def _pack(
        self, rows: Sequence[Row], segments: list[Segment], slots: Sequence[int], transformer: Transformer
    ) -> _Packing:
        fresh = _fresh_pieces(rows)
        rank_tokens = shares(sum(piece.stop - piece.start for piece in fresh), self._group.size)
        by_rank = _divide(fresh, rank_tokens)
        own = by_rank[self._group.rank]

        streams = list(dict.fromkeys(segments[piece.segment].stream for piece in fresh))
        if self._one_form:
            streams.sort()
        pieces = {stream: [piece for piece in own if segments[piece.segment].stream == stream] for stream in streams}

        def per_token(per_segment: Sequence[int]) -> Tensor:
            counts = torch.tensor([piece.stop - piece.start for piece in own])
            return torch.tensor([per_segment[piece.segment] for piece in own]).repeat_interleave(counts)

        def send(tensor: Tensor, needed: bool) -> Tensor | None:
            """None for an index that would change nothing."""
            return upload(tensor, self._family.device) if needed or self._one_form else None

        numbers = {stream: number for number, stream in enumerate(streams)}
        token_streams = per_token([numbers.get(segment.stream, 0) for segment in segments])
        token_slots = per_token(slots)
        targets = per_token([segment.target for segment in segments]).nonzero()[:, 0]
        stream_tokens = {stream: (token_streams == index).nonzero()[:, 0] for index, stream in enumerate(streams)}
        positions = torch.cat([segments[piece.segment].positions[piece.start : piece.stop] for piece in own])
        has_slots = max(slots) > 0
        streams_interleave = bool((token_streams.diff() < 0).any())
        merge_order = token_streams.argsort(stable=True).argsort()
        layout = TokenLayout(
            rope=upload(transformer.rope(positions), self._family.device),
            slots=send(token_slots, has_slots),
            stream_slots={stream: send(token_slots[tokens], has_slots) for stream, tokens in stream_tokens.items()},
            stream_tokens={stream: upload(tokens, self._family.device) for stream, tokens in stream_tokens.items()},
            merge_order=send(merge_order, streams_interleave),
            target_tokens=send(targets, len(targets) < len(token_streams)),
            target_slots=send(token_slots[targets], has_slots),
            rank_tokens=rank_tokens,
            rank_targets=[_count(share, [segment.target for segment in segments]) for share in by_rank],
        )
        stream_rows = {}
        for name, layer in transformer.attention_layers.items():
            if layer.stream in streams:
                stream_rows[name] = self._stream_rows(by_rank, [segment.stream == layer.stream for segment in segments])
        return _Packing(layout, pieces, _spans(rows), stream_rows)

    def _stream_rows(self, by_rank: list[list[_Piece]], in_stream: Sequence[bool]) -> StreamRows:
        lengths: Counter[int] = Counter()
        for piece in itertools.chain(*by_rank):
            if in_stream[piece.segment]:
                lengths[piece.row] += piece.stop - piece.start
        starts = itertools.accumulate(lengths.values(), initial=0)
        keys = [RowKeys(start, length, 0, 0, 0, ()) for start, length in zip(starts, lengths.values(), strict=False)]
        whole = [[QuerySegment(0, length, length, causal=False)] for length in lengths.values()]
        metadata = AttentionMetadata.of_rows(keys, whole, self._family.device)
        return StreamRows(metadata, [_count(share, in_stream) for share in by_rank])


def _assign_slots(segments: Sequence[Segment]) -> tuple[list[int], list[tuple[float, ...]], list[Tensor]]:
    """Each segment's modulation slot, and each slot's time and vector. Segments share one if both are the same."""
    known: dict[tuple[tuple[float, ...], int], int] = {}
    slots = []
    vectors = []
    for segment in segments:
        key = (segment.time, id(segment.vector))
        if key not in known:
            known[key] = len(known)
            if segment.vector is not None:
                vectors.append(segment.vector)
        slots.append(known[key])
    return slots, [time for time, _ in known], vectors


def _features(segment: Segment, piece: _Piece) -> Tensor:
    assert segment.features is not None, f"a {segment.stream} segment must be computed but was not encoded"
    if piece.stop - piece.start == segment.features.shape[0]:
        return segment.features
    return segment.features[piece.start : piece.stop]


def _fresh_pieces(rows: Sequence[Row]) -> list[_Piece]:
    """Whatever of each segment is not in pages."""
    pieces = []
    numbers = itertools.count()
    for index, row in enumerate(rows):
        position = row.origin
        for segment, number in zip(row.segments, numbers, strict=False):
            length = len(segment.positions)
            stored = max(0, row.attention.kv_start_pos - position)
            if stored < length:
                pieces.append(_Piece(index, number, stored, length))
            position += length
        if position != row.attention.seq_len:
            raise ValueError(f"the family gives {position} tokens where its planner stated {row.attention.seq_len}")
    return pieces


def _divide(pieces: Sequence[_Piece], rank_tokens: Sequence[int]) -> list[list[_Piece]]:
    """Each rank's share of every piece. Empty shares are kept, so that all ranks see the same streams."""
    by_rank = []
    for first, last in itertools.pairwise(itertools.accumulate(rank_tokens, initial=0)):
        share = []
        offset = 0
        for piece in pieces:
            length = piece.stop - piece.start
            start = piece.start + min(max(first - offset, 0), length)
            stop = piece.start + min(max(last - offset, 0), length)
            share.append(piece._replace(start=start, stop=stop))
            offset += length
        by_rank.append(share)
    return by_rank


def _count(pieces: Sequence[_Piece], counts: Sequence[bool]) -> int:
    """The tokens of those `pieces` whose segment `counts`."""
    return sum(piece.stop - piece.start for piece in pieces if counts[piece.segment])


def _spans(rows: Sequence[Row]) -> FullAttentionSpans | None:
    """None if every query sees its whole row."""
    all_spans = []
    for row in rows:
        spans = []
        position = row.origin
        for span, neighbours in itertools.groupby(row.segments, lambda segment: segment.span):
            length = sum(len(segment.positions) for segment in neighbours)
            if span is not None and length:
                spans.append((position, position + length))
            position += length
        all_spans.append(tuple(spans))
    if all(spans == ((row.origin, row.attention.seq_len),) for row, spans in zip(rows, all_spans, strict=True)):
        return None
    return FullAttentionSpans(tuple(all_spans))
