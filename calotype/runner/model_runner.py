"""One rank's model: loading it, its stages, and the methods that callers may reach."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import msgspec
import torch
from torch import Tensor

from calotype.attention import AttentionBackend
from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError, describe
from calotype.handle import TensorHandle
from calotype.inputs.checkpoint import Checkpoint
from calotype.inputs.lora_files import resolve_loras
from calotype.ipc import tensors
from calotype.ipc.messages import Loaded
from calotype.layers.batch import ForwardBatch
from calotype.layers.quant import PackedLinear
from calotype.loader.components import Loader
from calotype.loader.library_logs import adopt_library_logs
from calotype.loader.lora.merge import merge_loras
from calotype.memory.movable import bytes_of
from calotype.models.base.family import Decoded, Family, NativeFamily, WholeFamily
from calotype.models.base.state import DiffusionRequestState
from calotype.models.registry import choose_planner
from calotype.plugins import import_class
from calotype.runner import device as devices
from calotype.runner.cancelling import make_decoders_cancellable
from calotype.runner.forward_batch import ForwardBatchBuilder
from calotype.runner.kernels import choose_kernels, choose_quantiser
from calotype.runner.kv_backend import DiffusionKVModelRunnerBackend
from calotype.runner.kv_pool import KVPool
from calotype.runner.parallel import RankGrid
from calotype.runner.residency import Residency, plan_residency
from calotype.runner.rows import Predictions, Row, split_predictions
from calotype.runner.skipping import BlockSkipper
from calotype.runner.step_graphs import StepGraphs
from calotype.runner.updating import WeightUpdater
from calotype.weight_update import WeightUpdate

F = TypeVar("F", bound=Callable[..., Any])


def collective(method: F) -> F:
    """Let `collective_rpc` call this method of a runner. Its arguments and result are plain values and tensors."""
    method.is_collective = True  # type: ignore[attr-defined]
    return method


class DiffusionModelRunner:
    """Subclass it to add collective methods or wrap a stage, and name the class in `diffusion_model_runner_cls`.

    `rank` counts over all replicas. `encode` and `decode` run on a replica's leader alone.
    """

    generate_is_reentrant: ClassVar[bool] = False
    """A subclass that wraps `generate` sets this if another call may enter it while one is within `on_step`."""

    family: Family
    weight_updater: WeightUpdater
    kv_pool: KVPool | None = None
    """Only a native family has this and the rest."""
    batch_builder: ForwardBatchBuilder
    block_skipper: BlockSkipper
    _step_graphs: StepGraphs | None = None

    def __init__(self, od_config: DiffusionConfig, rank: int, store_path: str) -> None:
        self.od_config = od_config
        self.rank = rank
        self.device = devices.choose_device(od_config, rank)
        self.dtype = devices.choose_dtype(od_config, self.device)
        self.grid = RankGrid(od_config, rank, self.device, store_path)
        self.asleep = False  # a worker that replaces one during a sleep is so from the start
        self.residency = Residency()
        self.states: dict[str, DiffusionRequestState] = {}
        self.decoding = threading.Lock()
        """The second thread holds this while it uses the VAE."""
        self._profile: tuple[torch.profiler.profile, Path] | None = None

    @property
    def native(self) -> NativeFamily:
        assert isinstance(self.family, NativeFamily)
        return self.family

    @property
    def kv_backend(self) -> DiffusionKVModelRunnerBackend:
        if self.kv_pool is None:
            raise AttributeError("only a native family has a kv_backend")
        return self.kv_pool.backend

    @property
    def weights_device(self) -> torch.device:
        return torch.device("cpu") if self.asleep else self.device

    # Start-up.

    def load_model(self, checkpoint: Checkpoint, announce: Callable[[str], None]) -> Loaded:
        announce("importing diffusers")
        adopt_library_logs(self.od_config.log_prompts)
        planner = choose_planner(checkpoint, self.od_config)
        grid = self.grid
        quantiser = choose_quantiser(self.od_config, self.device, self.dtype)
        loader = Loader(
            checkpoint,
            self.od_config,
            self.device,
            self.dtype,
            grid.tensor,
            grid.is_leader,
            announce,
            self.asleep,
            quantiser=quantiser,
            may_pause=self.generate_is_reentrant or type(self).generate is DiffusionModelRunner.generate,
        )
        self.residency = plan_residency(loader, planner, grid.control)
        self._load_family(import_class(planner.family, Family), self.residency.placing(loader))
        loaded = Loaded(
            str(self.device),
            str(self.dtype).removeprefix("torch."),
            "diffusers",
            [],
            1,
            self.family.report(),
            memory=self.residency.figures(),
            fp8_products=quantiser.has_fp8_products,
        )
        if isinstance(self.family, NativeFamily):
            if self.device.type == "cuda":
                announce("choosing kernels")
            layers = list(map(grid.own_heads, self.family.attention_layers().values()))
            kernels = choose_kernels(self.od_config, planner, checkpoint, layers, self.device, self.dtype)
            pool = self._set_up_steps(kernels.attention)
            loaded.attention_backend = kernels.attention.name
            loaded.attention_timings = kernels.timings
            loaded.fused_chains = kernels.fused_chains
            loaded.cuda_graphs = self.residency.replays_steps and self._step_graphs is not None
            loaded.cache_roles = pool.cache_roles
            if planner.stores_kv:
                usual, most = zip(*grid.control.gather_values(self.residency.pool_pages()), strict=True)
                loaded.default_pages = min(filter(None, usual), default=pool.default_pages())
                loaded.most_pages = min(most)
        devices.release_cached_memory(self.device)
        return loaded

    def _load_family(self, family_class: type[Family], loader: Loader) -> None:
        with devices.explaining_shortage(self.device, "loading the model", "or pass offload='blocks'"):
            self.family = family_class(loader).eval()
            merge_loras(loader, self.family.lora_cache)
        if self.od_config.quantization and not any(isinstance(layer, PackedLinear) for layer in self.family.modules()):
            raise InvalidRequestError("this model has no layer that can be quantised; leave quantization unset")
        self.residency.adopt(self.family, loader)
        self.weight_updater = WeightUpdater(loader, self.family, self.residency)
        make_decoders_cancellable(self.family)

    def _set_up_steps(self, attention: AttentionBackend) -> KVPool:
        config = self.od_config
        self.kv_pool = KVPool(config, self.native, attention, self.grid)
        self.batch_builder = ForwardBatchBuilder(self.native, self.kv_pool, self.grid.sequence, one_form=config.compile)
        self.block_skipper = BlockSkipper(self.batch_builder, self.grid.sequence)
        is_alone = self.grid.tensor.size == self.grid.sequence.size == 1  # ranks could not agree on a failed recording
        if is_alone and any(transformer.replays for transformer in self.native.transformers.values()):
            self._step_graphs = StepGraphs(self.native)
        if config.compile:
            from calotype.runner.compiling import compile_blocks  # the compiler takes seconds to import

            for expert in self.native.transformers:
                compile_blocks(self.native[expert])
        return self.kv_pool

    def allocate_pool(self, num_pages: int) -> dict[str, Any] | None:
        """Replace the K/V pool. Returns its handle as plain values, if other replicas can use one."""
        if self.kv_pool is None:
            return None
        self.family.graphs.clear()
        if self.asleep:
            self.kv_pool.postpone(num_pages)
            return None
        return self.kv_pool.allocate(num_pages)

    # Stages.

    def encode(self, state: DiffusionRequestState, inputs: dict[str, Any]) -> dict[str, Tensor]:
        encoded = self.native.encode(state, inputs)
        if state.latents is None and "latents" not in encoded:
            encoded["latents"] = self.native.initial_latents(state, inputs)
        return encoded

    def forward(self, states: Sequence[DiffusionRequestState]) -> Predictions:
        """Run this rank's rows of `states`, which share an expert and their LoRAs. No state changes."""
        self.family.use_loras(states[0].loras)
        self.block_skipper.discard()
        self.batch_builder.write_contexts(states)
        rows = self.batch_builder.rows(states)
        if not rows:
            return {}
        family = self.native
        expert = family.expert(states[0])
        transformer = family[expert]
        if any(state.sampling.quality == "fast" for state in states) and len(transformer.blocks) > 1:
            targets = self.block_skipper.predict(rows, expert, transformer)
        else:
            with self.batch_builder.build(rows, transformer) as batch:
                targets = self.grid.sequence.join(self._denoise(rows, batch, expert), batch.layout.rank_targets)
        return split_predictions(rows, targets)

    def _denoise(self, rows: Sequence[Row], batch: ForwardBatch, expert: str) -> Tensor:
        graphs = self._step_graphs
        if graphs and self.residency.replays_steps and graphs.suits(rows, batch, expert):
            return graphs.run(batch, expert)
        return self.native.denoise_step(batch, expert)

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
        devices.synchronize(self.device)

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
        blocks = 0
        if isinstance(self.family, NativeFamily):
            blocks = sum(bytes_of(self.family[expert].blocks) for expert in self.family.transformers)
        return {"total": bytes_of(self.family), "blocks": blocks}

    @collective
    def _affordable_pages(self) -> int:
        assert self.kv_backend.kv_cache_config is not None
        return self.kv_backend.kv_cache_config.num_blocks + self.spare_bytes() // self.kv_backend.page_bytes()

    @collective
    def _clear_caches(self) -> None:
        self.family.clear_caches()

    @collective
    def _why_not_lora(self, path: str) -> str | None:
        try:
            self.family.use_loras(resolve_loras(path, 1))
        except InvalidRequestError as error:
            return describe(error)
        self.family.use_loras(())
        return None

    @collective
    def _check_weights(self, update: dict[str, Any]) -> tuple[str | None, dict[str, str]]:
        """Why the update is refused, or else the names of its tensors."""
        try:
            return None, self.weight_updater.check(msgspec.convert(update, WeightUpdate), self.weights_device)
        except InvalidRequestError as error:
            return describe(error), {}

    @collective
    def _update_weights(self, update: dict[str, Any]) -> None:
        with self.decoding:  # an aborted request's preview may still be running
            self.weight_updater.apply(msgspec.convert(update, WeightUpdate), self.weights_device)

    @collective
    def _latents(self, request_id: str) -> TensorHandle | None:
        state = self.states.get(request_id)
        if state is None or state.latents is None or not self.grid.is_leader:
            return None
        latents = self.family.unpack_latents(state, state.latents)
        return tensors.export(latents if state.sampling.output_device == "cuda" else latents.cpu())

    @collective
    def _sleep(self) -> None:
        self.asleep = True
        self.family.release_derived()
        if self.kv_pool is not None:
            self.kv_pool.release()
            self.batch_builder.forget()
        with self.decoding, self.residency.set_aside():  # an aborted request's preview may still be running
            self.family.to("cpu")
        devices.release_all_memory(self.device)

    @collective
    def _wake_up(self) -> dict[str, Any] | None:
        with devices.explaining_shortage(self.device, "waking up", "and try again"), self.residency.set_aside():
            self.family.to(self.device)
        self.asleep = False
        if self.kv_pool is None:
            return None
        return self.kv_pool.restore()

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
        profiler, path = self._profile
        self._profile = None
        profiler.stop()
        profiler.export_chrome_trace(str(path))
        return str(path.absolute())
