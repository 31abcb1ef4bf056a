"""AnyFlow FAR around its transformer: chunks, their history, a context video and decoding as it goes."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from calotype.layers.positions import patchify
from calotype.models.anyflow.decoding import ContinuingDecoder, FeatureCache
from calotype.models.anyflow.plan import AnyFlowArguments, AnyFlowConfig
from calotype.models.anyflow.transformer import AnyFlowTransformer
from calotype.models.base.pictures import video_pixels
from calotype.models.base.state import DiffusionRequestState, Past
from calotype.models.base.uploads import to_device
from calotype.models.wan.family import Wan
from calotype.segments import History, SegmentSpec, Target

_KEY_BLOCK = 128


class AnyFlow(Wan):
    transformer_class = AnyFlowTransformer
    config_class = AnyFlowConfig

    def draw(self, state: DiffusionRequestState, inputs: Mapping[str, Any], pictures: Any) -> dict[str, Tensor]:
        """With the noise goes the caller's own start of the video, as "context"."""
        drawn = super().draw(state, inputs, pictures)
        context = drawn["latents"][:, :0]
        if "video_latents" in inputs:
            context = self.pack_latents(state, torch.as_tensor(inputs["video_latents"]).transpose(1, 2))
        elif "video" in inputs:
            pixels = video_pixels(inputs["video"], state.sampling)
            context = self.autoencoder.encode(pixels, bool(state.sampling.vae_tiling))
        return drawn | {"context": to_device(context, self.device, self.dtype)}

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
        past = super().unpack_latents(state, _past(state).latents[output, None])
        patch = [size * int(covered) for size, covered in zip(self.patch, segment.spacing, strict=True)]
        return patchify(past.narrow(2, segment.first_frame, segment.shape[0]), patch)[0]

    def begin_chunk(self, state: DiffusionRequestState) -> None:
        super().begin_chunk(state)
        target = state.segments(0)[-1]
        assert isinstance(target, Target)
        start = target.first_frame * _frame_tokens(state)
        noise = state.encoded["latents"]
        state.latents = noise[:, start : start + target.length]
        if state.past is None:
            context = state.encoded["context"].expand(len(noise), -1, -1)
            state.past = Past(F.pad(context, (0, 0, 0, start - context.shape[1])))

    def end_chunk(self, state: DiffusionRequestState) -> None:
        """Only now does the VAE's memory advance: until the chunk is on its way, its decode may be repeated."""
        assert state.latents is not None
        latents = torch.cat([_past(state).latents, state.latents], dim=1)
        state.past = Past(latents, latents.shape[1], state.next_caches)
        super().end_chunk(state)

    def unpack_latents(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        return super().unpack_latents(state, _with_unsent(state, latents))

    def decode(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        pixels, state.next_caches = self._continue_decoding(state, latents)
        return pixels

    def preview(self, state: DiffusionRequestState, latents: Tensor, prediction: Tensor) -> Tensor:
        """A frame from the start of the chunk in progress."""
        estimate = latents - float(state.scheduler.sigmas[state.step_index]) * prediction
        pixels, _ = self._continue_decoding(state, estimate[:1, : _frame_tokens(state)])
        return pixels[0, :, -1]

    def _continue_decoding(self, state: DiffusionRequestState, latents: Tensor) -> tuple[Tensor, list[FeatureCache]]:
        vae = self.private_vae(tiling=bool(state.sampling.vae_tiling))
        decoder = ContinuingDecoder(vae, _past(state).caches)
        pixels = self.autoencoder.decode_with(vae, _with_unsent(state, latents), state.first_branch.target.shape)
        return pixels, decoder.caches


def _frame_tokens(state: DiffusionRequestState) -> int:
    return math.prod(state.first_branch.target.shape[1:])


def _with_unsent(state: DiffusionRequestState, latents: Tensor) -> Tensor:
    """The first chunk brings the context with it."""
    past = _past(state)
    return torch.cat([past.latents[: len(latents), past.sent :], latents], dim=1)


def _past(state: DiffusionRequestState) -> Past:
    assert state.past is not None
    return state.past
