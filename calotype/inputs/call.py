"""A request while it is being planned, with checked access to its pictures and tensors."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError
from calotype.handle import TensorHandle
from calotype.inputs.hashing import digest
from calotype.logs import get_logger
from calotype.request import RESERVED_ID_PREFIX, DiffusionRequest, LoRAFile

logger = get_logger(__name__)

ReadArray = Callable[[TensorHandle], np.ndarray]


@dataclass(frozen=True)
class InputPicture:
    """A caller's picture as a planner sees it. `key` names its pixels, and is empty for a tensor."""

    width: int
    height: int
    key: bytes
    channels: int = 3


@dataclass
class Call:
    """`values` has every parameter, checked; `lay_out` may settle more of them.

    `given` names the plain arguments that the caller passed. `salt` belongs in every page hash.
    """

    request: DiffusionRequest
    values: dict[str, Any]
    given: frozenset[str]
    loras: tuple[LoRAFile, ...]
    config: DiffusionConfig
    read: ReadArray
    warnings: list[str] = field(default_factory=list)

    @property
    def salt(self) -> tuple[tuple[str, float, str | None], ...]:
        return tuple((lora.fingerprint, lora.scale, lora.target) for lora in self.loras)

    def has(self, name: str) -> bool:
        """Whether the caller passed this argument, of whatever kind."""
        return name in self.given or name in self.request.inputs

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """Raise if the caller has passed any of these arguments."""
        for name in names:
            if self.has(name):
                raise InvalidRequestError(f"{name} {reason}")

    def refuse_without(self, needed: str, *names: str) -> None:
        if not self.has(needed):
            self.refuse(names, f"needs {needed} too")

    def pictures(self, name: str) -> list[InputPicture]:
        handles = self.request.handles(name)
        if len(handles) > self.config.max_references:
            raise InvalidRequestError(
                f"{name} has {len(handles)} pictures and max_references is {self.config.max_references}"
            )
        return [self._picture(name, handle) for handle in handles]

    def picture_or_tensor(self, name: str) -> InputPicture | None:
        """The one picture `name`, if given. As in diffusers, it may be a tensor, with or without a batch axis."""
        handles = self.request.handles(name)
        if not handles:
            return None
        shape = handles[0].shape
        if len(handles) > 1 or len(shape) < 2 or 0 in shape or shape[:-3] not in ((), (1,)):
            raise InvalidRequestError(f"{name} must be one picture; send a request for each")
        if handles[0].kind == "picture":
            return self._picture(name, handles[0])
        if handles[0].kind == "torch":
            channels, height, width = (1, *shape)[-3:]
        else:
            height, width, channels = (1, *shape)[-3:]
        self._check_area(name, width, height)
        return InputPicture(width, height, b"", channels)

    def video_frames(self, name: str) -> int:
        """The length of the video `name`, which is a list of pictures or a batch of floats."""
        handles = self.request.handles(name)
        if isinstance(self.request.inputs[name], list) and all(handle.kind == "picture" for handle in handles):
            return len(handles)
        frame = (3, None, None) if handles[0].kind == "torch" else (None, None, 3)
        self.tensor(name, None, None, *frame)
        if "float" not in handles[0].dtype:
            raise InvalidRequestError(f"{name} must hold floats from 0 to 1, not {handles[0].dtype}")
        self.check_videos(name, handles[0].shape[0])
        return handles[0].shape[1]

    def check_videos(self, name: str, count: int) -> None:
        if count not in (1, self.values["num_outputs_per_prompt"]):
            raise InvalidRequestError(f"{name} holds {count} videos; give one, or one for each output")

    def tensor(self, name: str, *shape: int | None) -> TensorHandle | None:
        """The tensor input `name`, if given. `None` in `shape` allows any positive length."""
        handle = self.request.inputs.get(name)
        if handle is None:
            return None
        if isinstance(handle, TensorHandle) and _fits(handle.shape, shape):
            return handle
        wanted = ", ".join(str(length or "any") for length in shape)
        actual = handle.shape if isinstance(handle, TensorHandle) else "a list"
        raise InvalidRequestError(f"{name} must be one tensor of shape ({wanted}), not {actual}")

    def check_size(self, size: Mapping[str, Any]) -> None:
        """Hold the "height", "width" and "num_frames" of `size`, where it has them, to the engine's limits."""
        height, width, frames = (size.get(name) or 1 for name in ("height", "width", "num_frames"))
        if height * width > self.config.max_pixels:
            raise InvalidRequestError(
                f"width x height is {width}x{height} = {width * height} and max_pixels is {self.config.max_pixels}"
            )
        if frames > self.config.max_frames:
            raise InvalidRequestError(f"num_frames is {frames} and max_frames is {self.config.max_frames}")

    def warn(self, message: str) -> None:
        """Tell the log, and the caller through `Result.warnings`. The engine's own requests concern nobody."""
        if not self.request.request_id.startswith(RESERVED_ID_PREFIX):
            logger.warning("request %s: %s", self.request.request_id, message)
        self.warnings.append(message)

    def _picture(self, name: str, handle: TensorHandle) -> InputPicture:
        if handle.kind != "picture" or handle.dtype != "uint8" or handle.shape[2:] not in ((3,), (4,)):
            raise InvalidRequestError(f"{name} takes paths, bytes, PIL pictures or numpy arrays of pixels")
        height, width, _ = handle.shape
        self._check_area(name, width, height)
        pixels = hashlib.sha256(self.read(handle).data).digest()
        return InputPicture(width, height, digest(pixels, handle.shape))

    def _check_area(self, name: str, width: int, height: int) -> None:
        limit = self.config.max_input_pixels
        if not 0 < width * height <= limit:
            raise InvalidRequestError(f"{name} is {width}x{height} and max_input_pixels is {limit}")


def _fits(shape: tuple[int, ...], pattern: tuple[int | None, ...]) -> bool:
    if len(shape) != len(pattern) or 0 in shape:
        return False
    return all(wanted in (length, None) for length, wanted in zip(shape, pattern, strict=True))
