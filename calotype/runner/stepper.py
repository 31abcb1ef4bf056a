"""Takes requests through a native family's stages, keeping every rank of the replica in agreement."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from calotype.ipc import tensors
from calotype.models.family import Decoded, present
from calotype.models.state import (
    DiffusionRequestState,
    attach_stage_durations,
    consume_pipeline_stage_durations,
    merge_stage_durations,
)
from calotype.outputs import DiffusionOutput, Media, RunnerOutput
from calotype.request import Inputs
from calotype.runner import device as devices
from calotype.runner.background import BackgroundDecoder, is_large_decode
from calotype.runner.decode_check import DecodeCheck
from calotype.runner.faults import Fault
from calotype.runner.model_runner import DiffusionModelRunner
from calotype.runner.parallel import CollectiveError, OutOfStepError
from calotype.runner.timing import StageTimer, read_timers

State = DiffusionRequestState

_CHECKED_BESIDE = "spare pool bytes when the decode was checked"


class ForwardFailedAloneError(RuntimeError):
    """Other ranks are stuck in the forward that failed here, so the replica must restart."""

    def __init__(self, message: str | None, blamed: list[str], out_of_memory: bool) -> None:
        super().__init__(message)
        self.blamed = blamed
        self.out_of_memory = out_of_memory


class Stepper:
    """Each call leaves what became of its requests in `entries`, the same on all ranks but for the media."""

    def __init__(self, runner: DiffusionModelRunner, background: BackgroundDecoder) -> None:
        self._runner, self._grid, self._background = runner, runner.grid, background
        self._last_forward: Any = None
        self.entries: dict[str, RunnerOutput] = {}
        self.forwards = 0

    def prepare(self, states: Sequence[State], inputs: dict[str, Inputs]) -> None:
        """Encode requests that have just been given pages."""
        runner, encoded = self._runner, {}

        def encode(state: State) -> None:
            for lora in state.loras:
                runner.loras.load(lora)
            if self._grid.is_leader:
                encoded[state] = runner.encode(state, read_inputs(inputs[state.request_id]))

        encodable = self._each(states, "encode", encode, repeatable=True)
        shared = {state: self._grid.share(encoded.get(state, {})) for state in encodable}
        prepared = self._each(encodable, "encode", lambda state: runner.native.prepare_encode(state, shared[state]))
        if runner.device.type == "cuda":
            self._each(prepared, "decode", self._check_decode)

    @functools.cached_property
    def _decode_check(self) -> DecodeCheck:
        return DecodeCheck(self._runner.native)

    def _check_decode(self, state: State) -> None:
        """A request that comes back after losing its pages is checked again only if the pool has grown."""
        spare_pool_bytes = self._runner.denoiser.spare_pool_bytes(state)
        if not self._grid.is_leader or spare_pool_bytes <= state.extra.get(_CHECKED_BESIDE, -1):
            return
        if not self._decode_check.surely_fits(state, self._background.bytes_in_use()):
            with self._background.paused():
                self._decode_check.require_room(state, spare_pool_bytes)
        state.extra[_CHECKED_BESIDE] = spare_pool_bytes

    def step(self, states: Sequence[State], *, may_defer: bool) -> list[State]:
        """One step for each request. Returns those whose decode is left for the background."""
        family = self._runner.native
        by_expert: dict[str, list[State]] = {}
        for state in states:
            by_expert.setdefault(family.expert(state), []).append(state)
        predictions: dict[State, Tensor] = {}
        for batch in by_expert.values():
            predictions |= self._predict(batch)
        stepped = self._each(
            list(predictions), "denoise", lambda state: family.step_scheduler(state, predictions[state])
        )
        peak = devices.take_peak_mb(family.device)
        due, deferred = [], []
        for state in stepped:
            state.peak_memory_mb = max(state.peak_memory_mb, peak)
            self.entries[state.request_id] = RunnerOutput(state.request_id, state.step_index)
            every = state.sampling.preview_every
            if state.denoise_completed and may_defer and is_large_decode(state):
                deferred.append(state)
            elif state.denoise_completed or (every and state.step_index % every == 0):
                due.append(state)
        decoded = self._each(due, "decode", lambda state: self._show(state, predictions[state]), repeatable=True)
        self._each([state for state in decoded if state.chunk_denoise_completed], "decode", family.end_chunk)
        for state in decoded:
            entry = self.entries[state.request_id]
            entry.finished |= state.request_denoise_completed
            if entry.result is not None:
                entry.result.finished = entry.finished
        return deferred

    def decode(self, state: State) -> DiffusionOutput:
        read_timers(state)
        started = time.perf_counter()
        output = to_output(state, self._runner.decode(state))
        merge_stage_durations(state, {"decode": time.perf_counter() - started})
        attach_stage_durations(state, output)
        output.peak_memory_mb = max(state.peak_memory_mb, devices.take_peak_mb(self._runner.device))
        return output

    def _show(self, state: State, prediction: Tensor) -> None:
        if not self._grid.is_leader:
            return
        if state.denoise_completed:
            result = self.decode(state)
            result.chunk_index = state.chunk_index if state.plan.chunks else None
        else:
            assert state.latents is not None
            pixels = present(self._runner.native.preview(state, state.latents, prediction)[None].nan_to_num(), "pil")
            result = DiffusionOutput(preview=tensors.export(Image.fromarray(np.asarray(pixels)[0])))
        self.entries[state.request_id].result = result

    def _predict(self, states: Sequence[State], *, last_try: bool = False) -> dict[State, Tensor]:
        """A failed forward fails its batch, unless memory was short: then halves run, and a lone request runs alone."""
        runner, fault = self._runner, None
        self.forwards += 1
        timer = StageTimer("denoise", runner.device)
        try:
            predictions = runner.forward(states)
        except CollectiveError:
            raise
        except Exception as error:
            fault = Fault.of(error, "denoise", runner.rank)
        try:
            agreed = self._grid.agree_on_forward(fault)
        except OutOfStepError:
            assert fault is not None
            blamed = [] if fault.out_of_memory and len(states) > 1 else [state.request_id for state in states]
            message = fault.output(states[0].sampling).error if blamed else fault.message
            raise ForwardFailedAloneError(message, blamed, fault.out_of_memory) from None
        if agreed is None:
            guided = runner.denoiser.commit(states, predictions)
            self._charge(states, timer)
            self._pace()
            return dict(zip(states, guided, strict=True))
        fault = Fault(*agreed)
        if fault.out_of_memory:
            devices.release_cached_memory(runner.device)
        if fault.out_of_memory and len(states) > 1:
            return self._predict(states[: len(states) // 2]) | self._predict(states[len(states) // 2 :])
        if fault.out_of_memory and not last_try:
            with self._background.paused():
                return self._predict(states, last_try=True)
        for state in states:
            self.fail(state, fault)
        return {}

    def _pace(self) -> None:
        """Keep one forward queued on the GPU: enough that it never idles, and no more, so aborts stay prompt."""
        previous, self._last_forward = self._last_forward, devices.mark(self._runner.device)
        if previous is not None:
            previous.synchronize()

    def wait_for_device(self) -> None:
        if self._last_forward is not None:
            self._last_forward.synchronize()

    def _each(
        self, states: Sequence[State], stage: str, work: Callable[[State], None], *, repeatable: bool = False
    ) -> list[State]:
        """Run a stage per request. One that fails on any rank fails on all. Returns the others."""
        if not states:
            return []
        faults: dict[str, Fault] = {}
        for state in states:
            fault = self._attempt(work, state, stage)
            if fault is not None and fault.out_of_memory and repeatable:
                with self._background.paused():
                    self._runner.family.clear_caches()
                    devices.release_cached_memory(self._runner.device)
                    fault = self._attempt(work, state, stage)
            if fault is not None:
                faults[state.request_id] = fault
        for others in reversed(self._grid.control.gather_values(faults)):
            faults |= {request_id: Fault(*fault) for request_id, fault in others.items()}
        for state in states:
            if state.request_id in faults:
                self.fail(state, faults[state.request_id])
        return [state for state in states if state.request_id not in faults]

    def _attempt(self, work: Callable[[State], None], state: State, stage: str) -> Fault | None:
        timer = StageTimer(stage, self._runner.device)
        try:
            work(state)
        except CollectiveError:
            raise
        except Exception as error:
            return Fault.of(error, stage, self._runner.rank)
        self._charge(() if stage == "decode" else (state,), timer)  # `decode` times itself, on either thread
        return None

    def fail(self, state: State, fault: Fault) -> None:
        self._runner.check_device()
        self.entries[state.request_id] = RunnerOutput(state.request_id, None, True, fault.output(state.sampling))

    def _charge(self, states: Sequence[State], timer: StageTimer) -> None:
        """Charge a stage in full to each of `states`, with whatever finer stages the family recorded in it."""
        timer.charge(states)
        if finer := consume_pipeline_stage_durations(self._runner.family):
            for state in states:
                merge_stage_durations(state, finer)


def read_inputs(inputs: Inputs) -> dict[str, Any]:
    return {
        name: [tensors.read(handle) for handle in value] if isinstance(value, list) else tensors.read(value)
        for name, value in inputs.items()
    }


def to_output(state: State, decoded: Decoded) -> DiffusionOutput:
    data = decoded.data
    if isinstance(data, Tensor) and state.sampling.output_device != "cuda":
        data = data.cpu()
    output_type = state.sampling.output_type or "np"
    return DiffusionOutput(media=Media(decoded.kind, output_type, tensors.export(data), decoded.rate))
