"""The plan with which a GPU worker starts, and the refusal of a model that fits in no way."""

import dataclasses
from dataclasses import dataclass

from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError
from calotype.loader.components import Loader
from calotype.memory import host
from calotype.memory.plan import HOST_MARGIN, Footprint, MemoryPlan, placements, plan_memory
from calotype.memory.wording import gib, host_shortage, summary
from calotype.runner import device as devices
from calotype.runner.forecast import Forecast
from calotype.runner.parallel import Group


@dataclass(frozen=True)
class FirstPlan:
    """`room` is all that the GPU had free, of which the plan's budget is the allowed share."""

    plan: MemoryPlan
    room: int


def make_first_plan(loader: Loader, forecast: Forecast, replica: Group) -> FirstPlan:
    """Tells the user of it. All ranks of the `replica` must call it."""
    config = loader.config
    footprint = forecast.footprint
    room, budget = devices.room_for_model(loader.device, config.gpu_memory_utilization, loader.asleep)
    plan, usual = forecast.first_plan(config, budget)

    if shortage := _host_shortage(sum(replica.gather_values(plan.placement.on_host)), config):
        if config.offload != "auto" or footprint.total + plan.pool > room:
            weights = f"the weights take {gib(footprint.total)} and the GPU has {gib(room)}"
            raise InvalidRequestError(f"{weights}; {shortage}; {smaller_weights(config)}, or free some host memory")
        loader.warn(f"nothing is offloaded, though the GPU is short of room: {shortage}")
        plan = plan_memory(footprint, "none", budget, plan.pool, plan.work)
    _require_room(plan, footprint, room, config)

    loader.announce(summary(plan, footprint))
    if not plan.fits:
        figures = f"may need {gib(plan.peak)}, and the plan may use {gib(budget)} of this GPU"
        advice = "with offload='auto' it fits" if _fits_with_auto(config, forecast, budget) else "smaller ones may work"
        loader.warn(f"a request of the default size {figures}; {advice}")
    elif usual and usual.tiled:
        loader.warn("a request of the default size fits this GPU only with vae_tiling=True")
    if config.offload == "auto" and plan.placement.offload != "none" and _fits_by_default(loader, forecast):
        loader.warn("only gpu_memory_utilization makes this model offload; offload='none' keeps it on the GPU")
    return FirstPlan(plan, room)


def smaller_weights(config: DiffusionConfig) -> str:
    if config.quantization is None:
        return "pass quantization='fp8' or 'int8', which about halves 16-bit weights, give smaller files"
    return "give smaller files, such as 4-bit GGUF ones, with quantization='int8'"


def _host_shortage(needed: int, config: DiffusionConfig) -> str:
    """Other replicas may have taken their shares already, so the sum is compared only with all there is."""
    if not needed:
        return ""
    memory = host.host_memory()
    of_replica = host_shortage(needed + HOST_MARGIN, memory.available)
    return of_replica or host_shortage(needed * config.data_parallel_size + HOST_MARGIN, memory.total)


def _require_room(plan: MemoryPlan, footprint: Footprint, room: int, config: DiffusionConfig) -> None:
    needed = plan.placement.on_gpu
    if needed <= room:
        return
    advice = "free the GPU of other programs, or pass device='cpu'"
    if any(placement.on_gpu <= room for placement in placements(footprint, "auto")):
        advice = "pass offload='auto'"
    figures = f"the weights take {gib(needed)} of the GPU, which has {gib(room)} free"
    raise InvalidRequestError(f"with offload={config.offload!r} {figures}; {advice}")


def _fits_with_auto(config: DiffusionConfig, forecast: Forecast, budget: int) -> bool:
    if config.offload == "auto":  # which would offload, if the host had room
        return False
    plan, _ = forecast.first_plan(dataclasses.replace(config, offload="auto"), budget)
    return plan.fits


def _fits_by_default(loader: Loader, forecast: Forecast) -> bool:
    _, budget = devices.room_for_model(loader.device, DiffusionConfig.gpu_memory_utilization, loader.asleep)
    plan, _ = forecast.first_plan(loader.config, budget)
    return plan.placement.offload == "none"
