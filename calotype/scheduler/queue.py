"""The order in which requests are offered a place in the next forward."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections import Counter
from collections.abc import Hashable, Sequence

from calotype.scheduler.state import SchedulerRequestState

_rank = operator.attrgetter("rank")


class RequestQueue:
    """The requests that are not running, best first. A lane holds those that may share a forward."""

    def __init__(self, policy: str) -> None:
        self.work = 0  # the remaining work of everything in the queue
        self._fifo = policy == "fifo"
        self._all: list[SchedulerRequestState] = []
        self._lanes: dict[int, list[SchedulerRequestState]] = {}
        self._lane_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}
        self._num_members: Counter[int] = Counter()  # of each lane, running or not
        self._new_lanes = itertools.count()

    def __len__(self) -> int:
        return len(self._all)

    def join_lane(self, key: Hashable) -> int:
        """The small integer that stands for `key` until its last request calls `leave_lane`."""
        lane = self._lane_of.setdefault(key, next(self._new_lanes))
        self._key_of[lane] = key
        self._lanes.setdefault(lane, [])
        self._num_members[lane] += 1
        return lane

    def leave_lane(self, lane: int) -> None:
        self._num_members[lane] -= 1
        if not self._num_members[lane]:
            key = self._key_of.pop(lane)
            del self._lane_of[key], self._lanes[lane], self._num_members[lane]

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
        """The first `count` of the queue or of one lane, with those `running` in the places that they would have."""
        waiting = self._all if lane is None else self._lanes[lane]
        rivals = [state for state in running if lane in (None, state.lane)]
        return sorted(waiting[:count] + rivals, key=self.rank_of)[:count]
