"""What a finished request gives."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from calotype.atomic import write_file
from calotype.client import files
from calotype.errors import InvalidRequestError


@dataclass(frozen=True)
class Result:
    """One of `images`, `frames` and `audios` is set, shaped as diffusers shapes it for the `output_type`.

    `seeds[i]` makes output i again. `timings` is seconds by stage. `settings` is every argument, defaults included.
    `rate` is frames or samples per second. `warnings` says what of the request had no effect, such as a LoRA's layers.
    """

    images: Any = field(default=None, repr=False)
    frames: Any = field(default=None, repr=False)
    audios: Any = field(default=None, repr=False)
    prompt: str | None = None
    seeds: list[int] = field(default_factory=list)
    timings: dict[str, float] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    rate: float | None = None
    peak_memory_mb: float = 0.0
    warnings: list[str] = field(default_factory=list)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = True) -> list[Path]:
        """Write pictures in the format of the suffix, video as .mp4 and audio as .wav. Returns the files.

        Several outputs go to `name-0.png`, `name-1.png` and so on. A PNG carries its prompt, seed and settings.
        """
        if self.settings.get("output_type") == "latent":
            raise InvalidRequestError("latents cannot be saved as media; ask for another output_type")
        kind = next((kind for kind in ("images", "frames") if getattr(self, kind) is not None), "audios")
        outputs = getattr(self, kind)
        paths = files.output_paths(Path(path), kind, len(outputs))
        for target in paths:
            if not overwrite and target.exists():
                raise FileExistsError(f"{target} exists")
        for index, (target, output) in enumerate(zip(paths, outputs, strict=True)):
            if kind == "images":
                settings = self.settings | {"seed": self.seeds[index], "num_outputs_per_prompt": 1}
                content = files.encode_picture(_as_picture(output), target.suffix, self.prompt, settings)
            elif kind == "frames":
                content = files.encode_video([_as_picture(frame) for frame in output], self.rate or files.USUAL_FPS)
            else:
                content = files.encode_audio(_as_array(output), int(self.rate or 0))
            target.parent.mkdir(parents=True, exist_ok=True)
            write_file(target, content, overwrite=overwrite)
        return paths


def to_pictures(pixels: np.ndarray) -> list[Any]:
    """uint8 [..., height, width, channels] as nested lists of PIL pictures."""
    if pixels.ndim > 4:
        return [to_pictures(part) for part in pixels]
    if pixels.shape[-1] == 1:
        pixels = pixels[..., 0]
    return list(map(Image.fromarray, pixels))


def _as_array(output: Any) -> np.ndarray:
    return output if isinstance(output, np.ndarray) else output.float().cpu().numpy()


def _as_picture(output: Any) -> Image.Image:
    if isinstance(output, Image.Image):
        return output
    if not isinstance(output, np.ndarray):  # a tensor has its channels first
        output = np.moveaxis(_as_array(output), 0, -1)
    return to_pictures((output[None] * 255).round().astype(np.uint8))[0]
