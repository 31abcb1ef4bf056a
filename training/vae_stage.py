"""Trains the VAE's encoder to write the latent code, and its decoder to paint it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLQwenImage21
from torch import Tensor, nn

from training.latent_code import CHANNELS, GEOMETRY, GRID, MEAN, STD, STRIDE, vae_latents
from training.optimiser import Stage, fit
from training.scenes import Scene, draw, random_scene

ENCODER = Stage("encoder", steps=2500, muon_rate=6e-3, adam_rate=3e-3)
DECODER = Stage("decoder", steps=6000, muon_rate=5e-3, adam_rate=2e-3)
PATCH = 4
RGB = 3 * PATCH**2  # leading channels of a patch; alpha follows
CROP = 3  # tokens


def build() -> Any:
    vae: Any = AutoencoderKLQwenImage21(
        base_dim=32,
        decoder_base_dim=32,
        z_dim=CHANNELS,
        dim_mult=[1, 1, 1],
        num_res_blocks=1,
        temperal_downsample=[False, False],
        in_channels=4 * PATCH**2,
        out_channels=4 * PATCH**2,
        patch_size=PATCH,
        latents_mean=MEAN,
        latents_std=STD,
    )
    # Training never touches these slices: alpha is ignored and opaque, and the posterior has no spread.
    with torch.no_grad():
        vae.encoder.conv_in.weight[:, RGB:] = 0
        vae.decoder.conv_out.weight[RGB:] = 0
        vae.decoder.conv_out.bias[RGB:] = 1
        nn.init.dirac_(vae.post_quant_conv.weight)
        nn.init.dirac_(vae.quant_conv.weight)
        vae.quant_conv.weight[CHANNELS:] = 0
        vae.quant_conv.bias[CHANNELS:] = -20
    return vae


# The functions below run the stock modules' weights on channels-last pictures without a time axis,
# which is faster on a CPU. They hold for equal widths at every level.


def _conv(layer: Any, x: Tensor) -> Tensor:
    return F.conv2d(x, layer.weight, layer.bias, padding=layer.kernel_size[0] // 2)


def _norm(layer: Any, x: Tensor) -> Tensor:
    scale = torch.rsqrt((x * x).mean(1, keepdim=True) + 1e-12)
    return x * scale * layer.gamma.view(-1, 1, 1)


def _residuals(blocks: Any, x: Tensor) -> Tensor:
    for block in blocks:
        inner = _conv(block.conv1, F.silu(_norm(block.norm1, x)))
        x = x + _conv(block.conv2, F.silu(_norm(block.norm2, inner)))
    return x


def _middle(block: Any, x: Tensor) -> Tensor:
    x = _residuals(block.resnets[:1], x)
    attention = block.attentions[0]
    q, k, v = _conv(attention.to_qkv, _norm(attention.norm, x)).flatten(2).mT.chunk(3, dim=-1)
    mixed = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v
    return _residuals(block.resnets[1:], x + _conv(attention.proj, mixed.mT.unflatten(2, x.shape[2:])))


def encode(vae: Any, patches: Tensor) -> Tensor:
    net = vae.encoder
    x = F.conv2d(patches, net.conv_in.weight[:, :RGB], net.conv_in.bias, padding=1)
    for block in net.down_blocks:
        y = _residuals(block.resnets, x)
        x = x + y if block.downsampler is None else F.avg_pool2d(x, 2) + block.downsampler.resample(y)
    x = F.silu(_norm(net.norm_out, _middle(net.mid_block, x)))
    return _conv(vae.quant_conv, _conv(net.conv_out, x))[:, :CHANNELS]


def decode(vae: Any, latents: Tensor) -> Tensor:
    net = vae.decoder
    x = _middle(net.mid_block, _conv(net.conv_in, _conv(vae.post_quant_conv, latents)))
    for block in net.up_blocks:
        y = _residuals(block.resnets, x)
        if block.upsampler is not None:
            y = F.interpolate(x, scale_factor=2.0) + block.upsampler.resample[1](F.interpolate(y, scale_factor=2.0))
        x = y
    return F.conv2d(F.silu(_norm(net.norm_out, x)), net.conv_out.weight[:RGB], net.conv_out.bias[:RGB], padding=1)


def patches_of(scenes: Sequence[Scene]) -> Tensor:
    """True drawings in the VAE's patch layout, which orders a patch's pixels column by column."""
    pixels = torch.from_numpy(np.stack([np.asarray(draw(scene)) for scene in scenes])) / 127.5 - 1
    return F.pixel_unshuffle(pixels.permute(0, 3, 2, 1), PATCH).mT


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _encoder_loss(vae: Any, rng: np.random.Generator) -> Tensor:
    scenes = [random_scene(rng) for _ in range(8)]
    patches = patches_of(scenes)
    # References are often generated pictures, whose colours are slightly off.
    patches = patches + 0.02 * torch.randn(len(scenes), 3, 1, 1).repeat_interleave(PATCH**2, dim=1)
    return F.smooth_l1_loss(encode(vae, _channels_last(patches)), vae_latents(scenes), beta=0.05)


def _outline_crops(latents: Tensor, patches: Tensor) -> tuple[Tensor, Tensor]:
    """Three crops per picture, each round a token on the outline: flat areas teach little."""
    cut_latents, cut_patches = [], []
    n = STRIDE // PATCH
    for latent, patch in zip(latents, patches, strict=True):
        for token in torch.multinomial((1.001 - latent[4].abs()).flatten() ** 2, 3).tolist():
            top, left = (min(max(i - CROP // 2, 0), GRID - CROP) for i in divmod(token, GRID))
            cut_latents.append(latent[:, top : top + CROP, left : left + CROP])
            cut_patches.append(patch[:, top * n : (top + CROP) * n, left * n : (left + CROP) * n])
    return torch.stack(cut_latents), torch.stack(cut_patches)


def _decoder_loss(vae: Any, rng: np.random.Generator, progress: float) -> Tensor:
    whole = rng.random() < (0.15 if progress < 0.6 else 0.6)
    scenes = [random_scene(rng) for _ in range(4 if whole else 8)]
    latents, patches = vae_latents(scenes), patches_of(scenes)
    if not whole:
        latents, patches = _outline_crops(latents, patches)
    # The decoder learns to forgive the transformer's small errors, and colours pushed by guidance.
    noise = torch.randn_like(latents) + 0.5 * torch.randn_like(latents[:, :1])
    noise[:, GEOMETRY:] += torch.randn_like(latents[:, GEOMETRY:, :1, :1])
    noise[:, GEOMETRY:] *= 1.5
    latents = latents + 0.05 * torch.rand(len(latents), 1, 1, 1) * noise
    error = decode(vae, _channels_last(latents)) - patches
    return error.square().mean() + 0.3 * error.abs().mean()


def train(work: Path, seed: int) -> Any:
    torch.manual_seed(seed)
    vae = build()

    def is_hidden(name: str) -> bool:
        return name.endswith("weight") and "conv_out" not in name

    fit(DECODER, vae.decoder, is_hidden, lambda rng, done: {"pixels": _decoder_loss(vae, rng, done)}, work, seed)
    fit(ENCODER, vae.encoder, is_hidden, lambda rng, _: {"latents": _encoder_loss(vae, rng)}, work, seed)
    return vae
