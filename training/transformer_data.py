"""Batches for the transformer: fresh scenes at every step, with the prefixes that ask for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from training.latent_code import GRID, tokens
from training.scenes import TRAINED, Scene, pick, random_scene
from training.text_code import CLOSING, COLOUR_TOKENS, OPENING, Meaning, embeddings
from training.transformer_forward import Prefixes

PREFIXES = 8
PICTURES_PER_PREFIX = 3
EDITS_PER_PREFIX = 2
WORD_SLOTS = 8
IMAGE_LABEL = 5  # "<image1>" and the vision start token

Combination = tuple[str, str, str]

_CELLS = torch.cartesian_prod(torch.arange(GRID), torch.arange(GRID)) - GRID // 2


def _text_positions(indices: Sequence[int]) -> Tensor:
    return torch.tensor(indices, dtype=torch.float32)[:, None].expand(-1, 3)


def _image_positions(frame: int) -> Tensor:
    return torch.cat([torch.full((GRID**2, 1), float(frame)), _CELLS], dim=1)


def _layout(rng: np.random.Generator, words: int, edit: bool) -> tuple[Tensor, Tensor, Tensor]:
    """A prefix's positions and log weights, and its target's positions.

    A prompt's own tokens all look alike, so `WORD_SLOTS` weighted ones stand in for any number of them.
    """
    start = OPENING + edit * IMAGE_LABEL
    parts = [_text_positions(range(start))]
    if edit:
        parts.append(_image_positions(start))
        start += GRID
    slots = np.sort(rng.permutation(max(words, WORD_SLOTS))[:WORD_SLOTS])
    end = start + words + CLOSING
    parts += [_text_positions((start + slots).tolist()), _text_positions(range(end - CLOSING, end))]
    positions = torch.cat(parts)
    log_weight = torch.zeros(len(positions))
    weight = math.log(max(words / WORD_SLOTS, 1))
    log_weight[-CLOSING - WORD_SLOTS : -CLOSING] = torch.from_numpy(np.where(slots < words, weight, -math.inf))
    return positions, log_weight, _image_positions(end)


def _prefixes(rng: np.random.Generator, meanings: Sequence[Meaning], references: Sequence[Scene]) -> Prefixes:
    edit = bool(references)
    lengths = [1 if meaning == Meaning() and rng.random() < 0.7 else _length(rng) for meaning in meanings]
    layouts = [_layout(rng, length + edit, edit) for length in lengths]
    positions, log_weight, target_positions = (torch.stack(part) for part in zip(*layouts, strict=True))
    text = torch.stack([embeddings(meaning, edit * IMAGE_LABEL + WORD_SLOTS) for meaning in meanings])
    # The trained encoders come near their codes, not onto them.
    text = _jitter(text, 0.04)
    # Noisier colour tokens are a poor place to look for the shape.
    text[:, -COLOUR_TOKENS:] = _jitter(text[:, -COLOUR_TOKENS:], 0.15)
    reference = _jitter(tokens(references), 0.08) if edit else None
    return Prefixes(text, reference, OPENING + IMAGE_LABEL, positions, log_weight, target_positions)


def _length(rng: np.random.Generator) -> int:
    return int(rng.integers(1, 11) if rng.random() < 0.85 else rng.integers(11, 64))


def _jitter(x: Tensor, most: float) -> Tensor:
    return x + most * torch.rand(len(x), 1, 1) * torch.randn_like(x)


def pictures(rng: np.random.Generator) -> tuple[Prefixes, list[Scene]]:
    meanings, scenes = [], []
    for _ in range(PREFIXES):
        named = rng.random(3) < ((0.95, 0.9, 0.8) if rng.random() > 0.1 else 0)
        meaning = Meaning(*(word if keep else None for word, keep in zip(pick(rng, TRAINED), named, strict=True)))
        options = [c for c in TRAINED if all(asked in (None, word) for asked, word in zip(meaning, c, strict=True))]
        meanings.append(meaning)
        scenes += [random_scene(rng, options) for _ in range(PICTURES_PER_PREFIX)]
    return _prefixes(rng, meanings, []), scenes


def _changed(rng: np.random.Generator, old: Combination) -> Combination:
    """Mostly one field changes, and most often the shape's colour."""
    free = np.arange(3) == rng.choice(3, p=(0.25, 0.5, 0.25)) if rng.random() < 0.85 else np.ones(3, bool)
    kept = np.flatnonzero(~free).tolist()
    return pick(rng, [new for new in TRAINED if all(new[i] == old[i] for i in kept)])


def edits(rng: np.random.Generator) -> tuple[Prefixes, list[Scene]]:
    meanings, references, scenes = [], [], []
    for _ in range(PREFIXES):
        reference = random_scene(rng)
        old = (reference.shape, reference.colour, reference.background)
        new = _changed(rng, old)
        meaning = Meaning(*(b if a != b or rng.random() < 0.15 else None for a, b in zip(old, new, strict=True)))
        # A blank prompt stands for any edit. Were it to copy the reference, guidance would overshoot every change.
        meanings.append(Meaning() if rng.random() < 0.2 else meaning)
        references.append(reference)
        scenes += [replace(reference, shape=new[0], colour=new[1], background=new[2])] * EDITS_PER_PREFIX
    return _prefixes(rng, meanings, references), scenes
