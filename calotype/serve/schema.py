"""The bodies of OpenAI's images and videos APIs, as far as this server honours them."""

from typing import Annotated, Any, Literal

from fastapi import UploadFile
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from calotype.serve.service import State

Format = Literal["png", "jpeg", "webp"]
Scale = Annotated[float, Field(ge=-100, le=100)]


class ModelRequest(BaseModel):
    """Any further field must be one of the model's own plain arguments, or in a form one of its pictures."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    prompt: str
    model: str | None = None
    size: str = Field("auto", pattern=r"^(auto|[0-9]{1,6}x[0-9]{1,6})$", examples=["auto"])
    quality: Literal["auto", "low", "medium", "high", "xhigh", "max", "standard", "hd"] = "auto"
    user: str | None = None
    safety_identifier: str | None = None

    # Not OpenAI's. Those in `PASSED_ON` mean what they mean to the Python client.
    seed: int | None = None
    num_inference_steps: int | None = Field(None, ge=1)
    guidance_scale: Scale | None = None
    true_cfg_scale: Scale | None = None
    negative_prompt: str | None = None
    output_resolution: int | None = None
    strength: float | None = Field(None, gt=0, le=1)
    vae_tiling: bool | None = None
    priority: int | None = None
    scheduler: str | None = Field(None, description="The name of a scheduler class of diffusers.")
    preview_every: int | None = Field(None, ge=1)
    lora: str | list[str] | None = Field(None, description="Of the names that /v1/models lists.")
    lora_scale: Scale | list[Scale] | None = None

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value is not None}


PASSED_ON = {
    "seed",
    "num_inference_steps",
    "guidance_scale",
    "true_cfg_scale",
    "negative_prompt",
    "output_resolution",
    "strength",
    "vae_tiling",
    "priority",
    "scheduler",
    "preview_every",
}


class Form(ModelRequest):
    """In a form, a list is a field that repeats. The `openai` package ends its name in `[]`."""

    lora: list[str] | None = Field(None, validation_alias=AliasChoices("lora", "lora[]"))
    lora_scale: list[Scale] | None = Field(None, validation_alias=AliasChoices("lora_scale", "lora_scale[]"))

    @model_validator(mode="before")
    @classmethod
    def _blank_is_unset(cls, form: Any) -> Any:
        if not isinstance(form, dict):
            return form
        return {name: value for name, value in form.items() if value not in ("", [""])}


class ImageRequest(ModelRequest):
    n: int = Field(1, ge=1)
    background: Literal["auto", "opaque", "transparent"] = "auto"
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Format = "png"
    output_compression: int = Field(100, ge=0, le=100)
    stream: bool = False
    partial_images: int = Field(0, ge=0, le=3)
    stream_progress: bool = Field(False, description="Not OpenAI's: a `progress` event after each step.")

    # The values of these that ask for nothing.
    moderation: Literal["auto", "low"] = "auto"
    style: Literal["natural"] = "natural"
    input_fidelity: Literal["low"] = "low"


class Generation(ImageRequest):
    model_config = ConfigDict(strict=True)


class Edit(Form, ImageRequest):
    """`image` may be left out if there is another picture, such as `control_image`."""

    image: list[UploadFile] = Field([], validation_alias=AliasChoices("image", "image[]"))
    mask: UploadFile | None = None


class VideoRequest(Form):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "a red fox in the snow"}]})

    seconds: float | None = Field(None, gt=0, le=1e6)
    input_reference: UploadFile | None = None


class Picture(BaseModel):
    """`seed` makes this picture again."""

    b64_json: str | None = None
    url: str | None = None
    seed: int


class Look(BaseModel):
    """What responses and events say about their pictures."""

    size: str
    quality: Literal["low", "high"]
    background: Literal["transparent", "opaque"]
    output_format: Format


class Images(Look):
    created: int
    model: str
    data: list[Picture]
    warnings: list[str] | None = None


class VideoError(BaseModel):
    code: str
    message: str


class Video(BaseModel):
    """`size` and `seconds` are "auto" while only the model knows them. The last three fields are not OpenAI's."""

    id: str
    object: Literal["video"] = "video"
    model: str
    prompt: str
    size: str
    seconds: str
    status: Literal["queued", "in_progress", "completed", "failed"] = "queued"
    progress: int = 0
    created_at: int
    completed_at: int | None = None
    expires_at: int | None = None
    error: VideoError | None = None
    seed: int | None = None
    preview_step: int | None = None
    warnings: list[str] = []


class VideoPage(BaseModel):
    object: Literal["list"] = "list"
    data: list[Video]
    has_more: bool
    first_id: str | None = None
    last_id: str | None = None


class DeletedVideo(BaseModel):
    id: str
    object: Literal["video.deleted"] = "video.deleted"
    deleted: bool = True


class Model(BaseModel):
    """From `output` on, it says what a request may have. Those fields are empty while the model loads."""

    id: str
    created: int
    object: Literal["model"] = "model"
    owned_by: str = "calotype"
    loras: list[str]
    output: Literal["image", "video", "audio"] | None = None
    fields: list[str] = []
    uploads: list[str] = []
    defaults: dict[str, Any] = {}
    known_words: list[str] = []


class Models(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


class Health(BaseModel):
    status: State


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail
