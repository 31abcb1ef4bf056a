"""Encoding results as picture, video and audio files."""

import io
import json
import wave
import zlib
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from calotype import __version__
from calotype.errors import InvalidRequestError

USUAL_FPS = 16
FAST_PNG = {"compress_type": zlib.Z_RLE}
"""A decoder's grain leaves few repeats to find, so looking for none is four times as fast and about as small."""
SUFFIXES = {
    "images": (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp"),
    "frames": (".mp4",),
    "audios": (".wav",),
}


def output_paths(path: Path, kind: str, count: int) -> list[Path]:
    """Where `count` outputs that are saved as `path` go."""
    if path.suffix.lower() not in SUFFIXES[kind]:
        raise InvalidRequestError(f"cannot save {kind} as {path.name!r}; end the name in {', '.join(SUFFIXES[kind])}")
    if count == 1:
        return [path]
    return [path.with_stem(f"{path.stem}-{index}") for index in range(count)]


def encode_picture(picture: Image.Image, suffix: str, prompt: str | None, settings: Mapping[str, Any]) -> bytes:
    format_ = Image.registered_extensions()[suffix.lower()]
    options: dict[str, Any] = {}
    if format_ in ("JPEG", "BMP"):
        picture = over_white(picture)
    if format_ in ("JPEG", "WEBP"):
        options["quality"] = 95
    if format_ == "PNG":
        options |= FAST_PNG
        options["pnginfo"] = info = PngImagePlugin.PngInfo()
        info.add_text("Software", f"Calotype {__version__}")
        info.add_text("prompt", prompt or "")
        info.add_text("seed", str(settings["seed"]))
        info.add_text("settings", json.dumps(settings, ensure_ascii=False))
    content = io.BytesIO()
    picture.save(content, format_, **options)
    return content.getvalue()


def over_white(picture: Image.Image) -> Image.Image:
    """For formats without transparency."""
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")


def encode_video(frames: Sequence[Image.Image], fps: float) -> bytes:
    """H.264 in MP4, with the chroma layout that every player takes."""
    import av

    content = io.BytesIO()
    with av.open(content, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1001), options={"crf": "16"})
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = "yuv444p" if stream.width % 2 or stream.height % 2 else "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(frame.convert("RGB")), format="rgb24")))
        container.mux(stream.encode())
    return content.getvalue()


def encode_audio(samples: np.ndarray, rate: int) -> bytes:
    """16-bit WAV from [channels, samples] or [samples] in [-1, 1]."""
    if not rate:
        raise InvalidRequestError("this pipeline states no sampling rate; write result.audios yourself")
    channels = np.atleast_2d(samples)
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((len(channels), 2, rate, 0, "NONE", ""))
        file.writeframes((channels.T.clip(-1, 1) * 32767).round().astype("<i2").tobytes())
    return content.getvalue()
