"""What planners must know of the Qwen-VL encoders that several families read their prompts with."""

import math
from dataclasses import dataclass
from typing import Any, Self

from calotype.errors import InvalidRequestError
from calotype.inputs.call import InputPicture
from calotype.inputs.checkpoint import Checkpoint

PICTURE_TOKEN = "<|image_pad|>"
MOST_ASPECT_RATIO = 200

# The models were trained with these very words, and do not see the states of the first tokens.
DESCRIBING = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n"
)
DESCRIBING_TOKENS = 34
END_OF_TURN = "<|im_end|>\n<|im_start|>assistant\n"


@dataclass(frozen=True)
class Vision:
    """The encoder's processor resizes a picture to whole tokens of `token_side`, and into this range of pixels."""

    least_pixels: int
    most_pixels: int
    token_side: int

    @classmethod
    def of(cls, checkpoint: Checkpoint, component: str) -> Self:
        config: dict[str, Any] = {}
        for name in (f"{component}/preprocessor_config.json", f"{component}/processor_config.json"):
            if checkpoint.locate(name).is_file():
                content = checkpoint.read_json(name)
                config |= content.get("image_processor", content)
        size = config.get("size") or {}
        least = config.get("min_pixels") or size.get("shortest_edge") or 56 * 56
        most = config.get("max_pixels") or size.get("longest_edge") or 28 * 28 * 1280
        return cls(least, most, config.get("patch_size", 14) * config.get("merge_size", 2))

    def tokens(self, height: int, width: int) -> int:
        """How many a picture of this size becomes."""
        sides = (height, width)
        counts = [round(side / self.token_side) for side in sides]
        pixels = math.prod(counts) * self.token_side**2
        if pixels > self.most_pixels:
            excess = math.sqrt(height * width / self.most_pixels)
            counts = [max(1, math.floor(side / excess / self.token_side)) for side in sides]
        elif pixels < self.least_pixels:
            lack = math.sqrt(self.least_pixels / (height * width))
            counts = [math.ceil(side * lack / self.token_side) for side in sides]
        return math.prod(counts)


def size_at_area(picture: InputPicture, area: int) -> tuple[int, int]:
    """(height, width) at the same aspect ratio, in multiples of 32."""
    ratio = picture.width / picture.height
    width = math.sqrt(area * ratio)
    return round(width / ratio / 32) * 32, round(width / 32) * 32


def refuse_picture_tokens(name: str, text: str) -> None:
    for token in (PICTURE_TOKEN, "<|video_pad|>"):
        if token in text:
            raise InvalidRequestError(f"{name} must not contain {token}, which stands for a picture")


def centred(frame: int, shape: tuple[int, ...]) -> tuple[int, int, int]:
    """The origin of a picture that lies at one position on the frame axis, with its middle at row 0 and column 0."""
    _, rows, columns = shape
    return frame, -rows // 2, -columns // 2
