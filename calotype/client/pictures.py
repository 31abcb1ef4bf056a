"""Pictures as people have them, turned into upright 8-bit RGB or RGBA ones."""

import io
import os
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from calotype.errors import InvalidRequestError

# Raster formats only: Pillow would hand some others to an outside program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO")


def load_picture(source: Any, argument: str, max_pixels: int) -> Image.Image:
    """`source` is a path, a file's bytes, an open binary file, a PIL picture or an array of pixels."""
    path: Any = None
    if isinstance(source, str | os.PathLike):
        path = source
    elif isinstance(source, ImageFile.ImageFile):
        path = source.filename
    name = f"{argument} {os.fspath(path)[:200]!r}" if path else argument
    try:
        if isinstance(source, np.ndarray):
            height, width = (*source.shape, 1, 1)[:2]  # too few axes are refused below
            _check_size(name, (width, height), max_pixels)
            return _ordinary(_from_array(source, name))
        if isinstance(source, Image.Image):
            _check_size(name, source.size, max_pixels)
            return _ordinary(source)
        if isinstance(source, bytes | bytearray | memoryview):
            source = io.BytesIO(source)
        elif isinstance(source, str | os.PathLike):
            source = os.path.expanduser(source)
        elif not isinstance(source, io.IOBase):
            raise InvalidRequestError(
                f"{name} must be a path, bytes, a PIL picture or an array, not {type(source).__name__}"
            )
        Image.init()
        formats = [format_ for format_ in _FORMATS if format_ in Image.OPEN]
        with Image.open(source, formats=formats) as picture:
            _check_size(name, picture.size, max_pixels)
            return _ordinary(picture)
    except InvalidRequestError:
        raise
    except FileNotFoundError:
        hint = "; URLs are not fetched" if "://" in str(source) else ""
        raise InvalidRequestError(f"{name} does not exist{hint}") from None
    except UnidentifiedImageError:
        raise InvalidRequestError(f"{name} is not a picture in a known format ({', '.join(_FORMATS)})") from None
    except Exception as error:  # Pillow's decoders raise many types for a damaged file
        raise InvalidRequestError(f"cannot read {name}: {error}") from error


def _check_size(name: str, size: tuple[int, int], max_pixels: int) -> None:
    width, height = size
    if not 0 < width * height <= max_pixels:
        raise InvalidRequestError(f"{name} is {width}x{height}; it must have 1 to max_input_pixels={max_pixels} pixels")


def _ordinary(picture: Image.Image) -> Image.Image:
    upright = ImageOps.exif_transpose(picture)  # a loaded copy of the current frame
    if upright.mode.startswith("I") or upright.mode == "F":  # Pillow would clip these at 255 rather than scale them
        values = np.asarray(upright)
        if upright.mode != "F":
            values = values.clip(0, 65535).astype(np.uint16)
        upright = _from_array(values, "the picture")
    return upright.convert("RGBA" if upright.has_transparency_data else "RGB")


def _from_array(pixels: np.ndarray, name: str) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[:, :, 0]
    if pixels.ndim != 2 and not (pixels.ndim == 3 and pixels.shape[2] in (2, 3, 4)):
        raise InvalidRequestError(
            f"{name} must be shaped (height, width) or (height, width, 1 to 4), not {pixels.shape}"
        )
    kind = pixels.dtype.kind
    white = 255
    if kind in "fb":  # floats and booleans
        white = 1
    elif kind == "u" and pixels.itemsize == 2:
        white = 65535
    if kind not in "fbui" or not (pixels.min() >= 0 and pixels.max() <= white):
        raise InvalidRequestError(f"{name} is an array of {pixels.dtype}, so its values must lie from 0 to {white}")
    if white != 255:
        pixels = np.rint(pixels * np.float64(255 / white))
    return Image.fromarray(pixels.astype(np.uint8))
