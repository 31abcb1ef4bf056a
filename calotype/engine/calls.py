"""Collective calls: one at a time, in order, between forwards."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from calotype.engine.executor import Executor
from calotype.engine.replica import Health, Replica
from calotype.ipc.messages import Reply, Rpc


@dataclass
class _PendingCall:
    message: Rpc
    future: Future[list[Any]]
    replicas: Sequence[Replica]
    awaited: set[int] = field(default_factory=set)
    replies: dict[int, Reply] = field(default_factory=dict)


class CallQueue:
    """A call's future gives one value per rank. Cancelling it before it starts means that it never runs."""

    def __init__(self, executor: Executor, world_size: int) -> None:
        self._executor, self._world_size = executor, world_size
        self._ids = itertools.count()
        self._waiting: deque[_PendingCall] = deque()
        self._current: _PendingCall | None = None

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def add(self, message: Rpc, future: Future[list[Any]], replicas: Sequence[Replica]) -> None:
        message.call_id = next(self._ids)
        self._waiting.append(_PendingCall(message, future, replicas))

    def dispatch(self) -> None:
        """Start the next call once one of its replicas is between cycles. The others run it after their own."""
        while self._current is None and self._waiting:
            call = self._waiting[0]
            replicas = [replica for replica in call.replicas if replica.health is not Health.GIVEN_UP]
            restarting = any(replica.health is not Health.READY for replica in replicas)
            if not call.future.cancelled() and replicas and (restarting or all(r.in_flight for r in replicas)):
                return
            if not self._waiting.popleft().future.set_running_or_notify_cancel():
                continue
            self._current = call
            for replica in replicas:
                replica.mark_busy()
                replica.answering_call = True
                call.awaited.update(worker.rank for worker in replica.workers)
                self._executor.broadcast(replica.workers, call.message)
            self._finish_if_answered()

    def answer(self, replica: Replica, rank: int, reply: Reply) -> None:
        call = self._current
        if call is not None and reply.call_id == call.message.call_id:
            call.replies[rank] = reply
            call.awaited.discard(rank)
            replica.answering_call = any(worker.rank in call.awaited for worker in replica.workers)
            self._finish_if_answered()

    def lose(self, replica: Replica, cause: str) -> None:
        for worker in replica.workers:
            if self._current is not None and worker.rank in self._current.awaited:
                self.answer(replica, worker.rank, Reply(self._current.message.call_id, error=cause))

    def fail_all(self, error: Exception) -> None:
        started = [self._current.future] if self._current is not None else []
        for future in started + [call.future for call in self._waiting if call.future.set_running_or_notify_cancel()]:
            future.set_exception(error)
        self._current = None
        self._waiting.clear()

    def _finish_if_answered(self) -> None:
        call = self._current
        if call is None or call.awaited:
            return
        self._current = None
        errors = [f"rank {rank}: {reply.error}" for rank, reply in sorted(call.replies.items()) if reply.error]
        if errors:
            call.future.set_exception(RuntimeError(f"{call.message.method} failed on " + "\n".join(errors)))
        else:
            replies = (call.replies.get(rank) for rank in range(self._world_size))
            call.future.set_result([reply and (reply.handle or reply.value) for reply in replies])
