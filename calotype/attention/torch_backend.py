"""Attention by gathering pages and calling torch's SDPA. It serves CPUs and is the Triton kernel's reference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from calotype.attention.interface import Writes
from calotype.attention.plan import AttentionMetadata, QuerySegment, RowKeys, slots_of, upload

# Neighbouring rows of one shape share a call, padded to the longest prefix, while the padding costs less than
# the call that it saves and the gathered keys stay small.
_MAX_PADDED_PAIRS = 2048
_MAX_SHARED_KEYS = 512


class TorchBackend:
    name = "torch"

    def create_impl(self, softmax_scale: float) -> TorchAttention:
        return TorchAttention(softmax_scale)


class _Call(NamedTuple):
    queries: slice
    num_keys: int
    bias: Tensor | None
    is_causal: bool


class _Run(NamedTuple):
    """Neighbouring rows computed as one SDPA batch. A row's keys are laid out as [zero, stored, padding, fresh]."""

    tokens: slice
    num_rows: int
    num_zero_keys: int
    fresh_start: int
    width: int
    slots: Tensor | None
    calls: tuple[_Call, ...]


class TorchAttention:
    def __init__(self, softmax_scale: float) -> None:
        self._scale = softmax_scale

    def store(self, key: Tensor, value: Tensor, cache: Tensor, writes: Writes) -> None:
        slots = writes.slots
        for fresh, stored in zip((key, value), cache.flatten(0, 1).unbind(1), strict=True):
            stored[slots] = fresh.index_select(0, writes.tokens)

    def prepare(self, query: Tensor, key: Tensor | None, cache: Tensor, metadata: AttentionMetadata) -> list[_Run]:
        return [_plan_run(rows, segments, cache, metadata.cross) for rows, segments in _split_into_runs(metadata)]

    def attend(
        self, query: Tensor, key: Tensor | None, value: Tensor | None, cache: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        if metadata.kernel_inputs is None:
            metadata.kernel_inputs = self.prepare(query, key, cache, metadata)
        grouped = query.shape[1] != cache.shape[3]
        outputs = []
        for run in metadata.kernel_inputs:
            queries = _rows_of(query, run).transpose(1, 2)
            keys, values = _keys_and_values(key, value, cache, run)
            parts = [
                scaled_dot_product_attention(
                    *_inputs_of(call, run, queries, keys, values),
                    attn_mask=call.bias,
                    is_causal=call.is_causal,
                    scale=self._scale,
                    enable_gqa=grouped,
                ).transpose(1, 2)
                for call in run.calls
            ]
            outputs.append(_join(parts, dim=1).flatten(0, 1))
        return _join(outputs, dim=0)


def _join(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _rows_of(packed: Tensor, run: _Run) -> Tensor:
    return packed[run.tokens].view(run.num_rows, -1, *packed.shape[1:])


def _inputs_of(call: _Call, run: _Run, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if len(run.calls) == 1:
        return queries, keys, values
    return queries[:, :, call.queries], keys[:, :, : call.num_keys], values[:, :, : call.num_keys]


def _keys_and_values(key: Tensor | None, value: Tensor | None, cache: Tensor, run: _Run) -> tuple[Tensor, Tensor]:
    """All that the rows of `run` attend over, as [rows, heads, width, head_size]. Each token is copied once at most."""
    if key is not None and value is not None and not run.fresh_start:
        return _rows_of(key, run).transpose(1, 2), _rows_of(value, run).transpose(1, 2)
    buffer = cache.new_empty(run.num_rows, run.width, *cache.shape[2:])
    if run.slots is not None:
        torch.index_select(cache.flatten(0, 1), 0, run.slots, out=buffer.flatten(0, 1)[: run.slots.shape[0]])
    if run.num_zero_keys:
        buffer[:, : run.num_zero_keys] = 0
    if key is not None and value is not None:
        buffer[:, run.fresh_start :, 0] = _rows_of(key, run)
        buffer[:, run.fresh_start :, 1] = _rows_of(value, run)
    keys, values = buffer.permute(2, 0, 3, 1, 4).unbind()
    return keys, values


def _split_into_runs(metadata: AttentionMetadata) -> Iterator[tuple[list[RowKeys], tuple[QuerySegment, ...]]]:
    run = [metadata.rows[0]]
    shape = metadata.segments[0]
    for row, segments in zip(metadata.rows[1:], metadata.segments[1:], strict=True):
        if segments != shape or not _can_join(run, row):
            yield run, shape
            run = []
            shape = segments
        run.append(row)
    yield run, shape


def _can_join(run: Sequence[RowKeys], row: RowKeys) -> bool:
    stored = [row.num_stored, *(other.num_stored for other in run)]
    if row.num_zero_keys != run[0].num_zero_keys or bool(row.num_stored) != bool(run[0].num_stored):
        return False
    if not row.num_stored and not row.num_zero_keys:
        return True  # nothing to gather
    return (max(stored) - min(stored)) * row.query_len <= _MAX_PADDED_PAIRS and (
        len(stored) * (row.num_zero_keys + max(stored) + row.query_len) <= _MAX_SHARED_KEYS
    )


def _plan_run(rows: Sequence[RowKeys], segments: Sequence[QuerySegment], cache: Tensor, cross: bool) -> _Run:
    first = rows[0]
    zeros = rows[0].num_zero_keys
    stored_ends = np.array([zeros + row.num_stored for row in rows])
    fresh_start = int(stored_ends.max())
    width = fresh_start + (0 if cross else first.query_len)
    slots = None
    if first.num_stored:
        table = np.empty((len(rows), width), np.int64)
        for line, row in zip(table, rows, strict=True):
            own = slots_of(row.blocks, row.stored_positions(), cache.shape[1])
            # A mask does not stop a NaN, so padding repeats a token of the same row and never reads a free slot.
            line[:] = own[0]
            line[zeros : zeros + row.num_stored] = own
        slots = upload(table.reshape(-1)[: (len(rows) - 1) * width + fresh_start], cache.device)
    calls = tuple(_plan_call(segment, stored_ends, cache) for segment in segments)
    tokens = slice(first.first_token, first.first_token + len(rows) * first.query_len)
    return _Run(tokens, len(rows), zeros, fresh_start, width, slots, calls)


def _plan_call(segment: QuerySegment, stored_ends: np.ndarray, like: Tensor) -> _Call:
    fresh_start = int(stored_ends.max())
    queries = slice(segment.start, segment.end)
    num_keys = fresh_start + segment.num_fresh_keys
    if segment.causal and fresh_start + segment.start == 0:
        return _Call(queries, num_keys, None, is_causal=True)
    bias = None
    if stored_ends.min() < fresh_start:
        columns = np.arange(num_keys)
        is_padding = (columns >= stored_ends[:, None, None, None]) & (columns < fresh_start)
        bias = upload(np.where(is_padding, -np.inf, 0).astype(np.float32), like.device).to(like.dtype)
    if segment.causal:  # SDPA's own causal mask starts at the first key, not at the segment's
        future = like.new_full((segment.end - segment.start, num_keys), -torch.inf)
        future.triu_(fresh_start + segment.start + 1)
        bias = future if bias is None else bias + future
    return _Call(queries, num_keys, bias, is_causal=False)
