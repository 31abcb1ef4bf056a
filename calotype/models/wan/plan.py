"""Plans Wan requests. Only the text is stored: one context for each guidance branch and expert."""

from __future__ import annotations

import math
from typing import Any

from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError
from calotype.kv import DiffusionKVRequest, KVContext
from calotype.models import arguments as checks
from calotype.models.arguments import Parameter
from calotype.models.checkpoint import Checkpoint
from calotype.models.hashing import Block, digest, page_hashes
from calotype.models.planner import Call, Layout, Planner

EARLY, LATE = "transformer", "transformer_2"
SIDES = ("", "negative_")

_MAX_TEXT_TOKENS = 4096  # the encoder's memory grows with the square of this


def experts(checkpoint: Checkpoint) -> list[str]:
    """The transformers that can run. Without a boundary the second never does."""
    named = [EARLY] if checkpoint.index.get("boundary_ratio") is None else [EARLY, LATE]
    if present := [name for name in named if checkpoint.has(name)]:
        return present
    raise InvalidRequestError(f"{checkpoint.path / 'model_index.json'} lists no {' or '.join(named)}")


def text_role(expert: str) -> str:
    return f"{expert}.text"


def text_context_id(expert: str, branch: int) -> str:
    return f"{expert}/{branch}"


class WanPlanner(Planner):
    family = "calotype.models.wan.family.Wan"
    output_kind = "frames"
    outputs_argument = "num_videos_per_prompt"
    input_names = frozenset({"latents", "prompt_embeds", "negative_prompt_embeds"})

    def __init__(self, checkpoint: Checkpoint, config: DiffusionConfig) -> None:
        super().__init__(checkpoint, config)
        self._experts = experts(checkpoint)
        self._transformer = checkpoint.config(self._experts[0])
        self._patch = self._transformer.get("patch_size", (1, 2, 2))
        vae = checkpoint.config("vae")
        self._frame_stride, self._stride = vae.get("scale_factor_temporal", 4), vae.get("scale_factor_spatial", 8)
        checkpoint.file("tokenizer/tokenizer.json")  # without it, transformers would make up an empty vocabulary

    def parameters(self) -> dict[str, Parameter]:
        return self._video_parameters() | {
            "num_inference_steps": self.schedule_parameters(steps=50)["num_inference_steps"],
            "guidance_scale": Parameter(checks.number(), 5.0),
            "guidance_scale_2": Parameter(checks.number()),
        }

    def _video_parameters(self) -> dict[str, Parameter]:
        return {
            "negative_prompt": Parameter(checks.text(self.config.max_prompt_chars)),
            "height": Parameter(checks.size(self._stride * self._patch[1]), 480),
            "width": Parameter(checks.size(self._stride * self._patch[2]), 832),
            "num_frames": Parameter(checks.size(self._frame_stride, offset=1), 81),
            "max_sequence_length": Parameter(checks.integer(1, _MAX_TEXT_TOKENS), 512),
            "output_type": Parameter(checks.choice("np", "pil", "pt", "latent"), "np"),
        }

    def sharded_counts(self) -> tuple[int, tuple[int, ...]]:
        return self._transformer.get("num_attention_heads", 40), (self._transformer.get("ffn_dim", 13824),)

    def warmup_arguments(self) -> dict[str, Any]:
        return {"height": 64, "width": 64, "num_frames": 1 + self._frame_stride, "max_sequence_length": 16}

    def lay_out(self, call: Call) -> Layout:
        values = call.values
        if self.checkpoint.index.get("boundary_ratio") is None:
            if values["guidance_scale_2"] is not None:
                raise InvalidRequestError("guidance_scale_2 needs a checkpoint with a boundary_ratio, such as Wan 2.2")
        elif values["guidance_scale_2"] is None:
            values["guidance_scale_2"] = values["guidance_scale"]
        shape = self._latent_shape(call)
        return self._with_text(call, shape, 0, math.prod(shape[1:]) // math.prod(self._patch))

    def _latent_shape(self, call: Call) -> tuple[int, int, int, int]:
        """(channels, frames, height, width) of one output."""
        values = call.values
        frames = (values["num_frames"] - 1) // self._frame_stride + 1
        height, width = values["height"] // self._stride, values["width"] // self._stride
        shape = (self._transformer.get("in_channels", 16), frames, height, width)
        call.tensor("latents", values["num_outputs_per_prompt"], *shape)
        return shape

    def _with_text(self, call: Call, shape: tuple[int, ...], prefix_len: int, target_len: int) -> Layout:
        """A sequence of these lengths for each guidance branch, with its contexts."""
        values = call.values
        guided = values["guidance_scale"] > 1
        unused = {"negative_prompt", "negative_prompt_embeds", "guidance_scale_2"} & {*call.given, *call.request.inputs}
        if unused and not guided:
            call.warn(f"guidance is off, so {min(unused)} has no effect: it needs a guidance_scale above 1")
        sequences, texts = [], []
        for branch in range(1 + guided):
            text, length = self._text(call, branch)
            contexts = tuple(self._context(call, expert, branch, text, length) for expert in self._experts)
            sequences.append(DiffusionKVRequest(branch, prefix_len, target_len, contexts=contexts))
            texts.append({"text": text, "length": length})
        encode_tokens = sum(min(len(text["text"] or ""), text["length"]) for text in texts)
        tokens = tuple(side // patch for side, patch in zip(shape[1:], self._patch, strict=True))
        return Layout(sequences, encode_tokens, details={"latent_shape": shape, "img_shapes": [tokens], "texts": texts})

    def _text(self, call: Call, branch: int) -> tuple[Any, int]:
        """A branch's prompt, or None if it comes as embeddings, and its length with padding."""
        name = f"{SIDES[branch]}prompt"
        prompt = call.values[name] if branch else call.request.prompt
        embeds = call.tensor(f"{name}_embeds", 1, None, self._transformer.get("text_dim", 4096))
        if embeds is not None:
            if prompt is not None and (not branch or name in call.given):
                raise InvalidRequestError(f"give {name} or {name}_embeds, not both")
            return None, embeds.shape[1]
        if prompt is None and not branch:
            raise InvalidRequestError("give a prompt or prompt_embeds")
        return prompt or "", call.values["max_sequence_length"]

    def _context(self, call: Call, expert: str, branch: int, text: str | None, length: int) -> KVContext:
        """The encoder reads in both directions, so a prompt is shared whole or not at all."""
        role = text_role(expert)
        parts = [] if text is None else [Block(digest(text, length), length)]
        hashes = page_hashes(parts, self.config.page_size, (call.salt, role))
        return KVContext(text_context_id(expert, branch), role, length, hashes)
