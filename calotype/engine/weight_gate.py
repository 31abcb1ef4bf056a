"""Keeps requests off the replicas while their weights change, so that each request sees one version."""

import enum
from collections.abc import Iterator, Mapping, Sequence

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
        self._state = _State.OPEN

    def admits(self, tracker: RequestTracker) -> bool:
        """While it is closing, a short request still passes a long one.

        It must have at most half of the longest one's work left, so that a stream of them cannot put off the update.
        """
        if self._state is not _State.CLOSING:
            return self._state is _State.OPEN
        if tracker.replica is not None:  # it is only moving, or starting again
            return True
        return 2 * _work_of(tracker.request) <= max(self._remaining_work(), default=0)

    def begin_closing(self) -> None:
        self._state = _State.CLOSING

    def try_close(self) -> bool:
        """An aborted request may still be writing pages after it has ended."""
        is_busy = any(tracker.replica is not None for tracker in list(self._trackers.values()))
        if not is_busy and not any(replica.scheduler.allocator.num_held for replica in self._replicas):
            self._state = _State.CLOSED
        return self._state is _State.CLOSED

    def open(self) -> list[RequestTracker]:
        """Returns the requests that have waited."""
        self._state = _State.OPEN
        waited = list(self.waiting)
        self.waiting.clear()
        return waited

    def _remaining_work(self) -> Iterator[int]:
        for tracker in list(self._trackers.values()):
            if tracker.replica is not None:
                state = self._replicas[tracker.replica].scheduler.get_live_state(tracker.request_id)
                yield state.remaining_work if state else 0


def _work_of(request: DiffusionRequest) -> int:
    plan = request.plan
    return plan.encode_tokens + max(1, request.total_steps) * plan.step_tokens + plan.decode_tokens
