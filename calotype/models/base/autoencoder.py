"""A stock VAE, seen from the transformer: pixels on one side, normalised tokens on the other."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from calotype.layers.positions import patchify, unpatchify
from calotype.models.base.uploads import to_device


class Autoencoder(nn.Module):
    """A token is a `patch` of the VAE's latents, and is `stride` pixels wide. A patch with three sides is for video.

    `statistics` are the mean and deviation of each feature of a token, if the VAE's config does not have them.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, vae: Any, patch: Sequence[int], stride: int, statistics: tuple[Tensor, Tensor] | None = None
    ) -> None:
        super().__init__()
        self.vae = vae
        self.patch = patch
        self.stride = stride
        self.channels = vae.config.get("z_dim") or vae.config.latent_channels
        mean, std = statistics or self._configured_statistics()
        self.register_buffer("mean", mean.to(vae.device, torch.float32))
        self.register_buffer("std", std.to(vae.device, torch.float32))

    def posterior(self, pixels: Tensor, tiling: bool) -> Tensor:
        """The mean and log-variance of the latents, side by side. Pixels that are latents already have neither."""
        if pixels.ndim == 4 and len(self.patch) == 3:
            pixels = pixels.unsqueeze(2)
        pixels = to_device(pixels, self.mean.device, self.vae.dtype)
        if pixels.shape[1] == self.channels:
            return pixels
        return private_copy(self.vae, tiling).encode(pixels).latent_dist.parameters

    def tokens(self, posterior: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """[n, tokens, width]: a draw from `posterior` or, without a generator, its mean."""
        if posterior.shape[1] == self.channels:
            return patchify(posterior, self.patch)
        latents, log_variance = posterior.chunk(2, dim=1)
        if generator is not None:
            noise = to_device(torch.randn(latents.shape, generator=generator, dtype=latents.dtype), latents.device)
            latents = latents + torch.exp(0.5 * log_variance.clamp(-30, 20)) * noise
        return ((patchify(latents, self.patch) - self.mean) / self.std).contiguous()

    def encode(self, pixels: Tensor, tiling: bool) -> Tensor:
        return self.tokens(self.posterior(pixels, tiling))

    def latents(self, tokens: Tensor, shape: Sequence[int]) -> Tensor:
        """What the VAE decodes. `tokens` may be only the first frames of a video of `shape` tokens."""
        latents = unpatchify(tokens * self.std + self.mean, (-1, *shape[1:]), self.patch)
        return latents.to(self.vae.dtype)

    def decode(self, tokens: Tensor, shape: Sequence[int], tiling: bool) -> Tensor:
        return self.decode_with(private_copy(self.vae, tiling), tokens, shape)

    def decode_with(self, vae: Any, tokens: Tensor, shape: Sequence[int]) -> Tensor:
        """One output at a time, which takes the least memory."""
        outputs = [vae.decode(self.latents(one, shape), return_dict=False)[0] for one in tokens.split(1)]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _configured_statistics(self) -> tuple[Tensor, Tensor]:
        config = self.vae.config
        if "scaling_factor" in config:
            return torch.tensor(config.shift_factor or 0.0), torch.tensor(1 / config.scaling_factor)
        by_channel = torch.tensor([config.latents_mean, config.latents_std])
        mean, std = by_channel.repeat_interleave(math.prod(self.patch), dim=1)
        return mean, std


def private_copy(vae: Any, tiling: bool) -> Any:
    """The VAE's weights with settings and frame caches of their own, so that calls cannot disturb each other."""
    vae = copy.copy(vae)
    if tiling:
        vae.enable_tiling()
    return vae
