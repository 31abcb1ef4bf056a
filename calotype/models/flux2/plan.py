"""Plans FLUX.2 dev requests, whose rows are those of the plain klein."""

from typing import Annotated, Any, ClassVar

from calotype.errors import InvalidRequestError
from calotype.inputs import arguments as checks
from calotype.inputs.call import Call
from calotype.inputs.planner import Reading
from calotype.inputs.stock_planner import EULER, StockPlanner
from calotype.inputs.tokenizer import vocabulary_file
from calotype.models.flux2_klein.plan import KleinKVArguments, KleinKVPlanner
from calotype.request import DiffusionRequest
from calotype.segments import Branch, Prompt


class Flux2Arguments(KleinKVArguments):
    num_inference_steps: int = 50
    guidance_scale: float = 4.0
    max_sequence_length: Annotated[int, checks.integer(1, 2**15)] = 512
    text_encoder_out_layers: Annotated[Any, checks.list_of(checks.integer(-256, 256), 256)] = (10, 20, 30)
    caption_upsample_temperature: Annotated[float | None, checks.number(0)] = None


class Flux2Planner(KleinKVPlanner, StockPlanner[Any]):
    family = "calotype.models.flux2.family.Flux2"
    arguments = Flux2Arguments
    stores_kv = False
    components: ClassVar = {
        "scheduler": EULER,
        "text_encoder": ["Mistral3ForConditionalGeneration"],
        "transformer": ["Flux2Transformer2DModel"],
        "vae": ["AutoencoderKLFlux2"],
    }
    usual_settings: ClassVar = {"patch_size": 1}

    def _read_tokenizer(self) -> None:
        """Every prompt is padded to the same length, so only the workers tokenise."""
        vocabulary_file(self.checkpoint, "tokenizer")

    def describe(self, call: Call, arguments: Flux2Arguments) -> list[Branch]:
        if call.has("guidance_scale") and not self._model.guidance_embeds:
            call.warn("guidance_scale has no effect: this checkpoint embeds no guidance")
        if arguments.caption_upsample_temperature and call.has("prompt_embeds"):
            raise InvalidRequestError("caption_upsample_temperature rewrites a prompt, so it needs one as text")
        return super().describe(call, arguments)

    def _prompt(self, call: Call, arguments: Flux2Arguments, text: str) -> Prompt:
        layers = self._encoder.check_layers(arguments.text_encoder_out_layers, self.text_width)
        return Prompt(length=arguments.max_sequence_length, text=text, layers=layers)

    def picture_readings(self, planned: DiffusionRequest) -> dict[tuple[str, int], Reading]:
        """The encoder looks at the whole pictures when it rewrites a prompt."""
        return {} if planned.plan.details["caption_upsample_temperature"] else super().picture_readings(planned)
