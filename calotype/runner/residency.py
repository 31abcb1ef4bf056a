"""Where one rank's weights are: the first plan, and its changes as larger requests come and go."""

import contextlib
import dataclasses
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from calotype.errors import InvalidRequestError
from calotype.inputs.planner import Planner
from calotype.loader.components import Loader
from calotype.logs import get_logger
from calotype.memory import host
from calotype.memory.offload import Offloader, Uploader
from calotype.memory.plan import HOST_MARGIN, MemoryPlan, placements, plan_memory
from calotype.memory.wording import gib, host_shortage, summary
from calotype.memory.work import Workload
from calotype.models.base.family import Family, NativeFamily
from calotype.request import DiffusionRequest
from calotype.runner import device as devices
from calotype.runner.forecast import Forecast, NativeForecast, make_forecast, movable_in, workload_of
from calotype.runner.parallel import Group

logger = get_logger(__name__)


class Residency:
    """All weights on the device, without a plan. That is how it is on a CPU."""

    streams_encoders = False

    def placing(self, loader: Loader) -> Loader:
        return loader

    def adopt(self, family: Family, loader: Loader) -> None:
        """Take over the weights that `placing`'s loader has loaded."""

    def pool_pages(self) -> tuple[int | None, int]:
        """The pool's usual size, if the plan settles it, and the size to which offload lets it grow."""
        return None, 0

    def admit(self, requests: Iterable[DiffusionRequest], pool_pages: int) -> None:
        """Make room for requests that are about to run."""

    def release(self, request_ids: Iterable[str]) -> None:
        """Let weights come back that these requests had displaced."""

    def refit(self) -> None:
        """Call when the LoRAs may have changed."""

    def set_aside(self) -> AbstractContextManager[None]:
        """For moving the family, which must leave offloaded weights where they are."""
        return contextlib.nullcontext()

    def figures(self) -> dict[str, Any]:
        return {"offload": "none"}

    def explain_shortage(self, request_id: str) -> str:
        """The end of an out-of-memory error."""
        return ""


def plan_residency(loader: Loader, planner_class: type[Planner], replica: Group) -> Residency:
    """Before any weight is loaded. All ranks of the `replica` must call it."""
    config = loader.config
    if loader.device.type != "cuda":
        if config.offload in ("encoders", "blocks"):
            raise InvalidRequestError(f"offload={config.offload!r} needs a GPU, and this engine runs on the CPU")
        return Residency()
    loader.announce("planning memory")
    try:
        forecast = make_forecast(loader, planner_class)
    except Exception as error:  # a family from outside may need values as it is built
        if config.offload in ("encoders", "blocks"):
            raise InvalidRequestError(
                f"offload={config.offload!r} needs a memory plan, which failed: {error}"
            ) from error
        logger.warning("nothing will be offloaded, because the model's memory cannot be planned: %s", error)
        replica.gather_values(0)
        return Residency()
    return PlannedResidency(loader, forecast, replica)


