"""The meeting point of a forward's rows and a model's attention layers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from calotype.attention.batch import BatchBuilder, PreparedDiffusionPagedAttentionBatch
from calotype.attention.block_tables import BlockTables
from calotype.attention.layer import DiffusionPagedAttentionContext, DiffusionPagedAttentionLayerAdapter
from calotype.attention.plan import AttentionMetadata, PagedPiecewisePlan, plan_piecewise, upload
from calotype.attention.rows import (
    DiffusionKVIdentity,
    DiffusionKVRowResolver,
    DiffusionPagedAttentionRow,
    DiffusionPagedAttentionRowBinding,
    FullAttentionSpans,
)
from calotype.kv import KVCacheConfig


class DiffusionPagedAttentionAdapter:
    """Prepares a batch once, then serves each layer of the forwards that run while it is active.

    `attn_groups` names the layers of each cache group, in the order of `kv_cache_config.groups`.
    """

    def __init__(
        self,
        *,
        layers: Mapping[str, DiffusionPagedAttentionLayerAdapter],
        kv_cache_config: KVCacheConfig,
        attn_groups: Sequence[Sequence[str]],
        block_tables: BlockTables,
        resolve_row: DiffusionKVRowResolver,
        device: torch.device | str,
    ) -> None:
        if not layers:
            raise ValueError("paged attention needs at least one layer")
        if len(attn_groups) != len(kv_cache_config.groups):
            raise ValueError(f"{len(attn_groups)} attn_groups do not match {len(kv_cache_config.groups)} cache groups")
        if not all(attn_groups) or sorted(name for names in attn_groups for name in names) != sorted(layers):
            raise ValueError("attn_groups must name every layer once, and none may be empty")
        self.layers = dict(layers)
        self.kv_cache_config = kv_cache_config
        self.attn_groups = attn_groups
        self.block_tables = block_tables
        self.resolve_row = resolve_row
        self.device = torch.empty(0, device=device).device  # "cuda" gains its index, as on every tensor
        self._newest: PreparedDiffusionPagedAttentionBatch | None = None
        self._active: PreparedDiffusionPagedAttentionBatch | None = None
        self._active_spans: FullAttentionSpans | None = None
        # These belong to the newest batch and outlast its activations.
        self._plan: PagedPiecewisePlan | None = None
        self._piecewise_metadata: dict[AttentionMetadata, AttentionMetadata] = {}
        self._real_tokens: dict[int, Tensor] = {}

    def prepare_batch(self, rows: Sequence[DiffusionPagedAttentionRow]) -> PreparedDiffusionPagedAttentionBatch:
        """Build what a forward over `rows` needs. The batch before it becomes stale, unless this call fails."""
        self._refuse_during_forward("prepare a batch")
        rows = tuple(rows)
        tables = self.block_tables
        if not 0 < len(rows) <= tables.max_num_rows:
            raise ValueError(f"a batch needs 1 to {tables.max_num_rows} rows, not {len(rows)}")
        num_tokens = sum(row.query_len for row in rows)
        max_tokens = tables.max_num_rows * tables.max_model_len
        if num_tokens > max_tokens:
            raise ValueError(f"a batch holds at most {max_tokens} tokens, not {num_tokens}")
        bindings = [self._bind(row.identity) for row in rows]
        contexts = [[self._bind((row.request_id, None, name)) for name in row.read_context_ids] for row in rows]
        builder = BatchBuilder(rows, bindings, contexts, tables.block_size, self.device)
        batch = builder.build(self.layers, self.attn_groups)
        self.invalidate_prepared_batches()
        self._newest = batch
        return batch

    def invalidate_prepared_batches(self) -> None:
        self._refuse_during_forward("change block tables or invalidate batches")
        self._newest = self._plan = None
        self._piecewise_metadata.clear()
        self._real_tokens.clear()

    def is_valid(self, batch: PreparedDiffusionPagedAttentionBatch) -> bool:
        """Whether `batch` can still be activated. Installing or removing any request makes it stale."""
        return batch is self._newest

    @contextmanager
    def activate(self, batch: PreparedDiffusionPagedAttentionBatch) -> Iterator[DiffusionPagedAttentionAdapter]:
        self._refuse_during_forward("activate a batch")
        if not self.is_valid(batch):
            raise ValueError("this batch is stale or was prepared by another adapter")
        self._active = batch
        try:
            yield self
        finally:
            self._active = self._active_spans = None

    def attend(
        self,
        layer_name: str,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        omni_attn_metadata: FullAttentionSpans | None = None,
    ) -> Tensor:
        """Store what outlives this forward, then attend over stored and fresh keys. The result is shaped as `query`."""
        context = self.prepare_layer_context(layer_name, query, key, value, omni_attn_metadata=omni_attn_metadata)
        layer = context.layer
        key = context.key_write
        value = context.value_write
        cache = layer.bound_cache()
        writes = self._active_batch().writes_by_layer[layer_name]
        if writes is not None and key is not None and value is not None:
            layer.impl.store(key, value, cache, writes)
        (metadata,) = context.piecewise_native_metadata or (context.native_metadata,)
        return context.restore_output(layer.impl.attend(context.query, key, value, cache, metadata))

    def store(self, layer_name: str, key: Tensor, value: Tensor) -> None:
        """Store without attending, as context rows need."""
        batch = self._active_batch()
        layer = self.layers[layer_name]
        token_shape, _ = _split_shape(key, layer.num_kv_heads, layer.head_size)
        real = self._locate_tokens(batch, token_shape)
        key = self._pack("key", key, layer, layer.num_kv_heads, token_shape, real)
        value = self._pack("value", value, layer, layer.num_kv_heads, token_shape, real)
        writes = batch.writes_by_layer[layer_name]
        if writes is not None:
            layer.impl.store(key, value, layer.bound_cache(), writes)

    def prepare_layer_context(
        self,
        layer_name: str,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        *,
        omni_attn_metadata: FullAttentionSpans | None = None,
    ) -> DiffusionPagedAttentionContext:
        """Check and pack one layer's inputs. Nothing is stored or computed."""
        batch = self._active_batch()
        layer = self.layers[layer_name]
        metadata = batch.attn_metadata[layer_name]
        if metadata.fault:
            raise ValueError(f"{layer_name}: {metadata.fault}")
        if (key is None) != metadata.cross or (value is None) != metadata.cross:
            raise ValueError(
                f"{layer_name} reads the rows' contexts, so key and value must be None"
                if metadata.cross
                else f"{layer_name} needs a key and a value: the rows name no context that it reads"
            )
        if omni_attn_metadata is not None and not isinstance(omni_attn_metadata, FullAttentionSpans):
            raise ValueError(f"omni_attn_metadata must be FullAttentionSpans, not {type(omni_attn_metadata).__name__}")
        token_shape, has_head_dims = _split_shape(query, layer.num_heads, layer.head_size)
        real = self._locate_tokens(batch, token_shape)
        query = self._pack("query", query, layer, layer.num_heads, token_shape, real)
        plan = None
        piecewise: tuple[AttentionMetadata, ...] = ()
        if key is not None and value is not None:
            key = self._pack("key", key, layer, layer.num_kv_heads, token_shape, real)
            value = self._pack("value", value, layer, layer.num_kv_heads, token_shape, real)
            if omni_attn_metadata is not None:  # spans order a row's own tokens, so they do not concern a context
                plan = self._plan_for(batch, omni_attn_metadata)
                piecewise = (self._with_plan(metadata, plan),)
        slots = batch.slot_mappings_by_layer[layer_name]
        return DiffusionPagedAttentionContext(
            layer, query, key, value, slots, metadata, plan, piecewise, token_shape, has_head_dims, real
        )

    def metadata_of(self, layer_name: str, spans: FullAttentionSpans | None) -> AttentionMetadata:
        """What `attend` gives a layer's kernels."""
        batch = self._active_batch()
        metadata = batch.attn_metadata[layer_name]
        if spans is None or metadata.cross:
            return metadata
        return self._with_plan(metadata, self._plan_for(batch, spans))

    def _refuse_during_forward(self, action: str) -> None:
        if self._active is not None:
            raise RuntimeError(f"cannot {action} during a forward")

    def _active_batch(self) -> PreparedDiffusionPagedAttentionBatch:
        if self._active is None:
            raise RuntimeError("attention layers need an active batch")
        return self._active

    def _bind(self, identity: DiffusionKVIdentity) -> DiffusionPagedAttentionRowBinding:
        binding = self.resolve_row(*identity)
        if binding.block_ids:
            return binding
        return dataclasses.replace(binding, block_ids=self.block_tables[binding.row_index])

    def _plan_for(self, batch: PreparedDiffusionPagedAttentionBatch, spans: FullAttentionSpans) -> PagedPiecewisePlan:
        if self._plan is not None and (spans is self._active_spans or spans == self._plan.spans):
            self._active_spans = spans
            return self._plan
        if self._active_spans is not None:
            raise ValueError("every layer of a forward must bring the same full_attn_spans")
        self._plan = plan_piecewise(batch.rows, spans)
        self._active_spans = spans
        self._piecewise_metadata.clear()
        return self._plan

    def _with_plan(self, plain: AttentionMetadata, plan: PagedPiecewisePlan) -> AttentionMetadata:
        if plain not in self._piecewise_metadata:
            self._piecewise_metadata[plain] = dataclasses.replace(plain, segments=plan.segments, kernel_inputs=None)
        return self._piecewise_metadata[plain]

    def _locate_tokens(
        self, batch: PreparedDiffusionPagedAttentionBatch, token_shape: tuple[int, ...]
    ) -> Tensor | None:
        """The flat positions of the real tokens in an input of `token_shape`, or None if it has no padding."""
        if token_shape == (batch.num_tokens,):
            return None
        lengths = [row.query_len for row in batch.rows]
        if len(token_shape) != 2 or token_shape[0] != len(lengths) or token_shape[1] < max(lengths):
            raise ValueError(
                f"tokens must be packed as [{batch.num_tokens}] or batched as "
                f"[{len(lengths)}, at least {max(lengths)}], not {list(token_shape)}"
            )
        width = token_shape[1]
        if width == min(lengths):
            return None
        if width not in self._real_tokens:
            is_real = np.arange(width) < np.array(lengths)[:, None]
            self._real_tokens[width] = upload(np.flatnonzero(is_real), self.device)
        return self._real_tokens[width]

    def _pack(
        self,
        name: str,
        tensor: Tensor,
        layer: DiffusionPagedAttentionLayerAdapter,
        heads: int,
        token_shape: tuple[int, ...],
        real_tokens: Tensor | None,
    ) -> Tensor:
        if tensor.dtype is not layer.dtype or tensor.device != self.device:
            raise ValueError(f"{name} must be {layer.dtype} on {self.device}, not {tensor.dtype} on {tensor.device}")
        expected = (*token_shape, heads, layer.head_size)
        if tensor.shape != expected:
            if tensor.shape != (*token_shape, heads * layer.head_size):
                raise ValueError(f"{name} must be {list(expected)}, heads merged or not, but is {list(tensor.shape)}")
            tensor = tensor.reshape(expected)
        if len(token_shape) == 1:
            return tensor
        tensor = tensor.flatten(0, 1)
        return tensor if real_tokens is None else tensor.index_select(0, real_tokens)


def _split_shape(tensor: Tensor, heads: int, head_size: int) -> tuple[tuple[int, ...], bool]:
    """The token dimensions of `tensor`, and whether its heads are a dimension of their own."""
    shape = tuple(tensor.shape)
    if len(shape) > 2 and shape[-2:] == (heads, head_size):
        return shape[:-2], True
    if shape[-1:] != (heads * head_size,):
        raise ValueError(f"a shape must end in [{heads}, {head_size}] or [{heads * head_size}], unlike {list(shape)}")
    return shape[:-1], False
