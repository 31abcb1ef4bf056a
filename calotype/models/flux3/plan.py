"""Plans FLUX 3 requests. Pictures lie at half steps on axes 1 and 2, and axis 3 tells them and the text apart."""

import math
from typing import Annotated, Any

from msgspec import Struct
from msgspec.structs import replace

from calotype.errors import InvalidRequestError
from calotype.inputs import arguments as checks
from calotype.inputs.call import Call, InputPicture
from calotype.inputs.encoder_shape import EncoderShape
from calotype.inputs.segment_planner import AttentionOptions, SegmentPlanner
from calotype.inputs.tokenizer import TextTokenizer
from calotype.models.flux2_klein.plan import fit_under_area
from calotype.segments import Branch, Picture, Prompt, Target, Text

STRIDE = 16
REFERENCE = "reference"
TEXT_LAYERS = (4, 8, 12, 16, 20, 24, 28, 32)

_USUAL_SIDE = 1024
_TEXT_MULTIPLE = 80
_SPACING = (1, 0.5, 0.5)
# The limits of a lone reference, once it has been filled up to whole tokens.
_LEAST_SIDE = 64
_MOST_SIDE = 4096
_MOST_AREA = 2048**2


class Flux3Config(Struct):
    in_channels: int = 128
    cond_in_channels: int = 128
    num_layers: int = 5
    num_single_layers: int = 28
    attention_head_dim: int = 128
    num_attention_heads: int = 24
    joint_attention_dim: int = 20480
    timestep_channels: int = 256
    mlp_ratio: float = 3.0
    axes_dims_rope: tuple[int, ...] = (32, 32, 32, 32)
    rope_theta: float = 10_000
    eps: float = 1e-6
    flow_map: bool = False


class DistilledArguments(Struct):
    num_inference_steps: int = 16
    sigmas: list[float] | None = None
    timesteps: list[float] | None = None
    height: Annotated[int | None, checks.size(1)] = None
    width: Annotated[int | None, checks.size(1)] = None
    max_sequence_length: Annotated[int, checks.integer(1, 8192)] = 8192
    text_encoder_out_layers: Annotated[Any, checks.list_of(checks.integer(0, max(TEXT_LAYERS)), 33)] = TEXT_LAYERS
    attention_kwargs: AttentionOptions = None


class Flux3Arguments(DistilledArguments):
    num_inference_steps: int = 50
    guidance_scale: float = 3.5
    negative_prompt: str | None = None


class DistilledPlanner(SegmentPlanner[Any]):
    family = "calotype.models.flux3.family.Flux3"
    arguments = DistilledArguments
    input_names = frozenset({"image", "latents", "prompt_embeds"})
    support_image_input = True
    stores_kv = False

    def read_checkpoint(self) -> None:
        self._model = self.checkpoint.settings(Flux3Config, "transformer")
        self._encoder = EncoderShape.of(self.checkpoint)
        self._tokenizer = TextTokenizer(self.checkpoint, "tokenizer")
        self.heads = self._model.num_attention_heads
        self.text_width = self._model.joint_attention_dim

    def describe(self, call: Call, arguments: DistilledArguments) -> list[Branch]:
        if arguments.sigmas and arguments.timesteps:
            raise InvalidRequestError("give sigmas or timesteps, not both")
        references = _references(call.pictures("image"))
        target = _target(arguments, references)
        self.check_latents(call, self._model.in_channels, *target.shape)

        branches = []
        for branch, content in enumerate(self._texts(call, arguments)):
            prompt = self.given_prompt(call, branch, content) or self._tokenise(call, arguments, content)
            text = Text(origin=(0, 0, 0, 0), step=(0, 0, 0, 1), length=prompt.length, clean=True)
            branches.append(Branch(prompt, (text, target, *references)))
        return branches

    def _texts(self, call: Call, arguments: Any) -> list[str | None]:
        return [call.request.prompt]

    def _tokenise(self, call: Call, arguments: DistilledArguments, text: str | None) -> Prompt:
        layers = self._encoder.check_layers(arguments.text_encoder_out_layers, self.text_width)
        chat = self._tokenizer.chat([{"role": "user", "content": text}], add_generation_prompt=True)
        ids = self._tokenizer.encode_cut(chat, arguments.max_sequence_length, call.warn)
        length = min(len(ids) + -len(ids) % _TEXT_MULTIPLE, arguments.max_sequence_length)
        padding = [self._tokenizer.pad_id] * (length - len(ids))
        return Prompt(length=length, ids=(*ids, *padding), kept=(0, len(ids)), layers=layers)


class Flux3Planner(DistilledPlanner):
    arguments = Flux3Arguments
    input_names = DistilledPlanner.input_names | {"negative_prompt_embeds"}

    def _texts(self, call: Call, arguments: Flux3Arguments) -> list[str | None]:
        return self.texts(call, arguments.negative_prompt, arguments.guidance_scale, off_at=1)


def _references(pictures: list[InputPicture]) -> list[Picture]:
    """A lone one keeps all its pixels, and may be four times as large."""
    references = []
    for index, picture in enumerate(pictures):
        fitted = _filled_up(picture) if len(pictures) == 1 else fit_under_area(picture, "image", STRIDE)
        origin = (0, 0, 0, -1 - index)
        references.append(
            replace(fitted, index=index, mode="RGB", stream=REFERENCE, clean=True, origin=origin, spacing=_SPACING)
        )
    return references


def _filled_up(picture: InputPicture) -> Picture:
    sides = (picture.height, picture.width)
    scale = min(1.0, math.sqrt(_MOST_AREA / math.prod(sides)), _MOST_SIDE / max(sides))
    while True:
        height, width = (max(1, round(side * scale)) for side in sides)
        shape = tuple(math.ceil(max(side, _LEAST_SIDE) / STRIDE) for side in (height, width))
        if math.prod(shape) * STRIDE**2 <= _MOST_AREA:
            return Picture(key=picture.key, size=(height, width), fit="mirror", shape=shape)
        scale *= 0.995


def _target(arguments: DistilledArguments, references: list[Picture]) -> Target:
    """Only a lone reference's own size need not be a multiple of the stride."""
    rows, columns = references[0].shape if references else (_USUAL_SIDE // STRIDE,) * 2
    target = Target(origin=(0, 0, 0, 0), spacing=_SPACING, shape=(rows, columns))
    own_size = references[0].size if len(references) == 1 else None
    if own_size and (arguments.height, arguments.width) in ((None, None), own_size):
        arguments.height, arguments.width = own_size
        return replace(target, crop=_without_mirror(references[0]))
    arguments.height = checks.size(STRIDE)("height", arguments.height or rows * STRIDE)
    arguments.width = checks.size(STRIDE)("width", arguments.width or columns * STRIDE)
    return replace(target, shape=(arguments.height // STRIDE, arguments.width // STRIDE))


def _without_mirror(reference: Picture) -> tuple[int, int, int, int]:
    assert reference.size is not None
    height, width = reference.size
    top = (reference.shape[0] * STRIDE - height) // 2
    left = (reference.shape[1] * STRIDE - width) // 2
    return left, top, left + width, top + height
