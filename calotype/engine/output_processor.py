"""What callers get back: each request's stream of outputs, and the statistics of all requests."""

from __future__ import annotations

import bisect
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from calotype.engine.budget import Reservation
from calotype.ipc.messages import StepDone, StepProgress
from calotype.ipc.stream import Stream
from calotype.logs import get_logger
from calotype.outputs import DiffusionOutput
from calotype.request import DiffusionRequest
from calotype.scheduler import BaseScheduler, DiffusionSchedulerOutput

logger = get_logger(__name__)

_UNREAD_PREVIEWS = 8
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


class RequestTracker:
    """The engine's record of a request. It holds the inputs and outlives replicas, so the request can run again."""

    def __init__(self, request: DiffusionRequest, preprocess_seconds: float = 0.0, pinned: int | None = None) -> None:
        self.request = request
        self.request_id = request.request_id
        self.pinned = pinned  # the replica that must run it, for the engine's own requests
        self.reservation: Reservation | None = None
        self.stream: Stream[DiffusionOutput] = Stream(_UNREAD_PREVIEWS)
        self.accepted_at = time.monotonic()
        self._preprocess_seconds = preprocess_seconds
        self._started_at: float | None = None
        self._total_steps = request.total_steps

        # Its present run.
        self.replica: int | None = None
        self.weights_version = 0
        self.result: DiffusionOutput | None = None  # kept until the scheduler reports the request as finished
        self._chunks_decoded = 0

        # A request that runs again repeats its steps and chunks. The caller sees each once.
        self._chunks_sent = 0
        self._steps_sent = 0

    @property
    def done(self) -> bool:
        return self.stream.closed

    @property
    def has_sent_chunks(self) -> bool:
        return self._chunks_sent > 0

    def wait(self) -> DiffusionOutput:
        """Block until the last output, dropping those before it."""
        while output := self.stream.get():
            last = output
        return last

    def on_placed(self, replica: int | None) -> None:
        self.replica = replica
        self.result = None
        self._chunks_decoded = 0

    def on_scheduled(self) -> None:
        if self._started_at is None:
            self._started_at = time.monotonic()
            if self.request.emit_request_lifecycle:
                self.stream.put(DiffusionOutput(finished=False, started=True, total_steps=self._total_steps))

    def on_step(self, step_index: int, output: DiffusionOutput | None) -> None:
        """`step_index` counts within the present chunk."""
        sampling = self.request.sampling_params
        self._report(self._chunks_decoded * sampling.num_steps + step_index - sampling.step_index, output)

    def on_progress(self, output: DiffusionOutput) -> None:
        """A request that runs whole counts its own steps."""
        self._total_steps = output.total_steps or self._total_steps
        self._report(output.step, output)

    def on_result(self, result: DiffusionOutput | None) -> None:
        self.result = self.result or result

    def _report(self, step: int, output: DiffusionOutput | None) -> None:
        """Pass on progress, with the chunk or preview that `output` may hold."""
        output = output or DiffusionOutput()
        if output.media is not None:
            self._chunks_decoded += 1
            if self._chunks_decoded <= self._chunks_sent:
                return
            self._chunks_sent += 1
        elif step <= self._steps_sent or not (self.request.emit_progress or output.preview):
            return
        self._steps_sent = step
        output.finished = False
        output.step = step
        output.total_steps = self._total_steps
        output.weights_version = self.weights_version
        self.stream.put(output)

    def finish(self, output: DiffusionOutput) -> None:
        now = time.monotonic()
        started_at = self._started_at or now
        output.finished = True
        output.step = self._total_steps if output.media else self._steps_sent
        output.total_steps = self._total_steps
        output.seeds = self.request.sampling_params.seeds
        output.settings = self.request.sampling_params.arguments()
        if self.request.loras:
            output.settings["lora"] = [lora.as_entry() for lora in self.request.loras]
        output.warnings = [*self.request.warnings, *output.warnings]
        output.stage_durations |= {
            "preprocess": self._preprocess_seconds,
            "queue": started_at - self.accepted_at,
            "execution": now - started_at,
        }
        output.weights_version = self.weights_version
        self.request.inputs = {}  # frees their memory
        self.request.loras = ()
        self.reservation = None
        self.result = None
        self.stream.close(output)


class OutputProcessor:
    """Passes what workers report to each request's tracker, and counts it."""

    def __init__(self) -> None:
        self.trackers: dict[str, RequestTracker] = {}  # of all unfinished requests
        self.reset_stats()

    def add(self, tracker: RequestTracker) -> None:
        """The only method that threads other than the core's call."""
        self.trackers[tracker.request_id] = tracker

    def on_scheduled(self, output: DiffusionSchedulerOutput) -> None:
        for new in output.scheduled_new_reqs:
            self.trackers[new.request_id].on_scheduled()

    def on_step_done(self, scheduler: BaseScheduler, output: DiffusionSchedulerOutput, done: StepDone) -> None:
        if done.forwards:
            self._counters["forward_passes"] += done.forwards
            self._batch_sizes.add(output.num_scheduled_reqs)
        for entry in done.output.runner_outputs:
            tracker = self.trackers[entry.request_id]
            if entry.finished:
                tracker.on_result(entry.result)
            elif entry.request_id in done.previewing:
                continue
            elif (entry.result or tracker.request.emit_progress) and scheduler.get_live_state(entry.request_id):
                tracker.on_step(entry.step_index or 0, entry.result)

    def on_progress(self, scheduler: BaseScheduler, progress: StepProgress) -> None:
        if scheduler.get_live_state(progress.request_id):
            self.trackers[progress.request_id].on_progress(progress.output)

    def on_restart(self) -> None:
        self._counters["restarts"] += 1

    def finish(self, tracker: RequestTracker, output: DiffusionOutput) -> None:
        """Give a request its last output. Every request ends here, exactly once."""
        del self.trackers[tracker.request_id]
        tracker.finish(output)
        reason = ""
        if output.aborted:
            outcome = "aborted"
        elif output.error is not None:
            outcome = "failed"
            reason = f": {output.error}"
        else:
            outcome = "completed"
            for stage, seconds in output.stage_durations.items():
                self._stage_seconds[stage].add(seconds)
        self._counters[outcome] += 1
        elapsed = time.monotonic() - tracker.accepted_at
        logger.info("request %s %s after %.2f s%s", tracker.request_id, outcome, elapsed, reason)

    def stats(self) -> dict[str, Any]:
        stages = {stage: histogram.as_dict() for stage, histogram in self._stage_seconds.items()}
        return {**self._counters, "batch_size": self._batch_sizes.as_dict(), "stage_seconds": stages}

    def reset_stats(self) -> None:
        self._counters = dict.fromkeys(("forward_passes", "restarts", "completed", "aborted", "failed"), 0)
        self._batch_sizes = _Histogram(_BATCH_SIZES)
        self._stage_seconds: dict[str, _Histogram] = defaultdict(lambda: _Histogram(_SECONDS))


class _Histogram:
    """`counts[i]` counts the values above `bounds[i - 1]` and up to `bounds[i]`. The last one counts the rest."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def add(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def as_dict(self) -> dict[str, Any]:
        return {"bounds": list(self._bounds), "counts": list(self._counts), "sum": self._sum}
