"""Carries out one scheduler output on one rank."""

from __future__ import annotations

import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Sequence

from calotype.ipc import cuda
from calotype.ipc.messages import Message, PoolReady, StepDone, StepProgress
from calotype.kv import ContextAllocation, DiffusionKVMetadata, SequenceAllocation
from calotype.models.family import NativeFamily
from calotype.models.state import (
    DiffusionRequestState,
    attach_stage_durations,
    clear_pipeline_stage_durations,
    consume_pipeline_stage_durations,
    merge_stage_durations,
)
from calotype.outputs import BatchRunnerOutput, DiffusionOutput, RunnerOutput
from calotype.request import DiffusionRequest
from calotype.runner import device as devices
from calotype.runner.activation import LoopActivation
from calotype.runner.background import BackgroundDecoder
from calotype.runner.faults import Fault
from calotype.runner.model_runner import DiffusionModelRunner
from calotype.runner.stepper import Stepper, read_inputs, to_output
from calotype.scheduler_output import (
    DiffusionSchedulerOutput,
    NewRequestData,
    kv_load_id,
    validate_new_request_data_identity,
)

State = DiffusionRequestState


class _Cancelled(BaseException):
    """Unwinds a pipeline's own loop. Not an `Exception`, so that the pipeline cannot swallow it."""


