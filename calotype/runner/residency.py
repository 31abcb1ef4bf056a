"""Where one rank's weights are, as larger requests come and go."""

import contextlib
import dataclasses
from collections.abc import Collection, Hashable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch

from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError
from calotype.inputs.planner import Planner
from calotype.loader.blank import BlankLoader
from calotype.loader.components import Loader
from calotype.logs import get_logger
from calotype.memory import host
from calotype.memory.offload import Offloader, Uploader
from calotype.memory.plan import HOST_MARGIN, MemoryPlan, placements, plan_memory
from calotype.memory.wording import gib, host_shortage, summary
from calotype.memory.work import Workload
from calotype.models.base.family import Family, NativeFamily
from calotype.request import DiffusionRequest
from calotype.runner.first_plan import FirstPlan, make_first_plan, smaller_weights
from calotype.runner.forecast import Forecast, NativeForecast, make_forecast, movable_in, workload_of
from calotype.runner.parallel import Group

logger = get_logger(__name__)

_FIRST_SURPLUS = 0.05  # of the budget
_ROOM_TO_RECORD = 0.05  # of the budget, which is several times what a graph takes
_NAMED_OFFLOADS = ("encoders", "blocks")


class Residency:
    """All weights on the device, without a plan. That is how it is on a CPU."""

    def placing(self, loader: Loader) -> Loader:
        return loader

    def adopt(self, family: Family, loader: Loader) -> None:
        """Take over the weights that `placing`'s loader has loaded."""

    @property
    def streams_encoders(self) -> bool:
        return False

    @property
    def replays_steps(self) -> bool:
        """Whether CUDA graphs are on, and the transformers' weights stay where a graph would look for them."""
        return False

    def fits_decode_beside_steps(self) -> bool:
        """The plan itself has room only for the larger of the two."""
        return True

    def pool_pages(self) -> tuple[int | None, int]:
        """The pool's usual size, if the plan settles it, and the size to which offload lets it grow."""
        return None, 0

    def update(self, new: Iterable[DiffusionRequest], finished: Iterable[str], pool_pages: int) -> None:
        """Make room for the requests that are now here, and for the pool that they will have."""

    def refit(self) -> None:
        """Call when the LoRAs may have changed."""

    def bring_back(self) -> None:
        """Start fetching the weights that have room again. Call between forwards, once the pool has its size."""

    def give_way(self, request_id: str) -> bool:
        """For a request that has run out of memory in spite of the plan. Returns whether anything has left."""
        return False

    def set_aside(self) -> AbstractContextManager[None]:
        """For moving the family, which must leave offloaded weights where they are."""
        return contextlib.nullcontext()

    def send_offloaded_home(self) -> None:
        """For changing the weights: each that has a copy on the host is left with that one alone."""

    def figures(self) -> dict[str, Any]:
        return {"offload": "none"}

    def explain_shortage(self, request_id: str = "") -> str:
        """The end of an out-of-memory error."""
        return ""


def plan_residency(loader: Loader, planner_class: type[Planner], replica: Group) -> Residency:
    """Before any weight is loaded. All ranks of the `replica` must call it."""
    config = loader.config
    if loader.device.type != "cuda":
        refuse_offload_on_cpu(config)
        return Residency()
    loader.announce("planning memory")
    try:
        forecast = make_forecast(BlankLoader.like(loader), planner_class)
    except Exception as error:  # a family from outside may need values as it is built
        if config.offload in _NAMED_OFFLOADS:
            message = f"offload={config.offload!r} needs a memory plan, which failed: {error}"
            raise InvalidRequestError(message) from error
        logger.warning("nothing will be offloaded, because the model's memory cannot be planned: %s", error)
        replica.gather_values(0)
        return Residency()
    kind = _NativeResidency if isinstance(forecast, NativeForecast) else _PipelineResidency
    return kind(config, forecast, make_first_plan(loader, forecast, replica))


def refuse_offload_on_cpu(config: DiffusionConfig) -> None:
    if config.offload in _NAMED_OFFLOADS:
        raise InvalidRequestError(f"offload={config.offload!r} needs a GPU, and this engine runs on the CPU")


