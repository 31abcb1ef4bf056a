"""The Wan transformer: self-attention, cross-attention over stored text, and a feed-forward in each block."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.attention import ops
from calotype.models.batch import Attention, PackedBatch
from calotype.models.layers import AttentionLayer, Transformer, frozen, rope_table, sinusoid
from calotype.models.norms import AllHeadsNorm
from calotype.models.wan.plan import text_role
from calotype.models.weights import Weights


class Modulation(NamedTuple):
    """In float32: [slots, 6, width] for the blocks and [slots, 1, width] for the output. Each adds its own table."""

    blocks: Tensor
    output: Tensor


class TimeEmbedding(nn.Module):
    def __init__(self, weights: Weights, name: str, features: int, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.features = features
        self.first = weights.linear(f"condition_embedder.{name}.linear_1", features, width, True, dtype)
        self.second = weights.linear(f"condition_embedder.{name}.linear_2", width, width, True, dtype)

    def forward(self, times: Tensor) -> Tensor:
        return self.second(F.silu(self.first(sinusoid(times, self.features).to(self.first.weight.dtype))))


class Block(nn.Module):
    def __init__(self, weights: Weights, name: str, config: dict[str, Any], expert: str, *, is_last: bool) -> None:
        super().__init__()
        self.self_layer, self.text_layer, self.is_last = f"{name}.attn1", f"{expert}.{name}.attn2", is_last
        self.eps, self.head_size = config["eps"], config["attention_head_dim"]
        width, inner = config["num_attention_heads"] * self.head_size, config["ffn_dim"]
        self.table = frozen(weights.tensor(f"{name}.scale_shift_table", 1, 6, width, dtype=torch.float32))
        self.qkv = weights.column_linear({f"{name}.attn1.to_{part}": width for part in "qkv"}, width, True)
        self.qk_norm = AllHeadsNorm(weights, [f"{name}.attn1.norm_q", f"{name}.attn1.norm_k"], width, self.eps)
        self.attention_out = weights.row_linear(f"{name}.attn1.to_out.0", width, width, True)
        self.cross_norm = None
        if config["cross_attn_norm"]:  # an affine norm is a modulation that never changes
            gain, bias = (weights.tensor(f"{name}.norm2.{k}", width, dtype=torch.float32) for k in ("weight", "bias"))
            self.cross_norm = frozen(torch.stack([gain - 1, bias]))
        self.cross_query = weights.column_linear({f"{name}.attn2.to_q": width}, width, True)
        self.cross_query_norm = AllHeadsNorm(weights, [f"{name}.attn2.norm_q"], width, self.eps)
        self.text_kv = weights.column_linear({f"{name}.attn2.to_{part}": width for part in "kv"}, width, True)
        self.text_key_norm = AllHeadsNorm(weights, [f"{name}.attn2.norm_k"], width, self.eps)
        self.cross_out = weights.row_linear(f"{name}.attn2.to_out.0", width, width, True)
        self.mlp_in = weights.column_linear({f"{name}.ffn.net.0.proj": inner}, width, True)
        self.mlp_out = weights.row_linear(f"{name}.ffn.net.2", inner, width, True)

    def forward(self, hidden: Tensor, modulation: Tensor, batch: PackedBatch) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = (self.table + modulation).unbind(1)
        slots = batch.layout.slots
        attended = self._attend(ops.norm_modulate(hidden, scale, shift, slots, self.eps), batch)
        hidden = ops.gated_residual(hidden, attended, gate, slots)
        hidden = hidden + self._read_text(hidden, batch)
        if self.is_last:
            hidden, slots = batch.targets(hidden), batch.layout.target_slots
        inner = self.mlp_in(ops.norm_modulate(hidden, mlp_scale, mlp_shift, slots, self.eps))
        return ops.gated_residual(hidden, self.mlp_out(F.gelu(inner, approximate="tanh")), mlp_gate, slots)

    def _attend(self, normed: Tensor, batch: PackedBatch) -> Tensor:
        query, key, value = self.qkv(normed).chunk(3, dim=1)
        query, key = (ops.norm_rope(self._heads(x), None, batch.layout.rope, 0.0) for x in self.qk_norm(query, key))
        return self.attention_out(batch.attention(self.self_layer, query, key, self._heads(value)).flatten(1))

    def _read_text(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        if self.cross_norm is not None:
            hidden = ops.norm_modulate(hidden, self.cross_norm[:1], self.cross_norm[1:], None, self.eps)
        (query,) = self.cross_query_norm(self.cross_query(hidden))
        return self.cross_out(batch.attention(self.text_layer, self._heads(query)).flatten(1))

    def write_text(self, text: Tensor, attention: Attention) -> None:
        key, value = self.text_kv(text).chunk(2, dim=1)
        attention.store(self.text_layer, self._heads(self.text_key_norm(key)[0]), self._heads(value))

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.head_size))


class WanTransformer(Transformer):
    """A token's features, in and out, are a patch's (channel, frame, row, column)."""

    def __init__(self, weights: Weights, config: dict[str, Any], expert: str) -> None:
        super().__init__()
        heads, head_size = config["num_attention_heads"], config["attention_head_dim"]
        self.width = width = heads * head_size
        self.eps, self.dtype = config["eps"], weights.dtype
        self.channels, self.patch = config["in_channels"], tuple(config["patch_size"])
        side = 2 * (head_size // 6)
        self.rope_axes = (head_size - 2 * side, side, side)
        self.video_in = weights.linear("patch_embedding", (self.channels, *self.patch), width, True)
        self.time_embedding = TimeEmbedding(weights, "time_embedder", config["freq_dim"], width, torch.float32)
        self.modulation = weights.linear("condition_embedder.time_proj", width, 6 * width, True)
        self.text_in = weights.linear("condition_embedder.text_embedder.linear_1", config["text_dim"], width, True)
        self.text_out = weights.linear("condition_embedder.text_embedder.linear_2", width, width, True)
        names = [f"blocks.{index}" for index in range(config["num_layers"])]
        self._blocks = [Block(weights, name, config, expert, is_last=name == names[-1]) for name in names]
        self.blocks = nn.ModuleList(self._blocks)
        self.attention_layers = {block.self_layer: AttentionLayer(heads, head_size) for block in self._blocks} | {
            block.text_layer: AttentionLayer(heads, head_size, text_role(expert)) for block in self._blocks
        }
        self.table = frozen(weights.tensor("scale_shift_table", 1, 2, width, dtype=torch.float32))
        self.output = weights.linear("proj_out", width, self.channels * math.prod(self.patch), True)

    def rope(self, positions: Tensor) -> Tensor:
        return rope_table(positions, self.rope_axes, 10_000)

    def embed_time(self, times: Tensor) -> Tensor:
        return self.time_embedding(times[:, 0]).to(self.dtype)

    def condition(self, batch: PackedBatch) -> Modulation:
        time = self.embed_time(batch.times)
        return Modulation(self.modulation(F.silu(time)).unflatten(1, (6, -1)).float(), time[:, None].float())

    def embed(self, batch: PackedBatch) -> Tensor:
        return self.video_in(batch.inputs["video"])

    def run_blocks(self, hidden: Tensor, condition: Modulation, batch: PackedBatch, blocks: range) -> Tensor:
        for index in blocks:
            hidden = self.blocks[index](hidden, condition.blocks, batch)
        return hidden

    def head(self, hidden: Tensor, condition: Modulation, batch: PackedBatch) -> Tensor:
        shift, scale = (self.table + condition.output).unbind(1)
        patches = self.output(ops.norm_modulate(hidden, scale, shift, batch.layout.target_slots, self.eps))
        return patches.unflatten(1, (-1, self.channels)).transpose(1, 2).flatten(1)  # the layer puts channels last

    def write_contexts(self, features: Tensor, attention: Attention) -> None:
        text = self.text_out(F.gelu(self.text_in(features), approximate="tanh"))
        for block in self._blocks:
            block.write_text(text, attention)
