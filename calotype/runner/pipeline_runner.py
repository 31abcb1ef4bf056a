"""Carries out scheduler outputs for a pipeline that keeps its own loop."""

import time
from collections.abc import Callable

from calotype.errors import DiffusionRequestAbortedError
from calotype.ipc.messages import Message
from calotype.models.base.state import (
    DiffusionRequestState,
    clear_pipeline_stage_durations,
    consume_pipeline_stage_durations,
    merge_stage_durations,
)
from calotype.runner import device as devices
from calotype.runner.cancelling import decode_until
from calotype.runner.decoding import to_output
from calotype.runner.faults import Fault
from calotype.runner.model_runner import DiffusionModelRunner
from calotype.runner.requests import RequestTable, StepReport
from calotype.scheduler_output import DiffusionSchedulerOutput


class _Cancelled(BaseException):
    """Unwinds a pipeline's own loop. Not an `Exception`, so that the pipeline cannot swallow it."""


class PipelineRunner:
    """`is_cancelled(step_id)` reads the flag that the engine raises once all requests of that step are aborted."""

    def __init__(
        self, runner: DiffusionModelRunner, send: Callable[[Message], None], is_cancelled: Callable[[int], bool]
    ) -> None:
        self._runner = runner
        self._send = send
        self._is_cancelled = is_cancelled
        self._requests = RequestTable(runner)

    def execute(self, output: DiffusionSchedulerOutput) -> None:
        report = StepReport(self._runner, output, self._send)
        if states := self._requests.update(output):
            self._run(states, report)
        report.send(loads={})
        self._requests.release(report.entries.values())

    def _run(self, states: list[DiffusionRequestState], report: StepReport) -> None:
        """A batch that fails runs again in halves, so that only the culprit fails."""
        try:
            self._generate(states, report)
            return
        except (_Cancelled, DiffusionRequestAbortedError):
            report.abort(states)
            return
        except Exception as error:
            fault = Fault.of(error, "the pipeline", self._runner.rank)
        devices.release_cached_memory(self._runner.device)
        if len(states) == 1:
            report.fail(states[0], fault)
            return
        self._run(states[: len(states) // 2], report)
        self._run(states[len(states) // 2 :], report)

    def _generate(self, states: list[DiffusionRequestState], report: StepReport) -> None:
        def on_step(step: int, total_steps: int) -> None:
            if self._is_cancelled(report.step_id):
                raise _Cancelled
            report.forwards += 1
            for state in states:
                report.send_progress(state, step, total_steps)

        family = self._runner.family
        started = time.perf_counter()
        clear_pipeline_stage_durations(family)
        inputs = [self._requests.read_inputs(state.request_id) for state in states]
        with decode_until(lambda: self._is_cancelled(report.step_id)):
            results = self._runner.generate(states, inputs, on_step)
        durations = consume_pipeline_stage_durations(family) or {"pipeline": time.perf_counter() - started}
        peak = devices.take_peak_mb(self._runner.device)
        for state in states:
            merge_stage_durations(state, durations)
            state.peak_memory_mb = peak
        outputs = list(map(to_output, states, results))  # all of them first, since a failure runs the batch again
        for state, output in zip(states, outputs, strict=True):
            report.finish(state, output)
