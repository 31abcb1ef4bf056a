"""Krea 2 around its transformer: the text encoder, the schedule's shift and its form of guidance."""

import functools
from typing import Any

from torch import Tensor

from calotype.loader.components import Loader
from calotype.models.base.autoencoder import Autoencoder
from calotype.models.base.encoders import encode_unpadded, joined_states, keep_layers
from calotype.models.base.segment_family import SegmentFamily
from calotype.models.base.state import DiffusionRequestState
from calotype.models.krea2.plan import LATENT_CHANNELS, STRIDE, KreaConfig, KreaIndex
from calotype.models.krea2.transformer import KreaTransformer
from calotype.segments import Prompt
from calotype.vae import specialise

_DISTILLED_SHIFT = 1.15


class Krea(SegmentFamily):
    channels = LATENT_CHANNELS
    patch = (1, 2, 2)
    lora_loader = "Krea2LoraLoaderMixin"

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self._index = loader.checkpoint.settings(KreaIndex)
        if loader.wants("text_encoder"):
            encoder = loader.model("text_encoder").base_model.language_model
            self.text_encoder = keep_layers(encoder, max(self._index.layers))
        if loader.is_leader:
            self.autoencoder = Autoencoder(specialise(loader.model("vae")), self.patch, STRIDE)
        self.load_transformer(loader, KreaTransformer, KreaConfig)

    def encode_text(self, prompt: Prompt, pictures: list[Any]) -> Tensor:
        """[tokens, states, width]."""
        encode = functools.partial(joined_states, self.text_encoder, prompt.layers)
        states = encode_unpadded(self, prompt.layers, encode, prompt.ids)
        return states[prompt.kept[0] :].unflatten(1, (len(prompt.layers), -1))

    def shift(self, state: DiffusionRequestState, solver: Any) -> float:
        return _DISTILLED_SHIFT if self._index.is_distilled else super().shift(state, solver)

    def guidance_scale(self, state: DiffusionRequestState) -> float:
        """Its scale counts from the prompt's prediction, and not from the negative one's."""
        return 1 + super().guidance_scale(state)
