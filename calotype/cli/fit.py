"""`calotype doctor MODEL`: the memory plan that an engine would make, without the weights."""

import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from calotype.attention import fp8_checks
from calotype.config import DiffusionConfig
from calotype.engine.startup import check_layout
from calotype.errors import InvalidRequestError
from calotype.inputs.checkpoint import Checkpoint
from calotype.inputs.hub_outline import Outline
from calotype.inputs.planner import Planner
from calotype.loader.components import Loader
from calotype.loader.quantiser import Quantiser
from calotype.memory.host import host_memory
from calotype.memory.plan import HOST_MARGIN, MemoryPlan
from calotype.memory.wording import gib, what_is_offloaded
from calotype.models.registry import choose_planner
from calotype.runner import device as devices
from calotype.runner.forecast import Forecast, make_forecast
from calotype.runner.parallel import Group

_BYTES_PER_ADVERTISED_GB = 0.9897 * 2**30  # an H100 "80GB" has 79.18 GiB

Line = tuple[str, str]


def report(config: DiffusionConfig, gpu_gb: float | None) -> int:
    """Print the plan for a GPU of that size, or else for this machine's. Returns 1 if the model would not fit."""
    outlines: list[Outline] = []
    with tempfile.TemporaryDirectory() as scratch:

        def open_outline(repo_id: str, revision: str | None) -> Outline:
            outlines.append(Outline(repo_id, revision, Path(scratch, str(len(outlines)))))
            return outlines[-1]

        checkpoint = Checkpoint.find(
            config.model, config.revision, components=config.components, variant=config.variant, hub=open_outline
        )
        planner = choose_planner(checkpoint, config)(checkpoint, config)
        check_layout(config, planner)
        fit = _Fit(config, planner, gpu_gb)
        for name, text in (_family_line(planner), _download_line(outlines), *fit.lines()):
            print(f"{name:<12} {text}", flush=True)
    return 1 if fit.is_short else 0


def _family_line(planner: Planner) -> Line:
    how = "natively" if planner.supports_step_execution else "through the diffusers adapter"
    return "family", f"{planner.checkpoint.pipeline}, which runs {how}"


def _download_line(outlines: list[Outline]) -> Line:
    if not outlines:
        return "download", "nothing"
    missing = sum(outline.missing_bytes for outline in outlines)
    total = sum(outline.total_bytes for outline in outlines)
    return "download", f"{_decimal(missing)} still to come, of {_decimal(total)}"


def _decimal(size: int) -> str:
    """As the hub gives sizes."""
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


class _Fit:
    """Of a replica's leader, which holds the most."""

    def __init__(self, config: DiffusionConfig, planner: Planner, gpu_gb: float | None) -> None:
        self._config = config
        self._planner = planner
        self._gpu_gb = gpu_gb
        self._device = torch.device("cuda") if gpu_gb else devices.choose_device(config, rank=0)
        self._dtype = devices.choose_dtype(config, self._device)
        self.is_short = False
        if gpu_gb and config.device == "cpu":
            raise InvalidRequestError("--gpu-gb does not go with --device cpu")

    def lines(self) -> Iterator[Line]:
        forecast = self._forecast(self._config)
        footprint = forecast.footprint
        precision = self._config.quantization or f"{self._dtype} or as stored".removeprefix("torch.")
        shares = f"encoders {gib(footprint.encoder_bytes)}, blocks {gib(footprint.block_bytes)}"
        yield "weights", f"{gib(footprint.total)} in {precision}: {shares}, others {gib(footprint.fixed)}"
        if self._device.type == "cpu":
            self.is_short = footprint.total > host_memory().available
            yield "host memory", f"{gib(host_memory().available)} available"
            yield "plan", "none, as it would run on the CPU; pass --gpu-gb N to plan for a GPU"
            return

        name, budget = self._gpu()
        plan, workload = forecast.first_plan(self._config, budget)
        placement = plan.placement
        yield "GPU", f"{name}, of which the engine may use {gib(budget)}"
        yield "offload", what_is_offloaded(plan, footprint)
        yield "peak", f"{gib(plan.peak)}: weights {gib(placement.on_gpu)}, pool {gib(plan.pool)}, work {gib(plan.work)}"
        yield "host memory", f"{gib(self._on_host(plan))} needed, {gib(host_memory().available)} available here"

        host_is_short = placement.on_host > 0 and self._on_host(plan) + HOST_MARGIN > host_memory().available
        self.is_short = not plan.fits or (host_is_short and not self._gpu_gb)  # another GPU is in another machine
        if not plan.fits:
            yield "verdict", "a request of the default size does not fit"
        elif host_is_short:
            yield "verdict", "it fits the GPU, but needs more host memory than is available here"
        elif workload is not None and workload.tiled:
            yield "verdict", "it fits, but a request of the default size needs vae_tiling=True"
        else:
            yield "verdict", "it fits"
        if not plan.fits or host_is_short or placement.streamed:
            yield from self._alternatives(budget)

    def _alternatives(self, budget: int) -> Iterator[Line]:
        config = self._config
        if config.offload != "auto":
            yield self._line_for("--offload auto", dataclasses.replace(config, offload="auto"), budget)
        if config.quantization is None:
            yield self._line_for("--quantization fp8", dataclasses.replace(config, quantization="fp8"), budget)

    def _line_for(self, flag: str, config: DiffusionConfig, budget: int) -> Line:
        forecast = self._forecast(config)
        plan, _ = forecast.first_plan(config, budget)
        outcome = "fits" if plan.fits else "does not fit either"
        offloaded = what_is_offloaded(plan, forecast.footprint)
        return "or", f"with {flag} it {outcome}, offloading {offloaded} ({gib(self._on_host(plan))} of host memory)"

    def _on_host(self, plan: MemoryPlan) -> int:
        """At most, as the other ranks of a replica have no encoders."""
        return plan.placement.on_host * self._config.world_size

    def _gpu(self) -> tuple[str, int]:
        """Its name, and the budget."""
        utilization = self._config.gpu_memory_utilization
        if self._gpu_gb:
            total = self._gpu_gb * _BYTES_PER_ADVERTISED_GB
            return f"{self._gpu_gb:g} GB", int(total * utilization - devices.CONTEXT_BYTES)
        room, budget = devices.room_for_model(self._device, utilization, asleep=False)
        return f"{torch.cuda.get_device_name(self._device)} with {gib(room)} free", budget

    def _forecast(self, config: DiffusionConfig) -> Forecast:
        ranks = Group(0, config.tensor_parallel_size)
        has_fp8_units = bool(self._gpu_gb) or fp8_checks.may_have_fp8_units(self._device)
        quantiser = Quantiser.of(config, has_fp8_products=config.quantization == "fp8" and has_fp8_units)
        loader = Loader(
            self._planner.checkpoint, config, self._device, self._dtype, ranks, True, print, quantiser=quantiser
        )
        return make_forecast(loader, type(self._planner))
