"""Turns an HTTP request into the client's arguments. Whatever the model cannot honour is refused here."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, BinaryIO

from PIL import Image

from calotype.client import ModelInfo
from calotype.client.pictures import PictureSource
from calotype.errors import InvalidRequestError
from calotype.serve.errors import ApiError
from calotype.serve.schema import PASSED_ON, Edit, ImageRequest

_USUAL_STRENGTH = 0.6
_FIELD_OF_ARGUMENT = {"mask_image": "mask", "preview_every": "partial_images", "width": "size", "height": "size"}
_OTHER_GUIDANCE = {"guidance_scale": "true_cfg_scale", "true_cfg_scale": "guidance_scale"}


def to_arguments(body: ImageRequest, info: ModelInfo, loras: Mapping[str, str]) -> dict[str, Any]:
    """Blocks while it reads a mask's header. Uploads reach the client as open files, never as paths."""
    if info.output_kind != "images":
        raise ApiError(400, f"this model makes {info.output_kind}, not images; use the Python client", param="model")
    _check_combinations(body)
    if body.n > (most := info.config.max_outputs):
        raise ApiError(400, f"n must be at most {most}", param="n")
    arguments = body.model_dump(include=PASSED_ON, exclude_none=True)
    arguments |= {"num_outputs_per_prompt": body.n, "output_type": "pil"}
    if body.size != "auto":
        arguments["width"], arguments["height"] = map(int, body.size.split("x"))
    if body.quality == "low":
        arguments["quality"] = "fast"
    if body.partial_images:
        steps = min(body.num_inference_steps or info.default_steps or 1, info.config.max_steps)
        if isinstance(body, Edit) and "strength" in info.arguments:  # only this share of the steps runs
            steps = math.ceil(steps * arguments.get("strength", _USUAL_STRENGTH))
        arguments["preview_every"] = _preview_interval(steps, body.partial_images)
    if body.lora is not None:
        if body.lora not in loras:
            raise ApiError(400, f"unknown LoRA; this server offers {', '.join(loras) or 'none'}", param="lora")
        arguments["lora"] = (loras[body.lora], 1.0 if body.lora_scale is None else body.lora_scale)
    if isinstance(body, Edit):
        pictures = [upload.file for upload in body.image]
        arguments["image"] = pictures if len(pictures) > 1 else pictures[0]
        if body.mask is not None:
            _require("mask_image", info)
            arguments["mask_image"] = _open_mask(body.mask.file, info.config.max_input_pixels)
    for name in arguments:
        _require(name, info)
    return arguments


def _check_combinations(body: ImageRequest) -> None:
    if body.partial_images and not body.stream:
        raise ApiError(400, "partial_images needs stream=true", param="partial_images")
    if body.stream and body.response_format == "url":
        raise ApiError(400, "streamed pictures are always b64_json", param="response_format")
    if body.output_format == "png" and body.output_compression != 100:
        raise ApiError(400, "output_compression below 100 needs jpeg or webp", param="output_compression")
    if body.lora_scale is not None and body.lora is None:
        raise ApiError(400, "lora_scale needs lora", param="lora_scale")


def _require(argument: str, info: ModelInfo) -> None:
    if argument not in info.arguments:
        field = _FIELD_OF_ARGUMENT.get(argument, argument)
        other = _OTHER_GUIDANCE.get(argument)
        hint = f"; its guidance is {other}" if other in info.arguments else ""
        raise ApiError(400, f"this model takes no {field}{hint}", param=field, code="unsupported_parameter")


def _preview_interval(steps: int, count: int) -> int:
    """As even a spread as still fits `count` previews before the last step."""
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