class _PlannedResidency(Residency):
    def __init__(self, config: DiffusionConfig, forecast: Forecast, first: FirstPlan) -> None:
        self._config = config
        self._forecast = forecast
        self._room = first.room
        self._first = self._plan = first.plan

    def placing(self, loader: Loader) -> Loader:
        return self._forecast.placing(loader, self._first.placement)

    def figures(self) -> dict[str, Any]:
        placement = self._plan.placement
        return {
            "offload": placement.offload,
            "streamed_blocks": placement.streamed,
            "weights_on_gpu_bytes": placement.on_gpu,
            "weights_on_host_bytes": placement.on_host,
            "predicted_peak_bytes": self._plan.peak,
            "budget_bytes": self._plan.budget,
        }

    def explain_shortage(self, request_id: str = "") -> str:
        on_gpu = self._plan.placement.on_gpu
        return f"The weights take {gib(on_gpu)} of the GPU's {gib(self._room)}{self._remedy(request_id)}"

    def _remedy(self, request_id: str) -> str:
        (streamed,) = placements(self._forecast.footprint, "blocks")
        freed = self._plan.placement.on_gpu - streamed.on_gpu
        return f"; offload='blocks' frees {gib(freed)} of that" if freed > 0 else ""


class _PipelineResidency(_PlannedResidency):
    """The adapter's, whose first plan holds for good."""

    def adopt(self, family: Family, loader: Loader) -> None:
        from calotype.models.adapter.family import DiffusersAdapter
        from calotype.models.adapter.offload import GroupOffloader

        assert isinstance(family, DiffusersAdapter)
        self._offloader = GroupOffloader(family.parts, loader.components_on_host, family.device)

    def set_aside(self) -> AbstractContextManager[None]:
        return self._offloader.set_aside()

    def send_offloaded_home(self) -> None:
        self._offloader.drop_all()


