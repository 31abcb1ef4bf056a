"""The engine's loop: one thread that owns the replicas, their schedulers and the workers' socket."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from calotype.config import DiffusionConfig
from calotype.engine.budget import Budget
from calotype.engine.executor import Command, Executor, WorkerProcess
from calotype.engine.mode import ModeSwitch
from calotype.engine.output_processor import OutputProcessor, RequestTracker
from calotype.engine.replica import Health, Replica
from calotype.engine.results import ResultAdopter
from calotype.engine.router import RequestRouter
from calotype.engine.rpc import PendingRpc, RpcFuture, RpcQueue
from calotype.engine.updates import PendingUpdate, WeightUpdates
from calotype.errors import CalotypeError, EngineDeadError, InvalidRequestError, QueueFullError, describe
from calotype.ipc import memfd, process
from calotype.ipc.messages import (
    Broken,
    DecodeDone,
    FromWorker,
    Loaded,
    Mode,
    Phase,
    Reply,
    Rpc,
    StepDone,
    StepProgress,
)
from calotype.ipc.sockets import Mailbox
from calotype.logs import get_logger
from calotype.request import RESERVED_ID_PREFIX
from calotype.scheduler import BaseScheduler, Capacity

logger = get_logger(__name__)
startup_logger = get_logger("calotype.startup")

T = TypeVar("T")

_LOOK_AGAIN_SECONDS = 0.1  # for what rings no bell


def _on_core_thread(method: Callable[..., T]) -> Callable[..., T]:
    """Makes a method safe for other threads: it runs on the core's thread while its caller waits."""

    def call(core: EngineCore, *arguments: Any) -> T:
        future: Future[T] = Future()

        def run() -> None:
            try:
                core._check_alive()
                future.set_result(method(core, *arguments))
            except Exception as error:
                future.set_exception(error)

        core._post(run)
        return future.result()

    return call


