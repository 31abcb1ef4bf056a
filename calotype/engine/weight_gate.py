"""Keeps requests off the replicas while their weights change, so that each request sees one version."""

import enum
from collections.abc import Mapping, Sequence

from calotype.engine.output_processor import RequestTracker
from calotype.engine.replica import Replica
from calotype.request import DiffusionRequest


class _State(enum.Enum):
    OPEN = enum.auto()
    CLOSING = enum.auto()  # an update waits for the requests that are on the replicas
    CLOSED = enum.auto()


class WeightGate:
    """Used by the core's thread alone. `waiting` has the requests that it has kept out, oldest first."""

    def __init__(self, replicas: Sequence[Replica], trackers: Mapping[str, RequestTracker]) -> None:
        self.version = 0
        self.waiting: dict[RequestTracker, None] = {}
        self._replicas = replicas
        self._trackers = trackers
        self._earlier: set[str] = set()  # the requests that were on the replicas when it began to close
        self._state = _State.OPEN

    def admits(self, tracker: RequestTracker) -> bool:
        """While it is closing, a short or urgent request still passes others.

        It may have half of the work that the update is waiting for. That shrinks, so no stream of them lasts for ever.
        """
        if self._state is not _State.CLOSING:
            return self._state is _State.OPEN
        if tracker.replica is not None:  # it is only moving, or starting again
            return True
        left = {other: self._remaining_work(other) for other in self._placed()}
        work = _work_of(tracker.request)
        would_pass = any(work < left[other] or tracker.request.priority > other.request.priority for other in left)
        earlier_work = sum(left[other] for other in left if other.request_id in self._earlier)
        return would_pass and 2 * work <= max(earlier_work, *left.values())

    def begin_closing(self) -> None:
        self._state = _State.CLOSING
        self._earlier = {tracker.request_id for tracker in self._placed()}

    def try_close(self) -> bool:
        """An aborted request may still be writing pages after it has ended."""
        if not self._placed() and not any(replica.scheduler.allocator.num_held for replica in self._replicas):
            self._state = _State.CLOSED
        return self._state is _State.CLOSED

    def open(self) -> list[RequestTracker]:
        """Returns the requests that have waited."""
        self._state = _State.OPEN
        waited = list(self.waiting)
        self.waiting.clear()
        return waited

    def _placed(self) -> list[RequestTracker]:
        return [tracker for tracker in list(self._trackers.values()) if tracker.replica is not None]

    def _remaining_work(self, tracker: RequestTracker) -> int:
        assert tracker.replica is not None
        state = self._replicas[tracker.replica].scheduler.get_live_state(tracker.request_id)
        return state.remaining_work if state else 0


def _work_of(request: DiffusionRequest) -> int:
    plan = request.plan
    return plan.encode_tokens + max(1, request.total_steps) * plan.step_tokens + plan.decode_tokens