class PlannedResidency(Residency):
    def __init__(self, loader: Loader, forecast: Forecast, replica: Group) -> None:
        self._config = config = loader.config
        self._forecast = forecast
        self._room, budget = devices.room_for_model(loader.device, config.gpu_memory_utilization, loader.asleep)
        self._usual: Workload | None
        self._first, self._usual = forecast.first_plan(config, budget)
        self._check_host(sum(replica.gather_values(self._first.placement.on_host)), loader)
        self._check_gpu()
        self.plan = self._first
        self._offloader: Any = None
        self._workloads: dict[str, Workload] = {}
        self._pool_pages = 0
        self._host_shortage = ""
        loader.announce(summary(self.plan, forecast.footprint))
        if not self.plan.fits or (self._usual and self._usual.tiled):
            loader.warn(self._default_size_warning())

    @property
    def streams_encoders(self) -> bool:  # type: ignore[override]
        return self.plan.placement.offload != "none"

    def _check_host(self, needed: int, loader: Loader) -> None:
        """Other replicas may have taken their shares already, so the sum is compared only with all there is."""
        memory = host.host_memory()
        shortage = host_shortage(needed + HOST_MARGIN, memory.available)
        shortage = shortage or host_shortage(needed * self._config.data_parallel_size + HOST_MARGIN, memory.total)
        if not needed or not shortage:
            return
        first = self._first
        if self._config.offload != "auto" or self._forecast.footprint.total + first.pool > self._room:
            weights = f"the weights take {gib(self._forecast.footprint.total)} and the GPU has {gib(self._room)}"
            raise InvalidRequestError(f"{weights}; {shortage}; {self._smaller_weights()}, or free some host memory")
        loader.warn(f"nothing is offloaded, though the GPU is short of room: {shortage}")
        self._first = plan_memory(self._forecast.footprint, "none", first.budget, first.pool, first.work)

    def _check_gpu(self) -> None:
        needed = self._first.placement.on_gpu
        if needed <= self._room:
            return
        least = min(placement.on_gpu for placement in placements(self._forecast.footprint, "auto"))
        advice = "free the GPU of other programs, or pass device='cpu'"
        if least <= self._room:
            advice = "pass offload='auto'"
        raise InvalidRequestError(
            f"with offload={self._config.offload!r} the weights take {gib(needed)} of the GPU, which has "
            f"{gib(self._room)} free; {advice}"
        )

    def _default_size_warning(self) -> str:
        if self.plan.fits:
            return "a request of the default size fits this GPU only with vae_tiling=True"
        return (
            f"a request of the default size may need {gib(self.plan.peak)}, and the plan may use "
            f"{gib(self.plan.budget)} of this GPU; smaller ones may work"
        )

    def _smaller_weights(self) -> str:
        if self._config.quantization is None:
            return "pass quantization='fp8' or 'int8', which about halves 16-bit weights, give smaller files"
        return "give smaller files, such as 4-bit GGUF ones, with quantization='int8'"

    def placing(self, loader: Loader) -> Loader:
        return self._forecast.placing(loader, self.plan.placement)

    def adopt(self, family: Family, loader: Loader) -> None:
        self._family = family
        if isinstance(family, NativeFamily):
            self._offloader = Offloader(movable_in(family), Uploader(family.device))
            self._offloader.apply(self.plan.placement)
        else:
            from calotype.models.adapter.family import DiffusersAdapter
            from calotype.models.adapter.offload import GroupOffloader

            assert isinstance(family, DiffusersAdapter)
            self._offloader = GroupOffloader(family.parts, loader.components_on_host, family.device)

    def pool_pages(self) -> tuple[int | None, int]:
        forecast = self._forecast
        if not isinstance(forecast, NativeForecast):
            return None, 0
        least = min(placement.on_gpu for placement in placements(forecast.footprint, self._config.offload))
        usual = forecast.pages_in(self._first.pool) if self._first.placement.offload != "none" else None
        return usual, forecast.pages_in(self._first.budget - least)

    def admit(self, requests: Iterable[DiffusionRequest], pool_pages: int) -> None:
        self._workloads |= {request.request_id: workload_of(request, self._config) for request in requests}
        self._pool_pages = pool_pages
        self.refit()

    def release(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self._workloads.pop(request_id, None)
        self.refit()

    def refit(self) -> None:
        """It never goes below the first plan, which is the one that users have been told."""
        if self._config.offload != "auto" or not isinstance(self._forecast, NativeForecast):
            return
        plan = self._plan_for(list(self._workloads.values()), "auto")
        if plan.placement.on_gpu >= self._first.placement.on_gpu:
            plan = dataclasses.replace(plan, placement=self._first.placement)
        self._host_shortage = ""
        if plan.placement == self.plan.placement:
            self.plan = plan
            return
        more = plan.placement.on_host - self._offloader.bytes_on_host()
        if more > 0:
            self._host_shortage = host_shortage(more + HOST_MARGIN, host.host_memory().available)
        if not self._host_shortage:
            logger.info("%s", summary(plan, self._forecast.footprint))
            self._offloader.apply(plan.placement)
            self.plan = plan

    def _plan_for(self, workloads: list[Workload], offload: str) -> MemoryPlan:
        forecast = self._forecast
        assert isinstance(forecast, NativeForecast)
        if not workloads:
            return self._first
        pages = self._pool_pages
        if self._first.placement.offload == "none":  # a pool that has room to give up does so before weights move
            pages = min(pages, max(workload.pages for workload in workloads))
        work = forecast.work.bytes_for(workloads) + self._family.lora_cache.held_bytes()
        plan = plan_memory(forecast.footprint, offload, self._first.budget, pages * forecast.page_bytes, work)
        return dataclasses.replace(plan, pool=self._pool_pages * forecast.page_bytes)

    def set_aside(self) -> AbstractContextManager[None]:
        return self._offloader.set_aside()

    def figures(self) -> dict[str, Any]:
        placement = self.plan.placement
        return {
            "offload": placement.offload,
            "streamed_blocks": placement.streamed,
            "weights_on_gpu_bytes": placement.on_gpu,
            "weights_on_host_bytes": placement.on_host,
            "predicted_peak_bytes": self.plan.peak,
            "budget_bytes": self.plan.budget,
        }

    def explain_shortage(self, request_id: str) -> str:
        on_gpu = self.plan.placement.on_gpu
        figures = f"The weights take {gib(on_gpu)} of the GPU's {gib(self._room)}"
        if self._host_shortage:
            return f"{figures}, and cannot leave it: {self._host_shortage}; {self._smaller_weights()}, or free some"
        if isinstance(self._forecast, NativeForecast):
            workload = self._workloads.get(request_id)
            if workload and self._config.offload != "auto":
                plan = self._plan_for([workload], "auto")
                if plan.placement.on_gpu < on_gpu and plan.placement.on_gpu + plan.work <= plan.budget:
                    return f"{figures}; with offload='auto' the engine makes room for this request"
            return figures
        (streamed,) = placements(self._forecast.footprint, "blocks")
        if streamed.on_gpu < on_gpu:
            return f"{figures}; offload='blocks' frees {gib(on_gpu - streamed.on_gpu)} of that"
        return figures
