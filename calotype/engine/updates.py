"""Weight updates, one at a time: check, let requests finish, have the client write, and apply on every worker."""

import dataclasses
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from msgspec.structs import replace

from calotype.engine.kept_weights import KeptWeights
from calotype.engine.replica import Health, Replica
from calotype.engine.router import RequestRouter
from calotype.engine.rpc import PendingRpc, RpcQueue
from calotype.errors import CalotypeError, InvalidRequestError, describe
from calotype.handle import TensorHandle
from calotype.inputs.update_files import check_unchanged
from calotype.ipc import memfd
from calotype.ipc.messages import Mode, Rpc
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

    def __init__(
        self, mode: Mode, replicas: list[Replica], router: RequestRouter, rpcs: RpcQueue, timeout: float
    ) -> None:
        self.kept = KeptWeights()
        self._mode = mode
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
        # A worker that is starting reads the memory that is about to be reused.
        yield from _until(lambda: gate.try_close() and self._are_ready(), pending)
        check_unchanged(pending.update)
        update = yield from self._receive(pending, names)

        self.kept.add(update, names)
        self._mode.weight_updates = self.kept.updates
        yield from self._call(Rpc(0, "_update_weights", [update]), changes_workers=True)
        yield from _until(self._are_ready)  # one that has failed at it starts again, with the update
        self.kept.forget_gpu_memory()
        self._mode.weight_updates = self.kept.updates
        for replica in self._replicas:
            replica.scheduler.allocator.reset_prefix_cache()
        gate.version += 1
        logger.info("weights version %d: %d tensors of the %s", gate.version, len(names), update.component)
        pending.version.set_result(gate.version)

    def _check(self, pending: PendingUpdate) -> Steps[dict[str, str]]:
        """Returns the update's names of its tensors, by the model's own."""
        pending.check_wanted()
        names: dict[str, str] = {}
        verdicts = yield from self._call(Rpc(0, "_check_weights", [pending.update]))
        for refusal, own_names in filter(None, verdicts):
            if refusal:
                raise InvalidRequestError(refusal)
            names |= own_names
        return names

    def _receive(self, pending: PendingUpdate, names: dict[str, str]) -> Steps[WeightUpdate]:
        """The client writes over the copy that it replaces, so that there are never two."""
        update = pending.update
        if not update.host_bytes:  # nothing has to go before the client has committed
            yield from self._await_commit(pending, None)
            self.kept.make_room(update, names)
            return update
        replicas = list(self._replicas)
        memory, replaced = self.kept.make_room(update, names)
        self._mode.weight_updates = self.kept.updates
        try:
            memory = memory or _new_memory(update.host_bytes)
            yield from self._await_commit(pending, memory)
        except CalotypeError as error:
            why = f"the engine's copy had made way for an update that did not complete ({error})"
            self.kept.lose(update.component, replaced, why)
            for replica, before in zip(self._replicas, replicas, strict=True):
                if replaced and replica is not before and replica.workers:  # it has started without them
                    self._replicas[replica.index] = replica.replace()
            raise
        return replace(update, memory=memory)

    def _await_commit(self, pending: PendingUpdate, memory: TensorHandle | None) -> Steps[None]:
        pending.memory.set_result(memory and dataclasses.replace(memory))
        deadline = time.monotonic() + self._timeout
        yield from _until(lambda: pending.decision.done() or time.monotonic() > deadline)
        pending.check_wanted()
        if not pending.decision.done():
            raise CalotypeError(f"the client did not write its tensors within step_timeout={self._timeout:g} s")

    def _call(self, message: Rpc, *, changes_workers: bool = False) -> Steps[list[Any]]:
        indices = range(len(self._replicas))
        rpc = PendingRpc(message, indices, after_decodes=changes_workers, outlives_workers=changes_workers)
        self._rpcs.add(rpc)
        yield from _until(rpc.future.done)
        if not changes_workers and (error := rpc.future.exception()):
            raise CalotypeError(f"the update was not made: {error}")
        return rpc.future.result()

    def _are_ready(self) -> bool:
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
