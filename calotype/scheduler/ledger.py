"""The life cycle of requests: entry, pages, preemption and exactly one end."""

from __future__ import annotations

import itertools
import time
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable

from calotype.config import DiffusionConfig
from calotype.request import DiffusionRequest
from calotype.scheduler.allocator import Allocation, PageAllocator
from calotype.scheduler.keys import RequestBatchSamplingParamsKey, StepBatchSamplingParamsKey
from calotype.scheduler.loads import LoadTracker
from calotype.scheduler.queue import RequestQueue
from calotype.scheduler.state import Capacity, SchedulerRequestState
from calotype.scheduler.state import DiffusionRequestStatus as Status


class RequestLedger(ABC):
    """Keeps the books for `BaseScheduler`, which makes the decisions.

    A live request is in the queue, in the batch, or has had all its cycles dispatched. A finished one keeps
    its pages until no output in flight names it (only then is its last output due) and no load writes to them.
    """

    key_class: type[StepBatchSamplingParamsKey] | type[RequestBatchSamplingParamsKey]

    def __init__(self, od_config: DiffusionConfig) -> None:
        self.od_config = od_config
        self.loads = LoadTracker()
        self.prefix_hit_tokens = 0
        self.preemptions = 0
        self._states: dict[str, SchedulerRequestState] = {}
        self._arrivals = itertools.count()
        self._work_clock = 0

    def initialize(self, capacity: Capacity) -> None:
        """Start with an empty pool and no requests. Called again whenever the workers lose their pages."""
        config = self.od_config
        self.loads.abandon()
        self.capacity = capacity
        self.allocator = PageAllocator(
            capacity.num_pages,
            config.page_size,
            capacity.cache_roles,
            config.cfg_parallel_size,
            config.enable_prefix_caching,
        )
        self._states.clear()
        self._queue = RequestQueue(config.scheduling_policy)
        self._batch: list[SchedulerRequestState] = []
        self._batch_is_stale = True
        self._by_age: OrderedDict[SchedulerRequestState, None] = OrderedDict()  # those with cycles left
        self._residents: set[SchedulerRequestState] = set()
        self._in_flight: dict[int, list[SchedulerRequestState]] = {}
        self._ending: list[SchedulerRequestState] = []
        self._draining: list[SchedulerRequestState] = []
        self._due: set[str] = set()
        self._finished_ids: set[str] = set()
        self._evicted_ids: set[str] = set()
        self._resized_to: int | None = None
        self._num_live = 0

    @abstractmethod
    def runs_whole(self, request: DiffusionRequest) -> bool:
        """Whether one cycle computes all of `request`, rather than one step."""

    def add_request(self, request: DiffusionRequest, *, alone: bool = False, needs_room: bool = False) -> str:
        """Queue a planned request. With `alone` it never shares a forward.

        With `needs_room` it is alone too, and the pool shrinks to its own pages whenever it runs.
        """
        request_id, sampling = request.request_id, request.sampling_params
        if not isinstance(request_id, str) or not request_id:
            raise ValueError("a request id must be a non-empty string")
        if request_id in self._states or any(state.request_id == request_id for state in self._draining):
            raise ValueError(f"request id {request_id!r} is in use")
        whole = self.runs_whole(request)
        if not whole and not 0 <= sampling.step_index < sampling.num_steps:
            raise ValueError(f"cannot start at step {sampling.step_index} of {sampling.num_steps}")
        key = self.key_class.from_request(request, self.capacity.per_row_fields)
        steps = max(1, request.total_steps)
        state = SchedulerRequestState(
            request_id,
            request,
            key,
            queued_at=time.monotonic(),
            diffusion_kv_requests=request.diffusion_kv_requests,
            arrival=next(self._arrivals),
            lane=self._queue.join_lane(request_id if alone or needs_room else key),
            cycles_left=1 if whole else steps,
            cycle_work=request.plan.step_tokens * (steps if whole else 1),
            last_served=self._work_clock,
            pages_needed=self._pages_needed(request),
            needs_room=needs_room,
        )
        request.diffusion_kv_requests = ()
        self._states[request_id] = state
        self._by_age[state] = None
        self._queue.add(state)
        self._num_live += 1
        self._batch_is_stale = True
        if reason := self._why_impossible(state):
            self._finish(state, Status.FINISHED_ERROR, reason, "InvalidRequestError")
            self._settle()
        return request_id

    def _why_impossible(self, state: SchedulerRequestState) -> str | None:
        longest = max((sequence.seq_len for sequence in state.diffusion_kv_requests), default=0)
        if longest > self.od_config.max_model_len:
            return f"the request is {longest} tokens long and max_model_len is {self.od_config.max_model_len}"
        most_pages = max(self.capacity.num_pages, self.capacity.max_pages)
        if state.pages_needed <= most_pages:
            return None
        limit = f"the pool has {most_pages}; use fewer or smaller references, or raise kv_cache_pages"
        if self.capacity.max_pages:
            limit = f"gpu_memory_utilization leaves room for {most_pages}; use fewer or smaller references"
        return f"the request needs {state.pages_needed} K/V pages of {self.od_config.page_size} tokens and {limit}"

    def _pages_needed(self, request: DiffusionRequest) -> int:
        return self.allocator.pages_needed(self.allocator.lay_out(request.diffusion_kv_requests))

    def can_make_room_for(self, request: DiffusionRequest) -> bool:
        """Whether `needs_room` would give `request` any more memory."""
        return max(1, self._pages_needed(request)) < max(self.capacity.num_pages, self.allocator.num_pages)

    def get_request_state(self, request_id: str) -> SchedulerRequestState | None:
        return self._states.get(request_id)

    def pop_request_state(self, request_id: str) -> SchedulerRequestState:
        """Forget a request whose last output is due, which frees its id. Its `req` can be added again."""
        state = self._states[request_id]
        self._withdraw(state)
        return state

    def take_due(self) -> set[str]:
        """The ids whose last output has become due since the previous call."""
        due, self._due = self._due, set()
        return due

    def has_requests(self) -> bool:
        return self._num_live > 0

    @property
    def has_news(self) -> bool:
        """Whether the workers have ids to drop, even if there is nothing to run."""
        return bool(self._finished_ids or self.loads.has_news)

    @property
    def _is_decoding(self) -> bool:
        """Whether some request has had all its cycles dispatched and has not ended yet."""
        return self._num_live > len(self._by_age)

    @property
    def num_waiting(self) -> int:
        return len(self._queue)

    @property
    def num_running(self) -> int:
        return self._num_live - len(self._queue)

    @property
    def backlog(self) -> int:
        """The tokens still to compute for all live requests, including those in flight."""
        dispatched = sum(state.cycle_work for batch in self._in_flight.values() for state in batch)
        return self._queue.work + dispatched + sum(state.remaining_work for state in self._batch)

    def finish_requests(self, request_ids: str | Iterable[str], status: Status, error: str | None = None) -> None:
        """End requests from outside. Unknown and finished ids are ignored."""
        if not Status.is_finished(status):
            raise ValueError(f"{status.name} is not a terminal status")
        for request_id in [request_ids] if isinstance(request_ids, str) else request_ids:
            if state := self._states.get(request_id):
                self._finish(state, status, error)
        self._settle()

    def preempt_request(self, request_id: str) -> bool:
        """Send a running request to the front of the queue. It keeps its latents and pages."""
        state = self._states.get(request_id)
        if state is None or state not in self._batch or self.loads.is_loading(state.allocation):
            return False
        self._batch = [member for member in self._batch if member is not state]
        self._queue.add(state, front=True)
        self._pass_over(state)
        self._batch_is_stale = True
        return True

    def release_pages(self, request_ids: Iterable[str]) -> None:
        """For requests that have only their decode left, which reads no page and may take long."""
        for request_id in request_ids:
            if (state := self._states.get(request_id)) and not state.is_finished():
                self._evict(state)

    def _evict(self, state: SchedulerRequestState) -> None:
        if state.installed:
            self._evicted_ids.add(state.request_id)
        self._release(state)

    def give_away_waiting(self) -> DiffusionRequest | None:
        """Remove the best request that has not begun here, so that an idle replica can run it."""
        for state in self._queue.best(2 * self.od_config.max_resident_requests):
            if state.status is Status.WAITING and state.allocation is None:
                self._leave(state)
                return self._withdraw(state)
        return None

    def give_away_all(self) -> list[tuple[DiffusionRequest, Status]]:
        """After the workers have died: every request that has had no last output. Call `initialize` next."""
        return [(self._withdraw(state), state.status) for state in list(self._states.values())]

    def _withdraw(self, state: SchedulerRequestState) -> DiffusionRequest:
        del self._states[state.request_id]
        state.req.diffusion_kv_requests = state.diffusion_kv_requests
        return state.req

    def _pass_over(self, state: SchedulerRequestState) -> None:
        state.status = Status.PREEMPTED
        state.last_served = self._work_clock
        self.preemptions += 1

    def _reserve(self, state: SchedulerRequestState, allocation: Allocation, *, ahead: bool = False) -> bool:
        if len(self._residents) >= self.od_config.max_resident_requests or not self.allocator.reserve(allocation):
            return False
        state.allocation = allocation
        self._residents.add(state)
        self.loads.plan(allocation, state.req.kv_sender_info, ahead=ahead)
        return True

    def _release(self, state: SchedulerRequestState) -> None:
        if state.allocation is not None:
            self.allocator.release(state.allocation)
            self.loads.retire(state.allocation)
            self._residents.remove(state)
            self._batch_is_stale = True
        state.allocation, state.installed = None, False

    def _leave(self, state: SchedulerRequestState) -> None:
        self._queue.discard(state)
        self._queue.leave_lane(state.lane)
        self._by_age.pop(state, None)
        if state in self._batch:
            self._batch = [member for member in self._batch if member is not state]
        self._num_live -= 1
        self._batch_is_stale = True

    def _finish(
        self, state: SchedulerRequestState, status: Status, error: str | None = None, error_type: str | None = None
    ) -> None:
        if state.is_finished():
            return
        self._leave(state)
        state.status = status
        if status is Status.FINISHED_ERROR:
            state.error, state.error_type = error or "the request failed", error_type
        self._finished_ids.add(state.request_id)
        self._ending.append(state)

    def _settle(self) -> None:
        """Answer finished requests that no output in flight names, and free pages that nothing writes."""
        returned = [state for state in self._ending if state.last_step_id not in self._in_flight]
        self._ending = [state for state in self._ending if state.last_step_id in self._in_flight]
        self._due.update(state.request_id for state in returned)
        unwanted, self._draining = self._draining + returned, []
        for state in unwanted:
            if self.loads.is_loading(state.allocation):
                self._draining.append(state)
            else:
                self._release(state)
