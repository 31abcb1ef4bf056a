"""Plans Qwen-Image 2.1 requests. The prefix is the prompt's tokens with each reference in its slot."""

from __future__ import annotations

import itertools
import math
from typing import Any

from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError
from calotype.kv import DiffusionKVRequest
from calotype.models import arguments as checks
from calotype.models.arguments import Parameter
from calotype.models.checkpoint import Checkpoint
from calotype.models.hashing import Block, digest, page_hashes
from calotype.models.planner import Call, Layout, Planner
from calotype.models.tokenizer import TextTokenizer

STRIDE = 16
SIDE_MULTIPLE = 2 * STRIDE  # one slot of the text encoder stands for 2x2 latents
SIDES = ("", "negative_")

_SYSTEM_PROMPT = "Comprehend and analyze the provided prompt."
_IMAGE_SLOT = "<|image_pad|>"
_RESERVED = (_IMAGE_SLOT, "<|video_pad|>")


class QwenImagePlanner(Planner):
    family = "calotype.models.qwen_image.family.QwenImage"
    input_names = frozenset(
        {"image", "latents", *(f"{side}prompt_embeds{mask}" for side in SIDES for mask in ("", "_mask"))}
    )
    support_image_input = True
    color_format = "RGBA"

    def __init__(self, checkpoint: Checkpoint, config: DiffusionConfig) -> None:
        super().__init__(checkpoint, config)
        self._transformer = checkpoint.config("transformer")
        self._tokenizer = TextTokenizer(checkpoint, "processor")
        self._slot_id = self._tokenizer.encode(_IMAGE_SLOT)[0]
        system = self._tokenizer.chat([{"role": "system", "content": [{"type": "text", "text": _SYSTEM_PROMPT}]}])
        self._system_len = len(self._tokenizer.encode(system))
        self._reference_pixels = _encoder_pixel_range(checkpoint)

    def parameters(self) -> dict[str, Parameter]:
        return self.schedule_parameters(steps=40) | {
            "height": Parameter(checks.size(SIDE_MULTIPLE)),
            "width": Parameter(checks.size(SIDE_MULTIPLE)),
            "negative_prompt": Parameter(checks.text(self.config.max_prompt_chars)),
            "true_cfg_scale": Parameter(checks.number(), 1.0),
            "output_resolution": Parameter(checks.integer(SIDE_MULTIPLE, 2**15), 1024),
            "use_kv_cache": Parameter(checks.boolean, True),
        }

    def sharded_counts(self) -> tuple[int, tuple[int, ...]]:
        return self._transformer.get("num_attention_heads", 32), ()  # the feed-forward is a multiple of the width

    def warmup_arguments(self) -> dict[str, Any]:
        side = SIDE_MULTIPLE * max(2, math.ceil(math.sqrt(self._reference_pixels[0]) / SIDE_MULTIPLE))
        return {"height": 64, "width": 64, "output_resolution": side}

    def lay_out(self, call: Call) -> Layout:
        values = call.values
        pictures = call.pictures("image")
        sizes = [self._reference_size(p.width, p.height, values["output_resolution"]) for p in pictures]
        blocks = [Block(digest(p.key, s), math.prod(s) // STRIDE**2) for p, s in zip(pictures, sizes, strict=True)]
        usual = sizes[-1] if sizes else (values["output_resolution"],) * 2
        for name, side in zip(("height", "width"), usual, strict=True):
            values[name] = values[name] or checks.size(SIDE_MULTIPLE)("output_resolution", side)
        if values["sigmas"] is None and (fixed := self.checkpoint.index.get("sample_sigmas")):
            if "num_inference_steps" in call.given and values["num_inference_steps"] != len(fixed):
                call.warn(f"this checkpoint fixes {len(fixed)} steps; pass sigmas to choose another schedule")
            values["sigmas"] = fixed
        shapes = [
            (1, height // STRIDE, width // STRIDE) for height, width in (*sizes, (values["height"], values["width"]))
        ]
        target_len = math.prod(shapes[-1])
        call.tensor("latents", values["num_outputs_per_prompt"], target_len, self._transformer.get("in_channels", 64))

        prompts = [call.request.prompt, values["negative_prompt"]][: 1 + self._is_guided(call)]
        paged = values["use_kv_cache"] and self._transformer.get("causal_condition", True)
        sequences, branches = [], []
        for branch, prompt in enumerate(prompts):
            details, parts = self._describe_branch(call, SIDES[branch], prompt, blocks)
            length = sum(details["runs"]) + sum(block.length for block in blocks)
            hashes = page_hashes(parts, self.config.page_size, call.salt) if paged else ()
            prefix_len = length if paged else 0
            sequences.append(DiffusionKVRequest(branch, prefix_len, length - prefix_len + target_len, hashes))
            branches.append(details | {"length": length})
        details = {"img_shapes": shapes, "reference_keys": [block.key for block in blocks], "branches": branches}
        return Layout(sequences, sum(branch["length"] for branch in branches), details=details | {"paged": paged})

    def _is_guided(self, call: Call) -> bool:
        scale = call.values["true_cfg_scale"]
        has_negative = call.values["negative_prompt"] is not None or "negative_prompt_embeds" in call.request.inputs
        if (scale > 1) != has_negative and ("true_cfg_scale" if scale > 1 else "negative_prompt") in call.given:
            call.warn("guidance is off: it needs both true_cfg_scale above 1 and a negative_prompt")
        return scale > 1 and has_negative

    def _describe_branch(
        self, call: Call, side: str, prompt: str | None, references: list[Block]
    ) -> tuple[dict[str, Any], list[list[int] | Block]]:
        """What the workers need of one branch, and the parts that its pages hash. `runs` are the lengths of text."""
        embeds = call.tensor(f"{side}prompt_embeds", 1, None, self._transformer.get("context_in_dim", 4096))
        mask = call.tensor(f"{side}prompt_embeds_mask", 1, embeds.shape[1] if embeds else None)
        if embeds is not None:
            if references or (prompt is not None and (not side or "negative_prompt" in call.given)):
                raise InvalidRequestError(f"{side}prompt_embeds goes with neither {side}prompt nor image")
            if mask is not None and (mask.cuda is not None or mask.dtype == "bfloat16"):
                raise InvalidRequestError(f"{side}prompt_embeds_mask must be booleans or integers in host memory")
            kept = embeds.shape[1] if mask is None else int((call.read(mask) != 0).sum())
            return {"ids": None, "runs": [kept]}, []
        if prompt is None or mask is not None:
            raise InvalidRequestError(f"give either {side}prompt, or {side}prompt_embeds with an optional mask")
        for token in _RESERVED:
            if token in prompt:
                raise InvalidRequestError(f"{side}prompt must not contain {token}, which stands for a picture")
        slots = " ".join(
            f"<image{number}><|vision_start|>{_IMAGE_SLOT}<|vision_end|>" for number in range(1, len(references) + 1)
        )
        turns = (f"system\n{_SYSTEM_PROMPT}<|im_end|>\n", f"user\n{slots}{prompt or ' '}<|im_end|>\n", "assistant\n")
        ids = self._tokenizer.encode("".join(f"<|im_start|>{turn}" for turn in turns))
        grouped = itertools.groupby(ids[self._system_len :], lambda token: token == self._slot_id)
        runs = [list(tokens) for is_slot, tokens in grouped if not is_slot]
        parts = [part for pair in itertools.zip_longest(runs, references) for part in pair if part is not None]
        return {"ids": ids, "system_len": self._system_len, "runs": [len(run) for run in runs]}, parts

    def _reference_size(self, width: int, height: int, resolution: int) -> tuple[int, int]:
        """(height, width) at the same aspect ratio and an area of `resolution` squared."""
        ratio = width / height
        exact_width = math.sqrt(resolution * resolution * ratio)
        new_height, new_width = (
            round(side / SIDE_MULTIPLE) * SIDE_MULTIPLE for side in (exact_width / ratio, exact_width)
        )
        least, most = self._reference_pixels[0], min(self._reference_pixels[1], self.config.max_pixels)
        if not least <= new_width * new_height <= most or max(new_width, new_height) > 200 * min(new_width, new_height):
            raise InvalidRequestError(
                f"at output_resolution={resolution} the {width}x{height} image becomes {new_width}x{new_height}, and "
                f"the model reads {least} to {most} pixels at an aspect ratio up to 200"
            )
        return new_height, new_width


def _encoder_pixel_range(checkpoint: Checkpoint) -> tuple[int, int]:
    """The areas that the encoder's own processor leaves alone. It would resize others out of step with the VAE."""
    config: dict[str, Any] = {}
    for name in ("preprocessor_config.json", "processor_config.json"):
        if (checkpoint.path / "processor" / name).is_file():
            content = checkpoint.read_json(f"processor/{name}")
            config |= content.get("image_processor", content)
    size = config.get("size") or {}
    least = config.get("min_pixels") or size.get("shortest_edge") or 56 * 56
    return least, config.get("max_pixels") or size.get("longest_edge") or 28 * 28 * 1280
