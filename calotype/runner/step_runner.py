"""Carries out scheduler outputs for a native family: encode the new requests, take a step, decode the finished."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from calotype.ipc.messages import Message, PoolReady
from calotype.kv import DiffusionKVMetadata
from calotype.memory.shortage import is_out_of_memory
from calotype.models.base.state import DiffusionRequestState
from calotype.outputs import RunnerOutput
from calotype.runner import decoding
from calotype.runner import device as devices
from calotype.runner.background import BackgroundDecoder
from calotype.runner.decode_check import DecodeCheck
from calotype.runner.faults import Fault
from calotype.runner.guidance import branches_of
from calotype.runner.model_runner import DiffusionModelRunner
from calotype.runner.requests import RequestTable, StepReport
from calotype.runner.rows import lengths_now
from calotype.runner.stages import StageGuard
from calotype.runner.trajectory import step_and_record
from calotype.runner.transfer import KVConnector
from calotype.scheduler_output import DiffusionSchedulerOutput
from calotype.segments import Prompt

State = DiffusionRequestState


class StepRunner:
    """`is_cancelled(step_id)` reads the flag that the engine raises once all requests of that step are aborted."""

    def __init__(
        self, runner: DiffusionModelRunner, send: Callable[[Message], None], is_cancelled: Callable[[int], bool]
    ) -> None:
        assert runner.kv_pool is not None
        self._runner = runner
        self._family = runner.native
        self._grid = runner.grid
        self._pool = runner.kv_pool
        self._send = send
        self._is_cancelled = is_cancelled
        self._requests = RequestTable(runner)
        self._connector = KVConnector(runner.kv_backend, runner.grid, runner.read_pages)
        self._background = BackgroundDecoder(runner, send)
        self._stages = StageGuard(runner, self._background)
        self._decode_check = DecodeCheck(runner.native, runner.residency)
        self._pages_owed: int | None = None  # the size of a pool that the scheduler counts on and is still to be made
        self._pacer = devices.Pacer(runner.device)

    def execute(self, output: DiffusionSchedulerOutput) -> None:
        report = StepReport(self._runner, output, self._send)
        for request_id in output.finished_req_ids:  # first, because a decode that is short of memory holds the lock
            self._background.cancel(request_id)
        if output.kv_pool_pages or self._pages_owed:
            self._background.wait_for_cancelled()
        with self._background.stepping:
            new = self._requests.update(output)
            self._free_pages(output)
            if new or output.finished_req_ids:
                self._make_room(output, new)
            has_pool = self._provide_pool(output, new, report)
            loads = self._connector.advance(output)
            if has_pool:
                self._compute(output, new, report)
        report.send(loads)
        if self._grid.is_leader:
            for state, prediction in report.previewing.items():
                self._background.submit_progress(state, prediction)
            for state in report.decoding:
                self._background.submit(output.step_id, state)
        self._requests.release(report.entries.values())

    def _compute(self, output: DiffusionSchedulerOutput, new: list[State], report: StepReport) -> None:
        for state, data in zip(new, output.scheduled_new_reqs, strict=True):
            assert data.diffusion_kv_metadata is not None
            self._install_pages(state, data.diffusion_kv_metadata)
        if new or (output.finished_req_ids and output.scheduled_request_ids):
            self._runner.residency.bring_back()
        if new:
            self._encode(new, output.upcoming_prompts, report)

        # An output that was sent ahead may still name a request that has since failed.
        scheduled = map(self._runner.states.get, output.scheduled_request_ids)
        states = [state for state in scheduled if state is not None and not report.is_finished(state.request_id)]
        if states and self._runner.od_config.step_execution and self._requests[states[0].request_id].use_step_execution:
            self._step(states, report, may_defer=True)
        elif states:
            self._run_whole(states, report)
        if new and self._runner.od_config.data_parallel_size > 1:
            self._pacer.wait()  # once this output is answered, other replicas may copy the new pages

    # Pages.

    def _free_pages(self, output: DiffusionSchedulerOutput) -> None:
        if output.finished_req_ids or output.preempted_req_ids:
            self._pool.remove([*output.finished_req_ids, *output.preempted_req_ids])
            self._runner.batch_builder.forget()

    def _make_room(self, output: DiffusionSchedulerOutput, new: list[State]) -> None:
        requests = [self._requests[state.request_id] for state in new]
        pages = output.kv_pool_pages or self._pages_owed or self._pool.num_pages
        self._runner.residency.update(requests, output.finished_req_ids, pages)

    def _provide_pool(self, output: DiffusionSchedulerOutput, new: list[State], report: StepReport) -> bool:
        """Resize the pool if told to. If any rank lacks the memory, the `new` requests fail and the next try again."""
        self._pages_owed = output.kv_pool_pages or self._pages_owed
        if self._pages_owed is None or not new:
            return True
        fault = None
        try:
            shared = self._runner.allocate_pool(self._pages_owed)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            fault = Fault.of(error, "allocating K/V pages", self._runner.rank)
        if agreed := self._grid.control.first_fault(fault):
            for state in new:
                report.fail(state, Fault(*agreed))
            return False
        self._pages_owed = None
        self._send(PoolReady(shared))
        return True

    def _install_pages(self, state: State, allocation: DiffusionKVMetadata) -> None:
        self._pool.install(allocation, state.plan.num_branches)
        self._runner.batch_builder.forget()
        state.stored = self._connector.stored_tokens(allocation)

    def _mark_stored(self, state: State) -> None:
        allocation = self._pool.allocations[state.request_id]
        for sequence in allocation.sequences:
            state.stored[sequence.sequence_id], _ = lengths_now(state, sequence)
        for context in allocation.contexts:
            state.stored[context.context_id] = context.num_tokens

    # Encode.

    def _encode(self, states: Sequence[State], upcoming: Sequence[Prompt], report: StepReport) -> None:
        """The leader encodes what the pages do not hold, and shares it with the other ranks."""
        encoded: dict[State, dict[str, Tensor]] = {}
        residency = self._runner.residency
        own_prompts = [branch.plain_prompt for state in states for branch in state.plan.branches]
        prompts = [*filter(None, own_prompts), *upcoming]

        def encode(state: State) -> None:
            state.warn(*self._family.use_loras(state.loras))
            if state.loras:
                residency.refit()
            if state.latents is None:
                state.generators = [torch.Generator("cpu").manual_seed(seed) for seed in state.sampling.seeds]
            if self._grid.is_leader:
                if residency.streams_encoders:
                    self._family.encode_ahead(state, prompts)
                encoded[state] = self._runner.encode(state, self._requests.read_inputs(state.request_id))

        def prepare(state: State) -> None:
            self._family.prepare_encode(state, encoded[state])

        def check_decode(state: State) -> None:
            if self._grid.is_leader:
                self._decode_check.check(state, self._pool.spare_bytes_beside(state.request_id), self._background)

        states = self._stages.each(states, "encode", encode, report, repeatable=True)
        for state in states:
            encoded[state] = self._grid.share(encoded.get(state, {}))
            self._grid.share_generators(state.generators)
        states = self._stages.each(states, "encode", prepare, report)
        if self._runner.device.type == "cuda":
            self._stages.each(states, "decode", check_decode, report)

    # Denoise.

    def _step(self, states: Sequence[State], report: StepReport, *, may_defer: bool) -> None:
        """One denoising step for each request. With `may_defer`, large decodes and previews go to the background."""
        by_expert: dict[str, list[State]] = {}
        for state in states:
            by_expert.setdefault(self._family.expert(state), []).append(state)
        branches: dict[State, list[Tensor]] = {}
        for batch in by_expert.values():
            branches |= self._predict(batch, report)
        predictions: dict[State, Tensor] = {}

        def update_latents(state: State) -> None:
            own = branches.pop(state)
            predictions[state] = self._family.guide(state, own) if len(own) > 1 else own[0]
            if state.plan.returns_trajectory and self._grid.is_leader:
                step_and_record(self._family, state, predictions[state])
            else:
                self._family.step_scheduler(state, predictions[state])

        stepped = self._stages.each(list(branches), "denoise", update_latents, report)
        peak = devices.take_peak_mb(self._runner.device)
        due = []
        for state in stepped:
            state.peak_memory_mb = max(state.peak_memory_mb, peak)
            report.entries[state.request_id] = RunnerOutput(state.request_id, state.step_index)
            every = state.sampling.preview_every
            is_completed = state.denoise_completed
            has_preview = every and not is_completed and (state.step_index - state.sampling.step_index) % every == 0
            if not (every or is_completed):
                continue
            if may_defer and decoding.is_large_decode(state):
                if every:
                    report.previewing[state] = predictions[state] if has_preview else None
                if is_completed:
                    report.decoding.append(state)
            elif is_completed or has_preview:
                due.append(state)
        if due:
            self._decode(due, predictions, report)

    def _predict(
        self, states: Sequence[State], report: StepReport, *, last_try: bool = False
    ) -> dict[State, list[Tensor]]:
        """A failed forward fails its batch, unless memory was short: then halves run, and a lone request runs alone."""
        report.forwards += 1
        outcome = self._stages.forward(states)
        if not isinstance(outcome, Fault):
            self._runner.block_skipper.commit()
            for state in states:
                self._mark_stored(state)
            branches = branches_of(self._family, states, outcome, self._grid.guidance)
            self._pacer.pace()
            return branches

        if outcome.out_of_memory:
            devices.release_cached_memory(self._runner.device)
            if len(states) > 1:
                half = len(states) // 2
                return self._predict(states[:half], report) | self._predict(states[half:], report)
            if not last_try:
                with self._background.paused():
                    return self._predict(states, report, last_try=True)
            if any(self._grid.control.gather_values(self._runner.residency.give_way(states[0].request_id))):
                return self._predict(states, report, last_try=True)
        for state in states:
            report.fail(state, outcome)
        return {}

    def _run_whole(self, states: list[State], report: StepReport) -> None:
        """Request mode: the same steps, without returning to the scheduler between them."""
        with self._runner.batch_builder.whole_loop():
            for step in itertools.count(1):
                if any(self._grid.control.gather_values(self._is_cancelled(report.step_id))):
                    self._pacer.wait()
                    report.abort(states)
                    break
                self._step(states, report, may_defer=False)
                states = [state for state in states if not report.is_finished(state.request_id)]
                if not states:
                    break
                for state in states:
                    report.send_progress(state, step, output=report.entries[state.request_id].result)
        for entry in report.entries.values():
            entry.step_index = None

    # Decode.

    def _decode(self, states: Sequence[State], predictions: dict[State, Tensor], report: StepReport) -> None:
        """Each request's output, chunk or preview."""

        def is_cancelled() -> bool:
            return self._is_cancelled(report.step_id)

        def decode(state: State) -> None:
            if not self._grid.is_leader:
                return
            if state.denoise_completed:
                result = decoding.decode(self._runner, state, is_cancelled)
                result.chunk_index = state.chunk_index if state.plan.chunks else None
            else:
                result = decoding.preview(self._runner, state, predictions[state], is_cancelled)
            report.entries[state.request_id].result = result

        states = self._stages.each(states, "decode", decode, report, repeatable=True)
        chunks = [state for state in states if state.chunk_denoise_completed]
        self._stages.each(chunks, "decode", self._family.end_chunk, report)
        for state in states:
            entry = report.entries[state.request_id]
            entry.finished |= state.request_denoise_completed
            if entry.result is not None:
                entry.result.finished = entry.finished
