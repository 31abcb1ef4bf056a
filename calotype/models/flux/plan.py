"""Plans FLUX.1 requests. Every token sees every other at the current time, so no K/V outlives a step."""

from typing import Annotated, Any, ClassVar, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from calotype.errors import InvalidRequestError
from calotype.inputs import arguments as checks
from calotype.inputs.call import Call
from calotype.inputs.repaint import RepaintArguments, ignore_masked_latents, plan_repaint
from calotype.inputs.segment_planner import AttentionOptions
from calotype.inputs.stock_planner import EULER, StockPlanner
from calotype.segments import Branch, Picture, Prompt, SegmentSpec, Target, Text, argument_prefix

STRIDE = 16
LATENT_CHANNELS = 16

_USUAL_SIDE = 1024
_PROMPT_INPUTS = frozenset({"prompt_embeds", "pooled_prompt_embeds"})
_NEGATIVE_INPUTS = frozenset({"negative_prompt_embeds", "negative_pooled_prompt_embeds"})
_IP_ADAPTER_INPUTS = frozenset(
    {"ip_adapter_image", "ip_adapter_image_embeds", "negative_ip_adapter_image", "negative_ip_adapter_image_embeds"}
)
# The sides of Kontext's training pictures. The first goes with the last, the second with the last but one, and so on.
_KONTEXT_SIDES = (672, 688, 720, 752, 800, 832, 880, 944, 1024, 1104, 1184, 1248, 1328, 1392, 1456, 1504, 1568)


class FluxConfig(Struct):
    in_channels: int = 64
    out_channels: int | None = None
    num_layers: int = 19
    num_single_layers: int = 38
    attention_head_dim: int = 128
    num_attention_heads: int = 24
    joint_attention_dim: int = 4096
    pooled_projection_dim: int = 768
    guidance_embeds: bool = False
    axes_dims_rope: tuple[int, ...] = (16, 56, 56)


class FillArguments(RepaintArguments):
    num_inference_steps: int = 50
    height: int = _USUAL_SIDE
    width: int = _USUAL_SIDE
    guidance_scale: float | None = None
    prompt_2: str | None = None
    max_sequence_length: Annotated[int, checks.integer(1, 512)] = 512
    joint_attention_kwargs: AttentionOptions = None


class FluxArguments(FillArguments):
    num_inference_steps: int = 28
    negative_prompt: str | None = None
    negative_prompt_2: str | None = None
    true_cfg_scale: float = 1.0


class KontextArguments(FluxArguments):
    max_area: Annotated[int, checks.integer(STRIDE**2, 2**40)] = _USUAL_SIDE**2
    _auto_resize: bool = True


A = TypeVar("A", bound=FillArguments)


