"""From latents to a request's output."""

import time
from collections.abc import Callable, Mapping

import numpy as np
from PIL import Image
from torch import Tensor

from calotype.handle import TensorHandle
from calotype.ipc import tensors
from calotype.models.base.family import Decoded, present
from calotype.models.base.state import DiffusionRequestState, attach_stage_durations, merge_stage_durations
from calotype.outputs import DiffusionOutput, Media
from calotype.runner import device as devices
from calotype.runner.cancelling import decode_until
from calotype.runner.model_runner import DiffusionModelRunner
from calotype.runner.timing import read_timers
from calotype.runner.trajectory import trajectory_of

_LARGE_PIXELS = 512 * 512


def decode(
    runner: DiffusionModelRunner, state: DiffusionRequestState, is_cancelled: Callable[[], bool]
) -> DiffusionOutput:
    """The finished request, or its finished chunk."""
    read_timers(state)
    started = time.perf_counter()
    with decode_until(is_cancelled):
        decoded = runner.decode(state)
    trajectory = None
    if state.plan.returns_trajectory and state.chunk_index == state.total_chunks - 1:
        trajectory = trajectory_of(runner.native, state)
    merge_stage_durations(state, {"decode": time.perf_counter() - started})
    state.peak_memory_mb = max(state.peak_memory_mb, devices.take_peak_mb(runner.device))
    return to_output(state, decoded, trajectory)


def preview(
    runner: DiffusionModelRunner, state: DiffusionRequestState, prediction: Tensor, is_cancelled: Callable[[], bool]
) -> DiffusionOutput:
    assert state.latents is not None
    with decode_until(is_cancelled):
        return to_preview(runner.native.preview(state, state.latents, prediction))


def to_preview(pixels: Tensor) -> DiffusionOutput:
    (picture,) = np.asarray(present(pixels.nan_to_num()[None], "pil"))
    return DiffusionOutput(preview=tensors.export(Image.fromarray(picture)))


def to_output(
    state: DiffusionRequestState, decoded: Decoded, trajectory: Mapping[str, Tensor] | None = None
) -> DiffusionOutput:
    def export(data: np.ndarray | Tensor) -> TensorHandle:
        if isinstance(data, Tensor) and state.sampling.output_device != "cuda":
            data = data.cpu()
        return tensors.export(data)

    media = Media(
        decoded.kind,
        state.sampling.output_type or "np",
        export(decoded.data),
        decoded.rate,
        sound=None if decoded.sound is None else export(decoded.sound),
        sound_rate=decoded.sound_rate,
        extras={name: value if isinstance(value, list) else export(value) for name, value in decoded.extras.items()},
        trajectory={name: export(value) for name, value in (trajectory or {}).items()},
    )
    output = DiffusionOutput(media=media, peak_memory_mb=state.peak_memory_mb, warnings=list(state.warnings))
    attach_stage_durations(state, output)
    return output


def is_large_decode(state: DiffusionRequestState) -> bool:
    """A chunk never is: it must reach the caller before the next one is denoised."""
    sampling = state.sampling
    pixels = (sampling.height or 0) * (sampling.width or 0) * (sampling.num_frames or 1) * len(sampling.seeds)
    return pixels >= _LARGE_PIXELS and sampling.output_type != "latent" and not state.plan.chunks
