"""Sorts a call's arguments into plain values, which go in the message, and handles, which do not."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from calotype.client import sources
from calotype.client.loras import prepare_loras
from calotype.client.pictures import PictureSource
from calotype.client.videos import VideoSource, picture_or_video
from calotype.config import unknown_name
from calotype.errors import InvalidRequestError, refusing_on_shortage
from calotype.handle import TensorHandle
from calotype.ipc import export
from calotype.ipc.messages import CheckRoom, ModelInfo
from calotype.ipc.tensors import is_dense, is_tensor
from calotype.request import Inputs

_USE_EVENTS = "use submit() and iterate over the job's events"
_REFUSED = {
    "generator": "pass seed=N, which gives what torch.Generator('cpu').manual_seed(N) gives",
    "return_dict": "the answer is always a Result",
    "callback": _USE_EVENTS,
    "callback_steps": _USE_EVENTS,
    "callback_on_step_end": _USE_EVENTS,
    "callback_on_step_end_tensor_inputs": _USE_EVENTS,
}
_LORA_SCALE_CARRIERS = ("attention_kwargs", "joint_attention_kwargs", "cross_attention_kwargs")
_LISTS_OF_NUMBERS = ("sigmas", "timesteps", "chunk_partition", "seed", "noisy_steps")
_FOR_ROLLOUTS = ("noise_level", "noisy_steps", "return_trajectory")


class BulkyArguments:
    """A call's pictures, videos and tensors, checked but not yet decoded or copied."""

    def __init__(self, by_name: dict[str, Any]) -> None:
        self._by_name = by_name
        self._items = [item for value in by_name.values() for item in (value if isinstance(value, list) else [value])]
        self.nbytes = sum(item.nbytes for item in self._items)

    def __bool__(self) -> bool:
        return bool(self._items)

    def check_room_message(self) -> CheckRoom:
        in_host_memory = [item for item in self._items if not (is_tensor(item) and item.is_cuda)]
        descriptors = sum(item.num_frames if isinstance(item, VideoSource) else 1 for item in in_host_memory)
        return CheckRoom(0, sum(item.nbytes for item in in_host_memory), descriptors)

    def export(self) -> Inputs:
        inputs: Inputs = {}
        for name, value in self._by_name.items():
            if isinstance(value, VideoSource):
                with contextlib.closing(value.frames()) as frames:
                    inputs[name] = [_export(name, frame) for frame in frames]
            elif isinstance(value, list):
                inputs[name] = [_export(name, item) for item in value]
            else:
                inputs[name] = _export(name, value)
        return inputs


def split_arguments(arguments: Mapping[str, Any], info: ModelInfo) -> tuple[dict[str, Any], BulkyArguments]:
    plain: dict[str, Any] = {}
    inputs: dict[str, Any] = {}
    for name, value in arguments.items():
        _check_name(name, info)
        many = isinstance(value, list | tuple)
        if value is None or (many and not value and _names_pictures(name)):
            plain[name] = None
        elif name == "lora":
            plain[name] = to_plain(name, prepare_loras(value, inputs))
        elif name == "noisy_steps" and isinstance(value, range) and value.step == 1:
            plain[name] = to_plain(name, [value.start, value.stop])
        elif many and any(_is_bulky(name, item, info) for item in value):
            inputs[name] = _checked_list(name, value, info)
        elif name in info.video_names and sources.is_file(value):
            inputs[name] = _checked_video(name, value, info)
        elif _is_bulky(name, value, info):
            inputs[name] = _checked(name, name, value, info)
        elif name == "seed" and isinstance(value, range):
            plain[name] = to_plain(name, list(value[: info.config.max_queue_size + 1]))
        else:
            plain[name] = to_plain(name, value)
    if plain.get("output_device") == "cuda":
        import torch

        if not torch.cuda.is_available():
            raise InvalidRequestError("output_device='cuda' needs a GPU that this process can use")
    return plain, BulkyArguments(inputs)


def _check_name(name: str, info: ModelInfo) -> None:
    if name in _REFUSED:
        raise InvalidRequestError(f"{name} is not supported: {_REFUSED[name]}")
    if name not in info.arguments:
        if name in _LORA_SCALE_CARRIERS:
            raise InvalidRequestError(f"{name} is not supported: to scale an adapter, pass lora=(path, scale)")
        if name == "mask_image":  # the nearest name would make a reference of it
            raise InvalidRequestError("unknown argument 'mask_image'; this model does not inpaint")
        if name == "control_image":
            raise InvalidRequestError("control_image needs an engine that was started with components['controlnet']")
        if name in _FOR_ROLLOUTS:
            raise InvalidRequestError(f"{name} needs a native family, and {info.pipeline} runs its own loop here")
        raise unknown_name("argument", name, info.arguments)


