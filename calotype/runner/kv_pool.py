"""A native family's K/V pool on one rank, and the pages that the scheduler has given each request in it."""

from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

from calotype.attention import AttentionBackend
from calotype.config import DiffusionConfig
from calotype.handle import TensorHandle
from calotype.ipc import cuda, memfd, tensors
from calotype.kv import DiffusionKVMetadata, KVCacheConfig, KVCacheGroup, KVCacheSpec
from calotype.models.base.family import NativeFamily
from calotype.runner import device as devices
from calotype.runner.kv_backend import DiffusionKVModelRunnerBackend
from calotype.runner.parallel import RankGrid

SharedPool = dict[str, Any] | None
"""The pool's handle as plain values, if there are other replicas and they can use one."""


class KVPool:
    """`allocations` has each request's pages, and `own` the part of them that this rank's guidance group computes."""

    def __init__(
        self, config: DiffusionConfig, family: NativeFamily, attention: AttentionBackend, grid: RankGrid
    ) -> None:
        self._config = config
        self._device = family.device
        self._guidance_group = grid.guidance.rank
        self._layers = {name: grid.own_heads(layer) for name, layer in family.attention_layers().items()}
        self._handle: TensorHandle | None = None
        self._postponed_pages = 0
        self.cache_roles = sorted({layer.cache_role for layer in self._layers.values()})
        self.allocations: dict[str, DiffusionKVMetadata] = {}
        self.own: dict[str, DiffusionKVMetadata] = {}
        self.backend = DiffusionKVModelRunnerBackend(
            config,
            family.device,
            attn_backend=attention,
            allocate=self._allocate_shareable if config.data_parallel_size > 1 else None,
        )
        dtype = str(family.dtype).removeprefix("torch.")
        registered = {}
        for name, layer in self._layers.items():
            spec = KVCacheSpec(layer.num_kv_heads, layer.head_size, dtype, config.page_size, layer.cache_role)
            registered[name] = (layer, spec)
        self.backend.register_kv_cache_layers(registered)

    @property
    def num_pages(self) -> int:
        config = self.backend.kv_cache_config
        return 0 if config is None else config.num_blocks

    def default_pages(self) -> int | None:
        return devices.default_pages(self._device, self.backend.page_bytes(), self._config.world_size)

    def allocate(self, num_pages: int) -> SharedPool:
        """Replace the pool by an empty one."""
        self.release()
        devices.release_cached_memory(self._device)
        if self.backend.kv_cache_config is None:
            groups = tuple(map(self._group_of, self.cache_roles))
            self.backend.initialize_kv_cache(KVCacheConfig(num_pages, groups))
        else:
            self.backend.resize_kv_cache(num_pages)
        return self._shared()

    def postpone(self, num_pages: int) -> None:
        """For a worker that starts asleep: its first pool is made by `restore`."""
        self._postponed_pages = num_pages

    def release(self) -> None:
        self.backend.release_kv_cache()
        self._handle = None

    def restore(self) -> SharedPool:
        """Bring back a released pool, empty."""
        if self.backend.kv_cache_config is None:
            return self.allocate(self._postponed_pages)
        self.backend.refresh_block_table_layout()
        return self._shared()

    def install(self, allocation: DiffusionKVMetadata, num_branches: int) -> None:
        by_branch = sorted(allocation.sequences, key=lambda sequence: sequence.sequence_id % num_branches)
        own = DiffusionKVMetadata(
            allocation.request_id,
            allocation.allocation_generation,
            tuple(sequence for sequence in by_branch if sequence.guidance_group == self._guidance_group),
            tuple(context for context in allocation.contexts if context.guidance_group == self._guidance_group),
        )
        if own.sequences:
            self.backend.install_diffusion_kv_metadata(own)
        self.allocations[allocation.request_id] = allocation
        self.own[allocation.request_id] = own

    def remove(self, request_ids: Sequence[str]) -> None:
        self.backend.remove_diffusion_kv_requests(request_ids)
        for request_id in request_ids:
            self.allocations.pop(request_id, None)
            self.own.pop(request_id, None)

    def spare_bytes_beside(self, request_id: str) -> int:
        """What the pool would give back if it held this request's pages alone."""
        own_pages = max(1, self.allocations[request_id].num_pages)
        return (self.num_pages - own_pages) * self.backend.page_bytes()

    def _group_of(self, role: str) -> KVCacheGroup:
        return KVCacheGroup(role, tuple(name for name, layer in self._layers.items() if layer.cache_role == role))

    def _allocate_shareable(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._device.type == "cpu":
            self._handle = memfd.create("torch", str(dtype).removeprefix("torch."), shape)
            return tensors.attach_tensor(self._handle, writable=True)
        pool = torch.empty(shape, dtype=dtype, device=self._device)
        if cuda.works(self._device):
            self._handle = cuda.export(pool)
        return pool

    def _shared(self) -> SharedPool:
        return msgspec.to_builtins(self._handle, builtin_types=[bytes])
