"""A training pass over the stock transformer's weights, in which several targets share one prefix."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

HEADS = 4
HEAD_DIM = 32
WIDTH = HEADS * HEAD_DIM
ROPE_AXES = (4, 14, 14)
# Faster time features only add noise, and would make the model sensitive to a timestep's rounding.
SLOW_TIME_FEATURES = (torch.arange(256) % 128 >= 56).float()

_FREQUENCIES = torch.block_diag(*(10000.0 ** (-torch.arange(0, n, 2)[None] / n) for n in ROPE_AXES))

KeysValues = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Prefixes:
    """A batch of prefixes of equal length. Positions are (frame, row, column)."""

    text: Tensor  # (prefixes, tokens, width)
    reference: Tensor | None  # (prefixes, tokens, channels)
    reference_at: int  # how many text tokens come before it
    positions: Tensor  # (prefixes, all tokens, 3)
    log_weight: Tensor  # (prefixes, all tokens), added to a key's attention logits
    target_positions: Tensor  # (prefixes, target tokens, 3)


def _rotation(positions: Tensor) -> Tensor:
    angles = (positions @ _FREQUENCIES)[:, :, None]
    return torch.stack([angles.cos(), angles.sin()])


def _heads(x: Tensor, linear: Tensor, gain: Tensor, rotation: Tensor) -> Tensor:
    # Reordering both queries and keys from interleaved pairs to halves keeps their products, and vectorises.
    linear = linear.view(HEADS, -1, 2, WIDTH).transpose(1, 2).reshape(WIDTH, WIDTH)
    x = F.linear(x, linear).unflatten(-1, (HEADS, HEAD_DIM))
    real, imaginary = F.rms_norm(x.float(), (HEAD_DIM,), gain.view(-1, 2).T.flatten(), 1e-6).chunk(2, dim=-1)
    cos, sin = rotation
    return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1).to(x.dtype).transpose(1, 2)


def _norm(x: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, (WIDTH,), eps=1e-6) * (1 + scale)


def _modulation(model: Any, time: Tensor) -> tuple[Tensor, Tensor]:
    """Each layer's two scales and two gates, then the output's scale."""
    embedder = model.time_text_embed
    embedding = F.silu(embedder.timestep_embedder(embedder.time_proj(time) * SLOW_TIME_FEATURES))
    scale1, gate1, scale2, gate2 = model.modulation[1](embedding)[:, None].chunk(4, dim=-1)
    return torch.stack([scale1, gate1.tanh(), scale2, gate2.tanh()]), model.norm_out.linear(embedding)[:, None]


def _weights(block: Any) -> list[Tensor]:
    attention, mlp = block.attn, block.img_mlp
    layers = [attention.to_q, attention.norm_q, attention.to_k, attention.norm_k, attention.to_v, attention.to_out[0]]
    return [layer.weight for layer in (*layers, mlp.gate_layer, mlp.proj, mlp.out)]


def layer(
    weights: list[Tensor], x: Tensor, modulation: Tensor, rotation: Tensor, bias: Tensor, past: KeysValues | None
) -> tuple[Tensor, KeysValues]:
    to_q, norm_q, to_k, norm_k, to_v, to_out, gate, up, down = weights
    scale1, gate1, scale2, gate2 = modulation
    y = _norm(x, scale1)
    q, k = _heads(y, to_q, norm_q, rotation), _heads(y, to_k, norm_k, rotation)
    v = F.linear(y, to_v).unflatten(-1, (HEADS, HEAD_DIM)).transpose(1, 2)
    if past is not None:
        k, v = torch.cat([past[0], k], dim=2), torch.cat([past[1], v], dim=2)
    mixed = ((q @ k.mT).float() * HEAD_DIM**-0.5 + bias).softmax(-1) @ v
    x = x + gate1 * F.linear(mixed.transpose(1, 2).flatten(2), to_out)
    y = _norm(x, scale2)
    return x + gate2 * F.linear(F.silu(F.linear(y, gate)) * F.linear(y, up), down), (k, v)


def target_layer(
    weights: list[Tensor], x: Tensor, modulation: Tensor, rotation: Tensor, bias: Tensor, past: KeysValues
) -> Tensor:
    share = len(x) // len(past[0])
    keys, values = (t[:, None].expand(-1, share, -1, -1, -1).flatten(0, 1) for t in past)
    return layer(weights, x, modulation, rotation, bias, (keys, values))[0]


def predict(
    model: Any,
    prefixes: Prefixes,
    noisy: Tensor,
    time: Tensor,
    run_target: Callable[..., Tensor] = target_layer,
    bfloat16: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    """The velocity and each layer's output. Consecutive runs of `noisy` belong to one prefix each."""
    share = len(noisy) // len(prefixes.text)
    prefix = model.txt_in(prefixes.text)
    visible = torch.ones(2 * prefixes.log_weight.shape[1:], dtype=torch.bool).tril()
    if prefixes.reference is not None:
        start, end = prefixes.reference_at, prefixes.reference_at + prefixes.reference.shape[1]
        prefix = torch.cat([prefix[:, :start], model.img_in(prefixes.reference), prefix[:, start:]], dim=1)
        visible[start:end, start:end] = True
    log_weight = prefixes.log_weight[:, None, None]
    prefix_inputs = _modulation(model, torch.zeros(1))[0], _rotation(prefixes.positions), log_weight + visible.log()
    modulation, out_scale = _modulation(model, time)
    rotation = _rotation(prefixes.target_positions).repeat_interleave(share, dim=1)
    bias = F.pad(log_weight, (0, noisy.shape[1])).repeat_interleave(share, dim=0)

    x, outputs = model.img_in(noisy), []
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        for block in model.transformer_blocks:
            prefix, past = layer(_weights(block), prefix, *prefix_inputs, None)
            x = run_target(_weights(block), x, modulation, rotation, bias, past)
            outputs.append(x)
    return model.proj_out(_norm(x, out_scale)), outputs
