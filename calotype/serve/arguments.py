"""Turns an HTTP request into the client's arguments. Whatever the model cannot honour is refused here.

Both functions block while they read the headers of pictures. Uploads reach the client as open files, never as paths.
"""

import contextlib
import math
import secrets
from collections.abc import Mapping
from typing import Any, BinaryIO

from PIL import Image

from calotype.client import ModelInfo
from calotype.client.pictures import PictureSource
from calotype.errors import InvalidRequestError
from calotype.outputs import USUAL_FPS, frame_rate_of
from calotype.serve import fields
from calotype.serve.errors import ApiError
from calotype.serve.schema import PASSED_ON, Edit, ImageRequest, ModelRequest, VideoRequest

_LEAST_USUAL_STRENGTH = 0.6
_SET_THROUGH = {"width": "size", "height": "size", "num_frames": "seconds"}
_OTHER_GUIDANCE = {"guidance_scale": "true_cfg_scale", "true_cfg_scale": "guidance_scale"}
_WHERE_TO_ASK = {
    "images": "this model makes pictures; use /v1/images/generations",
    "frames": "this model makes videos; use /v1/videos",
    "audios": "this model makes audio; use the Python client",
}


def image_arguments(body: ImageRequest, info: ModelInfo, loras: Mapping[str, str]) -> dict[str, Any]:
    arguments = _shared_arguments(body, "images", info, loras)
    _check_combinations(body, info)
    if body.n > (most := info.config.max_outputs):
        raise ApiError(400, f"n must be at most {most}", param="n")
    arguments["num_outputs_per_prompt"] = body.n
    if body.partial_images:
        arguments["preview_every"] = _preview_interval(body, arguments, info)
    if isinstance(body, Edit):
        if body.image:
            _require("image", info)
            arguments["image"] = fields.pictures("image", body.image, info)
        elif arguments.keys().isdisjoint(fields.upload_fields(info)):
            raise ApiError(400, "an edit needs an image", param="image")
        if body.mask is not None:
            _require("mask_image", info)
            arguments["mask_image"] = _open_mask(body.mask.file, info.config.max_input_pixels)
    return arguments


def video_arguments(body: VideoRequest, info: ModelInfo, loras: Mapping[str, str]) -> dict[str, Any]:
    arguments = _shared_arguments(body, "frames", info, loras)
    if body.seed is None and info.defaults.get("seed") is None:  # so that even a video that fails has one
        arguments["seed"] = secrets.randbits(32)
    if body.seconds is not None:
        if "num_frames" in arguments:
            raise ApiError(400, "give seconds or num_frames, not both", param="seconds")
        _require("num_frames", info)
        arguments["num_frames"] = _nearest_length(body.seconds * frame_rate(arguments, info), info.frame_multiple)
    if body.input_reference is not None:
        _require("image", info)
        arguments["image"] = fields.pictures("input_reference", [body.input_reference], info)
    return arguments


def frame_rate(arguments: Mapping[str, Any], info: ModelInfo) -> float:
    return frame_rate_of(arguments) or info.frame_rate or USUAL_FPS


def _nearest_length(frames: float, multiple: int) -> int:
    """A VAE that compresses time has one frame apart from its groups."""
    if multiple == 1:
        return max(1, round(frames))
    return round((frames - 1) / multiple) * multiple + 1


def _shared_arguments(body: ModelRequest, kind: str, info: ModelInfo, loras: Mapping[str, str]) -> dict[str, Any]:
    if info.output_kind != kind:
        raise ApiError(400, _WHERE_TO_ASK[info.output_kind], param="model")
    arguments = body.model_dump(include=PASSED_ON, exclude_none=True) | {"output_type": "pil"}
    if body.size != "auto":
        arguments["width"], arguments["height"] = map(int, body.size.split("x"))
    if body.quality == "low":
        arguments["quality"] = "fast"
    if chosen := _loras(body, loras):
        arguments["lora"] = chosen
    for name in arguments:
        _require(name, info)
    return arguments | fields.extra_arguments(body, info)


def _loras(body: ModelRequest, loras: Mapping[str, str]) -> list[tuple[str, float]]:
    names = [] if body.lora is None else fields.as_list(body.lora)
    scales = [] if body.lora_scale is None else fields.as_list(body.lora_scale)
    if scales and not names:
        raise ApiError(400, "lora_scale needs lora", param="lora_scale")
    if scales and len(scales) != len(names):
        raise ApiError(400, f"lora_scale needs a value for each of the {len(names)} in lora", param="lora_scale")
    if not loras.keys() >= set(names):
        raise ApiError(400, f"unknown LoRA; this server offers {', '.join(loras) or 'none'}", param="lora")
    return [(loras[name], scale) for name, scale in zip(names, scales or [1.0] * len(names), strict=True)]


def _check_combinations(body: ImageRequest, info: ModelInfo) -> None:
    for name in ("partial_images", "preview_every", "stream_progress"):
        if getattr(body, name) and not body.stream:
            raise ApiError(400, f"{name} needs stream=true", param=name)
    if body.partial_images and body.preview_every:
        raise ApiError(400, "give partial_images or preview_every, not both", param="preview_every")
    if body.stream and body.response_format == "url":
        raise ApiError(400, "streamed pictures are always b64_json", param="response_format")
    if body.output_format == "png" and body.output_compression != 100:
        raise ApiError(400, "output_compression below 100 needs jpeg or webp", param="output_compression")
    if body.background == "transparent" and not info.has_alpha:
        message = "this model makes no transparency; background can be 'auto' or 'opaque'"
        raise ApiError(400, message, param="background", code="unsupported_parameter")
    if body.background == "transparent" and body.output_format == "jpeg":
        raise ApiError(400, "a transparent background needs png or webp", param="output_format")


def _require(argument: str, info: ModelInfo) -> None:
    if argument not in info.arguments:
        field = _SET_THROUGH.get(argument) or fields.field_of(argument, info)
        other = _OTHER_GUIDANCE.get(argument)
        hint = f"; its guidance is {other}" if other in info.arguments else ""
        raise ApiError(400, f"this model takes no {field}{hint}", param=field, code="unsupported_parameter")


def _preview_interval(body: ImageRequest, arguments: Mapping[str, Any], info: ModelInfo) -> int:
    """As even a spread as still fits all partial images before the last step."""
    schedule = fields.as_list(arguments.get("timesteps") or arguments.get("sigmas") or [])
    steps = min(len(schedule) or body.num_inference_steps or info.default_steps or 1, info.config.max_steps)
    if isinstance(body, Edit) and "strength" in info.arguments:  # only this share of the steps runs
        steps = math.ceil(steps * (body.strength or info.defaults.get("strength") or _LEAST_USUAL_STRENGTH))
    count = body.partial_images
    return max(1, min(math.ceil(steps / (count + 1)), (steps - 1) // count))


class _Mask(PictureSource):
    """OpenAI marks what to repaint by transparency, and diffusers by white."""

    def load(self) -> Image.Image:
        return super().load().getchannel("A").point([255] + [0] * 255).convert("RGB")


def _open_mask(file: BinaryIO, max_pixels: int) -> _Mask:
    with contextlib.suppress(InvalidRequestError):
        mask = _Mask(file, "mask", max_pixels)
        if mask.format == "PNG" and mask.has_alpha:
            return mask
    message = f"mask must be a PNG with transparency where to repaint, of at most {max_pixels} pixels"
    raise ApiError(400, message, param="mask")