class _Flux1Planner(StockPlanner[A]):
    """What the three pipelines have in common: their text."""

    family = "calotype.models.flux.family.Flux"
    stores_kv = False
    components: ClassVar = {
        "scheduler": EULER,
        "text_encoder": ["CLIPTextModel"],
        "text_encoder_2": ["T5EncoderModel"],
        "transformer": ["FluxTransformer2DModel"],
        "vae": ["AutoencoderKL"],
    }
    usual_latents = (LATENT_CHANNELS, 8)

    def read_checkpoint(self) -> None:
        self._model = self.checkpoint.settings(FluxConfig, "transformer")
        self.heads = self._model.num_attention_heads
        self.text_width = self._model.joint_attention_dim
        if len(self.checkpoint.left_out) == 1:
            raise InvalidRequestError("a prompt needs text_encoder and text_encoder_2, so leave out both or neither")

    def _branches(self, call: Call, arguments: A, pictures: list[SegmentSpec], guidance: float) -> list[Branch]:
        """`pictures` are the target and any reference. `guidance` is the default of the scale that is embedded."""
        call.refuse(_IP_ADAPTER_INPUTS, "needs an IP-Adapter, and none is loaded")
        if arguments.guidance_scale and call.has("guidance_scale") and not self._model.guidance_embeds:
            call.warn("guidance_scale has no effect: this checkpoint embeds no guidance")
        if not self._model.guidance_embeds:
            self.warn_of_distilled_defaults(call, num_inference_steps=4)
        if arguments.guidance_scale is None:
            arguments.guidance_scale = guidance

        texts = [(call.request.prompt, arguments.prompt_2)]
        if isinstance(arguments, FluxArguments):
            if self.uses_true_cfg(call, arguments.true_cfg_scale, arguments.negative_prompt):
                texts.append((arguments.negative_prompt, arguments.negative_prompt_2))
            elif call.has("negative_prompt_2"):
                call.warn("guidance is off, so negative_prompt_2 has no effect")
        branches = []
        for branch, (for_clip, for_t5) in enumerate(texts):
            prompt = pooled = self._given_embeddings(call, branch, for_clip)
            if prompt is None:
                prompt = Prompt(length=arguments.max_sequence_length, text=for_t5 or for_clip or "")
                pooled = Prompt(length=1, text=for_clip or "")
            branches.append(Branch(prompt, (Text(length=prompt.length), *pictures), pooled=pooled))
        return branches

    def embedding_shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "prompt_embeds": super().embedding_shapes()["prompt_embeds"],
            "pooled_prompt_embeds": (1, self._model.pooled_projection_dim),
        }

    def _given_embeddings(self, call: Call, branch: int, text: str | None) -> Prompt | None:
        """T5's embedding and CLIP's pooled one come together or not at all."""
        prefix = argument_prefix(branch)
        given = self.given_prompt(call, branch, text)
        if given is None:
            if call.has(f"{prefix}pooled_prompt_embeds"):
                call.warn(f"{prefix}pooled_prompt_embeds has no effect without {prefix}prompt_embeds")
            return None
        if call.has(f"{prefix}prompt_2"):
            raise InvalidRequestError(f"give either {prefix}prompt_2 or {prefix}prompt_embeds, not both")
        call.refuse_without(f"{prefix}pooled_prompt_embeds", f"{prefix}prompt_embeds")
        call.tensor(f"{prefix}pooled_prompt_embeds", 1, self._model.pooled_projection_dim)
        return given

    def _target(self, call: Call, arguments: A, *, masks_latents: bool) -> Target:
        """Pipelines that mask the latents take them unpacked, and the others as tokens."""
        target = Target(shape=(arguments.height // STRIDE, arguments.width // STRIDE))
        if masks_latents:
            self.check_latents(call, LATENT_CHANNELS, arguments.height // 8, arguments.width // 8)
        else:
            self.check_latents(call, target.length, 4 * LATENT_CHANNELS)
        return target


class FluxPlanner(_Flux1Planner[FluxArguments]):
    """`image` selects image-to-image, and `mask_image` beside it inpainting."""

    arguments = FluxArguments
    input_names = _PROMPT_INPUTS | _NEGATIVE_INPUTS | _IP_ADAPTER_INPUTS
    input_names |= {"latents", "image", "mask_image", "masked_image_latents"}

    def describe(self, call: Call, arguments: FluxArguments) -> list[Branch]:
        ignore_masked_latents(call)
        target = self._target(call, arguments, masks_latents=call.has("mask_image"))
        target = replace(target, repaint=plan_repaint(call, arguments, target.shape, strength=0.6))
        return self._branches(call, arguments, [target], guidance=7.0 if target.repaint else 3.5)


class FillPlanner(_Flux1Planner[FillArguments]):
    """The model sees the mask and the masked picture beside the latents, so nothing is blended."""

    family = "calotype.models.flux.family.FluxFill"
    arguments = FillArguments
    input_names = _PROMPT_INPUTS | {"latents", "image", "mask_image", "masked_image_latents"}
    required_pictures = ("image", "mask_image")
    support_image_input = True

    def describe(self, call: Call, arguments: FillArguments) -> list[Branch]:
        call.refuse(["masked_image_latents", "padding_mask_crop"], "does not apply to FLUX.1 Fill")
        if not call.has("mask_image"):
            raise InvalidRequestError("FLUX.1 Fill needs image and mask_image")
        target = self._target(call, arguments, masks_latents=False)
        repaint = plan_repaint(call, arguments, target.shape, strength=1.0)
        assert repaint is not None
        target = replace(target, repaint=replace(repaint, keeps_unmasked=False))
        return self._branches(call, arguments, [target], guidance=30.0)


class KontextPlanner(_Flux1Planner[KontextArguments]):
    """`image` is a reference. With `mask_image` it is inpainted too, and `image_reference` may take its other role."""

    arguments = KontextArguments
    input_names = _PROMPT_INPUTS | _NEGATIVE_INPUTS | _IP_ADAPTER_INPUTS
    input_names |= {"latents", "image", "mask_image", "image_reference"}
    support_image_input = True

    def warmup_arguments(self) -> dict[str, Any]:
        return super().warmup_arguments() | {"max_area": 64 * 64, "_auto_resize": False}

    def describe(self, call: Call, arguments: KontextArguments) -> list[Branch]:
        call.refuse_without("mask_image", "image_reference", "strength", "padding_mask_crop")
        call.refuse_without("image", "mask_image")
        image = _reference(call, arguments, "image")
        inpaints = image is not None and call.has("mask_image")
        if image is not None and inpaints:
            rows, columns = image.shape
        else:
            ratio = arguments.width / arguments.height
            rows = round((arguments.max_area / ratio) ** 0.5) // STRIDE
            columns = round((arguments.max_area * ratio) ** 0.5) // STRIDE
        asked = (arguments.height, arguments.width)
        arguments.height = checks.size(STRIDE)("the height at this max_area", rows * STRIDE)
        arguments.width = checks.size(STRIDE)("the width at this max_area", columns * STRIDE)
        arguments.max_area = arguments.height * arguments.width  # so that the result's settings give this size again
        if asked != (arguments.height, arguments.width) and (call.has("height") or call.has("width")):
            call.warn(f"Kontext makes this picture {arguments.width}x{arguments.height}; see max_area")

        target = self._target(call, arguments, masks_latents=inpaints)
        if image is not None and inpaints:
            repaint = plan_repaint(call, arguments, target.shape, strength=1.0, pastes=False)
            assert repaint is not None
            target = replace(target, repaint=replace(repaint, picture=image, samples=False))
        reference = _reference(call, arguments, "image_reference") or image
        return self._branches(call, arguments, [target, reference] if reference else [target], guidance=3.5)


def _reference(call: Call, arguments: KontextArguments, name: str) -> Picture | None:
    """A picture at the training size whose aspect ratio is nearest to its own, or latents as they are."""
    picture = call.picture_or_tensor(name)
    if picture is None:
        return None
    if picture.channels == LATENT_CHANNELS:
        return Picture(argument=name, origin=(1, 0, 0), shape=(picture.height // 2, picture.width // 2))
    height = picture.height // STRIDE * STRIDE
    width = picture.width // STRIDE * STRIDE
    if not height or not width:
        raise InvalidRequestError(f"{name} is {picture.width}x{picture.height}; its sides must be at least {STRIDE}")
    if arguments._auto_resize:
        ratio = width / height
        sizes = zip(_KONTEXT_SIDES, reversed(_KONTEXT_SIDES), strict=True)
        width, height = min(sizes, key=lambda size: abs(size[0] / size[1] - ratio))
    key = picture.key if arguments.padding_mask_crop is None else b""  # a crop depends on the mask too
    shape = (height // STRIDE, width // STRIDE)
    return Picture(argument=name, key=key, size=(height, width), origin=(1, 0, 0), shape=shape)
