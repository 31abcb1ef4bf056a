"""Image-to-image and inpainting on the workers, for any family with a flow schedule."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

from calotype.errors import InvalidRequestError
from calotype.layers.positions import patchify
from calotype.models.base.pictures import InputPictures
from calotype.models.base.state import DiffusionRequestState
from calotype.models.base.uploads import to_device
from calotype.segments import Repaint

if TYPE_CHECKING:
    from calotype.models.base.segment_family import SegmentFamily

SOURCE = "repaint source"
NOISE = "repaint noise"
"""What the source is noised with, if not the request's starting latents."""
_MASK = "repaint mask"


def encode_repaint(
    family: SegmentFamily, state: DiffusionRequestState, repaint: Repaint, pictures: InputPictures
) -> dict[str, Tensor]:
    """The source picture as latents for each output and, for inpainting, a mask of their features."""
    autoencoder = family.autoencoder
    picture = repaint.picture

    def encode() -> Tensor:
        return autoencoder.posterior(pictures.pixels(picture), family.tiles_encoding(state))

    posterior = family.cached_picture(state, picture, "posterior", encode)  # never a draw, which has the seed in it
    if posterior.shape[2:] != tuple(side * size for side, size in zip(picture.shape, autoencoder.patch, strict=True)):
        raise InvalidRequestError(f"{picture.argument} holds latents of another size than height and width call for")
    draws = [autoencoder.tokens(posterior, generator if repaint.samples else None) for generator in state.generators]
    encoded = {SOURCE: torch.cat(draws).to(family.latent_dtype or family.dtype)}
    if not repaint.keeps_unmasked:
        return encoded
    if repaint.blends_tokens:
        mask = F.interpolate(pictures.mask(picture), picture.shape[-2:], mode="bilinear").reshape(1, -1, 1)
    else:  # it may vary within a token, so it is made at the size of the latents and cut up like them
        mask = F.interpolate(pictures.mask(picture), posterior.shape[-2:])
        mask = patchify(mask.expand(-1, autoencoder.channels, -1, -1), autoencoder.patch[-2:])
    return encoded | {_MASK: to_device(mask, family.device, encoded[SOURCE].dtype)}


def noised_source(state: DiffusionRequestState) -> Tensor:
    """The source picture with as much of the request's noise as the coming step expects."""
    sigma = float(state.scheduler.sigmas[state.step_index])
    return torch.lerp(state.encoded[SOURCE], state.encoded.get(NOISE, state.encoded["latents"]), sigma)


def keep_unmasked(state: DiffusionRequestState) -> Tensor:
    """The latents after a step, with the source picture put back outside the mask."""
    assert state.latents is not None
    kept = state.encoded[SOURCE] if state.denoise_completed else noised_source(state)
    return torch.lerp(kept, state.latents.to(kept.dtype), state.encoded[_MASK])
