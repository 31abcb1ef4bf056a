"""Finding out, before a request is denoised, whether the GPU will have room to decode it."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch

from calotype.errors import GenerationError
from calotype.logs import get_logger
from calotype.memory.shortage import is_out_of_memory
from calotype.models.base.family import NativeFamily, present
from calotype.models.base.state import DiffusionRequestState
from calotype.request import DiffusionSamplingParams
from calotype.runner import device as devices
from calotype.runner.background import BackgroundDecoder
from calotype.runner.faults import describe_outputs, sentences
from calotype.runner.residency import Residency

logger = get_logger(__name__)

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


class Need(NamedTuple):
    """A decode's memory. If its rehearsal ran out, all that is known is that the free `bytes` were too few."""

    bytes: int
    ran_out: bool

    def fits(self, room: int) -> bool:
        return not self.ran_out and self.bytes <= room


class DecodeCheck:
    """A request passes if earlier measurements leave no doubt. Otherwise its decode is rehearsed on zeros.

    A rehearsal is slow, but it holds for any family's decoder and includes cuDNN's workspace. No size is measured
    twice, and nothing is refused on an estimate.
    """

    def __init__(self, family: NativeFamily, residency: Residency) -> None:
        self._residency = residency
        self._family = family
        self._needs: dict[DecodeSize, Need] = {}

    def check(self, state: DiffusionRequestState, spare_pool_bytes: int, background: BackgroundDecoder) -> None:
        """A request that comes back after losing its pages is checked again only if the pool has grown."""
        if spare_pool_bytes <= state.decode_checked_beside:
            return
        if not self._surely_fits(state, background.bytes_in_use()):
            with background.paused():
                self._require_room(state, spare_pool_bytes)
        state.decode_checked_beside = spare_pool_bytes

    def _surely_fits(self, state: DiffusionRequestState, bytes_being_freed: int) -> bool:
        """`bytes_being_freed` are those of a running decode, which ends before the next begins."""
        if state.sampling.output_type == "latent":
            return True
        estimate = self._estimate(DecodeSize.of(state.sampling))
        return estimate is not None and estimate <= self._room() + bytes_being_freed

    def _require_room(self, state: DiffusionRequestState, spare_pool_bytes: int) -> None:
        """Raise unless the decode fits. Nothing else may take memory meanwhile.

        If it may fit once the pool has given up `spare_pool_bytes`, this runs out of memory like any stage,
        to which the engine responds by running the request again with the least pool.
        """
        need = self._find_need(state)
        while need and not need.fits(self._room()) and self._residency.give_way(state.request_id):
            need = self._find_need(state)
        room = self._room()
        if need is None or need.fits(room):
            return
        most_room = max(0, room + spare_pool_bytes)
        if spare_pool_bytes and need.bytes <= most_room:
            raise torch.OutOfMemoryError("the K/V pool leaves too little memory")
        shortage = f"needs more than the {most_room / 2**30:.2f} GiB that the GPU can spare"
        if not need.ran_out:
            shortage = f"needs {need.bytes / 2**30:.2f} GiB where the GPU can spare {most_room / 2**30:.2f}"
        advice = "use a smaller size, fewer frames or outputs, or output_type='latent'"
        if not state.sampling.vae_tiling and self._fits_tiled(state, most_room):
            advice = "pass vae_tiling=True, with which the decode fits, or use a smaller size"
        outputs = describe_outputs(state.sampling)
        refusal = f"{outputs} would run out of memory in the decode, which {shortage}; {advice}"
        raise GenerationError(sentences(refusal, self._residency.explain_shortage(state.request_id)))

    def _fits_tiled(self, state: DiffusionRequestState, room: int) -> bool:
        tiled = dataclasses.replace(state, sampling=dataclasses.replace(state.sampling, vae_tiling=True))
        need = self._find_need(tiled)
        return need is not None and need.fits(room)

    def _room(self) -> int:
        """It includes the pool of the CUDA graphs, which are dropped if a decode runs short."""
        device = self._family.device
        return devices.free_bytes(device) - devices.margin_bytes(device)

    def _estimate(self, size: DecodeSize) -> float | None:
        """From above. Decoders work a frame at a time, so only their results grow with frames and outputs."""
        measured = {known: need.bytes for known, need in self._needs.items() if not need.ran_out}
        if size in measured:
            return measured[size]
        result_bytes = _BYTES_PER_OUTPUT_PIXEL * size.area * size.frames * size.outputs
        estimates = [
            _ESTIMATE_HEADROOM * needed * max(1, size.area / known.area) + result_bytes
            for known, needed in measured.items()
            if not known.tiled and (known.frames > 1 or size.frames == 1)  # one frame leaves no caches for the next
        ]
        return min(estimates, default=None)

    def _find_need(self, state: DiffusionRequestState) -> Need | None:
        """None if the family cannot decode before it has denoised."""
        size = DecodeSize.of(state.sampling)
        device = self._family.device
        known = self._needs.get(size)
        if known is not None and (not known.ran_out or known.bytes > self._room()):
            return known
        free = devices.free_bytes(device)
        try:
            self._needs[size] = Need(self._rehearse(state), ran_out=False)
        except Exception as error:
            if not is_out_of_memory(error):
                logger.debug("this decode cannot be rehearsed, so it goes unchecked", exc_info=True)
                return None
            self._needs[size] = Need(free, ran_out=True)
        devices.release_cached_memory(device)  # the real decode may run on another stream, which could not reuse it
        return self._needs[size]

    def _rehearse(self, state: DiffusionRequestState) -> int:
        device = self._family.device
        stand_in = dataclasses.replace(state, extra=dict(state.extra))  # a family may note there what it has decoded
        latents = state.encoded["latents"]
        if state.plan.chunks:  # two, so that the second has the caches that the first leaves
            latents = latents[:, : 2 * max(chunk.target_len for chunk in state.plan.chunks)]
        zeros = torch.zeros_like(latents)
        state.peak_memory_mb = max(state.peak_memory_mb, devices.take_peak_mb(device))
        before = devices.allocated_bytes(device)
        present(self._family.decode(stand_in, zeros), state.sampling.output_type)
        return int(devices.take_peak_mb(device) * 2**20) - before
