"""The scheduler's record of a request, and the capacity that it shares out."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from calotype.kv import SEQUENCE_ROLE, DiffusionKVRequest
from calotype.request import DiffusionRequest
from calotype.scheduler.allocator import Allocation
from calotype.scheduler.keys import RequestBatchSamplingParamsKey, StepBatchSamplingParamsKey


@dataclass(frozen=True)
class Capacity:
    """What a replica turned out to offer. Below `efficient_tokens`, a forward leaves the device partly idle.

    `num_pages` is the pool's usual size. For a request that needs more, it may grow to `max_pages`.
    """

    num_pages: int
    token_budget: int
    efficient_tokens: int
    cache_roles: tuple[str, ...] = (SEQUENCE_ROLE,)
    per_row_fields: frozenset[str] = frozenset()
    max_pages: int = 0


class DiffusionRequestStatus(enum.IntEnum):
    WAITING = enum.auto()
    RUNNING = enum.auto()
    PREEMPTED = enum.auto()
    FINISHED_COMPLETED = enum.auto()
    FINISHED_ABORTED = enum.auto()
    FINISHED_ERROR = enum.auto()

    @staticmethod
    def is_finished(status: DiffusionRequestStatus) -> bool:
        return status >= DiffusionRequestStatus.FINISHED_COMPLETED


@dataclass(eq=False, slots=True)
class SchedulerRequestState:
    """One request, from its entry until the engine has built its last output."""

    request_id: str
    req: DiffusionRequest
    sampling_params_key: StepBatchSamplingParamsKey | RequestBatchSamplingParamsKey | None = None
    status: DiffusionRequestStatus = DiffusionRequestStatus.WAITING
    error: str | None = None
    queued_at: float = 0.0
    diffusion_kv_requests: tuple[DiffusionKVRequest, ...] = ()

    error_type: str | None = None
    admitted_at: float | None = None
    step_index: int | None = None
    arrival: int = 0
    lane: int = 0  # requests of one lane may share a forward; cheaper to compare than keys
    cycles_left: int = 1  # not yet dispatched
    cycle_work: int = 1  # tokens that one cycle computes for it
    last_step_id: int = -1  # of the newest output that names it
    last_served: int = 0  # the scheduler's work clock when it last ran, or arrived
    allocation: Allocation | None = None
    installed: bool = False  # the workers have been sent the current allocation
    rank: tuple[int, ...] = ()  # its place in the queue, while it is there
    pages_needed: int = 0  # from an empty pool
    needs_room: bool = False  # it ran out of memory beside the usual pool, so it runs with only its own pages

    def is_finished(self) -> bool:
        return DiffusionRequestStatus.is_finished(self.status)

    @property
    def remaining_work(self) -> int:
        plan = self.req.plan
        return self.cycles_left * self.cycle_work + plan.decode_tokens + (0 if self.installed else plan.encode_tokens)
