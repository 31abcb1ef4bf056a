"""Large decodes run on a second thread, so that they do not hold up other requests' steps."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from calotype.ipc.messages import DecodeDone, Message
from calotype.models.state import DiffusionRequestState
from calotype.outputs import DiffusionOutput, RunnerOutput
from calotype.runner import device as devices
from calotype.runner.faults import Fault

_LARGE_PIXELS = 512 * 512


def is_large_decode(state: DiffusionRequestState) -> bool:
    """A chunk never is: it must reach the caller before the next one is denoised."""
    sampling = state.sampling
    pixels = (sampling.height or 0) * (sampling.width or 0) * (sampling.num_frames or 1) * len(sampling.seeds)
    return pixels >= _LARGE_PIXELS and sampling.output_type != "latent" and not state.plan.chunks


class BackgroundDecoder:
    """`stepping` is held by the main thread during a cycle. When memory is short, each side waits for the other."""

    def __init__(
        self,
        decode: Callable[[DiffusionRequestState], DiffusionOutput],
        send: Callable[[Message], None],
        device: torch.device,
        rank: int,
    ) -> None:
        self._decode, self._send, self._device, self._rank = decode, send, device, rank
        self._thread = ThreadPoolExecutor(1, "decode")
        self._stream = devices.side_stream(device)
        self._queued: dict[str, Future[None]] = {}
        self._decoding = threading.Lock()
        self._allocated_at_start = 0
        self.stepping = threading.Lock()

    def submit(self, step_id: int, state: DiffusionRequestState) -> None:
        self._queued[state.request_id] = self._thread.submit(self._run, step_id, state, devices.mark(self._device))

    def cancel(self, request_id: str) -> None:
        if future := self._queued.pop(request_id, None):
            future.cancel()

    def paused(self) -> threading.Lock:
        """While this is held, no decode takes memory."""
        return self._decoding

    def bytes_in_use(self) -> int:
        """About what the running decode holds of a GPU, if asked between forwards."""
        if not self._decoding.locked():
            return 0
        return max(0, devices.allocated_bytes(self._device) - self._allocated_at_start)

    def _run(self, step_id: int, state: DiffusionRequestState, denoised: torch.cuda.Event | None) -> None:
        self._allocated_at_start = devices.allocated_bytes(self._device)
        for exclusion in (self._decoding, self.stepping):
            try:
                with exclusion, devices.beside_steps(self._stream, denoised):
                    result = self._decode(state)
                break
            except Exception as error:
                fault = Fault.of(error, "decode", self._rank)
            result = fault.output(state.sampling)
            if not fault.out_of_memory:
                break
            devices.release_cached_memory(self._device)
        self._send(DecodeDone(step_id, RunnerOutput(state.request_id, state.step_index, True, result)))
