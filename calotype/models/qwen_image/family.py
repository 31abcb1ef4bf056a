"""Qwen-Image 2.1 around its transformer: an encoder that reads text and pictures together."""

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import Qwen2VLImageProcessorPil

from calotype.loader.components import Loader
from calotype.models.base.autoencoder import Autoencoder
from calotype.models.base.encoders import last_states
from calotype.models.base.segment_family import SegmentFamily
from calotype.models.qwen_image.plan import STRIDE, QwenConfig
from calotype.models.qwen_image.transformer import QwenImageTransformer
from calotype.segments import Prompt
from calotype.vae import specialise


class QwenImage(SegmentFamily):
    patch = (1, 1, 1)

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.channels = self.load_transformer(loader, QwenImageTransformer, QwenConfig).in_channels
        if loader.wants("text_encoder"):
            self.text_encoder = loader.model("text_encoder").model  # without its language-model head
            self.text_encoder.language_model.norm = nn.Identity()  # the transformer reads the state before it
            self.vision_processor = Qwen2VLImageProcessorPil.from_pretrained(loader.checkpoint.locate("processor"))
        if loader.is_leader:
            self.autoencoder = Autoencoder(specialise(loader.model("vae")), self.patch, STRIDE)

    def encode_text(self, prompt: Prompt, pictures: list[Image.Image]) -> Tensor:
        """The encoder's state at every text token after the system message."""
        if not pictures:
            return last_states(self, self.text_encoder.language_model, prompt.ids)[prompt.kept[0] :]
        slot_id = self.text_encoder.config.image_token_id
        ids = torch.tensor(prompt.ids)
        vision = self.vision_processor(images=list(map(_over_white, pictures)), return_tensors="pt")
        repeats = torch.ones_like(ids)
        repeats[ids == slot_id] = vision.image_grid_thw.prod(1) // self.vision_processor.merge_size**2
        ids = ids.repeat_interleave(repeats)
        kept = (ids != slot_id).nonzero()[prompt.kept[0] :, 0].to(self.device)
        ids = ids[None].to(self.device)
        output = self.text_encoder(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            mm_token_type_ids=(ids == slot_id).long(),
            use_cache=False,
            **vision.to(self.device),
        )
        return output.last_hidden_state[0, kept]


def _over_white(picture: Image.Image) -> Image.Image:
    return Image.composite(picture.convert("RGB"), Image.new("RGB", picture.size, "white"), picture.getchannel("A"))
