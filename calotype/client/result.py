"""What a finished request gives."""

import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from calotype.atomic import write_file
from calotype.client import files
from calotype.errors import InvalidRequestError
from calotype.outputs import USUAL_FPS


@dataclass(frozen=True, eq=False)
class Trajectory:
    """Every step of a rollout, as torch tensors.

    `latents` is [outputs, steps + 1, ...], each shaped as the stock pipeline holds it between steps. Step i goes from
    `sigmas[i]` to `sigmas[i + 1]`, and the transformer is told `timesteps[i]`. `log_probs` is [outputs, steps], and 0
    for a step without noise. The embeddings are what the pipeline's arguments of those names take, where it has any.
    """

    latents: Any
    log_probs: Any
    sigmas: Any
    timesteps: Any
    prompt_embeds: Any = None
    negative_prompt_embeds: Any = None
    pooled_prompt_embeds: Any = None
    negative_pooled_prompt_embeds: Any = None


@dataclass(frozen=True)
class Result:
    """One of `images`, `frames` and `audios` is set, shaped as diffusers shapes it for the `output_type`.

    A video with sound has both `frames` and `audios`. `rate` is frames per second, or samples per second for audio
    alone. `sampling_rate` is the samples per second of any `audios`.

    `seeds[i]` makes output i again. `timings` is seconds by stage. `settings` is every argument, defaults included.
    `warnings` says what of the request had no effect, such as a LoRA's layers. `extras` has whatever else a diffusers
    pipeline returns, by its own names and with an entry for each output. `weights_version` counts the calls of
    `update_weights` whose weights made it.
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
    sampling_rate: int | None = None
    extras: dict[str, Any] = field(default_factory=dict, repr=False)
    trajectory: Trajectory | None = field(default=None, repr=False)
    weights_version: int = 0

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = True, fps: float | None = None) -> list[Path]:
        """Write pictures in the format of the suffix, video with any sound as .mp4, and sound alone as .wav.

        Returns the files. Several outputs go to `name-0.png`, `name-1.png` and so on. A PNG carries its prompt, seed
        and settings. `fps` replaces a video's frame rate; its sound keeps its own length.
        """
        if self.settings.get("output_type") == "latent":
            raise InvalidRequestError("latents cannot be saved as media; ask for another output_type")
        path = Path(path)
        kind = self._kind_saved_as(path)
        if fps is not None:
            files.check_fps(fps, kind)
        paths = files.output_paths(path, kind, len(getattr(self, kind)))
        for target in paths:
            if not overwrite and target.exists():
                raise FileExistsError(f"{target} exists")
        for index, target in enumerate(paths):
            if kind == "images":
                settings = self.settings | {"seed": self.seeds[index], "num_outputs_per_prompt": 1}
                content = files.encode_picture(_as_picture(self.images[index]), target.suffix, self.prompt, settings)
            elif kind == "frames":
                content = as_mp4(self, index, fps)
            else:
                content = files.encode_audio(self._sound(index))
            target.parent.mkdir(parents=True, exist_ok=True)
            write_file(target, content, overwrite=overwrite)
        return paths

    def _repr_png_(self) -> bytes | None:
        """For notebooks: the pictures side by side, or each video's first frame."""
        if self.settings.get("output_type") == "latent" or (self.images is None and self.frames is None):
            return None
        outputs = self.images if self.frames is None else [video[0] for video in self.frames]
        row = np.hstack([np.asarray(_as_picture(output)) for output in outputs])
        png = io.BytesIO()
        Image.fromarray(row).save(png, "PNG")
        return png.getvalue()

    def _kind_saved_as(self, path: Path) -> str:
        if self.images is not None:
            return "images"
        if self.frames is None or (self.audios is not None and path.suffix.lower() in files.SUFFIXES["audios"]):
            return "audios"
        return "frames"

    def _sound(self, index: int) -> files.Sound:
        rate: float | None = self.sampling_rate
        if rate is None and self.frames is None:
            rate = self.rate
        if not rate:
            raise InvalidRequestError("this pipeline states no sampling rate; write result.audios yourself")
        samples = np.atleast_2d(_as_array(self.audios[index]))
        return files.Sound(np.nan_to_num(samples).clip(-1, 1), int(rate))


def as_mp4(result: Result, index: int, fps: float | None = None) -> bytes:
    frames = [_as_picture(frame) for frame in result.frames[index]]
    sound = None if result.audios is None else result._sound(index)
    return files.encode_video(frames, fps or result.rate or USUAL_FPS, sound)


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
