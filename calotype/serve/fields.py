"""Which of a model's own arguments an HTTP caller may set, and to what. None may name a path, a URL or code."""

import contextlib
import json
import re
from typing import Any

from starlette.datastructures import UploadFile

from calotype.client import ModelInfo
from calotype.client.arguments import picture_arguments
from calotype.client.pictures import PictureSource
from calotype.config import unknown_name
from calotype.outputs import FRAME_RATE_ARGUMENTS
from calotype.scalars import is_number
from calotype.serve.errors import UPLOAD_ONLY, ApiError
from calotype.serve.schema import PASSED_ON, Form, ModelRequest

_FOR_PYTHON = "is for the Python client"
_IN_SIZE = "is part of size, as in 1280x704"
_WITHHELD = {
    "height": _IN_SIZE,
    "width": _IN_SIZE,
    "mask_image": "is called mask here",
    "output_type": _FOR_PYTHON,
    "output_device": _FOR_PYTHON,
    "return_trajectory": _FOR_PYTHON,
}
_WITHIN_ENGINE_LIMITS = ("num_frames", "sigmas", "timesteps")
_TIMES_THE_DEFAULT = 8
_MOST_WITHOUT_DEFAULT = 4096
_COUNT = re.compile(r"num_\w+_per_prompt")
_PROMPT = re.compile(r"(\w+_)?prompt(_\d)?")
_WORD = re.compile(r"[\w-]{1,40}", re.ASCII)
_RENAMED = {"frames": {"image": "input_reference"}, "images": {"mask_image": "mask"}}


def field_of(argument: str, info: ModelInfo) -> str:
    """OpenAI has names of its own for some arguments."""
    return _RENAMED.get(info.output_kind, {}).get(argument, argument)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def plain_fields(info: ModelInfo) -> list[str]:
    names = {*info.defaults, "priority"} - {"lora", "quality", *_WITHHELD}
    return sorted(name for name in names if not _COUNT.fullmatch(name) and not name.endswith("_kwargs"))


def upload_fields(info: ModelInfo) -> list[str]:
    names = (field_of(argument, info) for argument in picture_arguments(info))
    return [name for name in names if name not in _WITHHELD]


def with_field_names(message: str, info: ModelInfo) -> str:
    """The engine's words, with the names that HTTP callers know."""
    for argument, field in _RENAMED.get(info.output_kind, {}).items():
        message = re.sub(rf"\b{argument}\b", field, message)
    return message


def extra_arguments(body: ModelRequest, info: ModelInfo) -> dict[str, Any]:
    """The fields that the schema does not list. Blocks while it reads the headers of pictures."""
    arguments = {}
    is_form = isinstance(body, Form)
    picture_names = picture_arguments(info)
    offered = {*plain_fields(info), *picture_names}
    for field, value in (body.model_extra or {}).items():
        name = field.removesuffix("[]") if is_form else field
        if name != field and (name in body.model_fields_set or name in arguments):
            raise ApiError(400, f"give {name} or {field}, not both", param=field)
        if name in type(body).model_fields:
            raise ApiError(400, f"{name} takes one value, not a list", param=field)
        _check_name(name, offered, body, info)
        if name != field:
            value = as_list(value)
        if name in picture_names:
            arguments[name] = pictures(name, as_list(value), info)
        else:
            arguments[name] = _plain(name, _from_text(name, value, info) if is_form else value, info)
    return arguments


def pictures(field: str, uploads: list[Any], info: ModelInfo) -> PictureSource | list[PictureSource]:
    """They are never read as videos, because a playlist is one, and names other files."""
    if not uploads or not all(isinstance(upload, UploadFile) for upload in uploads):
        raise ApiError(400, f"{field}: {UPLOAD_ONLY}", param=field)
    limit = info.config.max_input_pixels
    if len(uploads) == 1:
        return PictureSource(uploads[0].file, field, limit)
    return [PictureSource(upload.file, f"{field}[{index}]", limit) for index, upload in enumerate(uploads)]


def _check_name(name: str, offered: set[str], body: ModelRequest, info: ModelInfo) -> None:
    if name in _WITHHELD:
        raise ApiError(400, f"{name} {_WITHHELD[name]}", param=name, code="unsupported_parameter")
    if name.partition("[")[0] in ("images", "input_reference") and name not in info.arguments:  # as URLs or file ids
        raise ApiError(400, f"{name}: {UPLOAD_ONLY}", param=name)
    if name == "image" and info.output_kind == "frames":
        raise ApiError(400, "image is called input_reference here", param=name, code="unsupported_parameter")
    if name in offered:
        return
    if _COUNT.fullmatch(name):
        message = f"{name} is called n for pictures, and each video is a request of its own"
        raise ApiError(400, message, param=name, code="unsupported_parameter")
    if name in info.arguments:
        raise ApiError(400, f"{name} {_FOR_PYTHON}", param=name, code="unsupported_parameter")
    known = {*(type(body).model_fields.keys() - PASSED_ON), *plain_fields(info), *upload_fields(info)}
    raise ApiError(400, str(unknown_name("field", name[:100], known)), param=name, code="unknown_parameter")


def _from_text(name: str, value: Any, info: ModelInfo) -> Any:
    """A form has only text, so numbers, flags and lists are read as JSON."""
    if isinstance(value, list):
        return [_from_text(name, item, info) for item in value]
    if isinstance(value, str) and not _takes_text(name, value, info):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value.lower())  # Python's clients send True and False
    return value


def _plain(name: str, value: Any, info: ModelInfo) -> Any:
    if isinstance(value, str) and _takes_text(name, value, info):
        return value
    numbers = as_list(value)
    if all(map(_is_number_or_flag, numbers)):
        _check_range(name, numbers, info.defaults.get(name))
        return value
    allowed = "a number, true, false or a list of numbers"
    if _PROMPT.fullmatch(name):
        allowed = "text"
    elif isinstance(info.defaults.get(name), str):
        allowed = f"a single word, such as {info.defaults[name]!r}"
    raise ApiError(400, f"over HTTP, {name} must be {allowed}", param=name)


def _check_range(name: str, numbers: list[float], default: Any) -> None:
    """Any number of a pipeline may be a size or a count, and one that is huge would cost the other callers."""
    if name in _WITHIN_ENGINE_LIMITS:
        return
    most = max(_TIMES_THE_DEFAULT * abs(default), 100) if _is_number_or_flag(default) else _MOST_WITHOUT_DEFAULT
    least = 1 if name in FRAME_RATE_ARGUMENTS else -most  # a low rate makes a long sound
    if not all(least <= number <= most for number in numbers):
        raise ApiError(400, f"over HTTP, {name} must be from {least:.0f} to {most:.0f}", param=name)


def _takes_text(name: str, text: str, info: ModelInfo) -> bool:
    """Under another name, a pipeline might open the text as a path or a URL."""
    if _PROMPT.fullmatch(name) and not isinstance(info.defaults.get(name), bool):
        return True
    default = info.defaults.get(name)
    return isinstance(default, str) and bool(_WORD.fullmatch(default) and _WORD.fullmatch(text))


def _is_number_or_flag(value: Any) -> bool:
    return is_number(value) or isinstance(value, bool)
