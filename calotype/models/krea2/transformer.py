"""The Krea 2 transformer: single-stream blocks with gated attention, after a small one that fuses the text's states."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.attention import ops
from calotype.layers.attention import AttentionLayer
from calotype.layers.batch import ForwardBatch, attend_within
from calotype.layers.blocks import Block, Modulation
from calotype.layers.linear import Activations
from calotype.layers.mlp import Sinusoid, activate_for, gelu
from calotype.layers.transformer import Transformer
from calotype.loader.blocks import BlockLoader
from calotype.loader.weights import Weights
from calotype.models.krea2.plan import LATENT_CHANNELS, KreaConfig


class KreaCondition(NamedTuple):
    """`time` is [slots, width]. `modulations` is [blocks, slots, 6 * width], with each block's table added."""

    time: Tensor
    modulations: Tensor


class GatedLayers(Block):
    """What both kinds of block have."""

    def __init__(self, load: BlockLoader, name: str) -> None:
        super().__init__(name, load.attention, load.eps)
        self.attention_norm = load.rms_norm(f"{name}.norm1")
        self.heads = load.heads(name)
        self.gate = load.weights.column_linear({f"{name}.attn.to_gate": load.attention.query_heads}, load.width)
        self.attention_out = load.attention_out(f"{name}.attn.to_out.0")
        self.mlp_norm = load.rms_norm(f"{name}.norm2")
        self.mlp = load.swiglu_mlp([f"{name}.ff.gate", f"{name}.ff.up"], f"{name}.ff.down")

    def gated_out(self, attended: Tensor, normed: Activations) -> Tensor:
        return self.attention_out(activate_for(self.attention_out, self.gate(normed), "sigmoid_gate", attended))


class FusionBlock(GatedLayers):
    def forward(self, hidden: Tensor, row_length: int) -> Tensor:
        """Each `row_length` tokens attend to one another. They have no positions."""
        normed = self.attention_norm(hidden)
        attended = attend_within(*(part.unflatten(0, (-1, row_length)) for part in self.heads(normed, None)))
        hidden = hidden + self.gated_out(attended.reshape(hidden.shape), normed)
        return hidden + self.mlp(self.mlp_norm(hidden))


class KreaBlock(GatedLayers):
    def __init__(self, load: BlockLoader, name: str) -> None:
        super().__init__(load, name)
        self.table = load.weights.weight(f"{name}.scale_shift_table", 6, load.width)

    def forward(self, hidden: ops.Hidden, modulation: Tensor, batch: ForwardBatch) -> ops.Residual:
        scale, shift, gate, mlp_scale, mlp_shift, mlp_gate = modulation.chunk(6, dim=1)
        for_attention = Modulation(shift, scale, gate, self.attention_norm.weight.value)
        for_mlp = Modulation(mlp_shift, mlp_scale, mlp_gate, self.mlp_norm.weight.value)
        fp8 = self.heads.qkv.takes_fp8 and self.gate.takes_fp8
        hidden, normed = for_attention.normalise(hidden, batch.layout.slots, self.eps, fp8)
        attended = batch.attention(self.name, *self.heads(normed, batch.layout.rope)).flatten(1)
        update = self.gated_out(self.needed(batch, attended), self.needed(batch, normed))
        del attended
        slots = self.needed_slots(batch)
        residual = for_attention.add(self.needed(batch, hidden), update, slots)
        hidden, normed = for_mlp.normalise(residual, slots, self.eps, self.mlp.takes_fp8)
        return for_mlp.add(hidden, self.mlp(normed), slots)


class TextFusion(nn.Module):
    """Blocks over the encoder's states of each token, a weighted sum of those, and blocks over the tokens."""

    def __init__(self, weights: Weights, config: KreaConfig) -> None:
        super().__init__()
        heads = config.text_num_attention_heads
        attention = AttentionLayer(
            heads, config.text_hidden_dim // heads, group_size=heads // config.text_num_key_value_heads
        )
        load = BlockLoader(weights, attention, config.text_intermediate_size, config.norm_eps, norm_offset=1)

        def blocks(kind: str, count: int) -> nn.ModuleList:
            return nn.ModuleList(FusionBlock(load, f"text_fusion.{kind}_blocks.{index}") for index in range(count))

        self.over_states = blocks("layerwise", config.num_layerwise_text_blocks)
        self.sum = weights.linear("text_fusion.projector", config.num_text_layers, 1)
        self.over_tokens = blocks("refiner", config.num_refiner_text_blocks)

    def forward(self, states: Tensor) -> Tensor:
        """`states` is [tokens, states, width]."""
        hidden = states.flatten(0, 1)
        for block in self.over_states:
            hidden = block(hidden, states.shape[1])
        hidden = self.sum(hidden.view(states.shape).transpose(1, 2).flatten(0, 1)).view(len(states), -1)
        for block in self.over_tokens:
            hidden = block(hidden, len(hidden))
        return hidden


class KreaTransformer(Transformer):
    blocks: Any
    refined_streams = ("text",)

    def __init__(self, weights: Weights, config: KreaConfig) -> None:
        super().__init__()
        heads = config.num_attention_heads
        attention = AttentionLayer(heads, config.attention_head_dim, group_size=heads // config.num_key_value_heads)
        load = BlockLoader(weights, attention, config.intermediate_size, config.norm_eps, norm_offset=1)
        biased = replace(load, bias=True)
        self.dtype = weights.dtype
        self.rope_axes = config.axes_dims_rope
        self.rope_theta = config.rope_theta
        features = config.timestep_embed_dim
        self.time_in = nn.Sequential(Sinusoid(features, self.dtype), biased.embedder("time_embed", features, gelu()))
        self.modulation = biased.modulation("time_mod_proj", 6)
        self.embedders = nn.ModuleDict({"image": biased.input_layer("img_in", 4 * LATENT_CHANNELS)})
        with weights.for_leader():
            self.precomputing["text"] = nn.Sequential(
                TextFusion(weights, config),
                load.rms_norm("txt_in.norm", config.text_hidden_dim),
                biased.embedder("txt_in", config.text_hidden_dim, gelu()),
            )
        self.set_blocks([KreaBlock(load, f"transformer_blocks.{index}") for index in range(config.num_layers)])
        self.table = weights.weight("final_layer.scale_shift_table", 2, load.width)
        self.norm = load.rms_norm("final_layer.norm")
        self.output = weights.linear("final_layer.linear", load.width, 4 * LATENT_CHANNELS, bias=True)

    def refine(self, stream: str, features: Tensor, rope: Tensor) -> Tensor:
        return self.precomputing["text"](features)

    def condition(self, batch: ForwardBatch) -> KreaCondition:
        # The round trip through the model's dtype is part of how it was trained to read time.
        time = self.time_in((batch.times[:, 0] / 1000).to(self.dtype).float() * 1000)
        tables = torch.stack([block.table.value.view(1, -1) for block in self.blocks])
        return KreaCondition(time, tables + self.modulation(F.gelu(time, approximate="tanh")))

    def block_condition(self, condition: KreaCondition, index: int) -> Tensor:
        return condition.modulations[index]

    def head(self, hidden: Tensor, condition: KreaCondition, batch: ForwardBatch) -> Tensor:
        scale, shift = (condition.time[:, None] + self.table.value).unbind(1)
        slots = batch.layout.target_slots
        return self.output(ops.norm_modulate(hidden, scale, shift, slots, self.norm.eps, self.norm.weight.value))
