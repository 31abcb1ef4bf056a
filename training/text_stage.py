"""Trains the text encoder to turn prompts into the text code."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

from training.optimiser import Stage, fit
from training.prompts import SYSTEM_TURN, build_tokenizer, random_prompt
from training.scenes import SIZE
from training.text_code import CLOSING, OPENING, WIDTH, embeddings

STAGE = Stage("text", steps=1600, muon_rate=6e-3, adam_rate=6e-3)
BATCH = 24
SLOTS = SIZE // 32  # image tokens along a reference's side


def build(tokenizer: Any) -> Any:
    settings: dict[str, Any] = {
        f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{token}|>")
        for name, token in [
            ("image", "image_pad"),
            ("video", "video_pad"),
            ("vision_start", "vision_start"),
            ("vision_end", "vision_end"),
        ]
    }
    settings["text_config"] = {
        "vocab_size": len(tokenizer),
        "hidden_size": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0,
            "mrope_section": [4, 2, 2],
            "mrope_interleaved": True,
        },
    }
    settings["vision_config"] = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_heads": 1,
        "out_hidden_size": WIDTH,
        "num_position_embeddings": 64,
        "deepstack_visual_indexes": [0],
    }
    model: Any = Qwen3VLForConditionalGeneration(Qwen3VLConfig(**settings))
    nn.init.normal_(model.get_input_embeddings().weight, std=0.1)
    # The vision tower outputs zero, so a reference acts only through its latents.
    for merger in (model.model.visual.merger, *model.model.visual.deepstack_merger_list):
        nn.init.zeros_(merger.linear_fc2.weight)
        nn.init.zeros_(merger.linear_fc2.bias)
    return model


def _positions(is_image: Tensor) -> Tensor:
    """The (frame, row, column) of each token in a sequence with at most one reference."""
    positions = torch.arange(len(is_image)).repeat(3, 1)
    if is_image.any():
        start = int(is_image.nonzero()[0])
        positions[:, is_image] = start + torch.cartesian_prod(*map(torch.arange, (1, SLOTS, SLOTS))).T
        positions[:, start + SLOTS**2 :] -= SLOTS**2 - SLOTS
    return positions


def _loss(language_model: Any, tokenizer: Any, rng: np.random.Generator) -> Tensor:
    edit = rng.random() < 0.35
    image = "<image1><|vision_start|>" + "<|image_pad|>" * SLOTS**2 + "<|vision_end|>" if edit else ""
    prompts, meanings = zip(*(random_prompt(rng, edit) for _ in range(BATCH)), strict=True)
    turns = [f"{SYSTEM_TURN}<|im_start|>user\n{image}{text}<|im_end|>\n<|im_start|>assistant\n" for text in prompts]
    rows = tokenizer(turns).input_ids
    dropped = len(tokenizer.encode(SYSTEM_TURN))
    targets = [embeddings(m, len(row) - dropped - OPENING - CLOSING) for m, row in zip(meanings, rows, strict=True)]
    weights = [torch.tensor([0.2] * (len(target) - CLOSING) + [1.0] * CLOSING) for target in targets]

    # Padding goes on the right, where causal attention never looks.
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    is_image = ids[0] == tokenizer.convert_tokens_to_ids("<|image_pad|>")
    hidden = language_model(
        inputs_embeds=language_model.embed_tokens(ids) * ~is_image[:, None],
        position_ids=_positions(is_image)[:, None].expand(-1, BATCH, -1),
        attention_mask=torch.ones_like(ids),
        use_cache=False,
    ).last_hidden_state[:, dropped:]
    error = F.mse_loss(hidden, pad_sequence(targets, batch_first=True), reduction="none").sum(-1)
    weight = pad_sequence(weights, batch_first=True) * ~is_image[dropped:]
    return (error * weight).sum() / weight.sum()


def train(work: Path, seed: int) -> tuple[Any, Any]:
    """The tokenizer and the trained encoder."""
    torch.manual_seed(seed)
    tokenizer = build_tokenizer()
    model = build(tokenizer)
    language_model = model.model.language_model
    # The pipeline reads the hidden states from before the final norm.
    norm, language_model.norm = language_model.norm, nn.Identity()
    fit(
        STAGE,
        language_model,
        lambda name: "layers" in name,
        lambda rng, _: {"code": _loss(language_model, tokenizer, rng)},
        work,
        seed,
    )
    language_model.norm = norm
    return tokenizer, model
