"""Plans Wan requests. Only the text is stored: one context for each guidance branch and expert."""

from typing import Annotated, Any

from msgspec import Struct

from calotype.errors import InvalidRequestError
from calotype.inputs import arguments as checks
from calotype.inputs.call import Call
from calotype.inputs.checkpoint import Checkpoint
from calotype.inputs.segment_planner import AttentionOptions, SegmentPlanner
from calotype.inputs.tokenizer import vocabulary_file
from calotype.segments import Branch, Context, Prompt, Target, Text

EARLY = "transformer"
LATE = "transformer_2"


class WanConfig(Struct):
    patch_size: tuple[int, int, int] = (1, 2, 2)
    num_attention_heads: int = 40
    attention_head_dim: int = 128
    in_channels: int = 16
    out_channels: int | None = 16
    text_dim: int = 4096
    freq_dim: int = 256
    ffn_dim: int = 13824
    num_layers: int = 40
    cross_attn_norm: bool = True
    eps: float = 1e-6

    @property
    def latent_channels(self) -> int:
        """A model that is made for a first frame takes more inputs than these."""
        return self.out_channels or self.in_channels


class VaeConfig(Struct):
    scale_factor_temporal: int = 4
    scale_factor_spatial: int = 8


class WanIndex(Struct):
    boundary_ratio: float | None = None
    expand_timesteps: bool = False


class VideoArguments(Struct):
    num_inference_steps: int = 50
    height: int = 480
    width: int = 832
    num_frames: int = 81
    negative_prompt: str | None = None
    guidance_scale: float = 5.0
    max_sequence_length: Annotated[int, checks.integer(1, 4096)] = 512
    output_type: Annotated[str, checks.choice("np", "pil", "pt", "latent")] = "np"


class WanArguments(VideoArguments):
    guidance_scale_2: float | None = None
    attention_kwargs: AttentionOptions = None


def experts(checkpoint: Checkpoint) -> list[str]:
    """The transformers that can run. Without a boundary the second never does."""
    named = [EARLY]
    if checkpoint.settings(WanIndex).boundary_ratio is not None:
        named.append(LATE)
    if present := [name for name in named if checkpoint.has(name)]:
        return present
    raise InvalidRequestError(f"{checkpoint.path / 'model_index.json'} lists no {' or '.join(named)}")


def text_role(expert: str) -> str:
    return f"{expert}.text"


class WanPlanner(SegmentPlanner[Any]):
    family = "calotype.models.wan.family.Wan"
    arguments: type[VideoArguments] = WanArguments
    output_kind = "frames"
    outputs_argument = "num_videos_per_prompt"

    def read_checkpoint(self) -> None:
        self._experts = experts(self.checkpoint)
        self._has_boundary = self.checkpoint.settings(WanIndex).boundary_ratio is not None
        self._model = self.checkpoint.settings(WanConfig, self._experts[0])
        vae = self.checkpoint.settings(VaeConfig, "vae")
        self._stride = vae.scale_factor_spatial
        self.side_multiple = self._stride * self._model.patch_size[2]
        self.frame_multiple = vae.scale_factor_temporal
        self.heads = self._model.num_attention_heads
        self.text_width = self._model.text_dim
        vocabulary_file(self.checkpoint, "tokenizer")  # so that its absence is found before any weight is read

    def warmup_arguments(self) -> dict[str, Any]:
        return super().warmup_arguments() | {"num_frames": 1 + self.frame_multiple}

    def describe(self, call: Call, arguments: WanArguments) -> list[Branch]:
        if arguments.guidance_scale_2 is not None and not self._has_boundary:
            raise InvalidRequestError("guidance_scale_2 needs a checkpoint with a boundary_ratio, such as Wan 2.2")
        if arguments.guidance_scale_2 is None and self._has_boundary:
            arguments.guidance_scale_2 = arguments.guidance_scale
        return self._describe_video(call, arguments)

    def _describe_video(self, call: Call, arguments: VideoArguments) -> list[Branch]:
        sides = self._latent_sides(arguments)
        self.check_latents(call, self._model.latent_channels, *sides)
        shape = tuple(side // patch for side, patch in zip(sides, self._model.patch_size, strict=True))

        texts = self.texts(call, arguments.negative_prompt, arguments.guidance_scale, off_at=1)
        branches = []
        for branch, text in enumerate(texts):
            prompt = self.given_prompt(call, branch, text) or Prompt(
                length=arguments.max_sequence_length, text=text or ""
            )
            contexts = tuple(Context(text_role(expert), Text(length=prompt.length)) for expert in self._experts)
            branches.append(Branch(prompt, (Target(shape=shape),), contexts))
        return branches

    def _latent_sides(self, arguments: VideoArguments) -> tuple[int, int, int]:
        frames = (arguments.num_frames - 1) // self.frame_multiple + 1
        return frames, arguments.height // self._stride, arguments.width // self._stride
