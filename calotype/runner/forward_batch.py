"""Builds a `ForwardBatch`: it packs the rows into one token axis and takes this rank's share of it."""

import contextlib
import itertools
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from calotype.attention import DiffusionPagedAttentionRow, FullAttentionSpans
from calotype.attention.plan import AttentionMetadata, QuerySegment, RowKeys, upload
from calotype.layers.batch import ForwardBatch, Segment, TokenLayout
from calotype.layers.shards import shares
from calotype.layers.transformer import Transformer, position_table
from calotype.models.base.family import NativeFamily
from calotype.models.base.state import DiffusionRequestState
from calotype.runner.attention_scope import AttentionScope, LoopScope, StepScope
from calotype.runner.kv_pool import KVPool
from calotype.runner.packed_attention import PackedAttention, StreamRows
from calotype.runner.parallel import Group
from calotype.runner.pieces import Piece, TokenIndices, count_tokens, divide, fresh_pieces
from calotype.runner.rows import Row, rows_of


class _Packing(NamedTuple):
    """Everything about a forward that does not change from step to step. `pieces` has this rank's, by stream."""

    layout: TokenLayout
    pieces: dict[str, list[Piece]]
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
            inputs[stream] = _joined([_features(segments[piece.segment], piece) for piece in pieces])
        on_device = upload(np.array(times, np.float32), self._family.device)
        with self._scope(tuple(row.attention for row in rows)) as adapter:
            layout = packing.layout
            attention = PackedAttention(adapter, self._group, layout.rank_tokens, packing.spans, packing.stream_rows)
            yield ForwardBatch(inputs, on_device, layout, attention, torch.stack(vectors) if vectors else None)

    def _pack(
        self, rows: Sequence[Row], segments: list[Segment], slots: Sequence[int], transformer: Transformer
    ) -> _Packing:
        fresh = fresh_pieces(rows)
        rank_tokens = shares(sum(piece.length for piece in fresh), self._group.size)
        by_rank = divide(fresh, rank_tokens)
        own = by_rank[self._group.rank]

        streams = list(dict.fromkeys(segments[piece.segment].stream for piece in fresh))
        if self._one_form:
            streams.sort()
        pieces = {stream: [piece for piece in own if segments[piece.segment].stream == stream] for stream in streams}
        targets = [piece for piece in own if segments[piece.segment].target]
        indices = TokenIndices(own, slots, self._family.device, one_form=self._one_form)

        tables = []
        for piece in own:
            table = self._position_table(rows[piece.row].state, segments[piece.segment].positions, transformer)
            tables.append(table[piece.start : piece.stop])
        layout = TokenLayout(
            rope=_joined(tables),
            slots=indices.slots(own),
            stream_slots={stream: indices.slots(pieces[stream]) for stream in streams},
            stream_tokens={stream: indices.tokens(pieces[stream]) for stream in streams},
            merge_order=indices.merge_order([piece for stream in streams for piece in pieces[stream]]),
            target_tokens=indices.selection(targets),
            target_slots=indices.slots(targets),
            rank_tokens=rank_tokens,
            rank_targets=[count_tokens(share, [segment.target for segment in segments]) for share in by_rank],
        )
        layers = transformer.attention_layers
        by_stream = {}
        for stream in {layer.stream for layer in layers.values()}.intersection(streams):
            by_stream[stream] = self._stream_rows(by_rank, [segment.stream == stream for segment in segments])
        stream_rows = {name: by_stream[layer.stream] for name, layer in layers.items() if layer.stream in by_stream}
        return _Packing(layout, pieces, _spans(rows), stream_rows)

    def _position_table(self, state: DiffusionRequestState, positions: Tensor, transformer: Transformer) -> Tensor:
        tables = state.position_tables.setdefault(transformer, WeakIdKeyDictionary())
        if positions not in tables:
            tables[positions] = position_table(transformer, positions, self._family.device)
        return tables[positions]

    def _stream_rows(self, by_rank: list[list[Piece]], in_stream: Sequence[bool]) -> StreamRows:
        lengths: Counter[int] = Counter()
        for piece in itertools.chain(*by_rank):
            if in_stream[piece.segment]:
                lengths[piece.row] += piece.length
        starts = itertools.accumulate(lengths.values(), initial=0)
        keys = [RowKeys(start, length, 0, 0, 0, ()) for start, length in zip(starts, lengths.values(), strict=False)]
        whole = [[QuerySegment(0, length, length, causal=False)] for length in lengths.values()]
        metadata = AttentionMetadata.of_rows(keys, whole, self._family.device)
        return StreamRows(metadata, [count_tokens(share, in_stream) for share in by_rank])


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


def _features(segment: Segment, piece: Piece) -> Tensor:
    assert segment.features is not None, f"a {segment.stream} segment must be computed but was not encoded"
    if piece.length == segment.features.shape[0]:
        return segment.features
    return segment.features[piece.start : piece.stop]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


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
