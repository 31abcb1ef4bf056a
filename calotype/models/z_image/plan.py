"""Plans Z-Image requests. Text and picture are each filled up with learned tokens, which are attended to."""

from typing import Annotated, Any, ClassVar

from msgspec import Struct

from calotype.errors import InvalidRequestError
from calotype.inputs import arguments as checks
from calotype.inputs.call import Call
from calotype.inputs.hub import folder_name
from calotype.inputs.repaint import RepaintArguments, ignore_masked_latents, plan_repaint
from calotype.inputs.segment_planner import AttentionOptions
from calotype.inputs.stock_planner import EULER, StockPlanner
from calotype.inputs.tokenizer import TextTokenizer
from calotype.segments import Branch, Padding, Prompt, Target, Text, argument_prefix

STRIDE = 16
LATENT_CHANNELS = 16

_USUAL_SIDE = 1024
_LENGTH_MULTIPLE = 32


class ZImageConfig(Struct):
    dim: int = 3840
    n_layers: int = 30
    n_refiner_layers: int = 2
    n_heads: int = 30
    norm_eps: float = 1e-5
    cap_feat_dim: int = 2560
    rope_theta: float = 256.0
    t_scale: float = 1000.0
    axes_dims: tuple[int, ...] = (32, 48, 48)


def _switch_or_factor(name: str, value: Any) -> float:
    return value if isinstance(value, bool) else checks.number(0)(name, value)


class ZImageArguments(RepaintArguments):
    num_inference_steps: int = 50
    height: int | None = None
    width: int | None = None
    negative_prompt: str | None = None
    guidance_scale: float = 5.0
    cfg_normalization: Annotated[float, _switch_or_factor] = False
    cfg_truncation: float = 1.0
    max_sequence_length: Annotated[int, checks.integer(1, 2**31)] = 512
    joint_attention_kwargs: AttentionOptions = None


class ZImagePlanner(StockPlanner[ZImageArguments]):
    """`image` selects image-to-image, and `mask_image` beside it inpainting."""

    family = "calotype.models.z_image.family.ZImage"
    arguments = ZImageArguments
    input_names = StockPlanner.input_names | {"image", "mask_image", "masked_image_latents"}
    stores_kv = False
    components: ClassVar = {
        "scheduler": EULER,
        "text_encoder": ["Qwen3Model", "Qwen3ForCausalLM"],
        "transformer": ["ZImageTransformer2DModel"],
        "vae": ["AutoencoderKL"],
    }
    usual_settings: ClassVar = {
        "all_patch_size": [2],
        "all_f_patch_size": [1],
        "qk_norm": True,
        "siglip_feat_dim": None,
    }
    usual_latents = (LATENT_CHANNELS, 8)

    def read_checkpoint(self) -> None:
        model = self.checkpoint.settings(ZImageConfig, "transformer")
        self._tokenizer = TextTokenizer(self.checkpoint, "tokenizer")
        self._is_turbo = "turbo" in folder_name(self.checkpoint.path).lower()  # nothing in its files says so
        self.heads = model.n_heads
        self.text_width = model.cap_feat_dim

    def describe(self, call: Call, arguments: ZImageArguments) -> list[Branch]:
        ignore_masked_latents(call)
        if self._is_turbo:
            self.warn_of_distilled_defaults(call, num_inference_steps=8, guidance_scale=0)
        height, width = _default_size(call)
        arguments.height = arguments.height or height
        arguments.width = arguments.width or width
        if not 0 < arguments.height * arguments.width <= self.config.max_pixels:
            raise InvalidRequestError(
                f"the size of image would make the result {arguments.width}x{arguments.height}, and max_pixels is "
                f"{self.config.max_pixels}; pass height and width"
            )
        shape = (arguments.height // STRIDE, arguments.width // STRIDE)
        self.check_latents(call, LATENT_CHANNELS, 2 * shape[0], 2 * shape[1])
        repaint = plan_repaint(call, arguments, shape, strength=1.0 if call.has("mask_image") else 0.6)

        branches = []
        for branch, text in enumerate(self.texts(call, arguments.negative_prompt, arguments.guidance_scale, off_at=0)):
            prompt = self.given_prompt(call, branch, text) or self._tokenise(call, arguments, text)
            filled = Text(origin=(1, 0, 0), step=(1, 0, 0), length=prompt.length + -prompt.length % _LENGTH_MULTIPLE)
            target = Target(origin=(filled.length + 1, 0, 0), shape=shape, repaint=repaint)
            padding = Padding(shape=(1, -target.length % _LENGTH_MULTIPLE), spacing=(0, 0, 0))
            branches.append(Branch(prompt, (filled, target, padding) if padding.length else (filled, target)))
        return branches

    def given_prompt(self, call: Call, branch: int, text: str | None) -> Prompt | None:
        """The pipeline takes a list with one embedding for each prompt, and prefers that to a text."""
        name = f"{argument_prefix(branch)}prompt"
        given = call.request.inputs.get(f"{name}_embeds")
        if given is None:
            return super().given_prompt(call, branch, text)
        shape = (len(given), *given[0].shape) if isinstance(given, list) else given.shape
        if len(shape) != 3 or shape[0] != 1 or not shape[1] or shape[2] != self.text_width:
            raise InvalidRequestError(f"{name}_embeds must hold one tensor of shape (any, {self.text_width})")
        if text:
            call.warn(f"{name} has no effect beside {name}_embeds")
        return Prompt(length=shape[1], given=True)

    def _tokenise(self, call: Call, arguments: ZImageArguments, text: str | None) -> Prompt:
        messages = [{"role": "user", "content": text}]
        chat = self._tokenizer.chat(messages, add_generation_prompt=True, enable_thinking=True)
        ids = self._tokenizer.encode_cut(chat, arguments.max_sequence_length, call.warn)
        return Prompt(length=len(ids), ids=tuple(ids))


def _default_size(call: Call) -> tuple[int, int]:
    image = call.picture_or_tensor("image")
    if image is None:
        return _USUAL_SIDE, _USUAL_SIDE
    scale = 8 if image.channels == LATENT_CHANNELS else 1
    return scale * image.height // STRIDE * STRIDE, scale * image.width // STRIDE * STRIDE
