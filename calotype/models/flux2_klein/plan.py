"""Plans FLUX.2 klein requests. The KV variant's prefix is its whole list of references; the plain one has none."""

from __future__ import annotations

import math
from typing import Any

from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError
from calotype.kv import DiffusionKVRequest
from calotype.models import arguments as checks
from calotype.models.arguments import Parameter
from calotype.models.checkpoint import Checkpoint
from calotype.models.hashing import Block, digest, page_hashes
from calotype.models.planner import Call, Layout, Picture, Planner
from calotype.models.tokenizer import TextTokenizer

STRIDE = 16
SIDES = ("", "negative_")
TEXT_LAYERS = (9, 18, 27)
"""The encoder's hidden states that make up the text embedding. Deeper layers are not kept."""

_USUAL_SIDE = 1024
_LEAST_REFERENCE_SIDE = 64
_MOST_ASPECT_RATIO = 8
_MOST_TEXT_TOKENS = 4096


class KleinKVPlanner(Planner):
    family = "calotype.models.flux2_klein.family.Klein"
    input_names = frozenset({"image", "latents", "prompt_embeds"})
    support_image_input = True

    def __init__(self, checkpoint: Checkpoint, config: DiffusionConfig) -> None:
        super().__init__(checkpoint, config)
        self._transformer = checkpoint.config("transformer")
        self._encoder = checkpoint.config("text_encoder")
        self._text_width = self._transformer.get("joint_attention_dim", 15360)
        self._tokenizer = TextTokenizer(checkpoint, "tokenizer")
        self._padding = checkpoint.read_json("tokenizer/tokenizer_config.json")
        pad = self._padding.get("pad_token") or "<|endoftext|>"
        self._pad_id = self._tokenizer.encode(pad if isinstance(pad, str) else pad["content"])[0]

    def parameters(self) -> dict[str, Parameter]:
        layer = checks.integer(0, min(max(TEXT_LAYERS), self._encoder["num_hidden_layers"]))
        return self.schedule_parameters(steps=4) | {
            "height": Parameter(checks.size(STRIDE)),
            "width": Parameter(checks.size(STRIDE)),
            "max_sequence_length": Parameter(checks.integer(1, _MOST_TEXT_TOKENS), 512),
            "text_encoder_out_layers": Parameter(checks.list_of(layer, max(TEXT_LAYERS)), list(TEXT_LAYERS)),
        }

    def sharded_counts(self) -> tuple[int, tuple[int, ...]]:
        heads = self._transformer.get("num_attention_heads", 48)
        width = heads * self._transformer.get("attention_head_dim", 128)
        return heads, (int(width * self._transformer.get("mlp_ratio", 3.0)),)

    def warmup_arguments(self) -> dict[str, Any]:
        return {"height": 64, "width": 64, "max_sequence_length": 64}

    def lay_out(self, call: Call) -> Layout:
        values = call.values
        pictures = call.pictures("image")
        sizes = [_reference_size(picture) for picture in pictures]
        shapes = [(height // STRIDE, width // STRIDE) for height, width in sizes]
        for name, side in zip(("height", "width"), shapes[0] if shapes else (_USUAL_SIDE // STRIDE,) * 2, strict=True):
            values[name] = values[name] or side * STRIDE
        target = (values["height"] // STRIDE, values["width"] // STRIDE)
        call.tensor("latents", values["num_outputs_per_prompt"], self._transformer.get("in_channels", 128), *target)

        keys = [picture.key for picture in pictures]
        reference_len = sum(map(math.prod, shapes))
        prefix_len = reference_len if self.stores_kv else 0
        # References attend to one another in both directions, so every page depends on all of them.
        hashes = page_hashes([Block(digest(keys), prefix_len)], self.config.page_size, call.salt)
        texts = [self._describe_text(call, side) for side in SIDES[: 1 + self._is_guided(call)]]
        sequences = [
            DiffusionKVRequest(
                branch, prefix_len, text["length"] + math.prod(target) + reference_len - prefix_len, hashes
            )
            for branch, text in enumerate(texts)
        ]
        details = {
            "texts": texts,
            "reference_keys": keys,
            "reference_sizes": sizes,
            "img_shapes": [*shapes, target],
            "paged": self.stores_kv,
            "shift_steps": values["num_inference_steps"],  # the pipelines shift by this even when given sigmas
        }
        return Layout(sequences, reference_len + sum(text["length"] for text in texts), details=details)

    def _is_guided(self, call: Call) -> bool:
        return False

    def _describe_text(self, call: Call, side: str) -> dict[str, Any]:
        """One branch's padded token ids, unless it comes embedded, and the `start` and `stop` of the real ones."""
        prompt, length = call.request.prompt, call.values["max_sequence_length"]
        embeds = call.tensor(f"{side}prompt_embeds", 1, None, self._text_width)
        if not side and (prompt is None) == (embeds is None):
            raise InvalidRequestError("give either prompt or prompt_embeds")
        if embeds is not None:
            return {"ids": None, "length": embeds.shape[1]}
        layers, count = call.values["text_encoder_out_layers"], self._text_width // self._encoder["hidden_size"]
        if len(layers) != count:
            raise checks.refuse("text_encoder_out_layers", layers, f"a list of {count} layers")
        message = {"role": "user", "content": "" if side else prompt}
        ids = self._tokenizer.encode(self._tokenizer.chat([message], add_generation_prompt=True, enable_thinking=False))
        if len(ids) > length:
            call.warn(f"the {side}prompt is cut from {len(ids)} tokens to max_sequence_length={length}")
            ids = ids[-length:] if self._padding.get("truncation_side") == "left" else ids[:length]
        start = length - len(ids) if self._padding.get("padding_side") == "left" else 0
        padded = [self._pad_id] * start + ids + [self._pad_id] * (length - len(ids) - start)
        return {"ids": padded, "length": length, "start": start, "stop": start + len(ids)}


class KleinPlanner(KleinKVPlanner):
    """Every token sees every other at the current time, so nothing outlives a step. Base models take guidance."""

    input_names = KleinKVPlanner.input_names | {"negative_prompt_embeds"}
    stores_kv = False

    def parameters(self) -> dict[str, Parameter]:
        guidance = {"guidance_scale": Parameter(checks.number(), 4.0)}
        return super().parameters() | self.schedule_parameters(steps=50) | guidance

    def _is_guided(self, call: Call) -> bool:
        wanted = call.values["guidance_scale"] > 1
        guided = wanted and not self.checkpoint.index.get("is_distilled", False)
        asked = (wanted and "guidance_scale" in call.given) or "negative_prompt_embeds" in call.request.inputs
        if asked and not guided:
            call.warn("guidance is off: it needs guidance_scale above 1 and a checkpoint that is not distilled")
        return guided


def _reference_size(picture: Picture) -> tuple[int, int]:
    """(height, width) once a large picture has shrunk, and before it is cropped to whole tokens."""
    height, width = picture.height, picture.width
    if min(height, width) < _LEAST_REFERENCE_SIDE or max(height, width) > _MOST_ASPECT_RATIO * min(height, width):
        raise InvalidRequestError(
            f"image is {width}x{height}, and the model reads sides of at least {_LEAST_REFERENCE_SIDE} pixels at an "
            f"aspect ratio up to {_MOST_ASPECT_RATIO}"
        )
    scale = min(1.0, math.sqrt(_USUAL_SIDE**2 / (width * height)))
    return int(height * scale), int(width * scale)
