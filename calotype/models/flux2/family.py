"""FLUX.2 dev around its transformer: Mistral, which encodes a prompt and may first rewrite it."""

import dataclasses
import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import Flux2Pipeline
from diffusers.pipelines.flux2.pipeline_flux2 import format_input
from msgspec.structs import replace
from torch import Tensor
from transformers import AutoProcessor

from calotype.errors import InvalidRequestError
from calotype.inputs.encoder_shape import EncoderShape
from calotype.loader.components import Loader, explaining_failure
from calotype.logs import get_logger
from calotype.models.base.encoders import joined_states, keep_layers, run_encoder
from calotype.models.base.pictures import InputPictures
from calotype.models.base.segment_family import SegmentFamily
from calotype.models.base.state import DiffusionRequestState
from calotype.models.flux2.plan import TEXT_LAYERS, Flux2Arguments
from calotype.models.flux2_klein.family import Klein
from calotype.segments import Prompt, SegmentSpec, Text

logger = get_logger(__name__)

_REWRITTEN = "rewritten prompts"


class Flux2(Klein):
    tiles_pictures = True
    lora_loader = "Flux2LoraLoaderMixin"
    unpack_latents = SegmentFamily.unpack_latents  # unlike klein's, this pipeline returns them packed

    def load_encoder(self, loader: Loader) -> None:
        """Rewriting needs all of it. Repackaged files have only the layers that encoding needs."""
        self.tokenizer = loader.tokenizer("tokenizer")
        self._processor_folder = loader.checkpoint.locate("tokenizer")
        if not loader.checkpoint.single_file("text_encoder"):
            self.text_encoder = dataclasses.replace(loader, generates_text=True).model("text_encoder")
            return
        depth = max(TEXT_LAYERS)
        late = range(depth, EncoderShape.of(loader.checkpoint).num_hidden_layers)
        unread = ("model.vision_tower.", "model.multi_modal_projector.", "model.language_model.norm.")
        unread_layers = (f"model.language_model.layers.{index}." for index in late)
        encoder = dataclasses.replace(loader, optional=(*unread, *unread_layers)).model("text_encoder")
        self.text_encoder = keep_layers(encoder.model.language_model, depth)

    def encode_text(self, prompt: Prompt, pictures: list[Any]) -> Tensor:
        options = {"padding": "max_length", "truncation": True, "max_length": prompt.length, "return_tensors": "pt"}
        tokens = self.tokenizer.apply_chat_template(
            format_input([prompt.text]), tokenize=True, return_dict=True, **options
        )
        if tokens["attention_mask"].all():
            logger.warning("a prompt fills all of max_sequence_length=%d tokens, and may be cut", prompt.length)
        encode = functools.partial(joined_states, self.text_encoder.get_decoder(), prompt.layers)
        return run_encoder(self, prompt.layers, encode, tokens["input_ids"], tokens["attention_mask"])

    def draw(
        self, state: DiffusionRequestState, inputs: Mapping[str, Any], pictures: InputPictures
    ) -> dict[str, Tensor]:
        drawn = super().draw(state, inputs, pictures)
        if temperature := state.arguments(Flux2Arguments).caption_upsample_temperature:
            if self.text_encoder.get_input_embeddings().weight.device != self.device:
                raise InvalidRequestError(
                    "caption_upsample_temperature needs the encoder on the GPU: offloaded, it would be copied for "
                    "every token while all other requests wait"
                )
            seen = [pictures.resized(replace(own, size=None)) for own in state.first_branch.pictures]
            rewritten = [self._rewritten(state, seen, temperature, seed) for seed in state.sampling.seeds]
            drawn[_REWRITTEN] = torch.stack(rewritten)
            state.embeddings["prompt_embeds"] = drawn[_REWRITTEN]
        return drawn

    def _rewritten(self, state: DiffusionRequestState, pictures: list[Any], temperature: float, seed: int) -> Tensor:
        prompt = state.first_branch.prompt
        assert prompt is not None
        stock: Any = Flux2Pipeline
        writer = stock(None, None, self.text_encoder, None, None)
        writer.tokenizer = self._processor(pictures)
        torch.manual_seed(seed)  # it samples from the global generator
        (text,) = writer.upsample_prompt(prompt.text, [pictures] if pictures else None, temperature, self.device)
        return self.encode_text(replace(prompt, text=text), [])

    def _processor(self, pictures: list[Any]) -> Any:
        """The stock one needs torchvision, and only pictures need more of it than its tokenizer."""
        if not pictures:
            return SimpleNamespace(tokenizer=self.tokenizer, apply_chat_template=self.tokenizer.apply_chat_template)
        with explaining_failure(self._processor_folder):
            return AutoProcessor.from_pretrained(self._processor_folder)

    def features(self, state: DiffusionRequestState, segment: SegmentSpec, branch: int, output: int) -> Tensor | None:
        if isinstance(segment, Text) and _REWRITTEN in state.encoded:
            return state.encoded[_REWRITTEN][output]
        return super().features(state, segment, branch, output)

    def times(self, state: DiffusionRequestState, segment: SegmentSpec) -> tuple[float, ...]:
        return state.time, state.sampling.guidance_scale or 0.0
