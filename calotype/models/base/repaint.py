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
from calotype.segments import Repaint

if TYPE_CHECKING:
    from calotype.models.base.segment_family import SegmentFamily

_SOURCE = "repaint source"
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
    encoded = {_SOURCE: torch.cat(draws).to(family.latent_dtype or family.dtype)}
    if repaint.keeps_unmasked:
        # The mask may vary within a token, so it is made at the size of the latents and cut up like them.
        mask = F.interpolate(pictures.mask(picture), posterior.shape[-2:])
        mask = mask.expand(-1, autoencoder.channels, -1, -1)
        encoded[_MASK] = patchify(mask, autoencoder.patch[-2:]).to(family.device) > 0
    return encoded


def noised_source(state: DiffusionRequestState) -> Tensor:
    """The source picture with as much of the request's noise as the coming step expects."""
    sigma = float(state.scheduler.sigmas[state.step_index])
    return torch.lerp(state.encoded[_SOURCE], state.encoded["latents"], sigma)


def keep_unmasked(state: DiffusionRequestState) -> Tensor:
    """The latents after a step, with the source picture put back outside the mask."""
    assert state.latents is not None
    kept = state.encoded[_SOURCE] if state.denoise_completed else noised_source(state)
    return torch.where(state.encoded[_MASK], state.latents, kept)
