"""The Qwen-Image 1 transformer: double-stream blocks, whose modulation is computed for a whole schedule at once."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.layers.attention import AttentionLayer
from calotype.layers.batch import ForwardBatch
from calotype.layers.blocks import Condition, DoubleStreamBlock, split_modulation
from calotype.layers.transformer import Transformer
from calotype.loader.blocks import BlockLoader
from calotype.loader.weights import Weights
from calotype.models.qwen_image_1.plan import LATENT_CHANNELS, Qwen1Config

_PREFIXES = {"text": "txt", "image": "img"}


class QwenImage1Transformer(Transformer):
    """A slot's vector is its embedded time, and then the modulation of each block and stream."""

    rope_precision = torch.float32

    def __init__(self, weights: Weights, config: Qwen1Config) -> None:
        super().__init__()
        attention = AttentionLayer(config.num_attention_heads, config.attention_head_dim)
        load = BlockLoader(weights, attention, inner=4 * attention.width, eps=1e-6, bias=True)
        self.dtype = weights.dtype
        self.width = load.width
        self.rope_axes = config.axes_dims_rope
        self.time_in = load.time_embedder("time_text_embed.timestep_embedder")
        text_width = config.joint_attention_dim
        text_in = nn.Sequential(load.rms_norm("txt_norm", text_width), load.input_layer("txt_in", text_width))
        self.embedders = nn.ModuleDict({"text": text_in, "image": load.input_layer("img_in", 4 * LATENT_CHANNELS)})

        blocks = []
        modulations = nn.ModuleList()
        for index in range(config.num_layers):
            name = f"transformer_blocks.{index}"
            streams = []
            for stream, prefix in _PREFIXES.items():
                streams.append(load.stream(name, stream, load.gelu_mlp(f"{name}.{prefix}_mlp")))
                with weights.for_leader():
                    modulations.append(load.block_modulation(f"{name}.{prefix}_mod.1", 6))
            blocks.append(DoubleStreamBlock(name, attention, load.eps, streams))
        self.set_blocks(blocks)
        self.precomputing["modulations"] = modulations
        self.scheduled_width = (1 + 6 * len(modulations)) * load.width
        self.output = load.output_layer(4 * LATENT_CHANNELS)

    def modulate_schedule(self, times: Tensor) -> Tensor:
        # The round trip through the model's dtype is part of how it was trained to read time.
        time = F.silu(self.time_in((times.to(self.dtype) / 1000).float() * 1000))
        return torch.cat([time, *(layer(time) for layer in self.precomputing["modulations"].children())], dim=1)

    def condition(self, batch: ForwardBatch) -> Tensor:
        assert batch.vectors is not None
        return batch.vectors

    def block_condition(self, condition: Tensor, index: int) -> Condition:
        own = condition[:, self.width :].unflatten(1, (len(self.blocks), len(_PREFIXES), -1))[:, index]
        shared = {stream: split_modulation(own[:, number], 2) for number, stream in enumerate(_PREFIXES)}
        return Condition(condition[:, : self.width], shared)

    def head(self, hidden: Tensor, condition: Tensor, batch: ForwardBatch) -> Tensor:
        return super().head(hidden, Condition(condition[:, : self.width], {}), batch)