class _NativeResidency(_PlannedResidency):
    """It never offloads less than the first plan, which is the one that users have been told."""

    _forecast: NativeForecast

    def __init__(self, config: DiffusionConfig, forecast: Forecast, first: FirstPlan) -> None:
        super().__init__(config, forecast, first)
        self._workloads: dict[str, Workload] = {}
        self._surpluses: dict[Hashable, int] = {}  # by size, what requests have needed beyond the estimate
        self._pool_pages = 0
        self._host_shortage = ""

    def adopt(self, family: Family, loader: Loader) -> None:
        assert isinstance(family, NativeFamily)
        self._loras = family.lora_cache
        self._offloader = Offloader(movable_in(family), Uploader(family.device))
        self._offloader.apply(self._first.placement)
        self._graphs = family.graphs
        self._graphs.make_room = self._make_room_for_graph
        self._graphs.replays_encoders = lambda: self._config.cuda_graphs and not self._offloader.bytes_on_host()

    def figures(self) -> dict[str, Any]:
        return super().figures() | {"predicted_peak_bytes": self._plan.peak + self._graphs.held_bytes()}

    @property
    def replays_steps(self) -> bool:
        placement = self._plan.placement
        return self._config.cuda_graphs and not placement.streamed and not placement.swaps_experts

    @property
    def streams_encoders(self) -> bool:
        return self._plan.placement.offload != "none"

    def fits_decode_beside_steps(self) -> bool:
        return self._spare_bytes() >= self._work_for(self._workloads.values())

    def pool_pages(self) -> tuple[int | None, int]:
        forecast = self._forecast
        least = min(placement.on_gpu for placement in placements(forecast.footprint, self._config.offload))
        usual = forecast.pages_in(self._first.pool) if self._first.placement.offload != "none" else None
        return usual, forecast.pages_in(self._first.budget - least)

    def update(self, new: Iterable[DiffusionRequest], finished: Iterable[str], pool_pages: int) -> None:
        for request_id in finished:
            self._workloads.pop(request_id, None)
        self._workloads |= {request.request_id: workload_of(request, self._config) for request in new}
        self._pool_pages = pool_pages
        self.refit()

    def refit(self) -> None:
        if len(self._graphs) and self._spare_bytes() < 0:  # graphs go before any weight does
            self._graphs.clear()
        if self._config.offload != "auto":
            return
        plan = self._plan_for(self._workloads.values()) if self._workloads else self._first
        if plan.placement.on_gpu >= self._first.placement.on_gpu:
            plan = dataclasses.replace(plan, placement=self._first.placement)
        self._host_shortage = "" if plan.placement == self._plan.placement else self._carry_out(plan)
        if not self._host_shortage:
            self._plan = plan

    def bring_back(self) -> None:
        self._offloader.fetch_those_that_stay()

    def give_way(self, request_id: str) -> bool:
        """Later requests of the same size get that room from their start."""
        if len(self._graphs):
            self._graphs.clear()
            torch.cuda.empty_cache()
            return True
        workload = self._workloads.get(request_id)
        if workload is None or self._config.offload != "auto" or self._pool_pages > self._planned_pages([workload]):
            return False
        before = self._plan.placement.on_gpu
        surplus = self._surpluses.get(workload.size, 0)
        while self._plan.placement.on_gpu >= before and self._plan.fits and not self._host_shortage:
            surplus = max(2 * surplus, int(_FIRST_SURPLUS * self._first.budget))
            self._surpluses[workload.size] = surplus
            self.refit()
        if self._plan.placement.on_gpu < before:
            return True
        self._surpluses.pop(workload.size, None)  # it has not helped
        return False

    def set_aside(self) -> AbstractContextManager[None]:
        return self._offloader.set_aside()

    def send_offloaded_home(self) -> None:
        self._offloader.drop_all()

    def _plan_for(self, workloads: Collection[Workload]) -> MemoryPlan:
        forecast = self._forecast
        pool = self._planned_pages(workloads) * forecast.page_bytes
        plan = plan_memory(forecast.footprint, "auto", self._first.budget, pool, self._work_for(workloads))
        return dataclasses.replace(plan, pool=self._pool_pages * forecast.page_bytes)

    def _work_for(self, workloads: Collection[Workload]) -> int:
        if not workloads:
            return 0
        surplus = max(self._surpluses.get(workload.size, 0) for workload in workloads)
        return self._forecast.work.bytes_for(workloads) + self._loras.held_bytes() + surplus

    def _spare_bytes(self) -> int:
        """What the budget has left beside the weights, the pool, the graphs and the requests that are here."""
        held = self._plan.placement.on_gpu + self._pool_pages * self._forecast.page_bytes + self._graphs.held_bytes()
        return self._first.budget - held - self._work_for(self._workloads.values())

    def _make_room_for_graph(self) -> bool:
        needed = _ROOM_TO_RECORD * self._first.budget
        if self._spare_bytes() < needed:
            return False
        free, _ = torch.cuda.mem_get_info()
        if free < needed:  # during a recording, torch neither uses its cache nor frees it
            torch.cuda.empty_cache()
        return True

    def _planned_pages(self, workloads: Collection[Workload]) -> int:
        """In an engine that started without offload, the pool gives up its room before any weights move."""
        if self._first.placement.offload != "none":
            return self._pool_pages
        return min(self._pool_pages, max(workload.pages for workload in workloads))

    def _carry_out(self, plan: MemoryPlan) -> str:
        """Returns why the host cannot take the weights, if so."""
        more = plan.placement.on_host - self._offloader.bytes_on_host()
        if more > 0 and (shortage := host_shortage(more + HOST_MARGIN, host.host_memory().available)):
            return shortage
        self._graphs.clear()
        try:
            self._offloader.apply(plan.placement)
        except OSError as error:
            self._offloader.apply(self._plan.placement)
            return f"the host refuses {gib(more)} more of its memory ({error.strerror})"
        logger.info("%s", summary(plan, self._forecast.footprint))
        return ""

    def _remedy(self, request_id: str) -> str:
        if self._host_shortage:
            return f", and cannot leave it: {self._host_shortage}; {smaller_weights(self._config)}, or free some"
        workload = self._workloads.get(request_id)
        if workload and self._config.offload != "auto":
            plan = self._plan_for([workload])
            on_gpu = plan.placement.on_gpu
            if on_gpu < self._plan.placement.on_gpu and on_gpu + plan.work <= plan.budget:
                return "; with offload='auto' the engine makes room for this request"
        return super()._remedy(request_id)
