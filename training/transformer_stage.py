"""Trains the transformer by flow matching, helped by throw-away heads that ask for the shape's geometry."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import QwenImage21Transformer2DModel
from torch import Tensor, nn

from training import text_code, transformer_data
from training.latent_code import CHANNELS, GRID, STRIDE, tokens
from training.optimiser import HAS_BFLOAT16, Stage, fit
from training.scenes import RADII, SHAPES, SIZE, Scene
from training.transformer_forward import HEAD_DIM, HEADS, ROPE_AXES, SLOW_TIME_FEATURES, WIDTH, predict, target_layer

STAGE = Stage("transformer", steps=8000, muon_rate=4e-3, adam_rate=2e-3)
LAYERS = 5
EDIT_SHARE = 0.2
LAST_TIME = 0.1  # the scheduler's last step starts here

# What the heads are asked for, per token, and the weight of each answer at each layer.
HINT_SIZES = {"place": 2, "offset": 2, "radius": 1, "kind": len(SHAPES), "clean": CHANNELS}
HINT_WEIGHTS = {
    "place": (0.2, 0.05, 0, 0, 0),
    "offset": (0, 0.15, 0.2, 0.1, 0),
    "radius": (0, 0.02, 0.04, 0.02, 0),
    "kind": (0, 0.03, 0.03, 0, 0),
    "clean": (0, 0, 0.1, 0.3, 0),
}

_CENTRES = (torch.cartesian_prod(torch.arange(GRID), torch.arange(GRID)) + 0.5) * STRIDE


def build() -> Any:
    model: Any = QwenImage21Transformer2DModel(
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        num_layers=LAYERS,
        num_attention_heads=HEADS,
        attention_head_dim=HEAD_DIM,
        context_in_dim=text_code.WIDTH,
        mlp_ratio=2,
        axes_dims_rope=ROPE_AXES,
    )
    with torch.no_grad():
        model.time_text_embed.timestep_embedder.linear_1.weight *= 3 * SLOW_TIME_FEATURES
        model.txt_in.out_layer.weight *= 3
        for block in model.transformer_blocks:
            block.attn.norm_q.weight.fill_(1.4)
            block.attn.norm_k.weight.fill_(1.4)
        # There are no biases, so the gates are opened along the time embedding's mean direction.
        time = torch.linspace(0, 1, 32)
        mean = F.silu(model.time_text_embed(time, time)).mean(0)
        model.modulation[1].weight.view(2, 2, WIDTH, WIDTH)[:, 1] += 0.8 * mean / mean.square().sum()
    return model


def _hints(scenes: Sequence[Scene], clean: Tensor) -> dict[str, Tensor]:
    centres = torch.tensor([(scene.y, scene.x) for scene in scenes], dtype=torch.float32)
    radii = torch.tensor([scene.radius for scene in scenes], dtype=torch.float32)
    kinds = torch.tensor([SHAPES.index(scene.shape) for scene in scenes])
    return {
        "place": (_CENTRES - SIZE / 2) / 32,
        "offset": (_CENTRES - centres[:, None]) / 32,
        "radius": (radii[:, None, None] - sum(RADII) / 2) / 8,
        "kind": F.one_hot(kinds, len(SHAPES))[:, None].float(),
        "clean": clean,
    }


def _hint_loss(heads: Any, outputs: list[Tensor], hints: dict[str, Tensor]) -> Tensor:
    terms = []
    for index, (head, output) in enumerate(zip(heads, outputs, strict=False)):
        answers = head(output).split(list(HINT_SIZES.values()), dim=-1)
        for name, answer in zip(HINT_SIZES, answers, strict=True):
            if weight := HINT_WEIGHTS[name][index]:
                terms.append(weight * F.smooth_l1_loss(answer, hints[name].expand_as(answer), beta=0.2))
    return torch.stack(terms).sum()


def _times(count: int) -> Tensor:
    """Logit-normal, with extra weight on the first step of sampling."""
    time = torch.sigmoid(0.2 + 1.1 * torch.randn(count)).clamp(min=LAST_TIME)
    return torch.where(torch.rand(count) < 0.08, (0.9 + 0.15 * torch.rand(count)).clamp(max=1), time)


def _loss(
    parts: nn.ModuleDict, run_target: Callable[..., Tensor], rng: np.random.Generator, progress: float
) -> dict[str, Tensor]:
    edit = rng.random() < EDIT_SHARE
    prefixes, scenes = transformer_data.edits(rng) if edit else transformer_data.pictures(rng)
    clean = tokens(scenes)
    noise, time = torch.randn(clean.shape), _times(len(scenes))
    noisy = clean.lerp(noise, time[:, None, None])
    velocity, outputs = predict(parts["model"], prefixes, noisy, time, run_target, bfloat16=HAS_BFLOAT16)
    fade = min(1.0, max(0.1, 2 - 2.5 * progress))
    return {
        "edit" if edit else "picture": F.mse_loss(velocity, noise - clean),
        "hints": fade * _hint_loss(parts["heads"], outputs, _hints(scenes, clean)),
    }


def train(work: Path, seed: int) -> Any:
    torch.manual_seed(seed)
    heads = nn.ModuleList(nn.Linear(WIDTH, sum(HINT_SIZES.values())) for _ in range(LAYERS - 1))
    parts = nn.ModuleDict({"model": build(), "heads": heads})
    loss = partial(_loss, parts, torch.compile(target_layer, dynamic=False))
    fit(STAGE, parts, lambda name: "transformer_blocks" in name or "txt_in" in name, loss, work, seed)
    return parts["model"]
