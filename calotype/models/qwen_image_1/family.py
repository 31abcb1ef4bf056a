"""Qwen-Image 1 around its transformer: an encoder that may see the pictures too, and guidance that keeps its norm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen2VLImageProcessorPil

from calotype.loader.components import Loader
from calotype.models.base.autoencoder import Autoencoder
from calotype.models.base.encoders import last_states
from calotype.models.base.segment_family import SegmentFamily
from calotype.models.base.state import DiffusionRequestState
from calotype.models.qwen_image_1.plan import LATENT_CHANNELS, STRIDE, Qwen1Config
from calotype.models.qwen_image_1.transformer import QwenImage1Transformer
from calotype.segments import Prompt
from calotype.vae import specialise


class QwenImage1(SegmentFamily):
    channels = LATENT_CHANNELS
    patch = (1, 2, 2)
    tiles_pictures = True
    lora_loader = "QwenImageLoraLoaderMixin"

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        if loader.wants("text_encoder"):
            self.text_encoder = loader.model("text_encoder").model  # without its language-model head
            if loader.checkpoint.has("processor"):
                self.vision_processor = Qwen2VLImageProcessorPil.from_pretrained(loader.checkpoint.locate("processor"))
            else:
                del self.text_encoder.visual
        if loader.is_leader:
            self.autoencoder = Autoencoder(specialise(loader.model("vae")), self.patch, STRIDE)
        self.load_transformer(loader, QwenImage1Transformer, Qwen1Config)

    def encode_text(self, prompt: Prompt, pictures: list[Any]) -> Tensor:
        """The states of the pictures' tokens stay among those of the text."""
        if not pictures:
            return last_states(self, self.text_encoder.language_model, prompt.ids)[prompt.kept[0] :]
        vision = self.vision_processor(images=pictures, return_tensors="pt").to(self.device)
        ids = torch.tensor([prompt.ids], device=self.device)
        output = self.text_encoder(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **vision)
        return output.last_hidden_state[0, prompt.kept[0] :]

    def guide(self, state: DiffusionRequestState, predictions: Sequence[Tensor]) -> Tensor:
        guided = super().guide(state, predictions)
        return guided * (predictions[0].norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True))
