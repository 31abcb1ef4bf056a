"""Z-Image around its transformer: the text encoder, and guidance that may be capped or stop midway."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from calotype.layers.positions import unpatchify
from calotype.loader.components import Loader
from calotype.models.base.autoencoder import Autoencoder
from calotype.models.base.encoders import keep_layers, last_states
from calotype.models.base.pictures import InputPictures
from calotype.models.base.repaint import NOISE
from calotype.models.base.segment_family import SegmentFamily
from calotype.models.base.state import DiffusionRequestState
from calotype.models.base.uploads import to_device
from calotype.models.z_image.plan import LATENT_CHANNELS, STRIDE, ZImageArguments, ZImageConfig
from calotype.models.z_image.transformer import TOKEN_WIDTH, ZImageTransformer
from calotype.segments import Padding, Prompt, SegmentSpec, Target
from calotype.vae import specialise


class ZImage(SegmentFamily):
    channels = LATENT_CHANNELS
    patch = (2, 2)
    latent_dtype = torch.float32
    tiles_pictures = True
    lora_loader = "ZImageLoraLoaderMixin"

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        if loader.wants("text_encoder"):
            encoder = loader.model("text_encoder").base_model
            self.text_encoder = keep_layers(encoder, len(encoder.layers) - 1)
        if loader.is_leader:
            self.autoencoder = Autoencoder(specialise(loader.model("vae")), self.patch, STRIDE)
        self.load_transformer(loader, ZImageTransformer, ZImageConfig)

    def encode_text(self, prompt: Prompt, pictures: list[Any]) -> Tensor:
        return last_states(self, self.text_encoder, prompt.ids)

    def noise_dtype(self, state: DiffusionRequestState) -> torch.dtype:
        return self.dtype if state.first_branch.target.repaint else torch.float32

    def draw(
        self, state: DiffusionRequestState, inputs: Mapping[str, Any], pictures: InputPictures
    ) -> dict[str, Tensor]:
        """Inpainting that is given its `latents` draws other noise for what it keeps, and does so first."""
        drawn = {}
        if "latents" in inputs and "mask_image" in inputs:
            noise = torch.stack([self.noise(state, generator) for generator in state.generators])
            drawn[NOISE] = to_device(noise, self.device)
        return drawn | super().draw(state, inputs, pictures)

    def features(self, state: DiffusionRequestState, segment: SegmentSpec, branch: int, output: int) -> Tensor | None:
        if isinstance(segment, Padding):
            return torch.ones(segment.length, TOKEN_WIDTH + 1, dtype=self.dtype, device=self.device)
        features = super().features(state, segment, branch, output)
        assert features is not None
        return F.pad(features, (0, 1)) if isinstance(segment, Target) else features

    def active_branches(self, state: DiffusionRequestState) -> int:
        progress = float((1000 - np.float32(state.time)) / 1000)  # rounded as in diffusers, for a step at the limit
        return 1 if progress > state.arguments(ZImageArguments).cfg_truncation else state.plan.num_branches

    def guide(self, state: DiffusionRequestState, predictions: Sequence[Tensor]) -> Tensor:
        positive, negative = (prediction.float() for prediction in predictions)
        guided = positive + self.guidance_scale(state) * (positive - negative)
        if limit := state.arguments(ZImageArguments).cfg_normalization:
            most, norm = (torch.linalg.vector_norm(own, dim=(1, 2), keepdim=True) for own in (positive, guided))
            guided *= (limit * most / norm).clamp(max=1)
        return guided

    def step_scheduler(self, state: DiffusionRequestState, prediction: Tensor) -> None:
        """The solver rounds the latents to the prediction's dtype."""
        super().step_scheduler(state, prediction.float())

    def unpack_latents(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        return unpatchify(latents, state.first_branch.target.shape, self.patch)

    latents_between_steps = unpack_latents
