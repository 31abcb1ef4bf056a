"""The order in which requests are offered a place in the next forward."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Hashable, Sequence

from calotype.scheduler.state import SchedulerRequestState

_rank = operator.attrgetter("rank")


class RequestQueue:
    """Requests that are not running, best first, both overall and by lane. Higher priority is better."""

    def __init__(self, policy: str) -> None:
        self._fifo = policy == "fifo"
        self._all: list[SchedulerRequestState] = []
        self._lanes: dict[int, list[SchedulerRequestState]] = {}
        self._lane_of: dict[Hashable, int] = {}
        self._members: dict[int, tuple[Hashable, int]] = {}
        self._new_lanes = itertools.count()
        self.work = 0

    def __len__(self) -> int:
        return len(self._all)

    def join_lane(self, key: Hashable) -> int:
        """The small integer that stands for `key` until its last request calls `leave_lane`."""
        lane = self._lane_of.setdefault(key, next(self._new_lanes))
        self._members[lane] = (key, self._members.get(lane, (key, 0))[1] + 1)
        self._lanes.setdefault(lane, [])
        return lane

    def leave_lane(self, lane: int) -> None:
        key, count = self._members[lane]
        self._members[lane] = (key, count - 1)
        if count == 1:
            del self._members[lane], self._lane_of[key], self._lanes[lane]

    def rank_of(self, state: SchedulerRequestState, *, front: bool = False) -> tuple[int, ...]:
        """Lower is better. The last item is the request's remaining work."""
        work = state.remaining_work
        merit = (0, 0) if self._fifo else (-state.req.priority, work)
        return (not front, *merit, state.arrival, work)

    def add(self, state: SchedulerRequestState, *, front: bool = False) -> None:
        state.rank = self.rank_of(state, front=front)
        self.work += state.rank[-1]
        bisect.insort(self._all, state, key=_rank)
        bisect.insort(self._lanes[state.lane], state, key=_rank)

    def discard(self, state: SchedulerRequestState) -> None:
        if state.rank:
            for ordered in (self._all, self._lanes[state.lane]):
                del ordered[bisect.bisect_left(ordered, state.rank, key=_rank)]
            self.work -= state.rank[-1]
            state.rank = ()

    def best(
        self, count: int, lane: int | None = None, running: Sequence[SchedulerRequestState] = ()
    ) -> list[SchedulerRequestState]:
        """The first `count`, with those `running` in the places that they would have here."""
        waiting = (self._all if lane is None else self._lanes[lane])[:count]
        rivals = [state for state in running if lane in (None, state.lane)]
        return sorted(waiting + rivals, key=lambda state: state.rank or self.rank_of(state))[:count]
