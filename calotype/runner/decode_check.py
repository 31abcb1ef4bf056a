"""Finding out, before a request is denoised, whether the GPU will have room to decode it."""

from __future__ import annotations

import dataclasses
import logging
from typing import NamedTuple

import torch

from calotype.errors import GenerationError
from calotype.models.family import NativeFamily, present
from calotype.models.state import DiffusionRequestState
from calotype.request import DiffusionSamplingParams
from calotype.runner import device as devices
from calotype.runner.faults import describe_outputs

logger = logging.getLogger(__name__)

_BYTES_PER_OUTPUT_PIXEL = 64  # four channels of float32, in the few copies that joining and converting them makes
_ESTIMATE_HEADROOM = 1.25


class DecodeSize(NamedTuple):
    """All that a decode's memory depends on. `area` is the pixels of one frame."""

    area: int
    frames: int
    outputs: int
    tiled: bool

    @classmethod
    def of(cls, sampling: DiffusionSamplingParams) -> DecodeSize:
        area = (sampling.height or 1) * (sampling.width or 1)
        return cls(area, sampling.num_frames or 1, sampling.num_outputs_per_prompt or 1, bool(sampling.vae_tiling))


class DecodeCheck:
    """A request passes if earlier measurements leave no doubt. Otherwise its decode is rehearsed on zeros.

    A rehearsal is slow, but it holds for any family's decoder and includes cuDNN's workspace. No size is measured
    twice, and nothing is refused on an estimate.
    """

    def __init__(self, family: NativeFamily) -> None:
        self._family = family
        self._measured: dict[DecodeSize, int] = {}
        self._failed_with: dict[DecodeSize, int] = {}  # the free bytes that were too few

    def surely_fits(self, state: DiffusionRequestState) -> bool:
        if state.sampling.output_type == "latent":
            return True
        estimate = self._estimate(DecodeSize.of(state.sampling))
        return estimate is not None and estimate <= self._room()

    def require_room(self, state: DiffusionRequestState, spare_pool_bytes: int) -> None:
        """Raise unless the decode fits. Nothing else may take memory meanwhile.

        The error is torch's own if the decode may fit once the pool has given up `spare_pool_bytes`.
        """
        needed = self._bytes_needed(state)
        room = self._room()
        if needed <= room:
            return
        most_room = room + spare_pool_bytes
        if needed <= most_room:
            raise torch.OutOfMemoryError("the K/V pool leaves too little memory")
        advice = "use a smaller size, fewer frames or outputs, or output_type='latent'"
        if not state.sampling.vae_tiling and self._fits_tiled(state, most_room):
            advice = "pass vae_tiling=True, which fits, or use a smaller size"
        raise GenerationError(
            f"{describe_outputs(state.sampling)} would run out of memory in the decode, which needs at least "
            f"{needed / 2**30:.2f} GiB where the GPU can spare {max(0, most_room) / 2**30:.2f}; {advice}"
        )

    def _fits_tiled(self, state: DiffusionRequestState, room: int) -> bool:
        tiled = dataclasses.replace(state, sampling=dataclasses.replace(state.sampling, vae_tiling=True))
        return self._bytes_needed(tiled) <= room and DecodeSize.of(tiled.sampling) in self._measured

    def _room(self) -> int:
        device = self._family.device
        return devices.free_bytes(device) - devices.margin_bytes(device)

    def _estimate(self, size: DecodeSize) -> float | None:
        """From above. Decoders work a frame at a time, so only their results grow with frames and outputs."""
        if size in self._measured:
            return self._measured[size]
        result_bytes = _BYTES_PER_OUTPUT_PIXEL * size.area * size.frames * size.outputs
        estimates = [
            _ESTIMATE_HEADROOM * needed * max(1, size.area / known.area) + result_bytes
            for known, needed in self._measured.items()
            if not known.tiled and (known.frames > 1 or size.frames == 1)  # one frame leaves no caches for the next
        ]
        return min(estimates, default=None)

    def _bytes_needed(self, state: DiffusionRequestState) -> int:
        """As measured or, if the rehearsal runs out of memory, the free bytes that were too few."""
        size, device = DecodeSize.of(state.sampling), self._family.device
        if size in self._measured:
            return self._measured[size]
        if size in self._failed_with and self._failed_with[size] > self._room():
            return self._failed_with[size]
        free = devices.free_bytes(device)
        try:
            needed = self._measured[size] = self._rehearse(state)
        except Exception as error:
            if not devices.is_out_of_memory(error):
                logger.debug("this decode cannot be rehearsed, so it goes unchecked", exc_info=True)
                return 0
            needed = self._failed_with[size] = free
        devices.release_cached_memory(device)  # the real decode may run on another stream, which could not reuse it
        return needed

    def _rehearse(self, state: DiffusionRequestState) -> int:
        device = self._family.device
        stand_in = dataclasses.replace(state, extra=dict(state.extra))  # a family may note there what it has decoded
        latents = torch.zeros_like(state.encoded["latents"])
        state.peak_memory_mb = max(state.peak_memory_mb, devices.take_peak_mb(device))
        before = torch.cuda.memory_allocated(device)
        present(self._family.decode(stand_in, latents), state.sampling.output_type)
        return int(devices.take_peak_mb(device) * 2**20) - before
