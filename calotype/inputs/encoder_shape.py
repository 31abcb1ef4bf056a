"""The size of a language model, for families whose text embedding is several of its hidden states."""

from collections.abc import Sequence

from msgspec import Struct

from calotype.inputs import arguments as checks
from calotype.inputs.checkpoint import Checkpoint


class EncoderShape(Struct):
    hidden_size: int
    num_hidden_layers: int

    @staticmethod
    def of(checkpoint: Checkpoint) -> "EncoderShape":
        if "text_config" in checkpoint.config("text_encoder"):
            return checkpoint.settings(_WithVision, "text_encoder").text_config
        return checkpoint.settings(EncoderShape, "text_encoder")

    def check_layers(self, layers: Sequence[int], text_width: int) -> tuple[int, ...]:
        """The argument `text_encoder_out_layers`, whose states must together be as wide as the transformer's text."""
        count = text_width // self.hidden_size
        if len(layers) != count or not all(
            -self.num_hidden_layers - 1 <= layer <= self.num_hidden_layers for layer in layers
        ):
            raise checks.refuse(
                "text_encoder_out_layers", tuple(layers), f"a list of {count} layers that the encoder has"
            )
        return tuple(layers)


class _WithVision(Struct):
    text_config: EncoderShape
