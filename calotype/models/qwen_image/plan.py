"""Plans Qwen-Image 2.1 requests. The prefix is the prompt's tokens with each reference in its slot."""

import itertools
import math
from typing import Annotated, Any

from msgspec import Struct
from msgspec.structs import replace

from calotype.errors import InvalidRequestError
from calotype.inputs import arguments as checks
from calotype.inputs.call import Call, InputPicture
from calotype.inputs.qwen_vl import (
    END_OF_TURN,
    MOST_ASPECT_RATIO,
    PICTURE_TOKEN,
    Vision,
    centred,
    refuse_picture_tokens,
    size_at_area,
)
from calotype.inputs.segment_planner import SegmentPlanner, unmasked_runs
from calotype.inputs.tokenizer import TextTokenizer
from calotype.segments import Branch, Picture, Prompt, SegmentSpec, Target, Text, argument_prefix

STRIDE = 16
SIDE_MULTIPLE = 2 * STRIDE  # one slot of the text encoder stands for 2x2 latents

_SYSTEM_PROMPT = "Comprehend and analyze the provided prompt."


class QwenConfig(Struct):
    in_channels: int = 64
    out_channels: int | None = 64
    num_layers: int = 32
    attention_head_dim: int = 128
    num_attention_heads: int = 32
    context_in_dim: int = 4096
    mlp_ratio: int = 3
    axes_dims_rope: tuple[int, ...] = (16, 56, 56)
    eps: float = 1e-6
    causal_condition: bool = True


class VaeConfig(Struct):
    dim_mult: tuple[int, ...] = (1, 2, 4, 8, 8)
    patch_size: int | None = None


class QwenIndex(Struct):
    sample_sigmas: list[float] | None = None


class QwenArguments(Struct):
    num_inference_steps: int = 40
    sigmas: list[float] | None = None
    height: int | None = None
    width: int | None = None
    negative_prompt: str | None = None
    true_cfg_scale: float = 1.0
    output_resolution: Annotated[int, checks.integer(SIDE_MULTIPLE, 2**15)] = 1024
    use_kv_cache: bool = True


