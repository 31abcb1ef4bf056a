"""From latents to a request's output. Large decodes run on a second thread, so that they hold up nobody's steps."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from calotype.ipc import tensors
from calotype.ipc.messages import DecodeDone, Message
from calotype.models.base.family import Decoded, present
from calotype.models.base.state import DiffusionRequestState, attach_stage_durations, merge_stage_durations
from calotype.outputs import DiffusionOutput, Media, RunnerOutput
from calotype.runner import device as devices
from calotype.runner.cancelling import decode_until
from calotype.runner.faults import Fault
from calotype.runner.model_runner import DiffusionModelRunner
from calotype.runner.timing import read_timers

_LARGE_PIXELS = 512 * 512


def decode(
    runner: DiffusionModelRunner, state: DiffusionRequestState, is_cancelled: Callable[[], bool]
) -> DiffusionOutput:
    """The finished request, or its finished chunk."""
    read_timers(state)
    started = time.perf_counter()
    with decode_until(is_cancelled):
        decoded = runner.decode(state)
    merge_stage_durations(state, {"decode": time.perf_counter() - started})
    state.peak_memory_mb = max(state.peak_memory_mb, devices.take_peak_mb(runner.device))
    return to_output(state, decoded)


def preview(runner: DiffusionModelRunner, state: DiffusionRequestState, prediction: Tensor) -> DiffusionOutput:
    assert state.latents is not None
    pixels = runner.native.preview(state, state.latents, prediction).nan_to_num()
    (picture,) = np.asarray(present(pixels[None], "pil"))
    return DiffusionOutput(preview=tensors.export(Image.fromarray(picture)))


def to_output(state: DiffusionRequestState, decoded: Decoded) -> DiffusionOutput:
    data = decoded.data
    if isinstance(data, Tensor) and state.sampling.output_device != "cuda":
        data = data.cpu()
    media = Media(decoded.kind, state.sampling.output_type or "np", tensors.export(data), decoded.rate)
    output = DiffusionOutput(media=media, peak_memory_mb=state.peak_memory_mb, warnings=list(state.warnings))
    attach_stage_durations(state, output)
    return output


def is_large_decode(state: DiffusionRequestState) -> bool:
    """A chunk never is: it must reach the caller before the next one is denoised."""
    sampling = state.sampling
    pixels = (sampling.height or 0) * (sampling.width or 0) * (sampling.num_frames or 1) * len(sampling.seeds)
    return pixels >= _LARGE_PIXELS and sampling.output_type != "latent" and not state.plan.chunks


class BackgroundDecoder:
    """The main thread holds `stepping` during a scheduler step. When memory is short, each waits for the other.

    Every decode is answered by a `DecodeDone`, even a cancelled one: until then the engine counts it as running.
    """

    def __init__(self, runner: DiffusionModelRunner, send: Callable[[Message], None]) -> None:
        self._runner = runner
        self._send = send
        self._device = runner.device
        self._thread = ThreadPoolExecutor(1, "decode")
        self._stream = devices.side_stream(runner.device)
        self._queued: dict[str, tuple[Future[None], threading.Event]] = {}  # each with what cancels it
        self._stopping: Future[None] | None = None  # the last decode that was cancelled while it ran
        self._decoding = threading.Lock()
        self._allocated_at_start = 0
        self.stepping = threading.Lock()

    def submit(self, step_id: int, state: DiffusionRequestState) -> None:
        cancelled = threading.Event()
        future = self._thread.submit(self._run, step_id, state, devices.mark(self._device), cancelled)
        self._queued[state.request_id] = (future, cancelled)

    def cancel(self, request_id: str) -> None:
        if request_id in self._queued:
            future, cancelled = self._queued.pop(request_id)
            cancelled.set()
            if future.running():
                self._stopping = future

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

    def _run(
        self, step_id: int, state: DiffusionRequestState, denoised: torch.cuda.Event | None, cancelled: threading.Event
    ) -> None:
        self._allocated_at_start = devices.allocated_bytes(self._device)
        for exclusion in (self._decoding, self.stepping):
            try:
                with exclusion, devices.beside_steps(self._stream, denoised):
                    result = decode(self._runner, state, cancelled.is_set)
                break
            except Exception as error:
                fault = Fault.of(error, "decode", self._runner.rank)
            result = fault.output(state.sampling, self._runner.residency.explain_shortage(state.request_id))
            if not fault.out_of_memory:
                break
            devices.release_cached_memory(self._device)
        self._send(DecodeDone(step_id, RunnerOutput(state.request_id, state.step_index, True, result)))
