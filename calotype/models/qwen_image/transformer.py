"""The Qwen-Image 2.1 transformer: single-stream blocks that all share one modulation."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.attention import ops
from calotype.models.batch import PackedBatch
from calotype.models.layers import AttentionLayer, Transformer, frozen, rope_table, sinusoid
from calotype.models.weights import Weights

_TIME_FEATURES = 256


class Modulation(NamedTuple):
    attention_scale: Tensor
    attention_gate: Tensor
    mlp_scale: Tensor
    mlp_gate: Tensor
    output_scale: Tensor


class Block(nn.Module):
    def __init__(self, weights: Weights, name: str, config: dict[str, Any], *, is_last: bool) -> None:
        super().__init__()
        self.name, self.is_last, self.eps, self.head_size = name, is_last, config["eps"], config["attention_head_dim"]
        width = config["num_attention_heads"] * self.head_size
        inner = width * config["mlp_ratio"]
        self.qkv = weights.column_linear({f"{name}.attn.to_{part}": width for part in "qkv"}, width)
        self.query_norm = frozen(weights.tensor(f"{name}.attn.norm_q.weight", self.head_size))
        self.key_norm = frozen(weights.tensor(f"{name}.attn.norm_k.weight", self.head_size))
        self.attention_out = weights.row_linear(f"{name}.attn.to_out.0", width, width)
        self.mlp_in = weights.column_linear({f"{name}.img_mlp.gate_layer": inner, f"{name}.img_mlp.proj": inner}, width)
        self.mlp_out = weights.row_linear(f"{name}.img_mlp.out", inner, width)

    def forward(self, hidden: Tensor, modulation: Modulation, batch: PackedBatch) -> Tensor:
        rope, slots = batch.layout.rope, batch.layout.slots
        qkv = self.qkv(ops.norm_modulate(hidden, modulation.attention_scale, None, slots, self.eps))
        query, key, value = qkv.unflatten(1, (3, -1, self.head_size)).unbind(1)
        query = ops.norm_rope(query, self.query_norm, rope, self.eps)
        key = ops.norm_rope(key, self.key_norm, rope, self.eps)
        attended = batch.attention(self.name, query, key, value).flatten(1)
        if self.is_last:
            hidden, attended, slots = batch.targets(hidden), batch.targets(attended), batch.layout.target_slots
        hidden = ops.gated_residual(hidden, self.attention_out(attended), modulation.attention_gate, slots)
        inner = ops.swiglu(self.mlp_in(ops.norm_modulate(hidden, modulation.mlp_scale, None, slots, self.eps)))
        hidden = ops.gated_residual(hidden, self.mlp_out(inner), modulation.mlp_gate, slots)
        return hidden.clamp(-65504, 65504) if hidden.dtype == torch.float16 else hidden


class QwenImageTransformer(Transformer):
    def __init__(self, weights: Weights, config: dict[str, Any]) -> None:
        super().__init__()
        heads, head_size, text_width = (
            config[key] for key in ("num_attention_heads", "attention_head_dim", "context_in_dim")
        )
        width = heads * head_size
        self.eps, self.rope_axes, self.dtype = config["eps"], config["axes_dims_rope"], weights.dtype
        self.channels = config["in_channels"]
        self.prefix_is_clean = config["causal_condition"]
        self.time_in = weights.linear("time_text_embed.timestep_embedder.linear_1", _TIME_FEATURES, width)
        self.time_out = weights.linear("time_text_embed.timestep_embedder.linear_2", width, width)
        self.modulation = weights.linear("modulation.1", width, 4 * width)
        self.text_norm = frozen(weights.tensor("txt_in.text_norm.weight", text_width).float() + 1)
        self.text_in = weights.linear("txt_in.in_layer", text_width, width)
        self.text_out = weights.linear("txt_in.out_layer", width, width)
        self.image_in = weights.linear("img_in", self.channels, width)
        names = [f"transformer_blocks.{index}" for index in range(config["num_layers"])]
        self.blocks = nn.ModuleList(Block(weights, name, config, is_last=name == names[-1]) for name in names)
        self.attention_layers = dict.fromkeys(names, AttentionLayer(heads, head_size))
        self.output_modulation = weights.linear("norm_out.linear", width, width)
        self.output = weights.linear("proj_out", width, config["out_channels"] or self.channels)

    def rope(self, positions: Tensor) -> Tensor:
        return rope_table(positions, self.rope_axes, 10_000, torch.float32)

    def condition(self, batch: PackedBatch) -> Modulation:
        # The round trip through the model's dtype is part of how it was trained to read time.
        timesteps = (batch.times[:, 0].to(self.dtype) / 1000).float() * 1000
        time = F.silu(self.time_out(F.silu(self.time_in(sinusoid(timesteps, _TIME_FEATURES).to(self.dtype)))))
        attention_scale, attention_gate, mlp_scale, mlp_gate = self.modulation(time).chunk(4, dim=-1)
        return Modulation(
            attention_scale, attention_gate.tanh(), mlp_scale, mlp_gate.tanh(), self.output_modulation(time)
        )

    def embed(self, batch: PackedBatch) -> Tensor:
        streams = {"image": self.image_in(batch.inputs["image"])}
        if "text" in batch.inputs:
            text = F.rms_norm(batch.inputs["text"].float(), self.text_norm.shape, self.text_norm, self.eps)
            streams["text"] = self.text_out(F.gelu(self.text_in(text.to(self.dtype)), approximate="tanh"))
        return batch.merge(streams)

    def run_blocks(self, hidden: Tensor, condition: Modulation, batch: PackedBatch, blocks: range) -> Tensor:
        for index in blocks:
            hidden = self.blocks[index](hidden, condition, batch)
        return hidden

    def head(self, hidden: Tensor, condition: Modulation, batch: PackedBatch) -> Tensor:
        return self.output(ops.norm_modulate(hidden, condition.output_scale, None, batch.layout.target_slots, self.eps))
