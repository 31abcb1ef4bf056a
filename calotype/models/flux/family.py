"""FLUX.1 around its transformer: two text encoders, and what Fill sees beside the latents."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from calotype.layers.positions import patchify
from calotype.loader.components import Loader
from calotype.logs import get_logger
from calotype.models.base.autoencoder import Autoencoder
from calotype.models.base.encoders import last_states
from calotype.models.base.pictures import InputPictures
from calotype.models.base.segment_family import SegmentFamily
from calotype.models.base.state import DiffusionRequestState
from calotype.models.base.uploads import to_device
from calotype.models.flux.plan import LATENT_CHANNELS, STRIDE, FluxConfig
from calotype.models.flux.transformer import FluxTransformer
from calotype.segments import Prompt, SegmentSpec
from calotype.vae import specialise

logger = get_logger(__name__)


class Flux(SegmentFamily):
    channels = LATENT_CHANNELS
    patch = (2, 2)
    solvers_space_flow_sigmas = True
    tiles_pictures = True

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.load_transformer(loader, FluxTransformer, FluxConfig)
        if loader.wants("text_encoder"):
            self.clip_tokenizer = loader.tokenizer("tokenizer")
            self.t5_tokenizer = loader.tokenizer("tokenizer_2")
            self.text_encoder = loader.model("text_encoder")
            self.text_encoder_2 = loader.model("text_encoder_2")
        if loader.is_leader:
            self.autoencoder = Autoencoder(specialise(loader.model("vae")), self.patch, STRIDE)

    def encode_text(self, prompt: Prompt, pictures: list[Any]) -> Tensor:
        """Neither the encoder nor the transformer masks the padding, so its length changes the picture."""
        if len(self.t5_tokenizer.encode(prompt.text, verbose=False)) > prompt.length:
            logger.warning("a prompt is cut to max_sequence_length=%d tokens", prompt.length)
        ids = self._token_ids(self.t5_tokenizer, prompt.text, prompt.length)
        return last_states(self, self.text_encoder_2, ids).to(self.dtype)

    def encode_pooled(self, prompt: Prompt) -> Tensor:
        ids = self._token_ids(self.clip_tokenizer, prompt.text, self.clip_tokenizer.model_max_length)
        return self.text_encoder(to_device(torch.tensor([ids]), self.device)).pooler_output[0]

    def _token_ids(self, tokenizer: Any, text: str, length: int) -> list[int]:
        return tokenizer.encode(text, padding="max_length", max_length=length, truncation=True)

    def times(self, state: DiffusionRequestState, segment: SegmentSpec) -> tuple[float, ...]:
        return state.time, state.sampling.guidance_scale or 0.0


class FluxFill(Flux):
    def draw(
        self, state: DiffusionRequestState, inputs: Mapping[str, Any], pictures: InputPictures
    ) -> dict[str, Tensor]:
        """Beside each token go the masked picture's latents, and every pixel of the mask that the token covers."""
        drawn = super().draw(state, inputs, pictures)
        repaint = state.first_branch.target.repaint
        assert repaint is not None
        mask = to_device(pictures.mask(repaint.picture), self.device)
        masked = to_device(pictures.pixels(repaint.picture), self.device) * (1 - mask)
        posterior = self.autoencoder.posterior(masked, self.tiles_encoding(state))
        folded = patchify(nn.functional.pixel_unshuffle(mask, STRIDE // 2), self.patch)
        outputs = [
            torch.cat([self.autoencoder.tokens(posterior, generator), folded], 2) for generator in state.generators
        ]
        return drawn | {"condition": torch.cat(outputs).to(self.dtype)}
