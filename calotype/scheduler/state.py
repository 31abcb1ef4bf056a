"""The scheduler's records: a request, the pages that it holds, and the capacity that all requests share."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from calotype.kv import SEQUENCE_ROLE, DiffusionKVRequest, KVContext
from calotype.request import DiffusionRequest
from calotype.scheduler.keys import BatchKey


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
    prompts_ahead: int = 0
    """How many waiting requests' prompts go with each admission, for encoders that are costly to bring."""


@dataclass(eq=False)
class BlockRange:
    """The pages that store one sequence or context.

    The first `cached` pages need no writing: they are in the prefix cache, or an earlier range of the same request
    writes them in the same forward. The next `received` pages are copied from another replica.
    """

    source: DiffusionKVRequest | KVContext
    group: int
    role: str
    tokens: int
    hashes: tuple[bytes, ...]
    target_len: int = 0  # the tokens that every step computes behind the stored ones
    pages: list[int] = field(default_factory=list)
    cached: int = 0
    received: int = 0

    def receive(self, count: int) -> tuple[int, ...]:
        """Note that `count` pages will come from another replica. Returns the pages to copy them into."""
        self.received = count
        return tuple(self.pages[self.cached : self.cached + count])


@dataclass(eq=False)
class Allocation:
    """All pages of one request: its sequences first, then its contexts."""

    ranges: list[BlockRange]
    generation: int = 0  # zero until the pages are reserved
    load_ids: set[str] = field(default_factory=set)  # its copies from another replica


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


@dataclass(eq=False)
class Lane:
    """Requests that may share a forward have the same lane, which is cheaper to compare than their keys."""

    waiting: list[SchedulerRequestState] = field(default_factory=list)  # best first


@dataclass(eq=False, slots=True)
class SchedulerRequestState:
    """One request, from its entry until the engine has built its last output."""

    request_id: str
    req: DiffusionRequest
    sampling_params_key: BatchKey | None = None
    status: DiffusionRequestStatus = DiffusionRequestStatus.WAITING
    error: str | None = None
    queued_at: float = 0.0
    diffusion_kv_requests: tuple[DiffusionKVRequest, ...] = ()

    error_type: str | None = None
    admitted_at: float | None = None
    step_index: int | None = None
    arrival: int = 0
    lane: Lane = field(default_factory=Lane)
    cycles_left: int = 1  # the scheduler steps that have not been dispatched yet
    cycle_work: int = 1  # the tokens that one scheduler step computes for it
    last_step_id: int = -1  # of the newest output that names it
    last_served: int = 0  # the scheduler's work clock when it last ran, or arrived
    allocation: Allocation | None = None
    installed: bool = False  # the workers have been sent the current allocation
    rank: tuple[int, ...] = ()  # its place in the queue, while it is there
    pages_needed: int = 0  # from an empty pool
    refill_work: int = 0  # the tokens that it costs to lose its pages
    turn_steps: int = 0  # what is left of the turn that it has got for being the oldest
    needs_room: bool = False  # it ran out of memory beside the usual pool, so it runs with only its own pages

    def is_finished(self) -> bool:
        return DiffusionRequestStatus.is_finished(self.status)

    @property
    def remaining_work(self) -> int:
        """The tokens still to compute, with the encoders and the decoder counted as tokens too."""
        work = self.cycles_left * self.cycle_work + self.req.plan.decode_tokens
        if not self.installed:
            work += self.req.plan.encode_tokens
        return work