class QwenImagePlanner(SegmentPlanner[QwenArguments]):
    family = "calotype.models.qwen_image.family.QwenImage"
    arguments = QwenArguments
    input_names = SegmentPlanner.input_names | {"image", "prompt_embeds_mask", "negative_prompt_embeds_mask"}
    support_image_input = True
    color_format = "RGBA"
    side_multiple = SIDE_MULTIPLE

    def read_checkpoint(self) -> None:
        self._model = self.checkpoint.settings(QwenConfig, "transformer")
        vae = self.checkpoint.settings(VaeConfig, "vae")
        if (stride := 2 ** (len(vae.dim_mult) - 1) * (vae.patch_size or 1)) != STRIDE:
            raise InvalidRequestError(
                f"the VAE in {self.checkpoint.locate('vae')} has a stride of {stride}, and the text encoder's "
                f"view of a picture needs {STRIDE}"
            )
        self._fixed_sigmas = self.checkpoint.settings(QwenIndex).sample_sigmas
        self._tokenizer = TextTokenizer(self.checkpoint, "processor")
        system = self._tokenizer.chat([{"role": "system", "content": [{"type": "text", "text": _SYSTEM_PROMPT}]}])
        self._system_len = len(self._tokenizer.encode(system))
        self._vision = Vision.of(self.checkpoint, "processor")
        self.heads = self._model.num_attention_heads
        self.text_width = self._model.context_in_dim

    def warmup_arguments(self) -> dict[str, Any]:
        multiples = max(2, math.ceil(math.sqrt(self._vision.least_pixels) / SIDE_MULTIPLE))
        return super().warmup_arguments() | {"output_resolution": multiples * SIDE_MULTIPLE}

    def describe(self, call: Call, arguments: QwenArguments) -> list[Branch]:
        references = []
        height = width = arguments.output_resolution
        for index, picture in enumerate(call.pictures("image")):
            height, width = self._reference_size(picture, arguments.output_resolution)
            shape = (1, height // STRIDE, width // STRIDE)
            references.append(
                Picture(index=index, key=picture.key, size=(height, width), mode="RGBA", shape=shape, span=index + 1)
            )
        arguments.height = arguments.height or checks.size(SIDE_MULTIPLE)("output_resolution", height)
        arguments.width = arguments.width or checks.size(SIDE_MULTIPLE)("output_resolution", width)
        target = Target(shape=(1, arguments.height // STRIDE, arguments.width // STRIDE))
        self.check_latents(call, target.length, self._model.in_channels)

        if self._fixed_sigmas and arguments.sigmas is None:
            arguments.sigmas = self._fixed_sigmas
            if call.has("num_inference_steps") and arguments.num_inference_steps != len(arguments.sigmas):
                call.warn(f"this checkpoint fixes {len(arguments.sigmas)} steps; pass sigmas for another schedule")

        texts = [call.request.prompt]
        if self.uses_true_cfg(call, arguments.true_cfg_scale, arguments.negative_prompt):
            texts.append(arguments.negative_prompt)
        clean = self._model.causal_condition
        branches = []
        for branch, text in enumerate(texts):
            prompt, prefix, end = self._prefix(call, branch, text, references)
            prefix = [replace(segment, clean=clean, stored=clean and arguments.use_kv_cache) for segment in prefix]
            branches.append(Branch(prompt, (*prefix, replace(target, origin=centred(end, target.shape)))))
        return branches

    def _prefix(
        self, call: Call, branch: int, text: str | None, references: list[Picture]
    ) -> tuple[Prompt, list[SegmentSpec], int]:
        """A branch's prompt, the segments before its target, and the position after them."""
        name = f"{argument_prefix(branch)}prompt"
        given = self.given_prompt(call, branch, text)
        mask = self.given_mask(call, f"{name}_embeds_mask", given)
        segments: list[SegmentSpec] = []
        position = embedded = 0
        if given is not None:
            if references:
                raise InvalidRequestError(f"{name}_embeds does not go with image")
            # Masked tokens are dropped, but still take a position.
            for unmasked in unmasked_runs(mask):
                segments.append(_text(unmasked.start, embedded, len(unmasked)))
                embedded += len(unmasked)
            return given, segments, given.length

        ids = self._tokenise(name, text or " ", len(references))
        (slot,) = self._tokenizer.encode(PICTURE_TOKEN)
        pictures = iter(references)
        for is_slot, tokens in itertools.groupby(ids[self._system_len :], lambda token: token == slot):
            if is_slot:
                picture = next(pictures)
                segments.append(replace(picture, origin=centred(position, picture.shape)))
                position += max(picture.shape)
            else:
                run = tuple(tokens)
                segments.append(_text(position, embedded, len(run), run))
                position += len(run)
                embedded += len(run)
        prompt = Prompt(length=embedded, ids=tuple(ids), kept=(self._system_len, len(ids)), sees_pictures=True)
        return prompt, segments, position

    def _tokenise(self, name: str, text: str, references: int) -> list[int]:
        refuse_picture_tokens(name, text)
        slots = " ".join(
            f"<image{index + 1}><|vision_start|>{PICTURE_TOKEN}<|vision_end|>" for index in range(references)
        )
        system = f"<|im_start|>system\n{_SYSTEM_PROMPT}<|im_end|>\n"
        return self._tokenizer.encode(f"{system}<|im_start|>user\n{slots}{text}{END_OF_TURN}")

    def _reference_size(self, picture: InputPicture, resolution: int) -> tuple[int, int]:
        """(height, width) at the same aspect ratio and an area of `resolution` squared."""
        height, width = size_at_area(picture, resolution**2)
        least = self._vision.least_pixels
        most = min(self._vision.most_pixels, self.config.max_pixels)
        if not least <= width * height <= most or max(width, height) > MOST_ASPECT_RATIO * min(width, height):
            raise InvalidRequestError(
                f"at output_resolution={resolution} the {picture.width}x{picture.height} image becomes "
                f"{width}x{height}, and the model reads {least} to {most} pixels "
                f"at an aspect ratio up to {MOST_ASPECT_RATIO}"
            )
        return height, width


def _text(position: int, start: int, length: int, ids: tuple[int, ...] = ()) -> Text:
    """Text is causal, and counts on all three axes."""
    return Text(origin=(position,) * 3, step=(1, 1, 1), start=start, length=length, ids=ids, span=None)
