"""Turning a forward's rows into the tensors and metadata that all its layers share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from calotype.attention.interface import Writes
from calotype.attention.layer import DiffusionPagedAttentionLayerAdapter
from calotype.attention.plan import (
    AttentionMetadata,
    QuerySegment,
    RowKeys,
    joined_ranges,
    slots_of,
    upload,
    upload_int32,
    upload_table,
)
from calotype.attention.rows import DiffusionPagedAttentionRow, DiffusionPagedAttentionRowBinding
from calotype.kv import SEQUENCE_ROLE, pages_for


@dataclass(frozen=True, eq=False)
class PreparedDiffusionPagedAttentionBatch:
    """The rows of one forward, in the caller's order, with what every layer needs to store and attend.

    `writes_by_layer` is the part of each slot mapping that is not -1, or None if there is no such part.
    """

    rows: tuple[DiffusionPagedAttentionRow, ...]
    num_tokens: int
    row_indices: Tensor
    seq_lens: Tensor
    query_start_loc: Tensor
    positions: Tensor
    block_tables: tuple[Tensor, ...]
    slot_mappings: Tensor
    slot_mappings_by_layer: dict[str, Tensor]
    attn_metadata: dict[str, AttentionMetadata]
    writes_by_layer: dict[str, Writes | None]


@dataclass
class BatchBuilder:
    """Rows with their own bindings and those of the contexts that they read."""

    rows: tuple[DiffusionPagedAttentionRow, ...]
    bindings: Sequence[DiffusionPagedAttentionRowBinding]
    contexts: Sequence[Sequence[DiffusionPagedAttentionRowBinding]]
    block_size: int
    device: torch.device

    def __post_init__(self) -> None:
        self._starts = [0, *accumulate(row.query_len for row in self.rows)]
        self._query_start_loc = upload_int32(self._starts, self.device)
        self._seq_lens = upload_int32([row.seq_len for row in self.rows], self.device)

    def build(
        self, layers: Mapping[str, DiffusionPagedAttentionLayerAdapter], groups: Sequence[Sequence[str]]
    ) -> PreparedDiffusionPagedAttentionBatch:
        self._check_reads()
        slot_mappings, written = self._slot_mappings(len(groups))
        tables = []
        slots_by_layer: dict[str, Tensor] = {}
        writes_by_layer: dict[str, Writes | None] = {}
        metadata: dict[str, AttentionMetadata] = {}
        for group, names in enumerate(groups):
            tables.append(upload_table([binding.block_ids[group] for binding in self.bindings], self.device))
            slots_by_layer |= dict.fromkeys(names, slot_mappings[group])
            writes = None
            if written[group]:
                writes = Writes(joined_ranges(written[group], self.device), slot_mappings[group])
            writes_by_layer |= dict.fromkeys(names, writes)
            if any(self.contexts) and layers[names[0]].spec.cache_role != SEQUENCE_ROLE:
                metadata |= dict.fromkeys(names, self._cross_attention(group))
                continue
            kinds = {layers[name].causal for name in names}
            by_causality = {causal: self._self_attention(group, tables[group], causal) for causal in kinds}
            metadata |= {name: by_causality[layers[name].causal] for name in names}
        return PreparedDiffusionPagedAttentionBatch(
            rows=self.rows,
            num_tokens=self._starts[-1],
            row_indices=upload_int32([binding.row_index for binding in self.bindings], self.device),
            seq_lens=self._seq_lens,
            query_start_loc=self._query_start_loc,
            positions=joined_ranges([range(row.kv_start_pos, row.fresh_end) for row in self.rows], self.device),
            block_tables=tuple(tables),
            slot_mappings=slot_mappings,
            slot_mappings_by_layer=slots_by_layer,
            attn_metadata=metadata,
            writes_by_layer=writes_by_layer,
        )

    def _check_reads(self) -> None:
        for row, binding in zip(self.rows, self.bindings, strict=True):
            if _read_end(row) > binding.max_seq_len:
                raise ValueError(
                    f"row {row.identity} would read pages up to position {_read_end(row)}, "
                    f"beyond its allocation of {binding.max_seq_len} tokens"
                )

    def _slot_mappings(self, num_groups: int) -> tuple[Tensor, list[list[range]]]:
        """With the tokens that each group writes."""
        shape = (num_groups, self._starts[-1])
        written: list[list[range]] = [[] for _ in range(num_groups)]
        runs = []
        for row, binding, first in zip(self.rows, self.bindings, self._starts, strict=False):
            end = min(row.fresh_end, binding.max_seq_len)
            if not row.store or end <= row.kv_start_pos:
                continue
            for group, blocks in enumerate(binding.block_ids):
                if blocks:
                    written[group].append(range(first, first + end - row.kv_start_pos))
                    runs.append((group, first, slots_of(blocks, np.arange(row.kv_start_pos, end), self.block_size)))
        if not runs:
            return torch.full(shape, -1, device=self.device), written
        self._check_writes(np.concatenate([slots for _, _, slots in runs]))
        mappings = np.full(shape, -1, np.int64)
        for group, first, slots in runs:
            mappings[group, first : first + len(slots)] = slots
        return upload(mappings, self.device), written

    def _check_writes(self, slots: np.ndarray) -> None:
        ordered = np.sort(slots)
        repeats = ordered[1:][ordered[1:] == ordered[:-1]]
        if repeats.size:
            page, offset = divmod(int(repeats[0]), self.block_size)
            raise ValueError(f"two rows write the same slot: token {offset} of page {page}")

    def _self_attention(self, group: int, table: Tensor, causal: bool) -> AttentionMetadata:
        keys = []
        fault = None
        for row, binding, first in zip(self.rows, self.bindings, self._starts, strict=False):
            blocks = binding.block_ids[group]
            num_stored = row.seq_len - row.query_len
            keys.append(RowKeys(first, row.query_len, row.kv_start_pos, num_stored, row.num_zero_keys, blocks))
            if causal and row.fresh_end != row.seq_len:
                fault = f"causal and piecewise attention need the fresh tokens to end at seq_len, unlike {row}"
            elif pages_for(_read_end(row), self.block_size) > len(blocks):
                fault = f"row {row.identity} has too few pages in this layer's cache group"
        segments = tuple((QuerySegment(0, row.query_len, row.query_len, causal),) for row in self.rows)
        return AttentionMetadata(tuple(keys), segments, table, self._query_start_loc, self._seq_lens, fault=fault)

    def _cross_attention(self, group: int) -> AttentionMetadata:
        """Each row reads the one of its contexts that has pages in this group."""
        keys = []
        fault = None
        for row, contexts, first in zip(self.rows, self.contexts, self._starts, strict=False):
            own = [context for context in contexts if context.block_ids[group]]
            if len(own) == 1:
                length = own[0].max_seq_len
                keys.append(RowKeys(first, row.query_len, length, length, 0, own[0].block_ids[group]))
            else:
                keys.append(RowKeys(first, row.query_len, 0, 0, 0, ()))
                fault = f"row {row.identity} reads no context of this layer's cache group, or several"
        segments = [[QuerySegment(0, row.query_len, 0, causal=False)] for row in self.rows]
        return replace(AttentionMetadata.of_rows(keys, segments, self.device), cross=True, fault=fault)


def _read_end(row: DiffusionPagedAttentionRow) -> int:
    """One past the last position that `row` reads from pages."""
    return row.kv_start_pos if row.fresh_end == row.seq_len else row.seq_len
