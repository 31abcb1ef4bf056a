"""The latent space, fixed in advance so that the encoder, decoder and transformer can be trained apart.

Each token describes its own 16x16 pixels: nine signed distances to the outline, one longer-range
distance, and the two colours. Distances vary smoothly with a shape's place and size, which a small
transformer learns much faster than the sharp features that a free autoencoder settles on.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from training.scenes import COLOURS, OUTLINES, SIZE, Scene

STRIDE = 16
GRID = SIZE // STRIDE
CHANNELS = 16
GEOMETRY = 10  # leading channels; the colours follow
MEAN = [-0.45] * 9 + [-0.25] + [0.1] * 6
STD = [0.8] * 9 + [0.6] + [1.6] * 6

_SAMPLES = ((np.arange(3 * GRID) + 0.5) * STRIDE / 3).astype(np.float32)


def signed_distance(scene: Scene) -> NDArray[np.floating]:
    """Pixels to the outline, positive inside, at three by three points per token. Corners are mitred."""
    dx, dy = _SAMPLES[None, :] - scene.x, _SAMPLES[:, None] - scene.y
    rho = np.hypot(dx, dy)
    if scene.shape == "circle":
        return np.asarray(scene.radius - rho)
    tips, reach, valley, turn = OUTLINES[scene.shape]
    half = math.pi / tips
    # By symmetry, every point is judged against the one edge from a tip to the next valley.
    angle = np.abs((np.arctan2(dx, -dy) - turn + half) % (2 * half) - half)
    normal = math.atan2(1 - valley * math.cos(half), valley * math.sin(half))
    return np.asarray(scene.radius * reach * math.cos(normal) - rho * np.cos(angle - normal))


def vae_latents(scenes: Sequence[Scene]) -> torch.Tensor:
    """(scenes, channels, grid, grid), as the VAE reads and writes them."""
    distance = torch.from_numpy(np.stack([signed_distance(scene) for scene in scenes])).float()
    distance = torch.pixel_unshuffle(distance[:, None], 3)
    colours = torch.tensor([COLOURS[scene.colour] + COLOURS[scene.background] for scene in scenes]) / 127.5 - 1
    colours = colours[:, :, None, None].expand(-1, -1, GRID, GRID)
    return torch.cat([(distance / 12).tanh(), (distance[:, 4:5] / 48).tanh(), colours], dim=1)


def tokens(scenes: Sequence[Scene]) -> torch.Tensor:
    """(scenes, tokens, channels), normalised as the transformer sees them."""
    return (vae_latents(scenes).flatten(2).mT - torch.tensor(MEAN)) / torch.tensor(STD)