def to_plain(name: str, value: Any, depth: int = 0) -> Any:
    """`value` in the types that msgpack carries."""
    if isinstance(value, np.generic | np.ndarray) or is_tensor(value):
        value = value.tolist()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, float):
        return float(value)
    if isinstance(value, int):
        if not -(2**63) <= value < 2**64:
            raise InvalidRequestError(f"{name} does not fit in 64 bits")
        return int(value)
    if isinstance(value, str):
        try:
            return value.encode().decode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"{name} has a lone surrogate at position {error.start}") from None
    if isinstance(value, list | tuple) and depth < 8:
        return [to_plain(name, item, depth + 1) for item in value]
    if isinstance(value, dict) and depth < 8 and all(isinstance(key, str) for key in value):
        return {to_plain(name, key): to_plain(name, item, depth + 1) for key, item in value.items()}
    raise InvalidRequestError(f"{name} cannot be a {type(value).__name__}; pass numbers, strings, lists or tensors")


def picture_arguments(info: ModelInfo) -> list[str]:
    """Those that take a picture, or a list of them."""
    named = (*info.picture_names, *info.video_names)
    return [name for name in info.arguments if name in named or (_names_pictures(name) and name not in info.defaults)]


def _names_pictures(name: str) -> bool:
    return name.removesuffix("s").rpartition("_")[2] == "image"


def _is_picture(name: str, value: Any, info: ModelInfo) -> bool:
    if sources.is_file(value) and name in (*info.picture_names, *info.video_names):
        return True
    if name == "image_reference":  # diffusers takes arrays in a batch here
        return not isinstance(value, np.ndarray) and not is_tensor(value)
    return isinstance(value, Image.Image) or (_names_pictures(name) and not is_tensor(value))


def _is_bulky(name: str, value: Any, info: ModelInfo) -> bool:
    if isinstance(value, PictureSource | VideoSource) or _names_pictures(name) or _is_picture(name, value, info):
        return True
    is_array = (isinstance(value, np.ndarray) or is_tensor(value)) and value.ndim > 0
    return is_array and name not in _LISTS_OF_NUMBERS


def _is_frame_array(name: str, value: Any, info: ModelInfo) -> bool:
    """Whether an entry of a list is the pixels of one frame. In `picture_names`, floats keep their precision."""
    if name not in info.video_names or not isinstance(value, np.ndarray) or value.ndim > 3:
        return False
    return value.dtype.kind != "f" or name not in info.picture_names


def _checked_list(name: str, values: Sequence[Any], info: ModelInfo) -> list[Any]:
    config = info.config
    # A family need not declare an input that is called "video".
    if name in info.video_names or (name == "video" and config.max_frames > config.max_references):
        if len(values) > config.max_frames:
            raise InvalidRequestError(f"{name} has {len(values)} frames and max_frames is {config.max_frames}")
    elif len(values) > config.max_references:
        raise InvalidRequestError(f"{name} has {len(values)} items and max_references is {config.max_references}")
    checked = []
    for index, value in enumerate(values):
        label = f"{name}[{index}]"
        if _is_frame_array(name, value, info):
            checked.append(PictureSource(value, label, config.max_input_pixels))
        else:
            checked.append(_checked(name, label, value, info))
    return checked


def _checked_video(name: str, file: Any, info: ModelInfo) -> PictureSource | VideoSource:
    if name in info.picture_names or _names_pictures(name) or name == "image_reference":
        return picture_or_video(file, name, info.config)
    return VideoSource(file, name, info.config)


def _checked(name: str, label: str, value: Any, info: ModelInfo) -> Any:
    """A `PictureSource`, a `VideoSource`, an array or a tensor."""
    if isinstance(value, PictureSource | VideoSource):
        return value
    if _is_picture(name, value, info):
        return PictureSource(value, label, info.config.max_input_pixels)
    if not isinstance(value, np.ndarray) and not is_tensor(value):
        picture = "a picture, " if name in (*info.picture_names, *info.video_names) else ""
        raise InvalidRequestError(f"{label} must be {picture}a tensor or an array, not {type(value).__name__}")
    if is_tensor(value) and not is_dense(value):
        raise InvalidRequestError(f"{label} cannot be sent: it is not a dense tensor")
    return value


def _export(name: str, value: Any) -> TensorHandle:
    if isinstance(value, PictureSource):
        value = value.load()
    try:
        if is_tensor(value) and name.endswith("_mask"):  # intake reads masks, and cannot read GPU memory
            value = value.cpu()
        with refusing_on_shortage("this process"):
            return export(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidRequestError(f"{name} cannot be sent: {error}") from error
