"""A request's pictures and mask on their way to the encoders, and a cropped result on its way back."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from diffusers.image_processor import VaeImageProcessor
from diffusers.video_processor import VideoProcessor
from PIL import Image
from torch import Tensor

from calotype.errors import InvalidRequestError, describe
from calotype.models.base.autoencoder import Autoencoder
from calotype.models.base.state import Overlay
from calotype.request import DiffusionSamplingParams
from calotype.segments import Picture, Repaint


class InputPictures:
    """Reads the pictures among `inputs`. Intake may have resized them already: see `Planner.picture_readings`."""

    def __init__(self, inputs: Mapping[str, Any], autoencoder: Autoencoder, repaint: Repaint | None) -> None:
        self._inputs = inputs
        self._repaint = repaint
        self._stride = autoencoder.stride
        self._processor = VaeImageProcessor(vae_scale_factor=self._stride, vae_latent_channels=autoencoder.channels)
        self._resized: dict[Picture, Any] = {}
        self._region: tuple[int, int, int, int] | None = None
        if repaint is not None and repaint.crop_padding is not None:
            height, width = self._sides(repaint.picture)
            with _refusing("mask_image"):
                self._region = self._processor.get_crop_region(self._mask(), width, height, repaint.crop_padding)

    def resized(self, picture: Picture) -> Any:
        """The caller's picture or tensor, at `picture.size` if there is one."""
        if picture not in self._resized:
            source = self._given(picture.argument, picture.index)
            if isinstance(source, Image.Image):
                source = source.convert(picture.mode)
            if picture.size is not None:
                source = self._processor.resize(source, *picture.size)
            self._resized[picture] = source
        return self._resized[picture]

    def pixels(self, picture: Picture) -> Tensor:
        """[1, channels, height, width], from -1 to 1."""
        height, width = self._sides(picture)
        with _refusing(picture.argument):
            source = self.resized(picture)
            if picture.fit == "crop":
                left = (source.width - width) // 2
                top = (source.height - height) // 2
                source = source.crop((left, top, left + width, top + height))
            elif picture.fit == "mirror":
                source = _mirrored(source, height, width, self._stride)
            if picture.mode is None and isinstance(source, Image.Image):
                source = source.convert("RGB")
            pixels = self._preprocess(self._processor, source, picture)
        if pixels.shape[1] not in (len(picture.mode or "RGB"), self._processor.config.vae_latent_channels):
            raise InvalidRequestError(f"{picture.argument} has {pixels.shape[1]} channels, which the VAE cannot read")
        return pixels

    def mask(self, picture: Picture) -> Tensor:
        """[1, 1, height, width] at the size of `picture`. It is 1 where that is to be repainted, and otherwise 0."""
        processor = VaeImageProcessor(
            vae_scale_factor=self._stride, do_normalize=False, do_binarize=True, do_convert_grayscale=True
        )
        with _refusing("mask_image"):
            return self._preprocess(processor, self._mask(), picture)

    def overlay(self, picture: Picture) -> Overlay:
        assert self._region is not None
        return Overlay(self.resized(picture), self._mask(), self._region)

    def _preprocess(self, processor: Any, source: Any, picture: Picture) -> Tensor:
        if isinstance(source, Tensor):
            source = source.clone()  # the processor binarises in place
        if self._region is None or picture.fit != "stretch":
            return processor.preprocess(source, *self._sides(picture))
        return processor.preprocess(source, *self._sides(picture), "fill", self._region)

    def _sides(self, picture: Picture) -> tuple[int, int]:
        rows, columns = picture.shape[-2:]
        return rows * self._stride, columns * self._stride

    def _mask(self) -> Any:
        mask = self._given("mask_image", 0)
        if not isinstance(mask, Image.Image):
            return mask
        mask = mask.convert("RGB")
        if self._repaint is not None and self._repaint.pastes and self._repaint.picture.size:
            return self._processor.resize(mask, *self._repaint.picture.size)  # the region is one of both
        return mask

    def _given(self, argument: str, index: int) -> Any:
        given = self._inputs[argument]
        if isinstance(given, list):
            given = given[index]
        if isinstance(given, Tensor):
            return given.reshape(1, -1, *given.shape[-2:]).to(torch.result_type(given, 1.0))
        return given


def _mirrored(picture: Image.Image, height: int, width: int, stride: int) -> Image.Image:
    """The picture in the middle of a larger one. The edge of a tiny one is repeated too."""
    left = (width - picture.width) // 2
    top = (height - picture.height) // 2
    margins = ((top, height - picture.height - top), (left, width - picture.width - left), (0, 0))
    mode: Any = "reflect" if min(picture.size) > stride else "symmetric"
    return Image.fromarray(np.pad(np.asarray(picture), margins, mode))


def video_pixels(video: Any, sampling: DiffusionSamplingParams) -> Tensor:
    """A list of pictures, or a batch of floats, as [n, channels, frames, height, width] from -1 to 1."""
    if isinstance(video, list):
        video = [frame.convert("RGB") for frame in video]
    return VideoProcessor().preprocess_video(video, sampling.height, sampling.width)


def paste_back(results: Any, overlay: Overlay) -> np.ndarray:
    """Each of `results`, which are 8-bit pictures of the overlay's region, inside the caller's picture."""
    processor = VaeImageProcessor()
    pasted = [
        processor.apply_overlay(overlay.mask, overlay.picture, Image.fromarray(result), overlay.region)
        for result in results
    ]
    return np.stack([np.asarray(picture) for picture in pasted])


@contextlib.contextmanager
def _refusing(argument: str) -> Iterator[None]:
    """diffusers' processor checks little, and stumbles over what it cannot read."""
    try:
        yield
    except (ValueError, ZeroDivisionError) as error:
        raise InvalidRequestError(f"cannot use {argument} ({describe(error)})") from error
