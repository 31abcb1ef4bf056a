"""The order in which requests are offered a place in the next forward."""

import bisect
import operator
import weakref
from collections.abc import Hashable, Sequence

from calotype.scheduler.state import Lane, SchedulerRequestState
from calotype.segments import Prompt

Ranked = Sequence[tuple[tuple[int, ...], SchedulerRequestState]]
"""Requests with their ranks, best first. Working a rank out is most of the cost of picking a batch."""

_rank = operator.attrgetter("rank")
_first = operator.itemgetter(0)
_second = operator.itemgetter(1)


class RequestQueue:
    """The requests that are not running, best first, both overall and by lane."""

    def __init__(self, policy: str) -> None:
        self.work = 0  # the remaining work of everything in the queue
        self._fifo = policy == "fifo"
        self._all: list[SchedulerRequestState] = []
        # A lane lasts for as long as some request has it.
        self._lanes = weakref.WeakValueDictionary[Hashable, Lane]()

    def __len__(self) -> int:
        return len(self._all)

    def lane_of(self, key: Hashable) -> Lane:
        return self._lanes.setdefault(key, Lane())

    def rank_of(self, state: SchedulerRequestState, *, front: bool = False) -> tuple[int, ...]:
        """Its place in the queue, or the place that it would get. Lower is better, and the last item is its work."""
        if state.rank:
            return state.rank
        work = state.remaining_work
        if self._fifo:
            return (not front, state.arrival, work)
        return (not front, -state.req.priority, work, state.arrival, work)

    def add(self, state: SchedulerRequestState, *, front: bool = False) -> None:
        state.rank = self.rank_of(state, front=front)
        self.work += state.rank[-1]
        bisect.insort(self._all, state, key=_rank)
        bisect.insort(state.lane.waiting, state, key=_rank)

    def discard(self, state: SchedulerRequestState) -> None:
        if state.rank:
            for ordered in (self._all, state.lane.waiting):
                del ordered[bisect.bisect_left(ordered, state.rank, key=_rank)]
            self.work -= state.rank[-1]
            state.rank = ()

    def ranked(self, running: Sequence[SchedulerRequestState]) -> Ranked:
        """In the places that they would have in the queue."""
        return sorted(zip(map(self.rank_of, running), running, strict=True), key=_first)

    def best(self, count: int, lane: Lane | None = None, running: Ranked = ()) -> list[SchedulerRequestState]:
        """The first `count` of the queue or of one lane, with those `running` among them."""
        waiting = (self._all if lane is None else lane.waiting)[:count]
        rivals = running[:count] if lane is None else [rival for rival in running if rival[1].lane is lane]
        if waiting and rivals and waiting[0].rank < rivals[-1][0]:
            merged = sorted([*zip(map(_rank, waiting), waiting, strict=True), *rivals], key=_first)
            return list(map(_second, merged[:count]))
        return [*map(_second, rivals), *waiting][:count]

    def next_prompts(self, count: int) -> tuple[Prompt, ...]:
        """What the first `count` of the queue still have to have encoded, as far as that needs no pictures."""
        branches = [branch for state in self._all[:count] if not state.installed for branch in state.req.plan.branches]
        return tuple(branch.plain_prompt for branch in branches if branch.plain_prompt)
