"""One copy of the model: its workers, its scheduler and the cycles in flight between them."""

from __future__ import annotations

import enum
import math
import time
from collections import deque
from typing import Any

from calotype.engine.executor import Executor, WorkerProcess
from calotype.ipc import memfd
from calotype.ipc.messages import AllocatePool, Start, Step
from calotype.scheduler import BaseScheduler
from calotype.scheduler_output import DiffusionSchedulerOutput, validate_new_request_data_identity

_SHORT_CYCLE_SECONDS = 0.02


class Health(enum.Enum):
    STARTING = enum.auto()
    READY = enum.auto()
    DOWN = enum.auto()  # its workers are dying, or it is waiting to start again
    GIVEN_UP = enum.auto()


class Replica:
    def __init__(self, index: int, scheduler: BaseScheduler, executor: Executor) -> None:
        self.index, self.scheduler, self._executor = index, scheduler, executor
        self._config = scheduler.od_config
        self.health = Health.DOWN
        self.workers: list[WorkerProcess] = []
        self.in_flight: deque[DiffusionSchedulerOutput] = deque()
        self.decoding: dict[str, float] = {}  # when each background decode last showed life
        self.answering_call = False
        self.failures = 0  # since it last completed a forward
        self.fruitless_starts = 0  # restarts since it last got as far as running a request
        self.since = time.monotonic()  # the last start or sign of life; when DOWN, the time to start again
        self.last_cycle_seconds = math.inf
        self.store_path = ""
        self._cancel_flag = memfd.create("numpy", "int64", (1,))
        self._cancelled_step = memoryview(memfd.attach(self._cancel_flag, writable=True)).cast("q")

    def start(self) -> None:
        size = self._config.replica_size
        self.health, self.since, self.store_path = Health.STARTING, time.monotonic(), self._executor.new_store_path()
        self.workers = [self._executor.spawn(self.index * size + rank) for rank in range(size)]

    def greet(self, worker: WorkerProcess, model_path: str, runner_class: str) -> None:
        start = Start(self._config, model_path, runner_class, worker.rank, self.store_path, self._cancel_flag)
        self._executor.broadcast([worker], start)

    def allocate_pool(self, num_pages: int) -> None:
        self.health = Health.STARTING
        for worker in self.workers:
            worker.pool_ready, worker.phase = False, "allocating K/V pages"
        self._executor.broadcast(self.workers, AllocatePool(num_pages))

    def kill(self) -> None:
        for worker in self.workers:
            worker.process.kill()
        self.health, self.answering_call = Health.DOWN, False
        self.in_flight.clear()
        self.decoding.clear()

    @property
    def is_busy(self) -> bool:
        return bool(self.in_flight or self.answering_call)

    @property
    def deadline(self) -> float:
        """When it will count as hung or, if it is down, be started again."""
        if self.health is Health.READY:
            oldest = min([self.since if self.is_busy else math.inf, *self.decoding.values()])
            return oldest + self._config.step_timeout
        if self.health is Health.STARTING:
            return self.since + self._config.startup_timeout
        return self.since if self.health is Health.DOWN and not self.workers else math.inf

    @property
    def sender_info(self) -> dict[str, Any] | None:
        """How another replica reaches this one's pages."""
        pools = [worker.pool for worker in self.workers]
        if self.health is not Health.READY or None in pools:
            return None
        return {"replica": self.index, "pids": [worker.process.pid for worker in self.workers], "pools": pools}

    def wants_cycle(self, *, call_is_waiting: bool, has_suspect: bool) -> bool:
        """A second cycle goes out behind the first only while steps are short, so long ones stay well scheduled.

        With a suspect on board nothing overlaps, not even a decode, so that the next crash has one possible cause.
        """
        if not self.scheduler.has_requests():
            return self.scheduler.has_news or (self.scheduler.loads.in_flight and not self.is_busy)
        if self.answering_call or (has_suspect and (self.in_flight or self.decoding)):
            return False
        if not self.in_flight:
            return True
        is_short = self.last_cycle_seconds < _SHORT_CYCLE_SECONDS and not self.in_flight[0].scheduled_new_reqs
        return len(self.in_flight) == 1 and is_short and not call_is_waiting

    def dispatch(self) -> DiffusionSchedulerOutput | None:
        """Schedule one cycle and send it, unless it has nothing to say."""
        output = self.scheduler.schedule()
        if output.is_empty and not output.finished_req_ids and not output.preempted_req_ids:
            if self.is_busy or not self.scheduler.loads.in_flight:
                return None
            output = self.scheduler.poll_output()
        for new in output.scheduled_new_reqs:
            validate_new_request_data_identity(new)
        if output.kv_pool_pages is not None:
            for worker in self.workers:
                worker.pool = None  # until each has sent its new one
        self.mark_busy()
        self.in_flight.append(output)
        self._executor.broadcast(self.workers, Step(output))
        return output

    def mark_busy(self) -> None:
        if not self.is_busy:
            self.since = time.monotonic()

    @property
    def running_cycle(self) -> DiffusionSchedulerOutput | None:
        return next((output for output in self.in_flight if output.scheduled_request_ids), None)

    def cancel_running_cycle(self) -> None:
        """Raise the flag that a whole-request loop reads between its steps, without a message."""
        if (output := self.running_cycle) is not None:
            self._cancelled_step[0] = output.step_id + 1
