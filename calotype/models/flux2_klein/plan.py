"""Plans FLUX.2 klein requests. The KV variant's prefix is its whole list of references; the plain one has none."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Struct
from msgspec.structs import replace

from calotype.errors import InvalidRequestError
from calotype.inputs import arguments as checks
from calotype.inputs.call import Call, InputPicture
from calotype.inputs.checkpoint import Checkpoint
from calotype.inputs.encoder_shape import EncoderShape
from calotype.inputs.repaint import CropPadding, Strength, plan_repaint
from calotype.inputs.segment_planner import AttentionOptions, SegmentPlanner
from calotype.inputs.tokenizer import TextTokenizer
from calotype.segments import Branch, Picture, Position, Prompt, SegmentSpec, Source, Target, Text

TEXT_LAYERS = (9, 18, 27)
"""The encoder's hidden states that make up the text embedding. Deeper layers are not kept."""

_USUAL_SIDE = 1024
_LEAST_REFERENCE_SIDE = 64
_MOST_ASPECT_RATIO = 8
_REFERENCE_SPACING = 10
"""How far apart pictures lie on axis 0, where the target is at 0. Axis 3 is the place in the text."""


class KleinConfig(Struct):
    patch_size: int = 1
    in_channels: int = 128
    out_channels: int | None = None
    num_layers: int = 8
    num_single_layers: int = 48
    attention_head_dim: int = 128
    num_attention_heads: int = 48
    joint_attention_dim: int = 15360
    timestep_guidance_channels: int = 256
    mlp_ratio: float = 3.0
    axes_dims_rope: tuple[int, ...] = (32, 32, 32, 32)
    rope_theta: float = 2000
    eps: float = 1e-6
    guidance_embeds: bool = True

    @property
    def inner(self) -> int:
        return int(self.num_attention_heads * self.attention_head_dim * self.mlp_ratio)


class VaeConfig(Struct):
    block_out_channels: tuple[int, ...] = (128, 256, 512, 512)


class KleinIndex(Struct):
    is_distilled: bool = False


class KleinKVArguments(Struct):
    num_inference_steps: int = 4
    sigmas: list[float] | None = None
    height: int | None = None
    width: int | None = None
    max_sequence_length: Annotated[int, checks.integer(1, 4096)] = 512
    text_encoder_out_layers: Annotated[Any, checks.list_of(checks.integer(0, max(TEXT_LAYERS)), 27)] = TEXT_LAYERS
    attention_kwargs: AttentionOptions = None


class KleinArguments(KleinKVArguments):
    num_inference_steps: int = 50
    guidance_scale: float | None = None
    strength: Strength = None
    padding_mask_crop: CropPadding = None


def stride_of(checkpoint: Checkpoint) -> int:
    """The pixels along a token's side: the VAE halves them between its levels, and a token is 2x2 latents."""
    return 2 ** len(checkpoint.settings(VaeConfig, "vae").block_out_channels)


