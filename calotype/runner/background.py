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
from calotype.logs import get_logger
from calotype.models.base.state import DiffusionRequestState
from calotype.outputs import DiffusionOutput, RunnerOutput
from calotype.runner import decoding
from calotype.runner import device as devices
from calotype.runner.faults import Fault
from calotype.runner.model_runner import DiffusionModelRunner

logger = get_logger(__name__)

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
        prediction = prediction.clone()  # or it would keep those of the whole batch
        exclusive = not self._runner.residency.fits_decode_beside_steps()
        stepped = devices.mark(self._device)
        run = functools.partial(self._preview, as_now, prediction, stepped, queue.cancelled, exclusive=exclusive)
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
            try:
                if message := queue.jobs[0].run():
                    self._send(message)
            except Exception:  # the future would hide it, and the request's other jobs would never run
                logger.exception("the decoding thread could not report")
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
        *,
        exclusive: bool,
    ) -> StepProgress | None:
        decode = functools.partial(decoding.preview, self._runner, state, prediction, cancelled.is_set)
        result = self._attempt(decode, stepped, exclusive=exclusive)
        if cancelled.is_set():
            return None
        if isinstance(result, Fault):
            state.warn(f"a preview is missing: {result.message}")
            result = DiffusionOutput()
        return _progress(state, result)

    def _attempt(
        self, decode: Callable[[], DiffusionOutput], after: torch.cuda.Event | None, *, exclusive: bool = False
    ) -> DiffusionOutput | Fault:
        """Beside the steps or, if `exclusive`, between two. If memory runs out, again with all that can be freed."""
        self._allocated_at_start = devices.allocated_bytes(self._device)
        with self.stepping if exclusive else contextlib.nullcontext():
            result = self._run(decode, after)
        if isinstance(result, Fault) and result.out_of_memory:
            with self.stepping:
                self._runner.family.graphs.clear()
                devices.release_cached_memory(self._device)
                result = self._run(decode, after)
                devices.release_cached_memory(self._device)
        return result

    def _run(self, decode: Callable[[], DiffusionOutput], after: torch.cuda.Event | None) -> DiffusionOutput | Fault:
        try:
            with self._decoding, devices.beside_steps(self._stream, after):
                return decode()
        except Exception as error:
            return Fault.of(error, "decode", self._runner.rank)


def _progress(state: DiffusionRequestState, output: DiffusionOutput) -> StepProgress:
    output.step = state.step_index - state.sampling.step_index
    return StepProgress(state.request_id, output)
