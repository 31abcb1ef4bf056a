"""The Wan transformer: self-attention, cross-attention over stored text, and a feed-forward in each block."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.attention import ops
from calotype.layers.attention import AttentionLayer
from calotype.layers.batch import Attention, ForwardBatch
from calotype.layers.blocks import Block, split_modulation
from calotype.layers.linear import Activations
from calotype.layers.mlp import gelu
from calotype.layers.transformer import Transformer
from calotype.loader.blocks import BlockLoader
from calotype.loader.weights import Weights
from calotype.models.wan.plan import WanConfig, text_role


class WanCondition(NamedTuple):
    """In float32: [blocks, slots, 6 * width] with each block's table added, and [slots, 1, width] for the output."""

    blocks: Tensor
    output: Tensor


class WanBlock(Block):
    def __init__(self, load: BlockLoader, name: str, config: WanConfig, expert: str) -> None:
        super().__init__(f"{name}.attn1", load.attention, load.eps)
        self.head_size = config.attention_head_dim
        self.table = load.weights.weight(f"{name}.scale_shift_table", 1, 6, load.width, dtype=torch.float32)
        self.qkv = load.fused(f"{name}.attn1.to_{{}}", "qkv")
        self.qk_norm = load.all_heads_norm(f"{name}.attn1.norm_{{}}", "qk")
        self.attention_out = load.attention_out(f"{name}.attn1.to_out.0")
        self.mlp = load.gelu_mlp(f"{name}.ffn")

        self.text_layer = f"{expert}.{name}.attn2"
        self.attention_layers[self.text_layer] = AttentionLayer(
            config.num_attention_heads, self.head_size, text_role(expert)
        )
        self.cross_norm = load.layer_norm(f"{name}.norm2") if config.cross_attn_norm else None
        self.cross_query = load.fused(f"{name}.attn2.to_{{}}", "q")
        self.cross_query_norm = load.all_heads_norm(f"{name}.attn2.norm_{{}}", "q")
        self.text_kv = load.fused(f"{name}.attn2.to_{{}}", "kv")
        self.text_key_norm = load.all_heads_norm(f"{name}.attn2.norm_{{}}", "k")
        self.cross_out = load.attention_out(f"{name}.attn2.to_out.0")

    def forward(self, hidden: ops.Hidden, modulation: Tensor, batch: ForwardBatch) -> ops.Residual:
        for_attention, for_mlp = split_modulation(modulation, 2)
        slots = batch.layout.slots
        hidden, normed = for_attention.normalise(hidden, slots, self.eps, self.qkv.takes_fp8)
        residual = for_attention.add(hidden, self._attend(normed, batch), slots)

        if self.cross_norm is None:
            hidden = normed = ops.settle(residual)
        else:
            hidden, normed = self.cross_norm.normalise(residual, self.cross_query.takes_fp8)
        (query,) = self.cross_query_norm(self.cross_query(normed))
        update = self.cross_out(self.attend_to_contexts(query, batch))
        del query
        residual = ops.Residual(self.needed(batch, hidden), self.needed(batch, update))

        slots = self.needed_slots(batch)
        hidden, normed = for_mlp.normalise(residual, slots, self.eps, self.mlp.takes_fp8)
        del residual
        return for_mlp.add(hidden, self.mlp(normed), slots)

    def _attend(self, normed: Activations, batch: ForwardBatch) -> Tensor:
        qkv = self.qkv(normed)
        width = qkv.shape[1] // 3
        query, key = self.qk_norm(qkv[:, :-width], batch.layout.rope)
        return self.attention_out(batch.attention(self.name, query, key, self._heads(qkv[:, -width:])).flatten(1))

    def attend_to_contexts(self, query: Tensor, batch: ForwardBatch) -> Activations:
        """The input of `cross_out`."""
        return batch.attention(self.text_layer, query).flatten(1)

    def write_text(self, text: Tensor, attention: Attention) -> None:
        key, value = self.text_kv(text).chunk(2, dim=1)
        attention.store(self.text_layer, self.text_key_norm(key)[0], self._heads(value))

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.head_size))


class WanTransformer(Transformer):
    """A token's features, in and out, are a patch's (channel, frame, row, column)."""

    blocks: Any
    block_class: type[WanBlock] = WanBlock

    def __init__(self, weights: Weights, config: WanConfig, expert: str) -> None:
        super().__init__()
        load = block_loader(weights, config)
        self.eps = config.eps
        self.dtype = weights.dtype
        self.channels = config.latent_channels
        side = 2 * (config.attention_head_dim // 6)
        self.rope_axes = (config.attention_head_dim - 2 * side, side, side)
        self.embedders = nn.ModuleDict(
            {"image": load.input_layer("patch_embedding", config.in_channels, *config.patch_size)}
        )
        self.time_in = load.time_embedder("condition_embedder.time_embedder", config.freq_dim, torch.float32)
        self.modulation = load.modulation("condition_embedder.time_proj", 6)
        self.text_in = load.embedder("condition_embedder.text_embedder", config.text_dim, gelu())
        names = [f"blocks.{index}" for index in range(config.num_layers)]
        self.set_blocks([self.block_class(load, name, config, expert) for name in names])
        self.table = weights.weight("scale_shift_table", 1, 2, load.width, dtype=torch.float32)
        self.output = weights.linear("proj_out", load.width, self.channels * math.prod(config.patch_size), bias=True)

    def embed_time(self, times: Tensor) -> Tensor:
        return self.time_in(times[:, 0]).to(self.dtype)

    def condition(self, batch: ForwardBatch) -> WanCondition:
        time = self.embed_time(batch.times)
        tables = torch.stack([block.table.value.flatten(1) for block in self.blocks])
        return WanCondition(tables + self.modulation(F.silu(time)), time[:, None].float())

    def block_condition(self, condition: WanCondition, index: int) -> Tensor:
        return condition.blocks[index]

    def head(self, hidden: Tensor, condition: WanCondition, batch: ForwardBatch) -> Tensor:
        shift, scale = (self.table.value + condition.output).unbind(1)
        patches = self.output(ops.norm_modulate(hidden, scale, shift, batch.layout.target_slots, self.eps))
        return patches.unflatten(1, (-1, self.channels)).transpose(1, 2).flatten(1)  # the layer puts channels last

    def write_contexts(self, features: Tensor, attention: Attention) -> None:
        text = self.text_in(features)
        for block in self.blocks:
            block.write_text(text, attention)


def block_loader(weights: Weights, config: WanConfig) -> BlockLoader:
    attention = AttentionLayer(config.num_attention_heads, config.attention_head_dim)
    return BlockLoader(weights, attention, config.ffn_dim, config.eps, bias=True)
