"""Plans Qwen-Image 1 requests. Every token sees every other, so no K/V outlives a step."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace

from calotype.errors import InvalidRequestError
from calotype.inputs import arguments as checks
from calotype.inputs import qwen_vl
from calotype.inputs.call import Call, InputPicture
from calotype.inputs.qwen_vl import END_OF_TURN, PICTURE_TOKEN, Vision, centred, size_at_area
from calotype.inputs.repaint import RepaintArguments, ignore_masked_latents, plan_repaint
from calotype.inputs.segment_planner import AttentionOptions, unmasked_runs
from calotype.inputs.stock_planner import EULER, StockPlanner
from calotype.inputs.tokenizer import TextTokenizer
from calotype.segments import Branch, Picture, Prompt, Repaint, Source, Target, Text, argument_prefix

STRIDE = 16
LATENT_CHANNELS = 16

_USUAL_SIDE = 1024
_USUAL_PROMPT_TOKENS = 512
# The edit models were trained with these very words.
_EDITING = (
    "<|im_start|>system\nDescribe the key features of the input image (color, shape, size, texture, objects, "
    "background), then explain how the user's text instruction should alter or modify the image. Generate a new image "
    "that meets the user's requirements while maintaining consistency with the original input where appropriate."
    "<|im_end|>\n<|im_start|>user\n"
)
_EDITING_TOKENS = 64


class Qwen1Config(Struct):
    num_layers: int = 60
    attention_head_dim: int = 128
    num_attention_heads: int = 24
    joint_attention_dim: int = 3584
    axes_dims_rope: tuple[int, ...] = (16, 56, 56)
    zero_cond_t: bool = False


class Qwen1Arguments(RepaintArguments):
    num_inference_steps: int = 50
    height: int | None = None
    width: int | None = None
    negative_prompt: str | None = None
    true_cfg_scale: float = 4.0
    guidance_scale: float | None = None
    max_sequence_length: Annotated[int, checks.integer(1, 1024)] = _USUAL_PROMPT_TOKENS
    attention_kwargs: AttentionOptions = None


class QwenImage1Planner(StockPlanner[Qwen1Arguments]):
    """`image` selects image-to-image, and `mask_image` beside it inpainting."""

    family = "calotype.models.qwen_image_1.family.QwenImage1"
    arguments = Qwen1Arguments
    input_names = StockPlanner.input_names | {"prompt_embeds_mask", "negative_prompt_embeds_mask"}
    input_names |= {"image", "mask_image", "masked_image_latents"}
    stores_kv = False
    components: ClassVar = {
        "scheduler": EULER,
        "text_encoder": ["Qwen2_5_VLForConditionalGeneration"],
        "transformer": ["QwenImageTransformer2DModel"],
        "vae": ["AutoencoderKLQwenImage"],
    }
    usual_settings: ClassVar = {"in_channels": 64, "patch_size": 2, "use_layer3d_rope": False}
    usual_latents = (LATENT_CHANNELS, 8)
    _tokenizer_component = "tokenizer"

    def read_checkpoint(self) -> None:
        self._model = self.checkpoint.settings(Qwen1Config, "transformer")
        self._tokenizer = TextTokenizer(self.checkpoint, self._tokenizer_component)
        self.heads = self._model.num_attention_heads
        self.text_width = self._model.joint_attention_dim

    def describe(self, call: Call, arguments: Qwen1Arguments) -> list[Branch]:
        shape = _settle_size(arguments, (_USUAL_SIDE, _USUAL_SIDE))
        return self._branches(call, arguments, shape, plan_repaint(call, arguments, shape, strength=0.6))

    def _branches(
        self,
        call: Call,
        arguments: Qwen1Arguments,
        shape: tuple[int, ...],
        repaint: Repaint | None,
        references: Sequence[Picture | Source] = (),
        shown: tuple[Picture, ...] = (),
    ) -> list[Branch]:
        ignore_masked_latents(call)
        if call.has("guidance_scale"):
            call.warn("guidance_scale has no effect on this model; true_cfg_scale sets its guidance")
        target = Target(origin=centred(0, shape), shape=shape, repaint=repaint)
        self.check_latents(call, target.length, 4 * LATENT_CHANNELS)
        pictures: list[Target | Picture | Source] = [target]
        for frame, reference in enumerate(references, 1):
            pictures.append(replace(reference, origin=centred(frame, reference.shape), clean=self._model.zero_cond_t))
        first_position = max(max(picture.shape[1:]) for picture in pictures) // 2

        texts = [call.request.prompt]
        if self.uses_true_cfg(call, arguments.true_cfg_scale, arguments.negative_prompt):
            texts.append(arguments.negative_prompt)
        else:
            arguments.true_cfg_scale = 1.0  # as it runs, so that the result's settings give no warning
        branches = []
        for branch, text in enumerate(texts):
            name = f"{argument_prefix(branch)}prompt"
            given = self.given_prompt(call, branch, text)
            mask = self.given_mask(call, f"{name}_embeds_mask", given)
            prompt = given or self._tokenise(call, arguments, name, text or "", shown)
            runs = [range(prompt.length)]
            if given is not None:  # masked tokens are dropped, but still take a position
                runs = unmasked_runs(mask if references else mask[: arguments.max_sequence_length])
            if not runs:
                raise InvalidRequestError(f"{name}_embeds_mask leaves no token")
            branches.append(Branch(prompt, (*_texts(runs, first_position), *pictures), shown=shown))
        return branches

    def _tokenise(
        self, call: Call, arguments: Qwen1Arguments, name: str, text: str, shown: tuple[Picture, ...]
    ) -> Prompt:
        dropped = qwen_vl.DESCRIBING_TOKENS
        chat = f"{qwen_vl.DESCRIBING}{text}{END_OF_TURN}"
        ids = self._tokenizer.encode_cut(chat, arguments.max_sequence_length, call.warn, beyond=dropped)
        return Prompt(length=len(ids) - dropped, ids=tuple(ids), kept=(dropped, len(ids)))


class EditPlanner(QwenImage1Planner):
    """`image` is a reference, which the encoder sees too. With `mask_image` it is also what is inpainted."""

    required_pictures = ("image",)
    support_image_input = True
    _tokenizer_component = "processor"
    _picture_label = ""

    def read_checkpoint(self) -> None:
        super().read_checkpoint()
        self._vision = Vision.of(self.checkpoint, "processor")

    def warmup_arguments(self) -> dict[str, Any]:
        return {"height": 64, "width": 64}

    def describe(self, call: Call, arguments: Qwen1Arguments) -> list[Branch]:
        call.refuse_without("mask_image", "strength", "padding_mask_crop")
        pictures = _pictures(call)
        if len(pictures) > 1:
            raise InvalidRequestError("image must be one picture; Edit 2509 and later take several")
        reference = _resized(pictures[0], 0, _USUAL_SIDE)
        assert reference.size is not None
        if not call.has("mask_image"):
            shape = _settle_size(arguments, reference.size)
            return self._branches(call, arguments, shape, None, [reference], (reference,))
        self.impose_size(call, arguments, reference.size, "inpainting keeps the shape of image")
        repaint = plan_repaint(call, arguments, reference.shape, strength=0.6, size=reference.size)
        return self._branches(call, arguments, reference.shape, repaint, [Source(shape=reference.shape)], (reference,))

    def _tokenise(
        self, call: Call, arguments: Qwen1Arguments, name: str, text: str, shown: tuple[Picture, ...]
    ) -> Prompt:
        qwen_vl.refuse_picture_tokens(name, text)
        slots = ""
        for number, picture in enumerate(shown, 1):
            assert picture.size is not None
            tokens = PICTURE_TOKEN * self._vision.tokens(*picture.size)
            slots += f"{self._picture_label.format(number)}<|vision_start|>{tokens}<|vision_end|>"
        ids = tuple(self._tokenizer.encode(f"{_EDITING}{slots}{text}{END_OF_TURN}"))
        is_chosen = arguments.max_sequence_length != _USUAL_PROMPT_TOKENS  # a result's settings give the default too
        if is_chosen and len(ids) - _EDITING_TOKENS > arguments.max_sequence_length:
            call.warn("max_sequence_length has no effect: the edit models read the whole prompt")
        return Prompt(length=len(ids) - _EDITING_TOKENS, ids=ids, kept=(_EDITING_TOKENS, len(ids)), sees_pictures=True)


class EditPlusPlanner(EditPlanner):
    """Several references, which the encoder sees at a smaller size. The last gives the default size."""

    _picture_label = "Picture {}: "

    def describe(self, call: Call, arguments: Qwen1Arguments) -> list[Branch]:
        call.refuse(["mask_image", "strength", "padding_mask_crop"], "does not apply to Edit 2509 and later")
        pictures = _pictures(call)
        references = [_resized(picture, index, _USUAL_SIDE) for index, picture in enumerate(pictures)]
        shown = tuple(_resized(picture, index, 384) for index, picture in enumerate(pictures))
        shape = _settle_size(arguments, size_at_area(pictures[-1], _USUAL_SIDE**2))
        return self._branches(call, arguments, shape, None, references, shown)


def _settle_size(arguments: Qwen1Arguments, default: tuple[int, int]) -> tuple[int, int, int]:
    """Returns the target's shape."""
    arguments.height = arguments.height or default[0]
    arguments.width = arguments.width or default[1]
    return 1, arguments.height // STRIDE, arguments.width // STRIDE


def _pictures(call: Call) -> list[InputPicture]:
    if pictures := call.pictures("image"):
        return pictures
    raise InvalidRequestError("this checkpoint edits pictures, so it needs image")


def _resized(picture: InputPicture, index: int, side: int) -> Picture:
    size = size_at_area(picture, side**2)
    if max(size) > qwen_vl.MOST_ASPECT_RATIO * min(size):
        raise InvalidRequestError(f"image is {picture.width}x{picture.height}, which is too narrow for this model")
    return Picture(index=index, key=picture.key, size=size, shape=(1, size[0] // STRIDE, size[1] // STRIDE))


def _texts(runs: list[range], first_position: int) -> list[Text]:
    """Text counts on all three axes."""
    texts = []
    start = 0
    for unmasked in runs:
        texts.append(
            Text(origin=(first_position + unmasked.start,) * 3, step=(1, 1, 1), start=start, length=len(unmasked))
        )
        start += len(unmasked)
    return texts
