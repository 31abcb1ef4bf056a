"""The FLUX.2 transformer: blocks with separate weights for text and pictures, then blocks that treat them alike."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.attention import ops
from calotype.errors import InvalidRequestError
from calotype.models.batch import PackedBatch
from calotype.models.layers import AttentionLayer, Linear, Transformer, frozen, rope_table, sinusoid
from calotype.models.weights import Weights

Streams = dict[str, Tensor]

# What the checkpoint calls each stream's projections, head norms, attention output and feed-forward.
_STREAM_NAMES = {
    "text": ("add_{}_proj", "norm_added_{}", "to_add_out", "ff_context"),
    "image": ("to_{}", "norm_{}", "to_out.0", "ff"),
}


class Sizes(NamedTuple):
    width: int
    inner: int
    head_size: int
    eps: float


class Modulation(NamedTuple):
    shift: Tensor
    scale: Tensor
    gate: Tensor


class Condition(NamedTuple):
    """All blocks of a kind share their modulation. `attention` and `mlp` are the double blocks', by stream."""

    attention: dict[str, Modulation]
    mlp: dict[str, Modulation]
    single: Modulation
    output: Tensor


class Heads(nn.Module):
    """Projects tokens to queries, keys and values, the first two normalised and rotated."""

    def __init__(self, weights: Weights, qkv: Linear, norm_name: str, sizes: Sizes) -> None:
        super().__init__()
        self.qkv, self.sizes = qkv, sizes
        self.query_norm = frozen(weights.tensor(f"{norm_name.format('q')}.weight", sizes.head_size))
        self.key_norm = frozen(weights.tensor(f"{norm_name.format('k')}.weight", sizes.head_size))

    def forward(self, normed: Tensor, rope: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = self.qkv(normed).unflatten(1, (3, -1, self.sizes.head_size)).unbind(1)
        eps = self.sizes.eps
        return ops.norm_rope(query, self.query_norm, rope, eps), ops.norm_rope(key, self.key_norm, rope, eps), value


class StreamLayers(nn.Module):
    """One stream's half of a double block."""

    def __init__(self, weights: Weights, block: str, stream: str, sizes: Sizes) -> None:
        super().__init__()
        projection, norm, out, mlp = _STREAM_NAMES[stream]
        width, inner = sizes.width, sizes.inner
        qkv = weights.column_linear({f"{block}.attn.{projection.format(part)}": width for part in "qkv"}, width)
        self.heads = Heads(weights, qkv, f"{block}.attn.{norm}", sizes)
        self.attention_out = weights.row_linear(f"{block}.attn.{out}", width, width)
        self.mlp_in = weights.column_linear({f"{block}.{mlp}.linear_in": (inner, inner)}, width)
        self.mlp_out = weights.row_linear(f"{block}.{mlp}.linear_out", inner, width)


class DoubleBlock(nn.Module):
    def __init__(self, weights: Weights, name: str, sizes: Sizes) -> None:
        super().__init__()
        self.name, self.eps = name, sizes.eps
        self.streams: Any = nn.ModuleDict({key: StreamLayers(weights, name, key, sizes) for key in _STREAM_NAMES})

    def forward(self, hidden: Streams, ropes: Streams, condition: Condition, batch: PackedBatch) -> Streams:
        slots, heads, result = batch.layout.stream_slots, {}, {}
        for stream, layers in self.streams.items():
            shift, scale, _ = condition.attention[stream]
            normed = ops.norm_modulate(hidden[stream], scale, shift, slots[stream], self.eps)
            heads[stream] = layers.heads(normed, ropes[stream])
        query, key, value = (batch.merge({stream: qkv[part] for stream, qkv in heads.items()}) for part in range(3))
        attended = batch.split(batch.attention(self.name, query, key, value).flatten(1))
        for stream, layers in self.streams.items():
            update = layers.attention_out(attended[stream])
            tokens = ops.gated_residual(hidden[stream], update, condition.attention[stream].gate, slots[stream])
            shift, scale, gate = condition.mlp[stream]
            inner = ops.swiglu(layers.mlp_in(ops.norm_modulate(tokens, scale, shift, slots[stream], self.eps)))
            result[stream] = ops.gated_residual(tokens, layers.mlp_out(inner), gate, slots[stream])
        return result | {"text": _within_range(result["text"])}


class SingleBlock(nn.Module):
    """Attention and feed-forward side by side. Their one input layer is cut in two, so that each can be run alone."""

    def __init__(self, weights: Weights, name: str, sizes: Sizes, *, is_last: bool) -> None:
        super().__init__()
        self.name, self.eps, self.is_last = name, sizes.eps, is_last
        width, inner = sizes.width, sizes.inner
        fused = weights.column_linear({f"{name}.attn.to_qkv_mlp_proj": (width, width, width, inner, inner)}, width)
        qkv, self.mlp_in = _cut(fused, sections=3)
        self.heads = Heads(weights, qkv, f"{name}.attn.norm_{{}}", sizes)
        self.out = weights.row_linear(f"{name}.attn.to_out", (width, inner), width)

    def forward(self, hidden: Tensor, modulation: Modulation, batch: PackedBatch) -> Tensor:
        slots = batch.layout.slots
        normed = ops.norm_modulate(hidden, modulation.scale, modulation.shift, slots, self.eps)
        attended = batch.attention(self.name, *self.heads(normed, batch.layout.rope)).flatten(1)
        if self.is_last:
            hidden, normed, attended = batch.targets(hidden), batch.targets(normed), batch.targets(attended)
            slots = batch.layout.target_slots
        update = self.out(torch.cat([attended, ops.swiglu(self.mlp_in(normed))], dim=1))
        return _within_range(ops.gated_residual(hidden, update, modulation.gate, slots))


class KleinTransformer(Transformer):
    def __init__(self, weights: Weights, config: dict[str, Any]) -> None:
        super().__init__()
        if config["patch_size"] != 1 or config["num_single_layers"] < 1:
            raise InvalidRequestError("a klein transformer has patch_size 1 and single layers; try family='diffusers'")
        heads, head_size = config["num_attention_heads"], config["attention_head_dim"]
        width = heads * head_size
        sizes = Sizes(width, int(width * config["mlp_ratio"]), head_size, config["eps"])
        self.eps, self.dtype, self.channels = sizes.eps, weights.dtype, config["in_channels"]
        self.rope_axes, self.rope_theta = config["axes_dims_rope"], config["rope_theta"]
        self.time_features = config["timestep_guidance_channels"]

        def embedder(name: str) -> nn.Module:
            first = weights.linear(f"time_guidance_embed.{name}.linear_1", self.time_features, width)
            return nn.Sequential(first, nn.SiLU(), weights.linear(f"time_guidance_embed.{name}.linear_2", width, width))

        self.time_in = embedder("timestep_embedder")
        # The klein pipelines never feed this one, but a checkpoint may hold it and a LoRA may name it.
        self.guidance_in = embedder("guidance_embedder") if config["guidance_embeds"] else None
        self.text_modulation = weights.linear("double_stream_modulation_txt.linear", width, 6 * width)
        self.image_modulation = weights.linear("double_stream_modulation_img.linear", width, 6 * width)
        self.single_modulation = weights.linear("single_stream_modulation.linear", width, 3 * width)
        self.text_in = weights.linear("context_embedder", config["joint_attention_dim"], width)
        self.image_in = weights.linear("x_embedder", self.channels, width)
        doubles = [f"transformer_blocks.{index}" for index in range(config["num_layers"])]
        singles = [f"single_transformer_blocks.{index}" for index in range(config["num_single_layers"])]
        self.num_doubles = len(doubles)
        self.blocks = nn.ModuleList(DoubleBlock(weights, name, sizes) for name in doubles)
        self.blocks.extend(SingleBlock(weights, name, sizes, is_last=name == singles[-1]) for name in singles)
        self.attention_layers = dict.fromkeys(doubles + singles, AttentionLayer(heads, head_size))
        self.output_modulation = weights.linear("norm_out.linear", width, 2 * width)
        self.output = weights.linear("proj_out", width, config["out_channels"] or self.channels)

    def rope(self, positions: Tensor) -> Tensor:
        return rope_table(positions, self.rope_axes, self.rope_theta)

    def condition(self, batch: PackedBatch) -> Condition:
        # The round trip in the model's dtype is part of how it was trained to read time.
        timesteps = batch.times[:, 0].to(self.dtype) / 1000 * 1000
        time = F.silu(self.time_in(sinusoid(timesteps, self.time_features).to(self.dtype)))
        parts = {"text": self.text_modulation(time).chunk(6, 1), "image": self.image_modulation(time).chunk(6, 1)}
        return Condition(
            attention={stream: Modulation(*values[:3]) for stream, values in parts.items()},
            mlp={stream: Modulation(*values[3:]) for stream, values in parts.items()},
            single=Modulation(*self.single_modulation(time).chunk(3, 1)),
            output=self.output_modulation(time),
        )

    def embed(self, batch: PackedBatch) -> Tensor:
        return batch.merge({"text": self.text_in(batch.inputs["text"]), "image": self.image_in(batch.inputs["image"])})

    def run_blocks(self, hidden: Tensor, condition: Condition, batch: PackedBatch, blocks: range) -> Tensor:
        if doubles := range(blocks.start, min(blocks.stop, self.num_doubles)):
            streams, ropes = batch.split(hidden), batch.split(batch.layout.rope)
            for index in doubles:
                streams = self.blocks[index](streams, ropes, condition, batch)
            hidden = batch.merge(streams)
        for index in blocks[len(doubles) :]:
            hidden = self.blocks[index](hidden, condition.single, batch)
        return hidden

    def head(self, hidden: Tensor, condition: Condition, batch: PackedBatch) -> Tensor:
        scale, shift = condition.output.chunk(2, 1)
        return self.output(ops.norm_modulate(hidden, scale, shift, batch.layout.target_slots, self.eps))


def _cut(fused: Linear, sections: int) -> Sequence[Linear]:
    """The first `sections` of a column layer's outputs, and the rest. Adapters still find both by their part."""
    (whole,) = fused.parts
    parts = [dataclasses.replace(whole, rows=rows) for rows in (whole.rows[:sections], whole.rows[sections:])]
    bands = fused.weight.split([part.width for part in parts])
    return [Linear(band, None, [part]) for band, part in zip(bands, parts, strict=True)]


def _within_range(hidden: Tensor) -> Tensor:
    return hidden.clamp(-65504, 65504) if hidden.dtype == torch.float16 else hidden
