"""Attention over packed rows whose keys lie partly in pages and partly in the forward's own tensors."""

from calotype.attention import ops
from calotype.attention.adapter import DiffusionPagedAttentionAdapter
from calotype.attention.batch import PreparedDiffusionPagedAttentionBatch
from calotype.attention.block_tables import BlockTables
from calotype.attention.interface import AttentionBackend
from calotype.attention.layer import (
    AttentionLayer,
    DiffusionPagedAttentionContext,
    DiffusionPagedAttentionLayerAdapter,
)
from calotype.attention.plan import PagedPiecewisePlan
from calotype.attention.rows import (
    DiffusionKVRowResolver,
    DiffusionPagedAttentionMetadata,
    DiffusionPagedAttentionRow,
    DiffusionPagedAttentionRowBinding,
    FullAttentionSpans,
)
from calotype.attention.runtime import DiffusionPagedAttentionRuntime
from calotype.attention.selection import select_backend

__all__ = [
    "AttentionBackend",
    "AttentionLayer",
    "BlockTables",
    "DiffusionKVRowResolver",
    "DiffusionPagedAttentionAdapter",
    "DiffusionPagedAttentionContext",
    "DiffusionPagedAttentionLayerAdapter",
    "DiffusionPagedAttentionMetadata",
    "DiffusionPagedAttentionRow",
    "DiffusionPagedAttentionRowBinding",
    "DiffusionPagedAttentionRuntime",
    "FullAttentionSpans",
    "PagedPiecewisePlan",
    "PreparedDiffusionPagedAttentionBatch",
    "ops",
    "select_backend",
]
