"""Collective calls: one at a time, in order, taking turns with scheduler steps."""

from collections import deque
from collections.abc import Container, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from calotype.engine.replica import Health, Replica
from calotype.ipc.messages import Reply, Rpc
from calotype.ipc.values import unpack

RpcFuture = Future[list[Any]]
"""Gives one value per rank. If it is cancelled before the call starts, the call never runs."""


@dataclass
class PendingRpc:
    message: Rpc
    replica_indices: Container[object]
    after_decodes: bool = False  # it waits until the workers have stopped every decode, even an aborted one
    outlives_workers: bool = False  # their successors start in the state that it asks for, so a death does not fail it
    sent_to: list[Replica] = field(default_factory=list)
    future: RpcFuture = field(default_factory=Future)
    replies: dict[int, Reply] = field(default_factory=dict)


class RpcQueue:
    def __init__(self, replicas: Sequence[Replica], world_size: int) -> None:
        self._replicas = replicas
        self._world_size = world_size
        self._waiting: deque[PendingRpc] = deque()
        self._running: PendingRpc | None = None
        self._had_last_turn = False

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def add(self, rpc: PendingRpc) -> None:
        self._waiting.append(rpc)

    def dispatch_before_steps(self) -> None:
        """After a call, the next one lets every replica that has work take a step first."""
        if not self._had_last_turn:
            self.dispatch()
        self._had_last_turn = False

    def dispatch(self) -> None:
        while self._running is None and self._waiting:
            rpc = self._waiting[0]
            usable = (replica for replica in self._replicas if replica.health is not Health.GIVEN_UP)
            replicas = [replica for replica in usable if replica.index in rpc.replica_indices]
            if replicas and not _can_start(rpc, replicas) and not rpc.future.cancelled():
                return
            self._waiting.popleft()
            if rpc.future.set_running_or_notify_cancel():
                self._running = rpc
                rpc.sent_to = replicas
                for replica in replicas:
                    replica.send_rpc(rpc.message)
                self._finish_if_answered(rpc)

    def on_reply(self, replica: Replica, rank: int, reply: Reply) -> None:
        assert self._running is not None
        self._running.replies[rank] = reply
        replica.on_reply(rank)
        self._finish_if_answered(self._running)

    def on_replica_failure(self, replica: Replica, cause: str) -> None:
        error = None if self._running and self._running.outlives_workers else cause
        for rank in list(replica.owed_replies):
            self.on_reply(replica, rank, Reply(0, error=error))

    def fail_all(self, error: Exception) -> None:
        if self._running is not None:
            self._running.future.set_exception(error)
        for rpc in self._waiting:
            if rpc.future.set_running_or_notify_cancel():
                rpc.future.set_exception(error)

    def _finish_if_answered(self, rpc: PendingRpc) -> None:
        if any(replica.owed_replies for replica in self._replicas):
            return
        self._running = None
        self._had_last_turn = True
        errors = []
        values: list[Any] = [None] * self._world_size
        for rank, reply in sorted(rpc.replies.items()):
            values[rank] = unpack(reply.value, reply.handles)
            if reply.error:
                errors.append(f"rank {rank}: {reply.error}")
        if errors:
            rpc.future.set_exception(RuntimeError(f"{rpc.message.method} failed on " + "\n".join(errors)))
        else:
            rpc.future.set_result(values)


def _can_start(rpc: PendingRpc, replicas: list[Replica]) -> bool:
    """All must be ready, and one between scheduler steps. The others run the call after their present step."""
    if rpc.after_decodes and any(replica.in_flight or replica.is_decoding for replica in replicas):
        return False
    return all(replica.is_ready for replica in replicas) and not all(replica.in_flight for replica in replicas)
