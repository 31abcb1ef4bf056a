"""Plans Krea 2 requests. The pipeline pads the text and masks the padding everywhere, so here there is none."""

from typing import Annotated, ClassVar

from msgspec import Struct

from calotype.errors import InvalidRequestError
from calotype.inputs import arguments as checks
from calotype.inputs.call import Call
from calotype.inputs.qwen_vl import DESCRIBING, DESCRIBING_TOKENS, END_OF_TURN
from calotype.inputs.segment_planner import AttentionOptions
from calotype.inputs.stock_planner import EULER, StockPlanner
from calotype.inputs.tokenizer import TextTokenizer
from calotype.segments import Branch, Prompt, Target, Text, argument_prefix

STRIDE = 16
LATENT_CHANNELS = 16

_END_OF_TURN_TOKENS = 5


class KreaConfig(Struct):
    num_layers: int = 28
    attention_head_dim: int = 128
    num_attention_heads: int = 48
    num_key_value_heads: int = 12
    intermediate_size: int = 16384
    timestep_embed_dim: int = 256
    text_hidden_dim: int = 2560
    num_text_layers: int = 12
    text_num_attention_heads: int = 20
    text_num_key_value_heads: int = 20
    text_intermediate_size: int = 6912
    num_layerwise_text_blocks: int = 2
    num_refiner_text_blocks: int = 2
    axes_dims_rope: tuple[int, ...] = (32, 48, 48)
    rope_theta: float = 1000.0
    norm_eps: float = 1e-5


class KreaIndex(Struct):
    text_encoder_select_layers: tuple[int, ...] | None = None
    is_distilled: bool = False

    @property
    def layers(self) -> tuple[int, ...]:
        return self.text_encoder_select_layers or tuple(range(2, 36, 3))


class KreaArguments(Struct):
    num_inference_steps: int = 28
    sigmas: list[float] | None = None
    height: int = 1024
    width: int = 1024
    negative_prompt: str | None = None
    guidance_scale: float = 4.5
    max_sequence_length: Annotated[int, checks.integer(1, 2**15)] = 512
    attention_kwargs: AttentionOptions = None


class KreaPlanner(StockPlanner[KreaArguments]):
    family = "calotype.models.krea2.family.Krea"
    arguments = KreaArguments
    input_names = StockPlanner.input_names | {"prompt_embeds_mask", "negative_prompt_embeds_mask"}
    stores_kv = False
    components: ClassVar = {
        "scheduler": EULER,
        "text_encoder": ["Qwen3VLModel", "Qwen3VLForConditionalGeneration"],
        "transformer": ["Krea2Transformer2DModel"],
        "vae": ["AutoencoderKLQwenImage"],
    }
    usual_settings: ClassVar = {"in_channels": 4 * LATENT_CHANNELS}
    usual_latents = (LATENT_CHANNELS, 8)

    def read_checkpoint(self) -> None:
        model = self.checkpoint.settings(KreaConfig, "transformer")
        self._index = self.checkpoint.settings(KreaIndex)
        self._tokenizer = TextTokenizer(self.checkpoint, "tokenizer")
        self.heads = model.num_key_value_heads
        self.text_width = model.text_hidden_dim
        self.text_layers = model.num_text_layers

    def describe(self, call: Call, arguments: KreaArguments) -> list[Branch]:
        if self._index.is_distilled:
            self.warn_of_distilled_defaults(call, num_inference_steps=8, guidance_scale=0)
        target = Target(shape=(1, arguments.height // STRIDE, arguments.width // STRIDE))
        self.check_latents(call, target.length, 4 * LATENT_CHANNELS)
        branches = []
        for branch, text in enumerate(self.texts(call, arguments.negative_prompt, arguments.guidance_scale, off_at=0)):
            given = self.given_prompt(call, branch, text)
            mask_name = f"{argument_prefix(branch)}prompt_embeds_mask"
            unmasked = int(self.given_mask(call, mask_name, given).sum())
            if given and not unmasked:
                raise InvalidRequestError(f"{mask_name} leaves no token")
            prompt = given or self._tokenise(call, arguments, text)
            branches.append(Branch(prompt, (Text(length=unmasked or prompt.length), target)))
        return branches

    def _tokenise(self, call: Call, arguments: KreaArguments, text: str | None) -> Prompt:
        beyond = DESCRIBING_TOKENS - _END_OF_TURN_TOKENS
        padded, kept = self._tokenizer.encode_padded(
            f"{DESCRIBING}{text}", arguments.max_sequence_length, call.warn, beyond
        )
        ids = (*padded[slice(*kept)], *self._tokenizer.encode(END_OF_TURN))
        dropped = max(0, DESCRIBING_TOKENS - kept[0])
        return Prompt(length=len(ids) - dropped, ids=ids, kept=(dropped, len(ids)), layers=self._index.layers)
