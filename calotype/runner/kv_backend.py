"""A worker's side of paged K/V: the pool, and the rows that mirror the scheduler's allocations."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from calotype.attention import (
    AttentionBackend,
    AttentionLayer,
    BlockTables,
    DiffusionPagedAttentionAdapter,
    DiffusionPagedAttentionLayerAdapter,
    DiffusionPagedAttentionMetadata,
    DiffusionPagedAttentionRowBinding,
    DiffusionPagedAttentionRuntime,
)
from calotype.attention.rows import DiffusionKVIdentity, require_int
from calotype.config import DiffusionConfig
from calotype.kv import DiffusionKVMetadata, KVCacheConfig, KVCacheGroup, KVCacheSpec
from calotype.runner.kv_snapshot import DiffusionKVSnapshot, read_allocation

__all__ = ["DiffusionKVIdentity", "DiffusionKVModelRunnerBackend", "DiffusionKVSnapshot"]

_NOT_INITIALISED = "the K/V cache is not initialised"


@dataclass
class _Installed:
    generation: int
    snapshot: DiffusionKVSnapshot
    identities: list[DiffusionKVIdentity]


class DiffusionKVModelRunnerBackend:
    """Owns `pool`, of shape [most layers in a group, pages, elements of a page], and the rows that point into it.

    A page serves one cache group at a time, so the i-th layers of all groups share `pool[i]`.
    `allocate(shape, dtype)` makes the pool; nothing here initialises its contents.
    """

    def __init__(
        self,
        od_config: DiffusionConfig,
        device: torch.device | str,
        *,
        attn_backend: AttentionBackend,
        head_parallel_size: int = 1,
        allocate: Callable[[tuple[int, int, int], torch.dtype], Tensor] | None = None,
    ) -> None:
        self.od_config = od_config
        self.device = torch.device(device)
        self.attn_backend = attn_backend
        self.pool: Tensor | None = None
        self.kv_caches: list[Tensor] = []
        self.kv_cache_config: KVCacheConfig | None = None
        self.block_tables: BlockTables | None = None
        self.paged_attention_adapter: DiffusionPagedAttentionAdapter | None = None
        self._head_parallel_size = head_parallel_size
        self._allocate = allocate or (lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device))
        self._layers: dict[str, DiffusionPagedAttentionLayerAdapter] = {}
        self._requests: dict[str, _Installed] = {}
        self._bindings: dict[DiffusionKVIdentity, DiffusionPagedAttentionRowBinding] = {}

    @property
    def kv_caches_by_layer(self) -> dict[str, Tensor]:
        return {name: layer.kv_cache for name, layer in self._layers.items() if layer.kv_cache is not None}

    def register_kv_cache_layers(
        self, layers: Mapping[str, tuple[AttentionLayer, KVCacheSpec]]
    ) -> dict[str, KVCacheSpec]:
        """Replace the registered layers, and return their specs with this rank's share of the heads."""
        if self.kv_cache_config is not None:
            raise RuntimeError("layers cannot be registered once the K/V cache is initialised")
        adapters = {
            name: DiffusionPagedAttentionLayerAdapter(
                name, layer, spec, self.attn_backend, head_parallel_size=self._head_parallel_size
            )
            for name, (layer, spec) in layers.items()
        }
        first_of_role: dict[str, DiffusionPagedAttentionLayerAdapter] = {}
        for name, layer in adapters.items():
            first = first_of_role.setdefault(layer.spec.cache_role, layer)
            if (layer.num_heads, layer.spec) != (first.num_heads, first.spec):
                raise ValueError(
                    f"{first.layer_name} and {name} share a cache group but differ in head geometry: "
                    f"{first.num_heads} heads with {first.spec}, and {layer.num_heads} with {layer.spec}"
                )
        if len({(layer.dtype, layer.spec.block_size) for layer in adapters.values()}) > 1:
            raise ValueError("all layers draw on one pool, so they need the same dtype and block size")
        self._layers = adapters
        return {name: layer.spec for name, layer in adapters.items()}

    def page_bytes(self) -> int:
        """The memory that one page of the pool takes on this rank, over all layers."""
        depth, page_elements, dtype = self._page_geometry()
        return depth * page_elements * dtype.itemsize

    def initialize_kv_cache(self, kv_cache_config: KVCacheConfig) -> None:
        if self.kv_cache_config is not None:
            raise RuntimeError("the K/V cache is already initialised")
        block_size = self._any_layer().spec.block_size
        require_int("num_blocks", kv_cache_config.num_blocks)
        groups = tuple(KVCacheGroup(group.cache_role, tuple(group.layer_names)) for group in kv_cache_config.groups)
        named = sorted((group.cache_role, sorted(group.layer_names)) for group in groups)
        registered = sorted((role, sorted(names)) for role, names in self._names_by_role().items())
        if named != registered:
            raise ValueError(f"the cache groups must be the registered layers by role, {registered}, not {named}")
        config = KVCacheConfig(kv_cache_config.num_blocks, groups)
        options = self.od_config
        capacity = options.max_resident_requests * options.max_rows_per_request
        tables = BlockTables(capacity, options.max_model_len, block_size)
        adapter = DiffusionPagedAttentionAdapter(
            layers=self._layers,
            kv_cache_config=config,
            attn_groups=[group.layer_names for group in groups],
            block_tables=tables,
            resolve_row=self._resolve_row,
            device=self.device,
        )
        self._allocate_pool(config)
        self.kv_cache_config = config
        self.block_tables = tables
        self.paged_attention_adapter = adapter

    def release_kv_cache(self) -> None:
        """Drop the pool for a sleep. `refresh_block_table_layout` brings back an empty one."""
        if self._requests:
            raise RuntimeError(f"cannot release the K/V cache while {len(self._requests)} requests hold pages")
        if self.paged_attention_adapter is not None:
            self.paged_attention_adapter.invalidate_prepared_batches()
        self.pool = None
        self.kv_caches = []
        for layer in self._layers.values():
            layer.kv_cache = None

    def resize_kv_cache(self, num_blocks: int) -> None:
        """Give a released cache an empty pool of another size. If memory runs out, it stays released."""
        adapter = self.get_paged_attention_adapter()
        config = KVCacheConfig(num_blocks, adapter.kv_cache_config.groups)
        self._allocate_pool(config)
        self.kv_cache_config = adapter.kv_cache_config = config

    def refresh_block_table_layout(self) -> None:
        """After a wake-up: make prepared batches stale and, if the pool was released, allocate and bind it."""
        if self.kv_cache_config is None:
            return
        self.get_paged_attention_adapter().invalidate_prepared_batches()
        if self.pool is None:
            self._allocate_pool(self.kv_cache_config)

    def install_diffusion_kv_metadata(self, metadata: DiffusionKVMetadata) -> bool:
        """Mirror one allocation. The result says whether rows were written; a failure raises and changes nothing."""
        adapter = self.get_paged_attention_adapter()
        if self.pool is None:
            raise RuntimeError("the K/V cache is released; wake it before installing rows")
        tables = adapter.block_tables
        request_id = metadata.request_id
        generation = metadata.allocation_generation
        snapshot, rows = read_allocation(metadata, adapter.kv_cache_config, tables)
        if (installed := self._requests.get(request_id)) is not None:
            if generation < installed.generation:
                raise ValueError(f"generation {generation} of {request_id!r} is stale: {installed.generation} is here")
            if snapshot != installed.snapshot:
                raise ValueError(f"this allocation of {request_id!r} conflicts with the installed one; remove it first")
            installed.generation = generation
            return False
        if len(rows) > self.od_config.max_rows_per_request:
            raise ValueError(f"{request_id!r} needs {len(rows)} rows, above {self.od_config.max_rows_per_request}")
        if len(rows) > tables.num_free_rows:
            raise ValueError(f"{request_id!r} needs {len(rows)} rows, but only {tables.num_free_rows} are free")
        adapter.invalidate_prepared_batches()
        for identity, num_tokens, blocks in rows:
            self._bindings[identity] = DiffusionPagedAttentionRowBinding(tables.add_row(blocks), num_tokens, blocks)
        self._requests[request_id] = _Installed(generation, snapshot, [row.identity for row in rows])
        return True

    def remove_diffusion_kv_requests(self, request_ids: Sequence[str | tuple[str, int]]) -> int:
        """Clear the rows of each id, or of each (id, generation) if that is the one installed. Returns how many."""
        cleared = 0
        for entry in request_ids:
            request_id, generation = (entry, None) if isinstance(entry, str) else entry
            installed = self._requests.get(request_id)
            if installed is None or generation not in (None, installed.generation):
                continue
            adapter = self.get_paged_attention_adapter()
            adapter.invalidate_prepared_batches()
            for identity in self._requests.pop(request_id).identities:
                adapter.block_tables.clear_row(self._bindings.pop(identity).row_index)
                cleared += 1
        return cleared

    def get_diffusion_kv_row(self, request_id: str, sequence_id: int | None, context_id: str | None = None) -> int:
        """The table row of a sequence or, given `context_id`, of that context whatever the sequence."""
        if self.kv_cache_config is None:
            raise RuntimeError(_NOT_INITIALISED)
        return self._resolve_row(request_id, sequence_id, context_id).row_index

    def get_paged_attention_adapter(self) -> DiffusionPagedAttentionAdapter:
        if self.paged_attention_adapter is None:
            raise RuntimeError(_NOT_INITIALISED)
        return self.paged_attention_adapter

    def activate_paged_attention_metadata(
        self, metadata: DiffusionPagedAttentionMetadata
    ) -> tuple[DiffusionPagedAttentionRuntime, AbstractContextManager[DiffusionPagedAttentionRuntime]]:
        """A runtime for one denoising loop, and the context manager that will close it."""
        runtime = DiffusionPagedAttentionRuntime(self.get_paged_attention_adapter(), metadata)
        return runtime, runtime.activate()

    def _resolve_row(
        self, request_id: str, sequence_id: int | None, context_id: str | None
    ) -> DiffusionPagedAttentionRowBinding:
        identity = (request_id, sequence_id if context_id is None else None, context_id)
        if identity not in self._bindings:
            raise KeyError(f"no K/V row is installed for {identity}")
        return self._bindings[identity]

    def _any_layer(self) -> DiffusionPagedAttentionLayerAdapter:
        if not self._layers:
            raise RuntimeError("no attention layers are registered")
        return next(iter(self._layers.values()))

    def _names_by_role(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name, layer in self._layers.items():
            names.setdefault(layer.spec.cache_role, []).append(name)
        return names

    def _page_geometry(self) -> tuple[int, int, torch.dtype]:
        """The most layers in a group, the elements of the widest group's page in one layer, and their dtype."""
        sample = self._any_layer()
        widest = max(2 * layer.num_kv_heads * layer.head_size for layer in self._layers.values())
        return max(map(len, self._names_by_role().values())), sample.spec.block_size * widest, sample.dtype

    def _allocate_pool(self, config: KVCacheConfig) -> None:
        depth, page_elements, dtype = self._page_geometry()
        pool = self._allocate((depth, config.num_blocks, page_elements), dtype)
        # A narrower group leaves a gap after each token, not after each page, so that slots stay evenly spaced.
        tokens = pool.unflatten(2, (self._any_layer().spec.block_size, -1))
        views = {}
        for group in config.groups:
            for position, name in enumerate(group.layer_names):
                heads = self._layers[name].num_kv_heads
                head_size = self._layers[name].head_size
                views[name] = tokens[position, :, :, : 2 * heads * head_size].unflatten(2, (2, heads, head_size))
        for name, layer in self._layers.items():
            layer.kv_cache = views[name]
        self.pool = pool
        self.kv_caches = [views[name] for name in self._layers]
