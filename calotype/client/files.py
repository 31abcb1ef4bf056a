"""Encoding results as picture, video and audio files."""

from __future__ import annotations

import io
import json
import wave
import zlib
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from calotype import __version__
from calotype.errors import InvalidRequestError

if TYPE_CHECKING:
    import av
    from av.container import OutputContainer

FAST_PNG = {"compress_type": zlib.Z_RLE}
"""A decoder's grain leaves few repeats to find, so looking for none is four times as fast and about as small."""
SUFFIXES = {
    "images": (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp"),
    "frames": (".mp4",),
    "audios": (".wav",),
}
_MIN_FPS = 0.001
_MAX_FPS = 1000  # an MP4 states its length in milliseconds
_AAC_BITS_PER_CHANNEL = 96_000  # each second


class Sound(NamedTuple):
    """`samples` is [channels, samples] in [-1, 1], and `rate` is samples per second."""

    samples: np.ndarray
    rate: int


def check_fps(fps: Any, kind: str) -> None:
    """Raise unless outputs of `kind` can be saved with this frame rate."""
    if kind != "frames":
        raise InvalidRequestError(f"fps applies only to a video that is saved as .mp4, not to {kind}")
    if (
        isinstance(fps, bool)
        or not isinstance(fps, int | float | Fraction | np.number)
        or not _MIN_FPS <= fps <= _MAX_FPS
    ):
        raise InvalidRequestError(f"fps must be a positive number, from {_MIN_FPS} to {_MAX_FPS}, not {fps!r}")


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


def encode_video(frames: Sequence[Image.Image], fps: float, sound: Sound | None = None) -> bytes:
    """H.264 and AAC in MP4. Both start at time 0."""
    import av

    content = io.BytesIO()
    with av.open(content, "w", format="mp4") as container:
        packets = _video_track(container, frames, fps)
        if sound is not None and sound.samples.size:
            packets += _sound_track(container, sound)
        # In the order of time, so that a player finds each moment's frame and sound together.
        container.mux(sorted(packets, key=lambda packet: (packet.dts or 0) * packet.time_base))
    return content.getvalue()


def _video_track(container: OutputContainer, frames: Sequence[Image.Image], fps: float) -> list[av.Packet]:
    """BT.709 in limited range, tagged so that no player has to guess, with the chroma layout that all of them take."""
    import av
    from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

    stream = container.add_stream("libx264", rate=Fraction(float(fps)).limit_denominator(1001), options={"crf": "16"})
    stream.width, stream.height = frames[0].size
    stream.pix_fmt = "yuv444p" if stream.width % 2 or stream.height % 2 else "yuv420p"
    stream.colorspace = Colorspace.ITU709
    stream.color_range = ColorRange.MPEG
    stream.color_primaries = ColorPrimaries.BT709
    stream.color_trc = ColorTrc.BT709
    reformatter = VideoReformatter()
    packets = []
    for frame in frames:
        rgb = av.VideoFrame.from_ndarray(np.asarray(frame.convert("RGB")), format="rgb24")
        yuv = reformatter.reformat(
            rgb, format=stream.pix_fmt, dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
        )
        packets += stream.encode(yuv)
    return packets + stream.encode()


def _sound_track(container: OutputContainer, sound: Sound) -> list[av.Packet]:
    """AAC knows only some rates. The encoder resamples any other to the next one above it."""
    import av

    known_rates = av.Codec("aac", "w").audio_rates or [sound.rate]
    rate = min((known for known in known_rates if known >= sound.rate), default=max(known_rates))
    layout = f"{len(sound.samples)}c"  # the usual layout of so many channels
    stream = container.add_stream("aac", rate=rate, layout=layout)
    stream.bit_rate = _AAC_BITS_PER_CHANNEL * len(sound.samples)
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound.samples, np.float32), format="fltp", layout=layout)
    frame.sample_rate = sound.rate
    frame.time_base = Fraction(1, sound.rate)
    frame.pts = 0  # the encoder's lead-in then lies before time 0, where players skip it
    return stream.encode(frame) + stream.encode()


def encode_audio(sound: Sound) -> bytes:
    """16-bit WAV."""
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((len(sound.samples), 2, sound.rate, 0, "NONE", ""))
        file.writeframes((sound.samples.T.astype(np.float32) * 32767).round().astype("<i2").tobytes())
    return content.getvalue()