class CycleExecutor:
    """`is_cancelled(step_id)` reads the flag that the engine raises once all requests of that cycle are aborted."""

    def __init__(
        self, runner: DiffusionModelRunner, send: Callable[[Message], None], is_cancelled: Callable[[int], bool]
    ) -> None:
        self._runner, self._send, self._is_cancelled = runner, send, is_cancelled
        self._background = BackgroundDecoder(
            lambda state: self._stepper.decode(state), send, runner.device, runner.rank
        )
        self._stepper: Stepper = Stepper(runner, self._background)
        self._is_native = isinstance(runner.family, NativeFamily)
        self._requests: dict[str, DiffusionRequest] = {}  # outlive their states, until the scheduler says finished
        self._without_pages: set[str] = set()
        self._pages_owed: int | None = None  # the size of a pool that the scheduler counts on and is still to be made

    def execute(self, output: DiffusionSchedulerOutput) -> None:
        """Run the cycle and, on the leader, send its answer."""
        started = time.perf_counter()
        runner, stepper = self._runner, self._stepper
        stepper.entries, stepper.forwards = {}, 0
        with self._background.stepping:
            self._validate(output)
            self._drop(output)
            pool_fault = self._provide_pool(output)
            loads = runner.connector.advance(output) if self._is_native else {}
            deferred = []
            if pool_fault is None:
                deferred = self._compute(output)
            else:
                for data in output.scheduled_new_reqs:
                    stepper.fail(self._admit(data), pool_fault)
        entries = [stepper.entries[id_] for id_ in output.scheduled_request_ids if id_ in stepper.entries]
        if runner.grid.is_leader:
            seconds, decoding = time.perf_counter() - started, [state.request_id for state in deferred]
            self._send(
                StepDone(
                    output.step_id, BatchRunnerOutput.from_list(entries), stepper.forwards, seconds, loads, decoding
                )
            )
            for state in deferred:
                self._background.submit(output.step_id, state)
        for entry in entries:
            if entry.finished:
                del runner.states[entry.request_id]
        stepper.entries = {}

    def _validate(self, output: DiffusionSchedulerOutput) -> None:
        for new in output.scheduled_new_reqs:
            validate_new_request_data_identity(new)
            may_return = (self._without_pages, output.preempted_req_ids, output.finished_req_ids)
            if new.request_id in self._requests and not any(new.request_id in ids for ids in may_return):
                raise ValueError(f"request {new.request_id} is sent as new but is already here")
        for request_id in output.scheduled_cached_reqs.request_ids:
            if request_id not in self._requests:
                raise ValueError(f"request {request_id} is sent as cached but was never here")

    def _drop(self, output: DiffusionSchedulerOutput) -> None:
        self._without_pages |= output.preempted_req_ids
        for request_id in output.finished_req_ids:
            self._requests.pop(request_id, None)
            self._runner.states.pop(request_id, None)
            self._without_pages.discard(request_id)
            self._background.cancel(request_id)
        if self._is_native and (output.finished_req_ids or output.preempted_req_ids):
            self._runner.denoiser.remove([*output.finished_req_ids, *output.preempted_req_ids])

    def _provide_pool(self, output: DiffusionSchedulerOutput) -> Fault | None:
        """Resize the pool if told to. If any rank lacks the memory, this cycle fails and the next one tries again."""
        runner = self._runner
        self._pages_owed = output.kv_pool_pages or self._pages_owed
        if self._pages_owed is None or not output.scheduled_new_reqs:
            return None
        fault = None
        try:
            pool = runner.allocate_pool(self._pages_owed)
        except Exception as error:
            if not devices.is_out_of_memory(error):
                raise
            fault = Fault.of(error, "allocating K/V pages", runner.rank)
        if agreed := runner.grid.control.first_fault(fault):
            return Fault(*agreed)
        self._pages_owed = None
        self._send(PoolReady(pool))
        return None

    def _compute(self, output: DiffusionSchedulerOutput) -> list[State]:
        """Returns the requests whose decode is left for the background."""
        new = []
        for data in output.scheduled_new_reqs:
            new.append(self._admit(data))
            if data.diffusion_kv_metadata is not None:
                self._install(new[-1], data.diffusion_kv_metadata)
        if not self._is_native:
            if new:
                self._run_pipeline(new, output.step_id)
            return []
        self._stepper.prepare(new, {data.request_id: data.req.inputs for data in output.scheduled_new_reqs})
        # An output dispatched ahead may still name a request that has since failed.
        states = self._unfinished([self._runner.states.get(id_) for id_ in output.scheduled_request_ids])
        deferred = []
        if states and self._runner.od_config.step_execution and self._requests[states[0].request_id].use_step_execution:
            deferred = self._stepper.step(states, may_defer=True)
        elif states:
            self._run_loop(states, output.step_id)
        if new and self._runner.od_config.data_parallel_size > 1:
            self._stepper.wait_for_device()  # once this cycle is answered, other replicas may copy its pages
        return deferred

    def _admit(self, data: NewRequestData) -> State:
        request, runner = data.req, self._runner
        self._requests[data.request_id] = request
        self._without_pages.discard(data.request_id)
        if data.request_id not in runner.states:
            runner.states[data.request_id] = State(
                data.request_id,
                copy.copy(request.sampling_params),
                request.prompt,
                request.kv_sender_info,
                plan=request.plan,
                loras=request.loras,
            )
        if request.sampling_params.output_device == "cuda" and runner.device.type == "cuda" and runner.grid.is_leader:
            cuda.start_probe(runner.device)
        return runner.states[data.request_id]

    def _install(self, state: State, metadata: DiffusionKVMetadata) -> None:
        runner = self._runner
        runner.denoiser.install(metadata, 1 + state.sampling.do_classifier_free_guidance)
        state.stored = {}
        extents: tuple[SequenceAllocation | ContextAllocation, ...] = (*metadata.sequences, *metadata.contexts)
        for position, extent in enumerate(extents):
            received = runner.connector.outcomes.get(kv_load_id(metadata.allocation_generation, position))
            present = extent.num_computed_tokens if received else extent.cached_prefix_len
            key = extent.sequence_id if isinstance(extent, SequenceAllocation) else extent.context_id
            state.stored[key] = present

    def _unfinished(self, states: Sequence[State | None]) -> list[State]:
        entries = self._stepper.entries
        return [s for s in states if s is not None and not (s.request_id in entries and entries[s.request_id].finished)]

    def _run_loop(self, states: list[State], step_id: int) -> None:
        """A native family in request mode: the same stages, without returning to the scheduler."""
        runner, entries = self._runner, self._stepper.entries
        with contextlib.ExitStack() as stack:
            stack.callback(runner.denoiser.forget_batches)
            runner.denoiser.activate = stack.enter_context(LoopActivation(runner.kv_backend))
            for step in itertools.count(1):
                if any(runner.grid.control.gather_values(self._is_cancelled(step_id))):
                    self._stepper.wait_for_device()
                    self._abort(states)
                    break
                self._stepper.step(states, may_defer=False)
                if not (states := self._unfinished(states)):
                    break
                for state in states:
                    self._report(state, step, 0, entries[state.request_id].result)
        for entry in entries.values():
            entry.step_index = None

    def _run_pipeline(self, states: list[State], step_id: int) -> None:
        """A pipeline with its own loop. A batch that fails runs again in halves, so only the culprit fails."""
        runner, started, fault = self._runner, time.perf_counter(), None

        def on_step(step: int, total_steps: int) -> None:
            if self._is_cancelled(step_id):
                raise _Cancelled
            self._stepper.forwards += 1
            for state in states:
                self._report(state, step, total_steps, None)

        try:
            clear_pipeline_stage_durations(runner.family)
            inputs = [read_inputs(self._requests[state.request_id].inputs) for state in states]
            outputs = list(map(to_output, states, runner.generate(states, inputs, on_step)))
        except _Cancelled:
            self._abort(states)
            return
        except Exception as error:
            fault = Fault.of(error, "the pipeline", runner.rank)
        if fault is None:
            durations = consume_pipeline_stage_durations(runner.family) or {"pipeline": time.perf_counter() - started}
            peak = devices.take_peak_mb(runner.device)
            for state, output in zip(states, outputs, strict=True):
                merge_stage_durations(state, durations)
                attach_stage_durations(state, output)
                output.peak_memory_mb = peak
                self._stepper.entries[state.request_id] = RunnerOutput(state.request_id, None, True, output)
            return
        devices.release_cached_memory(runner.device)
        if len(states) > 1:
            self._run_pipeline(states[: len(states) // 2], step_id)
            self._run_pipeline(states[len(states) // 2 :], step_id)
            return
        for state in states:
            self._stepper.fail(state, fault)

    def _report(self, state: State, step: int, total_steps: int, result: DiffusionOutput | None) -> None:
        if self._runner.grid.is_leader:  # always: it is also how the engine knows that the worker has not hung
            output = result or DiffusionOutput(finished=False)
            output.step, output.total_steps = step, total_steps
            self._send(StepProgress(state.request_id, output))

    def _abort(self, states: Sequence[State]) -> None:
        for state in states:
            aborted = DiffusionOutput(aborted=True)
            self._stepper.entries[state.request_id] = RunnerOutput(state.request_id, None, True, aborted)
