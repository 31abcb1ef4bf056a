"""One launch of attention in terms that every backend understands: where keys lie and which queries see them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from calotype.attention.rows import DiffusionPagedAttentionRow, FullAttentionSpans, Spans

_LEAST_REPLAYED_PAGES = 16
_MOST_RANGES_ON_DEVICE = 4


class RowKeys(NamedTuple):
    """Where a row's queries and keys are. Every query of the row sees all its stored and zero keys.

    The `num_stored` keys in pages are the positions before `fresh_position` and then, if there are more,
    those after the fresh tokens.
    """

    first_token: int
    query_len: int
    fresh_position: int
    num_stored: int
    num_zero_keys: int
    blocks: tuple[int, ...]

    def stored_positions(self) -> np.ndarray:
        positions = np.arange(self.num_stored)
        positions[self.fresh_position :] += self.query_len
        return positions


class QuerySegment(NamedTuple):
    """Queries `start` to `end` of a row, counted from its first fresh token.

    They see the row's first `num_fresh_keys` fresh keys; causal ones only up to their own.
    """

    start: int
    end: int
    num_fresh_keys: int
    causal: bool


@dataclass(eq=False)
class AttentionMetadata:
    """What the layers of one cache group attend over. It lasts as long as its prepared batch.

    `query_start_loc` and `seq_lens` are as in the prepared batch, and say for the device what `rows` says for the host.
    `fault` says why these rows cannot serve these layers. It is raised only if such a layer runs.
    `kernel_inputs` belongs to the backend, which fills it on first use.
    """

    rows: tuple[RowKeys, ...]
    segments: tuple[tuple[QuerySegment, ...], ...]
    block_table: Tensor
    query_start_loc: Tensor
    seq_lens: Tensor
    cross: bool = False
    fault: str | None = None
    kernel_inputs: Any = field(default=None, repr=False)

    @classmethod
    def of_rows(
        cls, rows: Sequence[RowKeys], segments: Sequence[Sequence[QuerySegment]], device: torch.device
    ) -> AttentionMetadata:
        """For keys that are not a prepared batch's own, such as a context's."""
        starts = [row.first_token for row in rows] + [rows[-1].first_token + rows[-1].query_len]
        return cls(
            tuple(rows),
            tuple(map(tuple, segments)),
            block_table=upload_table([row.blocks for row in rows], device),
            query_start_loc=upload_int32(starts, device),
            seq_lens=upload_int32([row.num_stored + row.query_len for row in rows], device),
        )

    def for_replay(self) -> AttentionMetadata:
        """Only what the kernels read once they are prepared, in shapes that do not tell one prompt from another."""
        pages = self.block_table.shape[1]
        padded = max(_LEAST_REPLAYED_PAGES, 1 << (pages - 1).bit_length())
        return replace(self, rows=(), segments=(), block_table=F.pad(self.block_table, (0, padded - pages)))


@dataclass(frozen=True)
class PagedPiecewisePlan:
    """Each row's queries, cut into causal and full segments by `spans`."""

    spans: FullAttentionSpans
    segments: tuple[tuple[QuerySegment, ...], ...]


def plan_piecewise(rows: Sequence[DiffusionPagedAttentionRow], spans: FullAttentionSpans) -> PagedPiecewisePlan:
    if len(spans.full_attn_spans) != len(rows):
        raise ValueError(f"full_attn_spans describes {len(spans.full_attn_spans)} rows, but the batch has {len(rows)}")
    return PagedPiecewisePlan(spans, tuple(map(_cut, rows, spans.full_attn_spans)))


def _cut(row: DiffusionPagedAttentionRow, spans: Spans) -> tuple[QuerySegment, ...]:
    if row.fresh_end != row.seq_len:
        raise ValueError(f"piecewise attention needs the fresh tokens to end at seq_len, unlike {row}")
    if spans and spans[-1][1] > row.seq_len:
        raise ValueError(f"the span {spans[-1]} reaches beyond seq_len {row.seq_len}")
    segments = []
    done = 0
    for span_start, span_end in spans:
        start = max(span_start - row.kv_start_pos, 0)
        end = span_end - row.kv_start_pos
        if end <= 0:
            continue
        if start > done:
            segments.append(QuerySegment(done, start, start, causal=True))
        segments.append(QuerySegment(start, end, end, causal=False))
        done = end
    if done < row.query_len:
        segments.append(QuerySegment(done, row.query_len, row.query_len, causal=True))
    return tuple(segments)


def slots_of(blocks: Sequence[int], positions: np.ndarray, block_size: int) -> np.ndarray:
    """The index of each position among all the pool's tokens."""
    return np.asarray(blocks, np.int64)[positions // block_size] * block_size + positions % block_size


def upload_table(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Each row's pages, padded to the longest."""
    table = np.zeros((len(rows), max(1, *map(len, rows))), np.int32)
    for index, blocks in enumerate(rows):
        table[index, : len(blocks)] = blocks
    return upload(table, device)


def joined_ranges(ranges: Sequence[range], device: torch.device) -> Tensor:
    """As int64. A few may be long, and are made on the device. Many take less time as one upload."""
    if 0 < len(ranges) <= _MOST_RANGES_ON_DEVICE:
        return torch.cat([torch.arange(own.start, own.stop, device=device) for own in ranges])
    return upload(np.concatenate([np.arange(own.start, own.stop) for own in (*ranges, range(0))]), device)


def upload_int32(values: Sequence[int], device: torch.device) -> Tensor:
    return upload(np.array(values, np.int32), device)


def upload(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """`array` on `device`. Copying from pinned memory lets the host run on while the device is still busy."""
    tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
    if tensor.device.type == device.type:
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)
