"""The bodies of OpenAI's images API, as far as this server honours them. Any other field is refused."""

from typing import Annotated, Any, Literal

from fastapi import UploadFile
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from calotype.serve.service import State

Format = Literal["png", "jpeg", "webp"]
Scale = Annotated[float, Field(ge=-100, le=100)]


class ImageRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    prompt: str
    model: str | None = None
    n: int = Field(1, ge=1)
    size: str = Field("auto", pattern=r"^(auto|[0-9]{1,6}x[0-9]{1,6})$", examples=["auto"])
    quality: Literal["auto", "low", "medium", "high", "xhigh", "max", "standard", "hd"] = "auto"
    background: Literal["auto", "opaque"] = "auto"
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Format = "png"
    output_compression: int = Field(100, ge=0, le=100)
    stream: bool = False
    partial_images: int = Field(0, ge=0, le=3)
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
    lora: str | None = Field(None, description="One of the names that /v1/models lists.")
    lora_scale: Scale | None = None

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value is not None}


# Only numbers, flags and prompts: the client would take a string under some other names as a path.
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
}


class Generation(ImageRequest):
    model_config = ConfigDict(strict=True)


class Edit(ImageRequest):
    """`image` may also be named `image[]`. Both may repeat."""

    image: list[UploadFile] = Field(validation_alias=AliasChoices("image", "image[]"), min_length=1)
    mask: UploadFile | None = None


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


class Model(BaseModel):
    id: str
    created: int
    object: Literal["model"] = "model"
    owned_by: str = "calotype"
    loras: list[str]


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
