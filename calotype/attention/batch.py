"""Turning a forward's rows into the tensors and metadata that all its layers share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from calotype.attention.interface import Writes
from calotype.attention.layer import DiffusionPagedAttentionLayerAdapter
from calotype.attention.plan import AttentionMetadata, RowKeys, Segment, slots_of, upload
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
    contexts: Sequence[DiffusionPagedAttentionRowBinding | None]
    block_size: int
    device: torch.device

    def __post_init__(self) -> None:
        self._starts = [0, *accumulate(row.query_len for row in self.rows)]

    def build(
        self, layers: Mapping[str, DiffusionPagedAttentionLayerAdapter], groups: Sequence[Sequence[str]]
    ) -> PreparedDiffusionPagedAttentionBatch:
        self._check_reads()
        host_slots = self._slot_mappings(len(groups))
        slot_mappings = upload(host_slots, self.device)
        tables = []
        slots_by_layer: dict[str, Tensor] = {}
        writes_by_layer: dict[str, Writes | None] = {}
        metadata: dict[str, AttentionMetadata] = {}
        for group, names in enumerate(groups):
            tables.append(self._table([binding.block_ids[group] for binding in self.bindings]))
            slots_by_layer |= dict.fromkeys(names, slot_mappings[group])
            writes_by_layer |= dict.fromkeys(names, self._writes(host_slots[group]))
            if any(self.contexts) and layers[names[0]].spec.cache_role != SEQUENCE_ROLE:
                metadata |= dict.fromkeys(names, self._cross_attention(group))
                continue
            kinds = {layers[name].causal for name in names}
            by_causality = {causal: self._self_attention(group, tables[group], causal) for causal in kinds}
            metadata |= {name: by_causality[layers[name].causal] for name in names}
        positions = np.concatenate([np.arange(row.kv_start_pos, row.fresh_end, dtype=np.int64) for row in self.rows])
        return PreparedDiffusionPagedAttentionBatch(
            rows=self.rows,
            num_tokens=self._starts[-1],
            row_indices=self._int32([binding.row_index for binding in self.bindings]),
            seq_lens=self._int32([row.seq_len for row in self.rows]),
            query_start_loc=self._int32(self._starts),
            positions=upload(positions, self.device),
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

    def _slot_mappings(self, num_groups: int) -> np.ndarray:
        slots = np.full((num_groups, self._starts[-1]), -1, np.int64)
        written = []
        for row, binding, first in zip(self.rows, self.bindings, self._starts, strict=False):
            end = min(row.fresh_end, binding.max_seq_len)
            if not row.store or end <= row.kv_start_pos:
                continue
            for group, blocks in enumerate(binding.block_ids):
                if blocks:
                    written.append(slots_of(blocks, np.arange(row.kv_start_pos, end), self.block_size))
                    slots[group, first : first + end - row.kv_start_pos] = written[-1]
        if written:
            ordered = np.sort(np.concatenate(written))
            repeats = ordered[1:][ordered[1:] == ordered[:-1]]
            if repeats.size:
                page, offset = divmod(int(repeats[0]), self.block_size)
                raise ValueError(f"two rows write the same slot: token {offset} of page {page}")
        return slots

    def _writes(self, slots: np.ndarray) -> Writes | None:
        tokens = np.flatnonzero(slots >= 0)
        return Writes(upload(tokens, self.device), upload(slots[tokens], self.device)) if tokens.size else None

    def _self_attention(self, group: int, table: Tensor, causal: bool) -> AttentionMetadata:
        keys, fault = [], None
        for row, binding, first in zip(self.rows, self.bindings, self._starts, strict=False):
            blocks, num_stored = binding.block_ids[group], row.seq_len - row.query_len
            keys.append(RowKeys(first, row.query_len, row.kv_start_pos, num_stored, row.num_zero_keys, blocks))
            if causal and row.fresh_end != row.seq_len:
                fault = f"causal and piecewise attention need the fresh tokens to end at seq_len, unlike {row}"
            elif pages_for(_read_end(row), self.block_size) > len(blocks):
                fault = f"row {row.identity} has too few pages in this layer's cache group"
        segments = tuple((Segment(0, row.query_len, row.query_len, causal),) for row in self.rows)
        return AttentionMetadata(tuple(keys), segments, table, fault=fault)

    def _cross_attention(self, group: int) -> AttentionMetadata:
        keys, fault = [], None
        for row, context, first in zip(self.rows, self.contexts, self._starts, strict=False):
            length, blocks = (context.max_seq_len, context.block_ids[group]) if context else (0, ())
            keys.append(RowKeys(first, row.query_len, length, length, 0, blocks))
            if not 0 < pages_for(length, self.block_size) <= len(blocks):
                fault = f"row {row.identity} reads no context of this layer's cache group"
        segments = tuple((Segment(0, row.query_len, 0, False),) for row in self.rows)
        table = self._table([row.blocks for row in keys])
        return AttentionMetadata(tuple(keys), segments, table, cross=True, fault=fault)

    def _table(self, rows: Sequence[tuple[int, ...]]) -> Tensor:
        table = np.zeros((len(rows), max(1, *map(len, rows))), np.int32)
        for index, blocks in enumerate(rows):
            table[index, : len(blocks)] = blocks
        return upload(table, self.device)

    def _int32(self, values: Sequence[int]) -> Tensor:
        return upload(np.array(values, np.int32), self.device)


def _read_end(row: DiffusionPagedAttentionRow) -> int:
    """One past the last position that `row` reads from pages."""
    return row.kv_start_pos if row.fresh_end == row.seq_len else row.seq_len
