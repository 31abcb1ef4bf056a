"""Weight updates, one at a time: check, let requests finish, have the client write, and apply on every worker."""

import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import TypeVar

from msgspec.structs import replace

from calotype.engine.kept_weights import KeptWeights
from calotype.engine.replica import Health, Replica
from calotype.engine.router import RequestRouter
from calotype.engine.rpc import PendingRpc, RpcQueue
from calotype.errors import CalotypeError, InvalidRequestError, describe
from calotype.handle import TensorHandle
from calotype.inputs.update_files import check_unchanged
from calotype.ipc import memfd
from calotype.ipc.messages import Rpc
from calotype.logs import get_logger
from calotype.weight_update import WeightUpdate

logger = get_logger(__name__)

T = TypeVar("T")
Steps = Generator[None, None, T]
"""Work that yields to the core's loop whenever it has to wait."""


class PendingUpdate:
    """The engine gives the `memory` to write to, the client its `decision` to commit, and the engine the `version`."""

    def __init__(self, update: WeightUpdate) -> None:
        self.update = update
        self.memory: Future[TensorHandle | None] = Future()
        self.decision: Future[bool] = Future()
        self.version: Future[int] = Future()
        for future in (self.memory, self.version):
            future.set_running_or_notify_cancel()  # it is withdrawn by its decision, and not by cancelling

    def check_wanted(self) -> None:
        if self.decision.done() and not self.decision.result():
            raise CalotypeError("the update was withdrawn")

    def fail(self, error: Exception) -> None:
        for future in (self.memory, self.version):
            if not future.done():
                future.set_exception(error)


class WeightUpdates:
    """Used by the core's thread alone, which calls `advance` in every step of its loop."""

    def __init__(self, replicas: list[Replica], router: RequestRouter, rpcs: RpcQueue, timeout: float) -> None:
        self.kept = KeptWeights()
        self._replicas = replicas
        self._router = router
        self._rpcs = rpcs
        self._timeout = timeout
        self._queue: deque[tuple[PendingUpdate, Steps[None]]] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._queue)

    def add(self, pending: PendingUpdate) -> None:
        self._queue.append((pending, self._carry_out(pending)))

    def advance(self) -> None:
        while self._queue:
            pending, steps = self._queue[0]
            try:
                next(steps)
                return
            except StopIteration:
                pass
            except CalotypeError as error:
                pending.fail(error.with_traceback(None))  # whose frames would hold the update's memory
            self._queue.popleft()
            self._router.open_gate()

    def fail_all(self, error: Exception) -> None:
        for pending, _ in self._queue:
            pending.fail(error)

    def _carry_out(self, pending: PendingUpdate) -> Steps[None]:
        gate = self._router.gate
        names = yield from self._check(pending)
        gate.begin_closing()
        yield from _until(lambda: gate.try_close() and self._are_ready(), pending)
        check_unchanged(pending.update)
        update = yield from self._receive(pending, names)

        self.kept.add(update, names)
        yield from self._apply(update)
        self.kept.forget_gpu_memory()
        for replica in self._replicas:
            replica.scheduler.allocator.reset_prefix_cache()
        gate.version += 1
        logger.info("weights version %d: %d tensors of the %s", gate.version, len(names), update.component)
        pending.version.set_result(gate.version)

    def _check(self, pending: PendingUpdate) -> Steps[dict[str, str]]:
        """Returns the update's names of its tensors, by the model's own."""
        pending.check_wanted()
        names: dict[str, str] = {}
        rpc = PendingRpc(Rpc(0, "_check_weights", [pending.update]), range(len(self._replicas)))
        self._rpcs.add(rpc)
        yield from _until(rpc.future.done)
        if error := rpc.future.exception():
            raise CalotypeError(f"the update was not made: {error}")
        for refusal, own_names in filter(None, rpc.future.result()):
            if refusal:
                raise InvalidRequestError(refusal)
            names |= own_names
        return names

    def _receive(self, pending: PendingUpdate, names: dict[str, str]) -> Steps[WeightUpdate]:
        """The client writes over the copy that it replaces, so that there are never two."""
        update = pending.update
        if not update.host_bytes:  # nothing has to go before the client has committed
            yield from self._await_commit(pending, None)
            yield from _until(self._are_ready)
            self.kept.make_room(update, names)
            return update
        replicas = list(self._replicas)
        memory, replaced = self.kept.make_room(update, names)
        try:
            memory = memory or _new_memory(update.host_bytes)
            yield from self._await_commit(pending, memory)
        except CalotypeError as error:
            why = f"the engine's copy had made way for an update that did not complete ({error})"
            self.kept.lose(update.component, replaced, why)
            for replica, before in zip(self._replicas, replicas, strict=True):
                if replaced and replica is not before and replica.workers:  # it has started without them
                    self._rpcs.on_replica_failure(replica, why)
                    self._replicas[replica.index] = replica.replace()
            raise
        return replace(update, memory=memory)

    def _await_commit(self, pending: PendingUpdate, memory: TensorHandle | None) -> Steps[None]:
        pending.memory.set_result(None if memory is None else memory.borrowed())
        deadline = time.monotonic() + self._timeout
        yield from _until(lambda: pending.decision.done() or time.monotonic() > deadline)
        pending.check_wanted()
        if not pending.decision.done():
            raise CalotypeError(f"the client did not write its tensors within step_timeout={self._timeout:g} s")

    def _apply(self, update: WeightUpdate) -> Steps[None]:
        """A worker that fails at it is replaced by one that starts with the update."""
        message = Rpc(0, "_update_weights", [update])
        rpc = PendingRpc(message, range(len(self._replicas)), after_decodes=True, outlives_workers=True)
        self._rpcs.add(rpc)
        yield from _until(lambda: rpc.future.done() and self._are_ready())
        rpc.future.result()

    def _are_ready(self) -> bool:
        """A worker that is starting reads the kept updates, so none may go meanwhile."""
        return all(replica.health in (Health.READY, Health.GIVEN_UP) for replica in self._replicas)


def _until(condition: Callable[[], bool], withdrawable: PendingUpdate | None = None) -> Steps[None]:
    while True:
        if withdrawable is not None:
            withdrawable.check_wanted()
        if condition():
            return
        yield


def _new_memory(size: int) -> TensorHandle:
    try:
        return memfd.create("torch", "uint8", (size,))
    except OSError as error:
        raise CalotypeError(f"the engine has no room for the update: {describe(error)}") from error
