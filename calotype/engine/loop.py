"""The busy loop: one thread that owns the workers, the schedulers and their socket."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from calotype.config import DiffusionConfig
from calotype.engine import routing
from calotype.engine.calls import CallQueue
from calotype.engine.desk import Desk
from calotype.engine.executor import Executor, WorkerProcess
from calotype.engine.replica import Health, Replica
from calotype.engine.ticket import Ticket
from calotype.errors import EngineDeadError, InvalidRequestError, describe
from calotype.handle import TensorHandle
from calotype.ipc import memfd, process
from calotype.ipc.messages import (
    Broken,
    DecodeDone,
    FromWorker,
    Hello,
    Loaded,
    Phase,
    PoolReady,
    Release,
    Reply,
    StepDone,
    StepProgress,
    outputs_in,
)
from calotype.ipc.sockets import Mailbox
from calotype.outputs import DiffusionOutput
from calotype.scheduler import BaseScheduler, Capacity

logger = logging.getLogger(__name__)
startup_logger = logging.getLogger("calotype.startup")

T = TypeVar("T")

_STABLE_SECONDS = 60
_LONGEST_BACKOFF = 30


class BusyLoop:
    """Other threads reach it through `post` and `ask`. Until `recovers` is set, a lost worker is the engine's end."""

    executor: Executor
    replicas: list[Replica]
    desk: Desk
    calls: CallQueue

    def __init__(self, schedulers: Sequence[BaseScheduler], model_path: str, runner_class: str) -> None:
        self.config: DiffusionConfig = schedulers[0].od_config
        self.tickets: dict[str, Ticket] = {}
        self.lock = threading.Lock()  # orders new work against `error`
        self.error: Exception | None = None
        self.recovers = False
        self.capacity: Capacity | None = None
        self.loaded: Future[Loaded] = Future()
        self.ended: Future[Exception] = Future()
        self._schedulers, self._model_path, self._runner_class = schedulers, model_path, runner_class
        self._allocated: Future[None] = Future()
        self._mailbox: Mailbox[Callable[[], object]] = Mailbox()
        self._thread = threading.Thread(target=self._run, name="calotype-engine", daemon=True)
        self._thread.start()

    def post(self, command: Callable[[], object]) -> None:
        self._mailbox.put(command)

    def ask(self, question: Callable[[Future[T]], object]) -> Future[T]:
        """Have `question` answer the future, on the loop's thread. It fails if the engine ends first."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                self.check()
                question(future)
            except Exception as error:
                _fail(future, error)

        with self.lock:
            self.check()
            self.post(run)
        return future

    def check(self) -> None:
        if self.error is not None:
            raise EngineDeadError(str(self.error))

    def stop(self, error: Exception) -> None:
        with self.lock:
            self.error = self.error or error
        self.post(lambda: None)

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def allocate(self, capacity: Capacity, done: Future[None]) -> None:
        """Give every replica an empty pool. No request may be live."""
        self.capacity, self._allocated = capacity, done
        for replica in self.replicas:
            replica.scheduler.initialize(capacity)
            replica.allocate_pool(capacity.num_pages)

    def _run(self) -> None:
        try:
            self.executor = Executor(self.config, self._mailbox.fileno())
        except Exception as error:
            self.stop(EngineDeadError(f"cannot open the engine's socket: {error}"))
        else:
            self.replicas = [Replica(index, each, self.executor) for index, each in enumerate(self._schedulers)]
            self.desk = Desk(self.replicas, self.tickets)
            self.calls = CallQueue(self.executor, self.config.world_size)
            for scheduler in self._schedulers if len(self.replicas) > 1 else ():
                scheduler.loads.lender = functools.partial(routing.borrow, self.replicas)
            try:
                while self.error is None:
                    self._turn()
            except Exception as error:
                logger.exception("the engine has failed")
                self.stop(EngineDeadError(f"the engine has failed: {describe(error)}"))
            self._wind_down()
        assert self.error is not None
        _fail(self.loaded, self.error)
        _fail(self._allocated, self.error)
        self._mailbox.close()
        self.ended.set_result(self.error)

    def _turn(self) -> None:
        now = time.monotonic()
        wake_at = min(self._dispatch(now), *(replica.deadline for replica in self.replicas))
        has_messages, exited = self.executor.wait(None if wake_at == math.inf else wake_at - now)
        for command in self._mailbox.drain():  # first, so that an abort wins over a result that came with it
            command()
        for worker, message in self.executor.receive() if has_messages else ():
            self._handle(worker, message)
        for worker in exited:
            self._bury(worker)
        now = time.monotonic()
        for replica in self.replicas:
            if replica.deadline <= now and self.error is None:
                self._pass_deadline(replica)

    def _dispatch(self, now: float) -> float:
        """Keep every replica busy. Returns when to look again if nothing else happens."""
        wake_at = math.inf
        self.calls.dispatch()
        if len(self.replicas) > 1:
            self.desk.rebalance()
        for replica in self.replicas:
            while replica.health is Health.READY and replica.wants_cycle(
                call_is_waiting=self.calls.is_waiting, has_suspect=self.desk.has_suspect(replica)
            ):
                if wait := replica.scheduler.admission_wait(now):
                    wake_at = min(wake_at, now + wait)
                    break
                if (output := replica.dispatch()) is None:
                    break
                for new in output.scheduled_new_reqs:
                    self.tickets[new.request_id].start()
        return wake_at

    def _handle(self, worker: WorkerProcess, message: FromWorker) -> None:
        replica = self._replica_of(worker)
        if replica.health not in (Health.STARTING, Health.READY):
            return
        if replica.health is Health.READY and not isinstance(message, DecodeDone):
            replica.since = time.monotonic()
        try:
            self._take_handles(worker, message)
        except memfd.StaleHandleError as error:
            self._recover(replica, f"worker {worker.rank} died before its result was read ({error})")
            return
        match message:
            case StepDone():
                self.desk.account(replica, message)
            case StepProgress():
                self.desk.account_progress(replica, message)
            case DecodeDone():
                self.desk.account_decode(replica, message)
            case Reply():
                self.calls.answer(replica, worker.rank, message)
            case Broken(cause, error_type, failed, out_of_memory):
                if error_type == "InvalidRequestError" and not self.recovers:
                    self.stop(InvalidRequestError(cause))
                cause = f"worker {worker.rank} failed while {self._doing(worker)}: {cause}"
                self._recover(replica, cause, failed, out_of_memory)
            case _:
                self._advance_start(replica, worker, message)

    def _advance_start(self, replica: Replica, worker: WorkerProcess, message: FromWorker) -> None:
        match message:
            case Hello():
                replica.greet(worker, self._model_path, self._runner_class)
                worker.phase = "loading the model"
            case Phase(name):
                worker.phase = name
                if worker.rank == 0 and not self.recovers:
                    startup_logger.info(name)
            case Loaded():
                worker.loaded, worker.phase = message, "waiting for the other workers"
                if self.capacity is not None and all(other.loaded for other in replica.workers):
                    replica.allocate_pool(self.capacity.num_pages)
                elif self.capacity is None and all(other.loaded for each in self.replicas for other in each.workers):
                    self.loaded.set_result(self.replicas[0].workers[0].loaded or message)
            case PoolReady(pool):
                worker.pool, worker.pool_ready = pool, True
                if all(other.pool_ready for other in replica.workers):
                    replica.health, replica.since = Health.READY, time.monotonic()
                if not self._allocated.done() and all(each.health is Health.READY for each in self.replicas):
                    self._allocated.set_result(None)

    def _take_handles(self, worker: WorkerProcess, message: FromWorker) -> None:
        """Own a message's host memory, so the worker can let go. GPU memory stays with it until our copy is dropped."""
        taken = []

        def take(handle: TensorHandle) -> TensorHandle:
            if handle.cuda is None:
                taken.append(handle.key)
                return memfd.adopt(handle)
            own = dataclasses.replace(handle)
            release = functools.partial(self.executor.broadcast, [worker], Release([handle.key]))
            weakref.finalize(own, self.post, release).atexit = False
            return own

        if isinstance(message, Reply) and message.handle is not None:
            message.handle = take(message.handle)
        for output in outputs_in(message):
            output.replace_handles(take)
        if taken:
            self.executor.broadcast([worker], Release(taken))

    def _replica_of(self, worker: WorkerProcess) -> Replica:
        return self.replicas[worker.rank // self.config.replica_size]

    def _doing(self, worker: WorkerProcess) -> str:
        replica = self._replica_of(worker)
        if replica.health is Health.STARTING:
            return worker.phase
        if not self.recovers:
            return "warming up"
        return "running a call" if replica.answering_call else "generating" if replica.is_busy else "idle or decoding"

    def _bury(self, worker: WorkerProcess) -> None:
        replica = self._replica_of(worker)
        if replica.health in (Health.STARTING, Health.READY):
            cause = f"worker {worker.rank} {process.describe_exit(worker.process)} while {self._doing(worker)}"
            self._recover(replica, cause)
        self.executor.reap(worker)
        replica.workers.remove(worker)

    def _pass_deadline(self, replica: Replica) -> None:
        if replica.health is Health.DOWN:
            replica.start()
            return
        starting = replica.health is Health.STARTING
        late = [w for w in replica.workers if not w.loaded] or [w for w in replica.workers if not w.pool_ready]
        late = late or replica.workers
        limit = (
            f"startup_timeout={self.config.startup_timeout:g}"
            if starting
            else f"step_timeout={self.config.step_timeout:g}"
        )
        ranks = " or ".join(str(worker.rank) for worker in late)
        self._recover(replica, f"worker {ranks} hung while {self._doing(late[0])}: nothing within {limit} s")

    def _recover(self, replica: Replica, cause: str, blamed: Collection[str] = (), out_of_memory: bool = False) -> None:
        """Restart a whole replica: after losing one rank, its collectives cannot be trusted."""
        if not self.recovers and not out_of_memory:  # start-up tries a request that may not fit
            self.stop(EngineDeadError(f"the engine could not start: {cause}"))
        suspects = {*replica.decoding, *(id_ for cycle in replica.in_flight for id_ in cycle.scheduled_request_ids)}
        if replica.health is Health.READY and time.monotonic() - replica.since > _STABLE_SECONDS:
            replica.failures = replica.fruitless_starts = 0
        if suspects:
            replica.fruitless_starts = 0
        self.calls.lose(replica, cause)
        replica.kill()
        with contextlib.suppress(OSError):
            os.unlink(replica.store_path)
        replica.since = time.monotonic() + min(_LONGEST_BACKOFF, 0.25 * (2 ** min(replica.failures, 8) - 1))
        replica.failures += 1
        replica.fruitless_starts += 1
        if replica.fruitless_starts > self.config.max_restarts:
            replica.health = Health.GIVEN_UP
        if all(each.health is Health.GIVEN_UP for each in self.replicas):
            self.stop(
                EngineDeadError(f"gave up restarting the workers (max_restarts={self.config.max_restarts}): {cause}")
            )
        if self.error is None:
            restarts = replica.health is Health.DOWN
            logger.warning("%s replica %d: %s", "restarting" if restarts else "giving up", replica.index, cause)
            self.desk.stats.restarts += restarts
            self.desk.evacuate(replica, suspects, blamed, cause, out_of_memory)

    def _wind_down(self) -> None:
        assert self.error is not None
        for command in self._mailbox.drain():
            with contextlib.suppress(Exception):  # only their futures matter now
                command()
        for ticket in list(self.tickets.values()):
            self.desk.end(ticket, DiffusionOutput.from_error(EngineDeadError(str(self.error))))
        self.calls.fail_all(EngineDeadError(str(self.error)))
        for replica in self.replicas:
            replica.cancel_running_cycle()
        ready = (replica for replica in self.replicas if replica.health is Health.READY)
        self.executor.close([worker for replica in ready for worker in replica.workers])


def _fail(future: Future[Any], error: Exception) -> None:
    with contextlib.suppress(InvalidStateError):
        future.set_exception(error)
