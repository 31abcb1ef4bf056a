"""The Qwen-Image 2.1 transformer: single-stream blocks that all share one modulation."""

from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional as F

from calotype.layers.attention import AttentionLayer
from calotype.layers.batch import ForwardBatch
from calotype.layers.blocks import JOINT, Condition, Modulation, SingleStreamBlock
from calotype.layers.mlp import gelu
from calotype.layers.transformer import Transformer
from calotype.loader.blocks import BlockLoader
from calotype.loader.weights import Weights
from calotype.models.qwen_image.plan import QwenConfig


class QwenImageTransformer(Transformer):
    rope_precision = torch.float32

    def __init__(self, weights: Weights, config: QwenConfig) -> None:
        super().__init__()
        attention = AttentionLayer(config.num_attention_heads, config.attention_head_dim)
        load = BlockLoader(weights, attention, attention.width * config.mlp_ratio, config.eps)
        self.dtype = weights.dtype
        self.rope_axes = config.axes_dims_rope
        self.time_in = load.time_embedder("time_text_embed.timestep_embedder")
        self.modulation = load.modulation("modulation.1", 4)
        text_in = nn.Sequential(
            replace(load, norm_offset=1).rms_norm("txt_in.text_norm", config.context_in_dim),
            load.input_layer("txt_in.in_layer", config.context_in_dim),
            gelu(),
            load.input_layer("txt_in.out_layer", load.width),
        )
        self.embedders = nn.ModuleDict({"text": text_in, "image": load.input_layer("img_in", config.in_channels)})
        blocks = []
        for index in range(config.num_layers):
            name = f"transformer_blocks.{index}"
            mlp = load.swiglu_mlp([f"{name}.img_mlp.gate_layer", f"{name}.img_mlp.proj"], f"{name}.img_mlp.out")
            blocks.append(SingleStreamBlock(name, attention, config.eps, load.stream(name, JOINT, mlp)))
        self.set_blocks(blocks)
        self.output = load.output_layer(config.out_channels or config.in_channels, shifts=False)

    def condition(self, batch: ForwardBatch) -> Condition:
        # The round trip through the model's dtype is part of how it was trained to read time.
        time = F.silu(self.time_in((batch.times[:, 0].to(self.dtype) / 1000).float() * 1000))
        scale, gate, mlp_scale, mlp_gate = self.modulation(time).chunk(4, dim=1)
        modulations = [Modulation(None, scale, gate.tanh()), Modulation(None, mlp_scale, mlp_gate.tanh())]
        return Condition(time, {JOINT: modulations})
