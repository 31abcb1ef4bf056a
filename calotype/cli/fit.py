"""`calotype doctor MODEL`: the memory plan that an engine would make, without the weights."""

import dataclasses
from collections.abc import Iterator

import torch

from calotype.attention import fp8_checks
from calotype.cli.options import flag_of
from calotype.cli.outlines import planner_without_weights
from calotype.config import DiffusionConfig
from calotype.engine.startup import check_layout
from calotype.errors import InvalidRequestError
from calotype.inputs.hub_outline import Outline
from calotype.inputs.lora_files import find_merged_loras, is_on_hub, parse_entries
from calotype.inputs.own_requests import USUAL_SIDE
from calotype.inputs.planner import Planner
from calotype.loader.blank import CheckingLoader
from calotype.loader.components import Loader
from calotype.loader.quantiser import Quantiser
from calotype.memory.host import host_memory
from calotype.memory.plan import HOST_MARGIN, MemoryPlan
from calotype.memory.wording import gib, what_is_offloaded
from calotype.request import DiffusionRequest
from calotype.runner import device as devices
from calotype.runner.forecast import Forecast, NativeForecast, make_forecast, usual_request, workload_of
from calotype.runner.parallel import Group
from calotype.runner.residency import refuse_offload_on_cpu

_BYTES_PER_ADVERTISED_GB = 0.9897 * 2**30  # an H100 "80GB" has 79.18 GiB

Line = tuple[str, str]


def report(config: DiffusionConfig, gpu_gb: float | None, size: dict[str, int]) -> int:
    """Print the plan for a GPU of `gpu_gb`, or else for this machine's. Returns 1 if the request would not fit.

    `size` has the request's arguments that differ from the defaults.
    """
    _check_local_loras(config)
    with planner_without_weights(config) as (planner, outlines):
        check_layout(config, planner)
        fit = _Fit(config, planner, gpu_gb, size)
        for name, text in (_family_line(planner), _download_line(outlines), *fit.lines()):
            print(f"{name:<12} {text}", flush=True)
    return 1 if fit.is_short else 0


def _check_local_loras(config: DiffusionConfig) -> None:
    entries = parse_entries(config.merged_lora, config.max_loras, "merged_lora")
    local = [entry._asdict() for entry in entries if not is_on_hub(entry.path)]
    find_merged_loras(dataclasses.replace(config, merged_lora=local))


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


def _planned_request(planner: Planner, size: dict[str, int]) -> DiffusionRequest | None:
    """None where the plan is made without one."""
    if not planner.supports_step_execution:
        return None
    try:
        return usual_request(planner, **size)
    except InvalidRequestError:
        if size:
            raise
        return None


def _describe(request: DiffusionRequest) -> str:
    sampling = request.sampling_params
    frames = f", {sampling.num_frames} frames" if sampling.num_frames else ""
    picture = f", with a {USUAL_SIDE} px picture as input" if "image" in request.inputs else ""
    return f"{sampling.width}x{sampling.height}{frames}{picture}"


def _outcome(plan: MemoryPlan, needs_tiling: bool) -> str:
    if not plan.fits:
        return "does not fit"
    return "fits only with vae_tiling=True" if needs_tiling else "fits"


