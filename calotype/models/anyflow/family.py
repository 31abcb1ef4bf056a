"""AnyFlow FAR around its transformer: chunks, their history, a context video and decoding as it goes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from diffusers.video_processor import VideoProcessor
from torch import Tensor
from torch.nn import functional as F

from calotype.layers.positions import patchify
from calotype.models.anyflow.decoding import ContinuingDecoder, FeatureCache
from calotype.models.anyflow.plan import AnyFlowArguments, AnyFlowConfig
from calotype.models.anyflow.transformer import AnyFlowTransformer
from calotype.models.base.state import DiffusionRequestState, Past
from calotype.models.wan.family import Wan
from calotype.segments import History, SegmentSpec, Target

_KEY_BLOCK = 128


class AnyFlow(Wan):
    transformer_class = AnyFlowTransformer
    config_class = AnyFlowConfig

    def encode(self, state: DiffusionRequestState, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        encoded = super().encode(state, inputs)
        if "video_latents" in inputs:
            encoded["context"] = torch.as_tensor(inputs["video_latents"]).transpose(1, 2).to(self.device, self.dtype)
        elif "video" in inputs and state.latents is None:
            video = inputs["video"]
            if isinstance(video, list):
                video = [frame.convert("RGB") for frame in video]
            pixels = VideoProcessor().preprocess_video(video, state.sampling.height, state.sampling.width)
            tokens = self.autoencoder.encode(pixels, bool(state.sampling.vae_tiling))
            encoded["context"] = super().unpack_latents(state, tokens.to(self.dtype))
        return encoded

    def pack_latents(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        return super().pack_latents(state, latents).to(self.dtype)

    def set_timesteps(self, state: DiffusionRequestState, solver: Any) -> None:
        sampling = state.sampling
        solver.set_timesteps(sampling.num_steps, sigmas=sampling.sigmas, timesteps=sampling.timesteps)

    def zero_keys(self, query_len: int) -> int:
        """The stock model pads its keys for its attention kernel, and does not mask the padding."""
        return -query_len % _KEY_BLOCK

    def times(self, state: DiffusionRequestState, segment: SegmentSpec) -> tuple[float, ...]:
        if segment.clean:
            return 0.0, 0.0
        if not state.arguments(AnyFlowArguments).use_mean_velocity:
            return state.time, state.time
        solver = state.scheduler
        return state.time, float(solver.sigmas[state.step_index + 1]) * solver.config.num_train_timesteps

    def features(self, state: DiffusionRequestState, segment: SegmentSpec, branch: int, output: int) -> Tensor | None:
        if not isinstance(segment, History):
            return super().features(state, segment, branch, output)
        frames = _past(state).frames[output, None].narrow(2, segment.first_frame, segment.shape[0])
        patch = [size * int(covered) for size, covered in zip(self.patch, segment.spacing, strict=True)]
        return patchify(frames, patch)[0]

    def begin_chunk(self, state: DiffusionRequestState) -> None:
        super().begin_chunk(state)
        target = _target(state)
        noise = state.encoded["latents"]
        state.latents = noise.narrow(1, target.first_frame * math.prod(target.shape[1:]), target.length)
        if state.past is None:
            context = state.encoded.get("context", super().unpack_latents(state, noise)[:, :, :0])
            context = F.pad(context, (0, 0, 0, 0, 0, target.first_frame - context.shape[2]))
            state.past = Past(context.expand(len(noise), -1, -1, -1, -1))

    def end_chunk(self, state: DiffusionRequestState) -> None:
        """Only now does the VAE's memory advance: until the chunk is on its way, its decode may be repeated."""
        assert state.latents is not None
        frames = self._after_past(state, state.latents, 0)
        decoded = frames.shape[2] if state.next_caches else 0
        state.past = Past(frames, decoded, state.next_caches)
        super().end_chunk(state)

    def unpack_latents(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        """The first chunk brings the context with it."""
        return self._after_past(state, latents, _target(state).first_frame if state.chunk_index else 0)

    def decode(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        pixels, state.next_caches = self._continue_decoding(state, latents)
        return pixels

    def preview(self, state: DiffusionRequestState, latents: Tensor, prediction: Tensor) -> Tensor:
        """A frame from the start of the chunk in progress."""
        estimate = latents[:1] - float(state.scheduler.sigmas[state.step_index]) * prediction[:1]
        pixels, _ = self._continue_decoding(state, estimate[:, : math.prod(_target(state).shape[1:])])
        return pixels[0, :, -1]

    def _after_past(self, state: DiffusionRequestState, latents: Tensor, start: int) -> Tensor:
        """The finished frames from `start` on, then those of `latents`."""
        past = _past(state).frames[: len(latents), :, start:]
        return torch.cat([past, super().unpack_latents(state, latents)], dim=2)

    def _continue_decoding(self, state: DiffusionRequestState, latents: Tensor) -> tuple[Tensor, list[FeatureCache]]:
        vae = self.private_vae(tiling=bool(state.sampling.vae_tiling))
        decoder = ContinuingDecoder(vae, _past(state).caches)
        tokens = patchify(self._after_past(state, latents, _past(state).decoded), self.patch)
        return self.autoencoder.decode_with(vae, tokens, _target(state).shape), decoder.caches


def _target(state: DiffusionRequestState) -> Target:
    """The current chunk."""
    target = state.segments(0)[-1]
    assert isinstance(target, Target)
    return target


def _past(state: DiffusionRequestState) -> Past:
    assert state.past is not None
    return state.past
