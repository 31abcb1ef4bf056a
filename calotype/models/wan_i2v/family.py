"""How Wan sees its pictures: beside every latent frame, in place of the first, or through CLIP."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import CLIPImageProcessorPil

from calotype.layers.batch import Segment
from calotype.layers.positions import patchify
from calotype.loader.components import Loader, explaining_failure
from calotype.models.base.pictures import InputPictures
from calotype.models.base.state import DiffusionRequestState
from calotype.models.base.uploads import to_device
from calotype.models.wan.family import Wan
from calotype.models.wan.plan import WanIndex
from calotype.models.wan_i2v.plan import PictureConfig
from calotype.models.wan_i2v.transformer import ClipTransformer, build_transformer
from calotype.segments import Picture

_FIRST_FRAME = "first frame"


class WanFromPicture(Wan):
    """Without pictures it is `Wan`."""

    transformer_class = staticmethod(build_transformer)
    config_class = PictureConfig
    tiles_pictures = True

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self._replaces_first_frame = loader.checkpoint.settings(WanIndex).expand_timesteps
        if loader.is_leader and any(isinstance(own, ClipTransformer) for own in self.transformers.values()):
            self.image_encoder = loader.model("image_encoder")
            with explaining_failure(folder := loader.checkpoint.locate("image_processor")):
                self.image_processor = CLIPImageProcessorPil.from_pretrained(folder)

    def encode_picture(self, state: DiffusionRequestState, picture: Picture, pictures: InputPictures) -> Tensor:
        """The only pictures among the segments are those that CLIP sees."""
        keyframes = [pictures.resized(keyframe) for keyframe in state.first_branch.target.keyframes]
        keyframes = [own[0].float().cpu() if isinstance(own, Tensor) else own for own in keyframes]
        pixels = self.image_processor(images=keyframes, return_tensors="pt").pixel_values
        states = self.image_encoder(to_device(pixels, self.device, self.dtype), output_hidden_states=True).hidden_states
        return states[-2].flatten(0, 1)

    def context_features(self, state: DiffusionRequestState, context_id: str) -> tuple[str, Tensor]:
        expert, features = super().context_features(state, context_id)
        transformer = self[expert]
        if isinstance(transformer, ClipTransformer) and context_id.startswith(transformer.picture_role):
            features = transformer.with_positions(features)
        return expert, features

    def draw(
        self, state: DiffusionRequestState, inputs: Mapping[str, Any], pictures: InputPictures
    ) -> dict[str, Tensor]:
        drawn = super().draw(state, inputs, pictures)
        target = state.first_branch.target
        if not target.keyframes:
            return drawn

        def encode() -> Tensor:
            pixels = [pictures.pixels(keyframe) for keyframe in target.keyframes]
            if self._replaces_first_frame:
                return self.autoencoder.encode(pixels[0], self.tiles_encoding(state))
            return self._encode_as_video(pixels, state)

        is_named = all(keyframe.key for keyframe in target.keyframes)
        encoded = self.cached((target, self.tiles_encoding(state)), encode) if is_named else encode()
        name = _FIRST_FRAME if self._replaces_first_frame else "condition"
        return drawn | {name: encoded.expand(len(state.generators), -1, -1)}

    def _encode_as_video(self, keyframes: list[Tensor], state: DiffusionRequestState) -> Tensor:
        """A mask of the frames that are given, and the latents of a video that is grey in all others."""
        frames = state.sampling.num_frames or 1
        video = torch.zeros(1, 3, frames, *keyframes[0].shape[2:], device=self.device)
        # The VAE gives the first frame a whole latent frame, and the mask gives it as many channels.
        group = self.autoencoder.vae.config.scale_factor_temporal
        given = torch.zeros(group - 1 + frames)
        given[:group] = 1
        video[:, :, 0] = keyframes[0]
        if len(keyframes) > 1:
            given[-1] = 1
            video[:, :, -1] = keyframes[1]
        latents = self.autoencoder.encode(video, self.tiles_encoding(state))
        sides = [tokens * size for tokens, size in zip(state.first_branch.target.shape, self.patch, strict=True)]
        mask = patchify(given.view(-1, group).T[None, :, :, None, None].expand(1, group, *sides), self.patch)
        return torch.cat([to_device(mask, self.device), latents], dim=2).to(self.dtype)

    def step_segments(self, state: DiffusionRequestState, branch: int, output: int) -> list[Segment]:
        """The 5B's first frame is the picture, at time 0. What the solver makes of that frame is never read."""
        (video,) = super().step_segments(state, branch, output)
        if _FIRST_FRAME not in state.encoded:
            return [video]
        assert video.features is not None
        picture = state.encoded[_FIRST_FRAME][output].to(self.dtype)
        first = replace(video, features=picture, positions=video.positions[: len(picture)], time=(0.0,))
        rest = replace(video, features=video.features[len(picture) :], positions=video.positions[len(picture) :])
        return [first, rest]

    def decode(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        return super().decode(state, _with_first_frame(state, latents))

    def unpack_latents(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        return super().unpack_latents(state, _with_first_frame(state, latents))

    def preview(self, state: DiffusionRequestState, latents: Tensor, prediction: Tensor) -> Tensor:
        """The first frame would only show the caller's picture, so it is the last of the next latent frame."""
        target = state.first_branch.target
        if not target.keyframes:
            return super().preview(state, latents, prediction)
        estimate = latents[:1] - float(state.scheduler.sigmas[state.step_index]) * prediction[:1]
        return self.decode(state, estimate[:, : 2 * math.prod(target.shape[1:])])[0, :, -1]


def _with_first_frame(state: DiffusionRequestState, latents: Tensor) -> Tensor:
    if _FIRST_FRAME not in state.encoded:
        return latents
    picture = state.encoded[_FIRST_FRAME][: len(latents)]
    return torch.cat([picture, latents[:, picture.shape[1] :]], dim=1)
