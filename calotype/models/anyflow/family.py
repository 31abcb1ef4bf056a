"""AnyFlow FAR around its transformer: chunks, their history, a context video and decoding as it goes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.video_processor import VideoProcessor
from torch import Tensor
from torch.nn import functional as F

from calotype.models.anyflow.decoding import ContinuingDecoder, FeatureCache
from calotype.models.anyflow.plan import far_chunks
from calotype.models.anyflow.transformer import AnyFlowTransformer
from calotype.models.batch import Segment
from calotype.models.layers import grid
from calotype.models.state import DiffusionRequestState
from calotype.models.wan.family import Wan, patchify
from calotype.models.wan.plan import EARLY

_KEY_BLOCK = 128


@dataclass(frozen=True)
class Past:
    """The finished latent frames, [outputs, channels, frames, height, width]. The VAE has seen `decoded` of them."""

    frames: Tensor
    decoded: int = 0
    caches: Sequence[FeatureCache] = ()


class AnyFlow(Wan):
    transformer_class = AnyFlowTransformer

    @property
    def _model(self) -> AnyFlowTransformer:
        transformer = self[EARLY]
        assert isinstance(transformer, AnyFlowTransformer)
        return transformer

    def encode(self, state: DiffusionRequestState, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        encoded = super().encode(state, inputs)
        if "video_latents" in inputs:
            encoded["context"] = torch.as_tensor(inputs["video_latents"]).transpose(1, 2).to(self.device, self.dtype)
        elif "video" in inputs and state.latents is None:
            encoded["context"] = self._encode_video(state, inputs["video"])
        return encoded

    def _encode_video(self, state: DiffusionRequestState, video: Any) -> Tensor:
        sampling = state.sampling
        video = [frame.convert("RGB") for frame in video] if isinstance(video, list) else video
        pixels = VideoProcessor().preprocess_video(video, sampling.height, sampling.width).to(self.device).float()
        latents = self.private_vae(tiling=bool(sampling.vae_tiling)).encode(pixels).latent_dist.mode()
        mean, std = self._latent_statistics()
        return ((latents - mean) / std).to(self.dtype)

    def pack_latents(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        return super().pack_latents(state, latents).to(self.dtype)

    def set_timesteps(self, state: DiffusionRequestState, solver: Any) -> None:
        sampling = state.sampling
        solver.set_timesteps(sampling.num_steps, sigmas=sampling.sigmas, timesteps=sampling.timesteps)

    def zero_keys(self, query_len: int) -> int:
        """The stock model pads its keys for its attention kernel, and does not mask the padding."""
        return -query_len % _KEY_BLOCK

    def begin_chunk(self, state: DiffusionRequestState) -> None:
        super().begin_chunk(state)
        frames = _frames(state, _chunk(state))
        channels, _, height, width = state.plan.details["latent_shape"]
        noise = state.encoded["latents"]
        state.latents = noise.unflatten(1, (state.plan.details["edges"][-1], -1))[:, frames].flatten(1, 2)
        state.extra["positions"] = self._positions(state, frames, self.patch)
        if "past" not in state.extra:
            context = state.encoded.get("context", noise.new_zeros(1, channels, 0, height, width))
            context = F.pad(context, (0, 0, 0, 0, 0, frames.start - context.shape[2]))
            state.extra["past"] = Past(context.expand(len(noise), -1, -1, -1, -1))

    def end_chunk(self, state: DiffusionRequestState) -> None:
        """Only now does the VAE's memory advance: until the chunk is on its way, its decode may be repeated."""
        assert state.latents is not None
        past = dataclasses.replace(state.extra["past"], frames=self._after_past(state, state.latents, 0))
        if caches := state.extra.pop("new caches", None):
            past = Past(past.frames, past.frames.shape[2], caches)
        state.extra["past"] = past
        super().end_chunk(state)

    def prefix_segments(self, state: DiffusionRequestState, branch: int, output: int) -> list[Segment]:
        model, past = self._model, state.extra["past"].frames[output, None]
        far, segments = far_chunks(_chunk(state), model.full_chunk_limit), []
        for chunk in range(_chunk(state)):
            stream, patch = ("far", model.far_patch) if chunk < far else ("video", self.patch)
            frames = _frames(state, chunk)
            features, positions = patchify(past[:, :, frames], patch)[0], self._positions(state, frames, patch)
            segments.append(Segment(stream, features, positions, model.times(0.0, 0.0), span=chunk))
        return segments

    def step_segments(self, state: DiffusionRequestState, branch: int, output: int) -> list[Segment]:
        assert state.latents is not None
        solver, goal = state.scheduler, state.time
        if state.sampling.extra_args["use_mean_velocity"]:
            goal = float(solver.sigmas[state.step_index + 1]) * solver.config.num_train_timesteps
        time = self._model.times(state.time, goal)
        return [Segment("video", state.latents[output], state.extra["positions"], time, _chunk(state), target=True)]

    def _positions(self, state: DiffusionRequestState, frames: slice, patch: Sequence[int]) -> Tensor:
        """A coarse patch lies at the centre of the ordinary ones that it covers."""
        _, _, height, width = state.plan.details["latent_shape"]
        covered = torch.tensor(patch) // torch.tensor(self.patch)
        indices = grid(range(frames.start, frames.stop), range(height // patch[1]), range(width // patch[2]))
        return indices * covered + (covered - 1) / 2

    def unpack_latents(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        """The first chunk brings the context with it."""
        return self._after_past(state, latents, _frames(state, _chunk(state)).start if state.chunk_index else 0)

    def _after_past(self, state: DiffusionRequestState, latents: Tensor, start: int) -> Tensor:
        """The finished frames from `start` on, then those of `latents`."""
        past = state.extra["past"].frames[: len(latents), :, start:]
        return torch.cat([past, super().unpack_latents(state, latents)], dim=2)

    def decode(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        pixels, state.extra["new caches"] = self._continue_decoding(state, latents)
        return pixels

    def preview(self, state: DiffusionRequestState, latents: Tensor, prediction: Tensor) -> Tensor:
        """A frame from the start of the chunk in progress."""
        _, rows, columns = state.plan.details["img_shapes"][0]
        estimate = (latents - float(state.scheduler.sigmas[state.step_index]) * prediction)[:1, : rows * columns]
        return self._continue_decoding(state, estimate)[0][0, :, -1]

    def _continue_decoding(self, state: DiffusionRequestState, latents: Tensor) -> tuple[Tensor, list[FeatureCache]]:
        past: Past = state.extra["past"]
        vae = self.private_vae(tiling=bool(state.sampling.vae_tiling))
        decoder = ContinuingDecoder(vae, past.caches)
        return self._to_pixels(vae, self._after_past(state, latents, past.decoded)), decoder.caches


def _chunk(state: DiffusionRequestState) -> int:
    """The current chunk's place in the partition, which also counts the context's."""
    return state.plan.details["first_chunk"] + state.chunk_index


def _frames(state: DiffusionRequestState, chunk: int) -> slice:
    return slice(*state.plan.details["edges"][chunk : chunk + 2])
