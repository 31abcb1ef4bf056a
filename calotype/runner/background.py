"""Large decodes and their previews run on a second thread, so that they hold up nobody's steps."""

import contextlib
import copy
import functools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from calotype.ipc.messages import DecodeDone, Message, StepProgress
from calotype.models.base.state import DiffusionRequestState
from calotype.outputs import DiffusionOutput, RunnerOutput
from calotype.runner import decoding
from calotype.runner import device as devices
from calotype.runner.faults import Fault
from calotype.runner.model_runner import DiffusionModelRunner

_MOST_WAITING_PREVIEWS = 16  # of one request, whose result comes after them all


class _Job(NamedTuple):
    """`run` returns what the engine is to be told, if anything."""

    run: Callable[[], Message | None]
    decodes: bool


@dataclass
class _Queue:
    """One request's jobs. The first stays here while it runs."""

    jobs: deque[_Job] = field(default_factory=deque)
    cancelled: threading.Event = field(default_factory=threading.Event)
    turn: Future[None] | None = None


class BackgroundDecoder:
    """The main thread holds `stepping` during a scheduler step. When memory is short, each waits for the other.

    Requests take turns, with one decode or preview each. Every decode is answered by a `DecodeDone`, even a cancelled
    one: until then the engine counts it as running.
    """

    def __init__(self, runner: DiffusionModelRunner, send: Callable[[Message], None]) -> None:
        self._runner = runner
        self._send = send
        self._device = runner.device
        self._thread = ThreadPoolExecutor(1, "decode")
        self._stream = devices.side_stream(runner.device)
        self._queues: dict[str, _Queue] = {}
        self._queueing = threading.Lock()
        self._stopping: Future[None] | None = None  # the last turn that was cancelled while it ran
        self._decoding = runner.decoding
        self._allocated_at_start = 0
        self.stepping = threading.Lock()

    def submit(self, step_id: int, state: DiffusionRequestState) -> None:
        """Decode a request that has taken its last step."""
        queue = self._queues.setdefault(state.request_id, _Queue())
        run = functools.partial(self._decode, step_id, state, devices.mark(self._device), queue.cancelled)
        self._add(queue, _Job(run, decodes=True))

    def submit_progress(self, state: DiffusionRequestState, prediction: Tensor | None) -> None:
        """Report the step that a request has just taken. With its `prediction`, that has a preview."""
        queue = self._queues.setdefault(state.request_id, _Queue())
        with self._queueing:
            waiting = sum(job.decodes for job in queue.jobs)
        if prediction is None or waiting >= _MOST_WAITING_PREVIEWS:
            progress = _progress(state, DiffusionOutput())
            self._add(queue, _Job(lambda: progress, decodes=False))
            return
        as_now = copy.copy(state)
        run = functools.partial(self._preview, as_now, prediction, devices.mark(self._device), queue.cancelled)
        self._add(queue, _Job(run, decodes=True))

    def cancel(self, request_id: str) -> None:
        if queue := self._queues.pop(request_id, None):
            queue.cancelled.set()
            with self._queueing:
                if queue.turn is not None and queue.turn.running():
                    self._stopping = queue.turn

    def wait_for_cancelled(self) -> None:
        """Returns once no cancelled decode holds memory."""
        if self._stopping is not None:
            wait([self._stopping])

    def paused(self) -> threading.Lock:
        """While this is held, no decode takes memory."""
        return self._decoding

    def bytes_in_use(self) -> int:
        """About what the running decode holds of a GPU, if asked between forwards."""
        if not self._decoding.locked():
            return 0
        return max(0, devices.allocated_bytes(self._device) - self._allocated_at_start)

    def _add(self, queue: _Queue, job: _Job) -> None:
        with self._queueing:
            queue.jobs.append(job)
            if len(queue.jobs) == 1:
                queue.turn = self._thread.submit(self._take_turn, queue)

    def _take_turn(self, queue: _Queue) -> None:
        while True:
            if message := queue.jobs[0].run():
                self._send(message)
            with self._queueing:
                has_decoded = queue.jobs.popleft().decodes and not queue.cancelled.is_set()
                if queue.jobs and has_decoded:
                    queue.turn = self._thread.submit(self._take_turn, queue)
                if has_decoded or not queue.jobs:
                    return

    def _decode(
        self, step_id: int, state: DiffusionRequestState, denoised: torch.cuda.Event | None, cancelled: threading.Event
    ) -> DecodeDone:
        result = self._attempt(lambda: decoding.decode(self._runner, state, cancelled.is_set), denoised)
        if isinstance(result, Fault):
            result = result.output(state.sampling, self._runner.residency.explain_shortage(state.request_id))
        return DecodeDone(step_id, RunnerOutput(state.request_id, state.step_index, True, result))

    def _preview(
        self,
        state: DiffusionRequestState,
        prediction: Tensor,
        stepped: torch.cuda.Event | None,
        cancelled: threading.Event,
    ) -> StepProgress | None:
        result = self._attempt(lambda: decoding.preview(self._runner, state, prediction, cancelled.is_set), stepped)
        if cancelled.is_set():
            return None
        if isinstance(result, Fault):
            state.warn(f"a preview is missing: {result.message}")
            result = DiffusionOutput()
        return _progress(state, result)

    def _attempt(
        self, decode: Callable[[], DiffusionOutput], after: torch.cuda.Event | None
    ) -> DiffusionOutput | Fault:
        """Beside the steps and, if memory is short, between two of them."""
        self._allocated_at_start = devices.allocated_bytes(self._device)
        for exclusion in (contextlib.nullcontext(), self.stepping):
            try:
                with exclusion, self._decoding, devices.beside_steps(self._stream, after):
                    if exclusion is self.stepping:
                        self._runner.family.graphs.clear()
                    return decode()
            except Exception as error:
                fault = Fault.of(error, "decode", self._runner.rank)
            if not fault.out_of_memory:
                break
            devices.release_cached_memory(self._device)
        return fault


def _progress(state: DiffusionRequestState, output: DiffusionOutput) -> StepProgress:
    output.step = state.step_index - state.sampling.step_index
    return StepProgress(state.request_id, output)