class ReferencePlanner(SegmentPlanner[Any]):
    """The rows of every FLUX.2 model: text, target and references. With `stores_kv`, the last come first."""

    input_names = frozenset({"image", "latents", "prompt_embeds"})
    support_image_input = True

    def read_checkpoint(self) -> None:
        self._model = self.checkpoint.settings(KleinConfig, "transformer")
        self._encoder = EncoderShape.of(self.checkpoint)
        self.side_multiple = stride_of(self.checkpoint)
        self.heads = self._model.num_attention_heads
        self.text_width = self._model.joint_attention_dim

    def warmup_arguments(self) -> dict[str, Any]:
        return super().warmup_arguments() | {"max_sequence_length": 64}  # room for the chat template

    def describe(self, call: Call, arguments: Any) -> list[Branch]:
        target, references = self._pictures(call, arguments)
        self.check_latents(call, self._model.in_channels, *target.shape)
        texts = [call.request.prompt]
        if self._is_guided(call, arguments):
            texts.append("")
        branches = []
        for branch, content in enumerate(texts):
            prompt = self.given_prompt(call, branch, content) or self._prompt(call, arguments, content or "")
            text = Text(origin=(0, 0, 0, 0), step=(0, 0, 0, 1), length=prompt.length)
            segments: tuple[SegmentSpec, ...] = (text, target, *references)
            if self.stores_kv:
                stored = [replace(picture, stored=True, clean=True, span=1) for picture in references]
                segments = (*stored, text, target)
            branches.append(Branch(prompt, segments))
        return branches

    def _pictures(self, call: Call, arguments: Any) -> tuple[Target, Sequence[Picture | Source]]:
        """The target and its references, of which the first gives the default size."""
        stride = self.side_multiple
        references = [_reference(picture, index, stride) for index, picture in enumerate(call.pictures("image"))]
        rows, columns = references[0].shape if references else (_USUAL_SIDE // stride,) * 2
        arguments.height = arguments.height or rows * stride
        arguments.width = arguments.width or columns * stride
        return Target(origin=(0, 0, 0, 0), shape=(arguments.height // stride, arguments.width // stride)), references

    def _is_guided(self, call: Call, arguments: Any) -> bool:
        return False

    @abstractmethod
    def _prompt(self, call: Call, arguments: Any, text: str) -> Prompt: ...


class KleinKVPlanner(ReferencePlanner):
    family = "calotype.models.flux2_klein.family.Klein"
    arguments: type[Struct] = KleinKVArguments

    def read_checkpoint(self) -> None:
        super().read_checkpoint()
        self._is_distilled = self.checkpoint.settings(KleinIndex).is_distilled
        self._tokenizer = TextTokenizer(self.checkpoint, "tokenizer")

    def _prompt(self, call: Call, arguments: Any, text: str) -> Prompt:
        layers = self._encoder.check_layers(arguments.text_encoder_out_layers, self.text_width)
        chat = self._tokenizer.chat(
            [{"role": "user", "content": text}], add_generation_prompt=True, enable_thinking=False
        )
        ids, kept = self._tokenizer.encode_padded(chat, arguments.max_sequence_length, call.warn)
        return Prompt(length=len(ids), ids=ids, kept=kept, layers=layers)


class KleinPlanner(KleinKVPlanner):
    """Every token sees every other at the current time, so nothing outlives a step. Base models take guidance.

    With `mask_image`, `image` is inpainted and is the first reference, and `image_reference` has any others.
    """

    arguments = KleinArguments
    input_names = KleinKVPlanner.input_names | {"negative_prompt_embeds", "mask_image", "image_reference"}
    stores_kv = False

    def describe(self, call: Call, arguments: KleinArguments) -> list[Branch]:
        if self._is_distilled and not self.stores_kv:
            self.warn_of_distilled_defaults(call, num_inference_steps=4)
        if arguments.guidance_scale is None:
            arguments.guidance_scale = 8.0 if call.has("mask_image") else 4.0
        return super().describe(call, arguments)

    def _pictures(self, call: Call, arguments: Any) -> tuple[Target, Sequence[Picture | Source]]:
        call.refuse_without("mask_image", "image_reference", "strength", "padding_mask_crop")
        call.refuse_without("image", "mask_image")
        image = call.picture_or_tensor("image") if call.has("mask_image") else None
        if image is None:
            return super()._pictures(call, arguments)
        stride = self.side_multiple
        fitted = fit_under_area(image, "image", stride)
        rows, columns = fitted.shape
        self.impose_size(call, arguments, (rows * stride, columns * stride), "inpainting keeps the shape of image")
        repaint = plan_repaint(call, arguments, fitted.shape, strength=0.8, size=fitted.size)
        assert repaint is not None
        repaint = replace(repaint, samples=False, blends_tokens=True)

        references: list[Picture | Source] = [Source(origin=_origin(0), shape=fitted.shape)]
        for index, picture in enumerate(call.pictures("image_reference")):
            reference = fit_under_area(picture, "image_reference", stride)
            references.append(replace(reference, index=index, origin=_origin(len(references))))
        return Target(origin=(0, 0, 0, 0), shape=fitted.shape, repaint=repaint), references

    def _is_guided(self, call: Call, arguments: Any) -> bool:
        wanted = arguments.guidance_scale > 1
        if wanted and not self._is_distilled:
            return True
        if (wanted and call.has("guidance_scale")) or call.has("negative_prompt_embeds"):
            call.warn("guidance is off: it needs guidance_scale above 1 and a checkpoint that is not distilled")
        return False


class NamedKVArguments(KleinArguments):
    num_inference_steps: int = 4


class NamedKVPlanner(KleinPlanner):
    """For KV weights whose index names the plain pipeline. It still takes the plain pipeline's arguments."""

    arguments = NamedKVArguments
    stores_kv = True

    def read_checkpoint(self) -> None:
        super().read_checkpoint()
        self._is_distilled = True

    def describe(self, call: Call, arguments: KleinArguments) -> list[Branch]:
        call.refuse(["mask_image"], "needs the plain klein, and this is klein KV")
        return super().describe(call, arguments)


def fit_under_area(picture: InputPicture, argument: str, stride: int) -> Picture:
    """A large picture shrinks to the usual area. What does not fill whole tokens is cropped."""
    scale = min(1.0, math.sqrt(_USUAL_SIDE**2 / (picture.height * picture.width)))
    size = (int(picture.height * scale), int(picture.width * scale))
    if min(size) < stride:
        raise InvalidRequestError(f"{argument} is {picture.width}x{picture.height}, which is too small or too narrow")
    shape = (size[0] // stride, size[1] // stride)
    return Picture(argument=argument, key=picture.key, size=size, mode=None, fit="crop", shape=shape)


def _reference(picture: InputPicture, index: int, stride: int) -> Picture:
    shorter, longer = sorted([picture.height, picture.width])
    if shorter < _LEAST_REFERENCE_SIDE or longer > _MOST_ASPECT_RATIO * shorter:
        raise InvalidRequestError(
            f"image is {picture.width}x{picture.height}, and the model reads sides of at least "
            f"{_LEAST_REFERENCE_SIDE} pixels at an aspect ratio up to {_MOST_ASPECT_RATIO}"
        )
    return replace(fit_under_area(picture, "image", stride), index=index, origin=_origin(index))


def _origin(reference: int) -> Position:
    return (reference + 1) * _REFERENCE_SPACING, 0, 0, 0
