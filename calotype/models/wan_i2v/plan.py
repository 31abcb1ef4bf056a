"""Plans Wan requests with pictures. What CLIP sees of them is stored, as the text is."""

from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace

from calotype.errors import InvalidRequestError
from calotype.inputs.call import Call
from calotype.inputs.hashing import digest
from calotype.inputs.planner import Reading
from calotype.inputs.stock_planner import EULER, StockPlanner
from calotype.models.wan.plan import WanArguments, WanConfig, WanIndex, WanPlanner
from calotype.request import DiffusionRequest
from calotype.segments import Branch, Context, Picture

CLIP_VIEW = "CLIP's view "
KEYFRAMES = ("image", "last_image")

_TRAINED_TEXT_LENGTH = 512


class PictureConfig(WanConfig):
    image_dim: int | None = None
    pos_embed_seq_len: int | None = None
    """Only the model for a first and last frame has one."""


class ClipConfig(Struct):
    image_size: int = 224
    patch_size: int = 32


def picture_role(expert: str) -> str:
    return f"{expert}.picture"


class TextOrImagePlanner(WanPlanner):
    """The 5B's index names the text pipeline, so the weights and the request decide what runs."""

    family = "calotype.models.wan_i2v.family.WanFromPicture"
    input_names = WanPlanner.input_names | {*KEYFRAMES, "image_embeds"}
    _model: PictureConfig

    def read_checkpoint(self) -> None:
        super().read_checkpoint()
        self._model = self.checkpoint.settings(PictureConfig, self._experts[0])
        self._replaces_first_frame = self.checkpoint.settings(WanIndex).expand_timesteps
        if self._model.in_channels > self._model.latent_channels:
            self.required_pictures = KEYFRAMES if self._model.pos_embed_seq_len else KEYFRAMES[:1]
        if self._model.image_dim:
            clip = self.checkpoint.settings(ClipConfig, "image_encoder")
            self._clip_tokens = (clip.image_size // clip.patch_size) ** 2 + 1

    def describe(self, call: Call, arguments: WanArguments) -> list[Branch]:
        branches = super().describe(call, arguments)
        keyframes = self._keyframes(call, branches[0].target.shape)
        if not keyframes:
            return branches
        target = replace(branches[0].target, keyframes=keyframes)
        contexts = self._clip_contexts(call, keyframes, branches) if self._model.image_dim else ()
        return [replace(branch, segments=(target,), contexts=branch.contexts + contexts) for branch in branches]

    def picture_readings(self, planned: DiffusionRequest) -> dict[tuple[str, int], Reading]:
        """CLIP makes its own view of the whole pictures."""
        return {} if self._model.image_dim else super().picture_readings(planned)

    def _keyframes(self, call: Call, shape: tuple[int, ...]) -> tuple[Picture, ...]:
        call.refuse(["image_embeds"], "cannot stand in for image, which the VAE needs too")
        if len(call.request.handles("image")) > 1:
            raise InvalidRequestError("image must be one picture, the first frame; a last frame is last_image")
        for name in self.required_pictures:
            if not call.has(name):
                frames = "a first and a last frame" if len(self.required_pictures) > 1 else "a first frame"
                raise InvalidRequestError(f"this checkpoint makes a video from {frames}, so it needs {name}")
        if not self.required_pictures and not self._replaces_first_frame:
            call.refuse(KEYFRAMES, "needs an image-to-video checkpoint, and this one makes a video from text alone")
        call.refuse_without(*KEYFRAMES)

        keyframes = []
        for name in KEYFRAMES:
            if picture := call.picture_or_tensor(name):
                if picture.channels != 3:
                    raise InvalidRequestError(f"{name} has {picture.channels} channels, and must have 3")
                keyframes.append(Picture(argument=name, key=picture.key, shape=(1, *shape[1:])))
        if len(keyframes) > 1 and self._replaces_first_frame:
            call.warn("last_image has no effect: this checkpoint takes only a first frame")
            keyframes.pop()
        if len(keyframes) > 1 and shape[0] == 1:
            raise InvalidRequestError("last_image needs num_frames above 1")
        return tuple(keyframes)

    def _clip_contexts(self, call: Call, keyframes: tuple[Picture, ...], branches: list[Branch]) -> tuple[Context, ...]:
        if not self._model.pos_embed_seq_len:
            call.refuse(["last_image"], "needs Wan 2.2, or 2.1's checkpoint for a first and last frame (FLF2V)")
        if any(branch.prompt and branch.prompt.length != _TRAINED_TEXT_LENGTH for branch in branches):
            call.warn("diffusers mixes up text and picture unless the text has 512 tokens, so its video differs")
        keys = [keyframe.key for keyframe in keyframes]
        seen = Picture(label=CLIP_VIEW, key=digest(keys) if all(keys) else b"", shape=(len(keys), self._clip_tokens))
        return tuple(Context(picture_role(expert), seen) for expert in self._experts)


class ImageToVideoPlanner(TextOrImagePlanner, StockPlanner[Any]):
    support_image_input = True
    components: ClassVar = {
        "scheduler": ["UniPCMultistepScheduler", "DPMSolverMultistepScheduler", *EULER],
        "text_encoder": ["UMT5EncoderModel"],
        "image_encoder": ["CLIPVisionModel", "CLIPVisionModelWithProjection", None],
        "transformer": ["WanTransformer3DModel", None],
        "transformer_2": ["WanTransformer3DModel", None],
        "vae": ["AutoencoderKLWan"],
    }