class _Fit:
    """Of a replica's leader, which holds the most."""

    def __init__(self, config: DiffusionConfig, planner: Planner, gpu_gb: float | None, size: dict[str, int]) -> None:
        self._config = config
        self._planner = planner
        self._gpu_gb = gpu_gb
        self._device = torch.device("cuda") if gpu_gb else devices.choose_device(config, rank=0)
        self._dtype = devices.choose_dtype(config, self._device)
        self.is_short = False
        self._check_flags(size)
        self._request = _planned_request(planner, size)

    def _check_flags(self, size: dict[str, int]) -> None:
        if self._gpu_gb and self._config.device == "cpu":
            raise InvalidRequestError("--gpu-gb does not go with --device cpu")
        is_on_cpu = self._device.type == "cpu"
        if is_on_cpu:
            refuse_offload_on_cpu(self._config)
        if size and (is_on_cpu or not self._planner.supports_step_execution):
            flag = flag_of(next(iter(size)))
            raise InvalidRequestError(f"{flag} changes the plan only for a native family on a GPU")

    def lines(self) -> Iterator[Line]:
        forecast = self._forecast(self._config)
        footprint = forecast.footprint
        precision = self._config.quantization or f"{self._dtype} or as stored".removeprefix("torch.")
        shares = f"encoders {gib(footprint.encoder_bytes)}, blocks {gib(footprint.block_bytes)}"
        where = " on the fullest GPU" if self._config.replica_size > 1 else ""
        yield "weights", f"{gib(footprint.total)} in {precision}{where}: {shares}, others {gib(footprint.fixed)}"
        if self._device.type == "cpu":
            self.is_short = footprint.total > host_memory().available
            yield "host memory", f"{gib(host_memory().available)} available"
            yield "plan", "none, as it would run on the CPU; pass --gpu-gb N to plan for a GPU"
            return

        name, budget = self._gpu(self._config)
        plan, needs_tiling = self._plan(forecast, self._config)
        placement = plan.placement
        yield "GPU", f"{name}, of which the engine may use {gib(max(0, budget))}"
        if self._request is not None:
            yield "request", _describe(self._request)
        yield "offload", what_is_offloaded(plan, footprint)
        yield "peak", f"{gib(plan.peak)}: weights {gib(placement.on_gpu)}, pool {gib(plan.pool)}, work {gib(plan.work)}"
        needed = f"{gib(self._on_host(plan))} needed" + (" by all workers" if self._config.world_size > 1 else "")
        yield "host memory", f"{needed}, {gib(host_memory().available)} available here"

        host_is_short = placement.on_host > 0 and self._on_host(plan) + HOST_MARGIN > host_memory().available
        self.is_short = not plan.fits or (host_is_short and not self._gpu_gb)  # another GPU is in another machine
        verdict = f"it {_outcome(plan, needs_tiling)}"
        if plan.fits and host_is_short:
            verdict += ", but needs more host memory than is available here"
        yield "verdict", verdict
        if not plan.fits or host_is_short or placement.streamed:
            yield from self._alternatives(forecast, plan)

    def _alternatives(self, forecast: Forecast, plan: MemoryPlan) -> Iterator[Line]:
        config = self._config
        if config.offload != "auto":
            yield self._line_for("--offload auto", forecast, dataclasses.replace(config, offload="auto"))
        if config.quantization is None:
            quantised = dataclasses.replace(config, quantization="fp8")
            yield self._line_for("--quantization fp8", self._forecast(quantised), quantised)
        if not plan.fits and config.gpu_memory_utilization < 1:
            whole_card = dataclasses.replace(config, gpu_memory_utilization=1)
            yield self._line_for("--gpu-memory-utilization 1", forecast, whole_card)

    def _line_for(self, flag: str, forecast: Forecast, config: DiffusionConfig) -> Line:
        plan, needs_tiling = self._plan(forecast, config)
        if not plan.fits:
            return "or", f"with {flag} it does not fit either"
        outcome = _outcome(plan, needs_tiling)
        offloaded = what_is_offloaded(plan, forecast.footprint)
        return "or", f"with {flag} it {outcome}, offloading {offloaded} ({gib(self._on_host(plan))} of host memory)"

    def _plan(self, forecast: Forecast, config: DiffusionConfig) -> tuple[MemoryPlan, bool]:
        """Also whether the request needs tiling. An engine never offloads less than it does at its start."""
        _, budget = self._gpu(config)
        first, workload = forecast.first_plan(config, budget)
        if not isinstance(forecast, NativeForecast) or self._request is None:
            return first, workload is not None and workload.tiled
        asked = dataclasses.replace(forecast, usual=workload_of(self._request, config))
        plan, workload = asked.first_plan(config, budget)
        if plan.placement.on_gpu > first.placement.on_gpu:
            plan = dataclasses.replace(plan, placement=first.placement, pool=first.pool)
        return plan, workload.tiled

    def _on_host(self, plan: MemoryPlan) -> int:
        """At most, as the other ranks of a replica have no encoders."""
        return plan.placement.on_host * self._config.world_size

    def _gpu(self, config: DiffusionConfig) -> tuple[str, int]:
        """Its name, and the budget."""
        utilization = config.gpu_memory_utilization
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
        return make_forecast(CheckingLoader.like(loader), type(self._planner))