class EngineCore:
    """Any thread may call the public methods. They leave commands in a mailbox, which the loop reads in each step."""

    def __init__(
        self,
        config: DiffusionConfig,
        schedulers: Sequence[BaseScheduler],
        budget: Budget,
        model_path: str,
        runner_class: str,
    ) -> None:
        self.loaded: Future[Loaded] = Future()  # done when every worker has loaded the model
        self.ended: Future[Exception] = Future()
        self._config = config
        self._allocated: Future[None] = Future()
        self._starting_up = True
        self._budget = budget
        self._mode = Mode()
        self._error: Exception | None = None
        self._lock = threading.Lock()  # no command enters the mailbox after `_error` is set, or it would go unanswered
        self._mailbox: Mailbox[Command] = Mailbox()
        try:
            self._executor = Executor(config, model_path, runner_class, self._mailbox)
        except Exception as error:
            raise EngineDeadError(f"cannot open the engine's socket: {error}") from error
        self._replicas: list[Replica] = []
        self._outputs = OutputProcessor()
        self._router = RequestRouter(self._replicas, self._outputs, self._mode)
        self._rpcs = RpcQueue(self._replicas, config.world_size)
        self._switch = ModeSwitch(self._mode, self._replicas, self._rpcs)
        self._updates = WeightUpdates(self._replicas, self._router, self._rpcs, config.step_timeout)
        self._results = ResultAdopter(self._executor, budget, self._outputs, self._router)
        for index, scheduler in enumerate(schedulers):
            scheduler.configure(config, self._router.pin_on_sender if len(schedulers) > 1 else None)
            self._replicas.append(Replica(index, scheduler, self._executor))
        self._thread = threading.Thread(target=self._run, name="calotype-engine", daemon=True)
        self._thread.start()

    # The loop.

    def _run(self) -> None:
        try:
            while self._error is None:
                self._step()
        except Exception as error:
            logger.exception("the engine has failed")
            self._stop(EngineDeadError(f"the engine has failed: {describe(error)}"))
        self._shut_down()

    def _step(self) -> None:
        """Give every replica work, sleep until something happens, and act on what did."""
        self._updates.advance()
        self._rpcs.dispatch_before_steps()
        self._router.hold_back(self._budget.backlogged_clients())
        if len(self._replicas) > 1:
            self._router.rebalance()
        admit_at = min(map(self._schedule_and_execute, self._replicas))
        self._rpcs.dispatch()
        has_messages, exited = self._executor.wait(min(admit_at, self._next_deadline()))
        for command in self._mailbox.drain():  # first, so that an abort wins over a result that came with it
            command()
        if has_messages:
            for worker, message in self._executor.receive():
                self._on_message(worker, message)
        for worker in exited:
            self._on_worker_exit(worker)
        self._check_deadlines()

    def _schedule_and_execute(self, replica: Replica) -> float:
        """Send a replica all the steps that it can take. Returns when a burst that it waits for will have gathered."""
        while replica.wants_step(rpc_is_waiting=self._rpcs.is_waiting, has_suspect=self._router.has_suspect(replica)):
            now = time.monotonic()
            if wait := replica.scheduler.admission_wait(now):
                return now + wait
            output = replica.schedule()
            if output is None:
                break
            replica.execute(output)
            self._outputs.on_scheduled(output)
        return math.inf

    def _account(self, replica: Replica, done: StepDone) -> None:
        """A step has come back: pass on its progress, tell the scheduler, and end the requests that it finished."""
        output = replica.on_step_done(done)
        self._outputs.on_step_done(replica.scheduler, output, done)
        finished = replica.scheduler.update_from_output(output, done.output, done.loads)
        self._router.finish(replica, finished)
        replica.scheduler.release_pages(done.decoding)

    def _account_decode(self, replica: Replica, done: DecodeDone) -> None:
        replica.on_decode_done(done)
        if replica.scheduler.update_from_decode(done.step_id, done.output):
            self._outputs.trackers[done.output.request_id].on_result(done.output.result)
            self._router.finish(replica, replica.scheduler.pop_finished())

    def _on_message(self, worker: WorkerProcess, message: FromWorker) -> None:
        replica = self._replicas[worker.replica]
        if worker not in replica.workers:  # it has been killed since it sent this
            return
        if not isinstance(message, DecodeDone):  # which comes from a second thread, while the first may hang
            replica.on_sign_of_life()
        try:
            self._results.adopt(replica, worker, message)
        except memfd.StaleHandleError as error:
            self._restart(replica, f"worker {worker.rank} died before its result was read ({error})")
            return
        match message:
            case StepDone():
                self._account(replica, message)
            case DecodeDone():
                self._account_decode(replica, message)
            case StepProgress():
                self._outputs.on_progress(replica.scheduler, message)
            case Reply():
                self._rpcs.on_reply(replica, worker.rank, message)
            case Broken(cause, error_type, blamed, out_of_memory):
                if error_type == "InvalidRequestError" and self._starting_up:
                    self._stop(InvalidRequestError(cause))
                cause = f"worker {worker.rank} failed while {replica.activity(worker, self._starting_up)}: {cause}"
                self._restart(replica, cause, blamed, out_of_memory)
            case _:
                self._on_startup_message(replica, worker, message)

    def _on_startup_message(self, replica: Replica, worker: WorkerProcess, message: FromWorker) -> None:
        replica.on_startup_message(worker, message)
        if isinstance(message, Phase) and worker.rank == 0 and self._starting_up:
            startup_logger.info(message.name)
        if not self.loaded.done():
            report = self._replicas[0].loaded
            if report and all(each.loaded for each in self._replicas):
                self.loaded.set_result(report)
        elif isinstance(message, Loaded) and replica.loaded:  # it has restarted, so the pool's size is known
            replica.allocate_pool()
        elif not self._allocated.done() and all(each.is_ready for each in self._replicas):
            self._allocated.set_result(None)

    # Failures.

    def _on_worker_exit(self, worker: WorkerProcess) -> None:
        replica = self._replicas[worker.replica]
        if worker in replica.workers:  # otherwise the engine killed it
            activity = replica.activity(worker, self._starting_up)
            self._restart(replica, f"worker {worker.rank} {process.describe_exit(worker.process)} while {activity}")
        self._executor.reap(worker)

    def _next_deadline(self) -> float:
        deadline = math.inf
        for replica in self._replicas:
            deadline = min(deadline, replica.deadline, replica.scheduler.transfers.deadline)
        is_starting = any(replica.health is Health.STARTING for replica in self._replicas)
        if is_starting or self._router.num_held_back or self._updates.is_busy:
            deadline = min(deadline, time.monotonic() + _LOOK_AGAIN_SECONDS)
        return deadline

    def _check_deadlines(self) -> None:
        now = time.monotonic()
        for replica in self._replicas:
            replica.scheduler.transfers.expire(now)
            if replica.health is Health.STARTING:
                self._executor.restore_socket()
            if replica.deadline > now or self._error:
                continue
            if replica.health is Health.DOWN:
                self._start(replica)
            else:
                self._restart(replica, replica.describe_hang(self._starting_up))

    def _start(self, replica: Replica) -> None:
        kept = self._updates.kept
        if kept.why_lost:
            self._restart(replica, "a worker had to start again")
            return
        try:
            replica.start(dataclasses.replace(self._mode, weight_updates=kept.updates))
        except OSError as error:  # the host may be short of processes, memory or descriptors for a while
            self._restart(replica, f"cannot start a worker: {describe(error)}")

    def _restart(self, failed: Replica, cause: str, blamed: Collection[str] = (), out_of_memory: bool = False) -> None:
        """Put a new replica in the place of one that has failed, and run its requests again."""
        if self._starting_up and not (out_of_memory or blamed):  # start-up tries sizes that may not work
            self._stop(EngineDeadError(f"the engine could not start: {cause}"))
        self._rpcs.on_replica_failure(failed, cause)
        replica = self._replicas[failed.index] = failed.kill()
        verdict = f"gave up restarting the workers (max_restarts={self._config.max_restarts}): {cause}"
        if why := self._updates.kept.why_lost:
            replica.health = Health.GIVEN_UP
            verdict = cause = f"{cause}, and a new one cannot get the current weights: {why}"
        if all(each.health is Health.GIVEN_UP for each in self._replicas):
            self._stop(EngineDeadError(verdict))
        if self._error:
            return
        if replica.health is Health.GIVEN_UP:
            logger.warning("giving up replica %d: %s", replica.index, cause)
        else:
            logger.warning("restarting replica %d: %s", replica.index, cause)
            self._outputs.on_restart()
        self._router.requeue(replica, failed.running_requests(), blamed, cause, out_of_memory)

    def _stop(self, error: Exception) -> None:
        with self._lock:
            self._error = self._error or error
        self._mailbox.put(lambda: None)  # wakes the loop

    def _shut_down(self) -> None:
        """Answer everyone who is still waiting, and end the workers."""
        assert self._error is not None
        for command in self._mailbox.drain():
            with contextlib.suppress(Exception):  # all that matters now is that their callers get an answer
                command()
        error = EngineDeadError(str(self._error))
        for waiters in (self._router, self._rpcs, self._updates):
            try:
                waiters.fail_all(error)
            except Exception:  # the fault that ended the loop may strike again, and `ended` must still be set
                logger.exception("cannot answer every caller")
        listening = []
        for replica in self._replicas:
            if replica.is_ready:
                replica.cancel_running_step()
                listening += replica.workers
        self._executor.close(listening)
        for milestone in (self.loaded, self._allocated):
            if not milestone.done():
                milestone.set_exception(self._error)
        self._mailbox.close()
        self.ended.set_result(self._error)

    # What other threads may do.

    def _check_alive(self) -> None:
        if self._error:
            raise EngineDeadError(str(self._error))

    def _post(self, command: Command) -> None:
        with self._lock:
            self._check_alive()
            self._mailbox.put(command)

    @property
    def num_unfinished(self) -> int:
        return len(self._outputs.trackers)

    @property
    def num_active(self) -> int:
        """The unfinished requests, but for those that wait for their client to collect its results."""
        return self.num_unfinished - self._router.num_held_back

    def check_room(self, request_id: str = "") -> None:
        """Raise the error that `add_request` would raise now, for a request with this id or a fresh one."""
        self._check_alive()
        if request_id in self._outputs.trackers:
            raise InvalidRequestError(f"request id {request_id!r} is in use")
        limit = self._config.max_queue_size
        if self.num_active >= limit and not request_id.startswith(RESERVED_ID_PREFIX):
            raise QueueFullError(f"the engine already holds max_queue_size={limit} requests; try again later")

    def add_request(self, tracker: RequestTracker) -> None:
        with self._lock:
            self.check_room(tracker.request_id)
            self._outputs.add(tracker)
            self._mailbox.put(lambda: self._router.place(tracker))

    def abort_ids(self, request_ids: Iterable[str]) -> None:
        with self._lock:  # so that the abort cannot overtake its request
            found = map(self._outputs.trackers.get, request_ids)
            self.abort(*filter(None, found))

    def abort(self, *trackers: RequestTracker) -> None:
        """Takes no lock, so a finalizer may call it."""
        if not all(tracker.done for tracker in trackers):
            self._mailbox.put(lambda: self._router.abort(trackers))

    def collective_rpc(self, message: Rpc, replica_indices: Container[object] | None = None) -> RpcFuture:
        """Queue a call to the workers of some replicas, or of all."""
        if replica_indices is None:
            replica_indices = range(len(self._replicas))
        rpc = PendingRpc(message, replica_indices)
        self._post(lambda: self._rpcs.add(rpc))
        return rpc.future

    def update_weights(self, pending: PendingUpdate) -> None:
        pending.decision.add_done_callback(lambda _: self._mailbox.put(lambda: None))  # wakes the loop
        self._post(lambda: self._updates.add(pending))

    @_on_core_thread
    def latents(self, request_id: str) -> RpcFuture:
        tracker = self._outputs.trackers.get(request_id)
        holders = [tracker.replica] if tracker else []
        return self.collective_rpc(Rpc(0, "_latents", [request_id]), holders)

    @_on_core_thread
    def stats(self) -> dict[str, Any]:
        totals: Counter[str] = Counter()
        for replica in self._replicas:
            totals.update(replica.scheduler.stats())
        totals["waiting"] += len(self._router.gate.waiting)
        loaded = self.loaded.result()
        return {
            "engine_pid": os.getpid(),
            "worker_pids": [worker.process.pid for replica in self._replicas for worker in replica.workers],
            "replicas_ready": sum(replica.is_ready for replica in self._replicas),
            "asleep": self._mode.asleep,
            "weights_version": self._router.gate.version,
            "kept_weight_bytes": self._updates.kept.held_bytes,
            "can_restart": self._updates.kept.why_lost is None,
            **totals,
            "held_back": self._router.num_held_back,
            **self._budget.stats(),
            "device": loaded.device,
            "dtype": loaded.dtype,
            "attention_backend": loaded.attention_backend,
            "attention_timings_ms": dict(loaded.attention_timings),
            "fused_chains": loaded.fused_chains,
            "cuda_graphs": loaded.cuda_graphs,
            "fp8_products": loaded.fp8_products,
            "memory_plan": dict(loaded.memory),
            **self._outputs.stats(),
        }

    @_on_core_thread
    def sleep(self) -> RpcFuture:
        schedulers = [replica.scheduler for replica in self._replicas]
        is_running = any(scheduler.has_requests() or scheduler.allocator.num_held for scheduler in schedulers)
        if is_running or self._router.gate.waiting:
            raise CalotypeError("cannot sleep while requests are running; wait for them or abort them")
        return self._switch.sleep()

    @_on_core_thread
    def wake_up(self) -> RpcFuture:
        return self._switch.wake_up()

    @_on_core_thread
    def start_profile(self, prefix: str) -> RpcFuture:
        return self._switch.start_profile(prefix)

    @_on_core_thread
    def stop_profile(self) -> RpcFuture:
        return self._switch.stop_profile()

    @contextlib.contextmanager
    def starting_up(self, on_failure: Callable[[], object]) -> Iterator[None]:
        """Within this block, a lost worker is not restarted: it ends the engine."""
        self._starting_up = True
        try:
            yield
        except BaseException:
            on_failure()
            raise
        self._starting_up = False

    @_on_core_thread
    def allocate_pools(self, capacity: Capacity) -> Future[None]:
        """Give every replica an empty pool. No request may be live."""
        self._allocated = Future()
        for replica in self._replicas:
            replica.scheduler.initialize(capacity)
            replica.allocate_pool()
        return self._allocated

    @_on_core_thread
    def forget_history(self) -> RpcFuture:
        """Leave no trace of the engine's own requests in counters or caches."""
        self._outputs.reset_stats()
        for replica in self._replicas:
            replica.scheduler.forget_history()
        return self.collective_rpc(Rpc(0, "_clear_caches"))

    def close(self) -> None:
        self._stop(EngineDeadError("the engine is closed"))
        if threading.current_thread() is not self._thread:
            self._thread.join()
