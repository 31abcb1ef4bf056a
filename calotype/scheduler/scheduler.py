"""Fills each forward, and accounts for what comes back."""

from __future__ import annotations

import time
from collections.abc import Mapping

from calotype.config import DiffusionConfig
from calotype.outputs import BaseRunnerOutput, RunnerOutput
from calotype.request import DiffusionRequest
from calotype.scheduler.allocator import Allocation
from calotype.scheduler.keys import RequestBatchSamplingParamsKey, StepBatchSamplingParamsKey
from calotype.scheduler.ledger import RequestLedger
from calotype.scheduler.state import DiffusionRequestStatus as Status
from calotype.scheduler.state import SchedulerRequestState
from calotype.scheduler_output import CachedRequestData, DiffusionSchedulerOutput, KVConnectorMetadata, NewRequestData

AGEING_RATIO = 8
"""The oldest request leads a cycle once others have computed this many times the tokens of one of its cycles."""


class BaseScheduler(RequestLedger):
    """One replica's scheduler: `schedule`, run the output, `update_from_output`. Outputs return in order.

    A batch is picked again only when something has changed, so a steady cycle costs nothing per waiting request.
    """

    def __init__(self, od_config: DiffusionConfig) -> None:
        super().__init__(od_config)
        self._next_step_id = 0

    def schedule(self) -> DiffusionSchedulerOutput:
        step_id = self._next_step_id
        self._next_step_id += 1
        overdue = self._overdue()
        new: list[NewRequestData] = []
        if self._batch_is_stale or overdue is not None:
            self._pick_batch(overdue)
            cached = [state.request_id for state in self._batch if state.installed]
            new = [self._install(state) for state in self._batch if not state.installed]
            self._batch_is_stale = bool(new) or overdue is not None or not self._batch
        else:
            cached = [state.request_id for state in self._batch]
        prefetched = self._prefetch() if self.loads.lender is not None else None
        output = DiffusionSchedulerOutput(
            step_id,
            new,
            CachedRequestData(cached),
            self._finished_ids,
            self.num_running,
            self.num_waiting,
            self._evicted_ids,
        )
        self._finished_ids, self._evicted_ids = set(), set()
        output.kv_pool_pages = self._resized_to
        self._resized_to = None
        if self.loads.has_news:
            self.loads.describe(output)
        if prefetched is not None and prefetched.req.kv_sender_info is not None:
            output.kv_prefetch_job = {
                "request_id": prefetched.request_id,
                "kv_sender_info": prefetched.req.kv_sender_info,
            }
        self._count_dispatch(step_id)
        return output

    def poll_output(self) -> DiffusionSchedulerOutput:
        """An output that only asks which loads have ended."""
        return DiffusionSchedulerOutput(
            self._next_step_id,
            [],
            CachedRequestData.make_empty(),
            set(),
            self.num_running,
            self.num_waiting,
            kv_connector_metadata=KVConnectorMetadata(),
            kv_required_request_ids=set(),
            kv_poll_only=True,
        )

    def admission_wait(self, now: float) -> float:
        """Seconds for which scheduling should hold off so that a burst can gather."""
        return 0.0

    def update_from_output(
        self,
        scheduler_output: DiffusionSchedulerOutput,
        runner_output: BaseRunnerOutput,
        loads: Mapping[str, bool] | None = None,
    ) -> set[str]:
        """Account for a returned output. Returns the ids whose last output is now due."""
        if loads:
            self.loads.end(loads)
        batch = [] if scheduler_output.kv_poll_only else self._in_flight.pop(scheduler_output.step_id, [])
        entry_of = runner_output.get_request_output
        if scheduler_output.scheduled_new_reqs:
            self._publish(batch, {new.request_id for new in scheduler_output.scheduled_new_reqs}, runner_output)
        for state in batch:
            entry = entry_of(state.request_id)
            if entry is None or entry.finished or entry.result is not None or entry.step_index is None:
                self._apply(state, entry)
            else:
                state.step_index = entry.step_index
        if self._ending or self._draining:
            self._settle()
        return self.take_due()

    def update_from_decode(self, step_id: int, entry: RunnerOutput) -> bool:
        """Account for a decode that outlasted the cycle `step_id`. Returns whether anyone still wants it."""
        state = self._states.get(entry.request_id)
        if state is None or state.is_finished() or state.last_step_id != step_id:
            return False
        self._apply(state, entry)
        self._settle()
        return True

    def _publish(self, batch: list[SchedulerRequestState], new_ids: set[str], output: BaseRunnerOutput) -> None:
        for state in batch:
            if state.request_id in new_ids and state.allocation is not None:
                entry = output.get_request_output(state.request_id)
                result = entry.result if entry else None
                failed = entry is None or (result is not None and (result.aborted or result.error is not None))
                self.allocator.end_writing(state.allocation, succeeded=not failed)
        self._batch_is_stale = True  # others may have been waiting for these pages

    def _apply(self, state: SchedulerRequestState, entry: RunnerOutput | None) -> None:
        result = entry.result if entry else None
        if entry is None:
            self._finish(state, Status.FINISHED_ERROR, "the worker returned nothing for this request")
        elif result is not None and result.aborted:
            self._finish(state, Status.FINISHED_ABORTED)
        elif result is not None and result.error is not None:
            self._finish(state, Status.FINISHED_ERROR, result.error, result.error_type)
        elif self.runs_whole(state.req):
            missing = "the worker returned no result for this request"
            self._finish(state, Status.FINISHED_ERROR if result is None else Status.FINISHED_COMPLETED, missing)
        elif entry.step_index is None:
            self._finish(state, Status.FINISHED_ERROR, "the worker returned no step index for this request")
        else:
            state.step_index = entry.step_index
            if entry.finished:
                self._finish(state, Status.FINISHED_COMPLETED)

    def _overdue(self) -> SchedulerRequestState | None:
        oldest = next(iter(self._by_age), None)
        if oldest is None or oldest.status is Status.RUNNING:
            return None
        return oldest if self._work_clock - oldest.last_served >= AGEING_RATIO * oldest.cycle_work else None

    def _pick_batch(self, overdue: SchedulerRequestState | None) -> None:
        previous, self._batch = self._batch, []
        leader = overdue or self._best_leader(previous)
        if leader is not None and self._try_resize_pool(leader):
            self._fill_behind(leader, previous)
        for state in self._batch:
            self._queue.discard(state)
            state.status = Status.RUNNING
        chosen = set(self._batch)
        for state in previous:
            if state not in chosen:
                self._queue.add(state)
                self._pass_over(state)

    def _best_leader(self, running: list[SchedulerRequestState]) -> SchedulerRequestState | None:
        """The head of the queue. The pool cannot grow during a decode, and meanwhile those that fit it go first."""
        best = next(iter(self._queue.best(1, running=running)), None)
        num_pages = self.allocator.num_pages
        if best is None or best.pages_needed <= num_pages or not self._is_decoding:
            return best
        candidates = self._queue.best(self.od_config.max_resident_requests, running=running)
        return next((state for state in candidates if state.pages_needed <= num_pages), None)

    def _fill_behind(self, leader: SchedulerRequestState, running: list[SchedulerRequestState]) -> None:
        """Pack `leader` and whoever fits behind it. If it must wait for pages, so does everyone."""
        limit, budget = self.od_config.max_num_seqs, self.capacity.token_budget
        tokens, allocation = self._price(leader)
        if not self._admit(leader, allocation) and not self._evict_for(leader):
            return
        self._batch.append(leader)
        for state in self._queue.best(self.od_config.max_resident_requests + limit, leader.lane, running):
            # Once a forward is efficient, nobody may more than double what those in it wait for.
            room = min(budget, 2 * max(tokens, self.capacity.efficient_tokens)) - tokens
            if len(self._batch) == limit or room <= 0:
                break
            if state is leader or state.req.plan.step_tokens > room:
                continue
            cost, allocation = self._price(state)
            if cost <= room and self._admit(state, allocation):
                self._batch.append(state)
                tokens += cost

    def _try_resize_pool(self, leader: SchedulerRequestState) -> bool:
        """Give the pool the size that `leader` runs with, which empties it. Returns False if `leader` must wait."""
        wanted, current = self._pool_pages_for(leader), self.allocator.num_pages
        if wanted == current:
            return True
        if self._in_flight or self.loads.in_flight:
            return False
        if wanted > current and self._is_decoding:  # growing now would take the memory that the decode was promised
            return leader.pages_needed <= current
        for state in list(self._residents):
            self._evict(state)
        self.allocator.forget_content()
        if self.allocator.num_held:  # another replica is still copying them
            return False
        self.allocator.resize(wanted)
        self._resized_to = wanted
        return True

    def _pool_pages_for(self, leader: SchedulerRequestState) -> int:
        usual, current = self.capacity.num_pages, self.allocator.num_pages
        if leader.needs_room:
            return max(1, leader.pages_needed)
        if leader.pages_needed > max(usual, current):
            return min(self.capacity.max_pages, leader.pages_needed + usual // 4)  # with room for short jobs to pass
        if current > usual:
            begun = (state for state in self._by_age if state is leader or state.admitted_at is not None)
            if any(state.pages_needed > usual for state in begun):
                return current  # a long prefix is dear to write again, so it stays while its request runs
        return usual

    def _price(self, state: SchedulerRequestState) -> tuple[int, Allocation]:
        """What it adds to this cycle: its step, and on admission its encoders and the prefix that is not cached."""
        plan = state.req.plan
        allocation = state.allocation or self.allocator.lay_out(state.diffusion_kv_requests)
        if state.installed:
            return plan.step_tokens, allocation
        prefill = self.allocator.tokens_to_write(allocation)
        stored = sum(extent.tokens for extent in allocation.extents)
        encode = plan.encode_tokens * prefill // stored if stored else plan.encode_tokens
        return plan.step_tokens + prefill + encode, allocation

    def _admit(self, state: SchedulerRequestState, allocation: Allocation) -> bool:
        if state.allocation is None and (
            self.allocator.is_being_written(allocation) or not self._reserve(state, allocation)
        ):
            return False
        if not state.installed:
            self.allocator.begin_writing(allocation)
        return True

    def _evict_for(self, leader: SchedulerRequestState) -> bool:
        """Take pages from the worst-placed holders until `leader` fits. What is in flight has to return first."""
        if self._in_flight:
            return False
        unfinished = (state for state in self._residents if state.cycles_left and not state.is_finished())
        idle = (state for state in unfinished if not self.loads.is_loading(state.allocation))
        for victim in sorted(idle, key=lambda state: state.rank or self._queue.rank_of(state), reverse=True):
            self._evict(victim)
            if self._admit(leader, self._price(leader)[1]):
                return True
        return False

    def _install(self, state: SchedulerRequestState) -> NewRequestData:
        allocation = state.allocation
        assert allocation is not None
        state.installed = True
        state.admitted_at = state.admitted_at or time.monotonic()
        self.loads.require(allocation)
        page_size = self.allocator.page_size
        self.prefix_hit_tokens += sum(min(extent.tokens, extent.cached * page_size) for extent in allocation.extents)
        metadata = self.allocator.snapshot(state.request_id, allocation) if allocation.extents else None
        return NewRequestData.from_state(state, diffusion_kv_metadata=metadata)

    def _prefetch(self) -> SchedulerRequestState | None:
        """While others run, start copying the prefix of the head of the queue."""
        for head in self._queue.best(1) if self._batch and not self.loads.in_flight else ():
            if head.status is Status.WAITING and head.allocation is None and head.req.kv_sender_info is not None:
                allocation = self.allocator.lay_out(head.diffusion_kv_requests)
                if not self.allocator.is_being_written(allocation) and self._reserve(head, allocation, ahead=True):
                    return head if allocation.load_ids else None  # workers close a sender when its loads end
        return None

    def _count_dispatch(self, step_id: int) -> None:
        batch = self._batch
        if not batch:
            return
        self._in_flight[step_id] = batch
        work, exhausted = 0, False
        for state in batch:
            state.last_step_id = step_id
            work += state.cycle_work
            state.cycles_left -= 1
            if not state.cycles_left:
                exhausted = True
                del self._by_age[state]
        self._work_clock += work
        if exhausted:
            self._batch = [state for state in batch if state.cycles_left]
            self._batch_is_stale = True


class StepScheduler(BaseScheduler):
    """One denoising step per cycle, so requests join and leave at every step."""

    key_class = StepBatchSamplingParamsKey

    def runs_whole(self, request: DiffusionRequest) -> bool:
        return not request.use_step_execution


class RequestScheduler(BaseScheduler):
    """One whole pipeline call per cycle."""

    key_class = RequestBatchSamplingParamsKey

    def runs_whole(self, request: DiffusionRequest) -> bool:
        return True

    def admission_wait(self, now: float) -> float:
        config = self.od_config
        wait = config.request_batch_max_wait_ms / 1000
        if not wait or self.num_running or not 0 < self.num_waiting < config.max_num_seqs:
            return 0.0
        quiet = min(0.3, wait / 2) if config.data_parallel_size > 1 else min(0.05, wait / 5)
        oldest, newest = next(iter(self._by_age)), next(reversed(self._by_age))
        return max(0.0, min(oldest.queued_at + wait, newest.queued_at + quiet) - now)
