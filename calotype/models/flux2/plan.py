"""Plans FLUX.2 dev requests, whose rows are those of the plain klein."""

import importlib.util
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from msgspec.structs import replace

from calotype.errors import InvalidRequestError
from calotype.inputs import arguments as checks
from calotype.inputs.call import Call
from calotype.inputs.planner import Reading
from calotype.inputs.stock_planner import EULER, StockPlanner
from calotype.inputs.tokenizer import vocabulary_file
from calotype.models.flux2_klein.plan import KleinKVArguments, ReferencePlanner
from calotype.request import DiffusionRequest
from calotype.segments import Branch, Picture, Prompt, Source, Target

TEXT_LAYERS = (10, 20, 30)


class Flux2Arguments(KleinKVArguments):
    num_inference_steps: int = 50
    guidance_scale: float = 4.0
    max_sequence_length: Annotated[int, checks.integer(1, 2**15)] = 512
    text_encoder_out_layers: Annotated[Any, checks.list_of(checks.integer(-256, 256), 256)] = TEXT_LAYERS
    caption_upsample_temperature: Annotated[float | None, checks.number(0)] = None


class Flux2Planner(ReferencePlanner, StockPlanner[Any]):
    """Every prompt is padded to the same length, so only the workers tokenise."""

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

    def read_checkpoint(self) -> None:
        super().read_checkpoint()
        vocabulary_file(self.checkpoint, "tokenizer")  # so that its absence is found before any weight is read

    def warmup_arguments(self) -> dict[str, Any]:
        return {"height": 64, "width": 64}  # the system message needs room

    def describe(self, call: Call, arguments: Flux2Arguments) -> list[Branch]:
        if call.has("guidance_scale") and not self._model.guidance_embeds:
            call.warn("guidance_scale has no effect: this checkpoint embeds no guidance")
        if arguments.caption_upsample_temperature and call.has("prompt_embeds"):
            raise InvalidRequestError("caption_upsample_temperature rewrites a prompt, so it needs one as text")
        if arguments.caption_upsample_temperature and call.has("image") and not importlib.util.find_spec("torchvision"):
            raise InvalidRequestError("caption_upsample_temperature with image needs torchvision; install that")
        are_early = all(0 <= layer <= max(TEXT_LAYERS) for layer in arguments.text_encoder_out_layers)
        if self.checkpoint.single_file("text_encoder") and (arguments.caption_upsample_temperature or not are_early):
            raise InvalidRequestError(
                f"only {max(TEXT_LAYERS)} layers are read from a single file of the encoder, which is too few for "
                "caption_upsample_temperature and for later text_encoder_out_layers"
            )
        return super().describe(call, arguments)

    def _pictures(self, call: Call, arguments: Any) -> tuple[Target, Sequence[Picture | Source]]:
        """As in the adapter, transparency is dropped first. Resizing would turn what is transparent black."""
        target, references = super()._pictures(call, arguments)
        return target, [replace(reference, mode="RGB") for reference in references]

    def _prompt(self, call: Call, arguments: Flux2Arguments, text: str) -> Prompt:
        layers = self._encoder.check_layers(arguments.text_encoder_out_layers, self.text_width)
        return Prompt(length=arguments.max_sequence_length, text=text, layers=layers)

    def picture_readings(self, planned: DiffusionRequest) -> dict[tuple[str, int], Reading]:
        """The encoder looks at the whole pictures when it rewrites a prompt."""
        return {} if planned.plan.details["caption_upsample_temperature"] else super().picture_readings(planned)
