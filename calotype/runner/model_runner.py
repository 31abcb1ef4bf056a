"""One rank's model: loading it, its stages, and the methods that callers may reach."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch
from torch import Tensor

from calotype.attention import AttentionBackend
from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError
from calotype.handle import TensorHandle
from calotype.ipc import cuda, memfd, tensors
from calotype.ipc.messages import Loaded
from calotype.kv import KVCacheConfig, KVCacheGroup, KVCacheSpec
from calotype.models.checkpoint import Checkpoint
from calotype.models.family import Decoded, Family, NativeFamily, WholeFamily
from calotype.models.loading import Loader
from calotype.models.lora import LoRACache
from calotype.models.registry import planner_class
from calotype.models.state import DiffusionRequestState
from calotype.plugins import import_class
from calotype.runner import device as devices
from calotype.runner.denoiser import Denoiser, Predictions
from calotype.runner.kernels import choose_kernels
from calotype.runner.kv_backend import DiffusionKVModelRunnerBackend
from calotype.runner.parallel import RankGrid
from calotype.runner.transfer import KVConnector

F = TypeVar("F", bound=Callable[..., Any])


def collective(method: F) -> F:
    """Let `collective_rpc` call this method of a runner. Its arguments and result must be plain values."""
    method.is_collective = True  # type: ignore[attr-defined]
    return method


class DiffusionModelRunner:
    """Subclass it to add collective methods or wrap a stage, and name the class in `diffusion_model_runner_cls`.

    `rank` counts over all replicas. `encode` and `decode` run on a replica's leader alone.
    """

    family: Family
    kv_backend: DiffusionKVModelRunnerBackend
    denoiser: Denoiser
    connector: KVConnector
    loras: LoRACache

    def __init__(self, od_config: DiffusionConfig, rank: int, store_path: str) -> None:
        self.od_config = od_config
        self.rank = rank
        self.device = devices.choose_device(od_config, rank)
        self.dtype = devices.choose_dtype(od_config, self.device)
        self.grid = RankGrid(od_config, rank, self.device, store_path)
        self.states: dict[str, DiffusionRequestState] = {}
        self._pool_handle: TensorHandle | None = None
        self._profile: tuple[torch.profiler.profile, Path] | None = None

    @property
    def native(self) -> NativeFamily:
        assert isinstance(self.family, NativeFamily)
        return self.family

    # Start-up.

    def load_model(self, checkpoint: Checkpoint, announce: Callable[[str], None]) -> Loaded:
        config, grid = self.od_config, self.grid
        announce("importing diffusers")
        planner = planner_class(checkpoint.pipeline, config.family)
        family_class = import_class(planner.family, Family)
        loader = Loader(checkpoint, config, self.device, self.dtype, grid.tensor, grid.is_leader, announce)
        self.family = family_class(loader).eval()
        dtype = str(self.dtype).removeprefix("torch.")
        loaded = Loaded(str(self.device), dtype, "diffusers", [], 1, self.family.report())
        if isinstance(self.family, NativeFamily):
            if self.device.type == "cuda":
                announce("choosing kernels")
            layers = self.family.attention_layers().values()
            kernels = choose_kernels(config, planner, checkpoint, layers, self.device, self.dtype)
            self.loras = LoRACache(self.family, config.max_loras)
            if config.compile:
                self._compile()
            self.kv_backend = self._new_kv_backend(kernels.attention)
            loaded.attention_backend = kernels.attention.name
            loaded.attention_timings = kernels.timings
            loaded.fused_chains = kernels.fused_chains
            loaded.cache_roles = self._cache_roles()
            if planner.stores_kv:
                loaded.default_pages = devices.default_pages(
                    self.device, self.kv_backend.page_bytes(), config.world_size
                )
        devices.release_cached_memory(self.device)
        return loaded

    def _compile(self) -> None:
        from calotype.runner.compiling import compile_blocks  # the compiler takes seconds to import

        for expert in self.native.transformers:
            compile_blocks(self.native[expert], lambda: bool(self.loras.active))

    def allocate_pool(self, num_pages: int) -> dict[str, Any] | None:
        """Replace the K/V pool. Returns its handle as plain values, if other replicas can use one."""
        if not isinstance(self.family, NativeFamily):
            return None
        self.kv_backend.release_kv_cache()
        self._pool_handle = None
        devices.release_cached_memory(self.device)
        if self.kv_backend.kv_cache_config is not None:
            self.kv_backend.resize_kv_cache(num_pages)
            return self._shared_pool()
        layers = self.family.attention_layers()
        groups = [
            KVCacheGroup(role, tuple(name for name, layer in layers.items() if layer.cache_role == role))
            for role in self._cache_roles()
        ]
        self.kv_backend.initialize_kv_cache(KVCacheConfig(num_pages, tuple(groups)))
        self.denoiser = Denoiser(self.family, self.kv_backend, self.grid, compiled=self.od_config.compile)
        self.connector = KVConnector(self.kv_backend, self.grid, self.read_pages)
        return self._shared_pool()

    def _cache_roles(self) -> list[str]:
        return sorted({layer.cache_role for layer in self.family.attention_layers().values()})

    def _new_kv_backend(self, attention: AttentionBackend) -> DiffusionKVModelRunnerBackend:
        config, dtype = self.od_config, str(self.dtype).removeprefix("torch.")
        backend = DiffusionKVModelRunnerBackend(
            config,
            self.device,
            attn_backend=attention,
            head_parallel_size=config.tensor_parallel_size * config.sequence_parallel_size,
            allocate=self._allocate_shareable if config.data_parallel_size > 1 else None,
        )
        backend.register_kv_cache_layers(
            {
                name: (layer, KVCacheSpec(layer.num_heads, layer.head_size, dtype, config.page_size, layer.cache_role))
                for name, layer in self.family.attention_layers().items()
            }
        )
        return backend

    def _allocate_shareable(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.device.type == "cpu":
            self._pool_handle = memfd.create("torch", str(dtype).removeprefix("torch."), shape)
            return tensors.attach_tensor(self._pool_handle, writable=True)
        pool = torch.empty(shape, dtype=dtype, device=self.device)
        self._pool_handle = cuda.export(pool) if cuda.works(self.device) else None
        return pool

    def _shared_pool(self) -> dict[str, Any] | None:
        return msgspec.to_builtins(self._pool_handle, builtin_types=[bytes])

    # Stages.

    def encode(self, state: DiffusionRequestState, inputs: dict[str, Any]) -> dict[str, Tensor]:
        encoded = self.native.encode(state, inputs)
        if state.latents is None:
            encoded["latents"] = self.native.initial_latents(state, inputs)
        return encoded

    def forward(self, states: Sequence[DiffusionRequestState]) -> Predictions:
        self.loras.activate(states[0].loras)
        return self.denoiser.predict(states)

    def decode(self, state: DiffusionRequestState) -> Decoded:
        return self.native.post_decode(state)

    def generate(
        self,
        states: Sequence[DiffusionRequestState],
        inputs: Sequence[dict[str, Any]],
        on_step: Callable[[int, int], None],
    ) -> list[Decoded]:
        """All stages at once, for a pipeline that keeps its own loop."""
        assert isinstance(self.family, WholeFamily)
        return self.family.generate(states, inputs, on_step)

    def read_pages(self, pool: Tensor, pages: Sequence[int]) -> Tensor:
        """Copy pages out of another replica's pool."""
        return pool[:, list(pages)]

    def check_device(self) -> None:
        """Follows each failed request. Some CUDA errors spoil every later call; raising them restarts the worker."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def spare_bytes(self) -> int:
        """Device memory that the pool may take, after the heaviest usual requests have run."""
        return devices.spare_bytes(self.device, self.od_config.gpu_memory_utilization)

    # Collective methods. Only the engine itself may call those with an underscore.

    @collective
    def ping(self) -> int:
        return self.rank

    @collective
    def weight_bytes(self) -> dict[str, int]:
        """What this rank holds: in all, and of the transformers' blocks."""
        blocks = (
            [self.family[key].blocks for key in self.family.transformers]
            if isinstance(self.family, NativeFamily)
            else []
        )
        total, *parts = (
            sum(tensor.numel() * tensor.element_size() for tensor in (*module.parameters(), *module.buffers()))
            for module in (self.family, *blocks)
        )
        return {"total": total, "blocks": sum(parts)}

    @collective
    def _affordable_pages(self) -> int:
        assert self.kv_backend.kv_cache_config is not None
        return self.kv_backend.kv_cache_config.num_blocks + self.spare_bytes() // self.kv_backend.page_bytes()

    @collective
    def _clear_caches(self) -> None:
        self.family.clear_caches()

    @collective
    def _latents(self, request_id: str) -> TensorHandle | None:
        state = self.states.get(request_id)
        if state is None or state.latents is None or not self.grid.is_leader:
            return None
        latents = self.native.unpack_latents(state, state.latents)
        return tensors.export(latents if state.sampling.output_device == "cuda" else latents.cpu())

    @collective
    def _sleep(self) -> None:
        self.family.clear_caches()
        if isinstance(self.family, NativeFamily):
            self.kv_backend.release_kv_cache()
            self.denoiser.forget_batches()
            self.loras.clear()
            self._pool_handle = None
        self.family.to("cpu")
        devices.release_all_memory(self.device)

    @collective
    def _wake_up(self) -> dict[str, Any] | None:
        self.family.to(self.device)
        if isinstance(self.family, NativeFamily):
            self.kv_backend.refresh_block_table_layout()
        return self._shared_pool()

    @collective
    def _start_profile(self, prefix: str) -> None:
        if self._profile is not None:
            raise InvalidRequestError("a profile is already being recorded")
        path = Path(self.od_config.profile_dir) / f"{prefix}_rank{self.rank}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        profiler = torch.profiler.profile(record_shapes=True)
        profiler.start()
        self._profile = (profiler, path)

    @collective
    def _stop_profile(self) -> str:
        if self._profile is None:
            raise InvalidRequestError("no profile is being recorded")
        (profiler, path), self._profile = self._profile, None
        profiler.stop()
        profiler.export_chrome_trace(str(path))
        return str(path.absolute())
