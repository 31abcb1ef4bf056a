"""The FLUX.1 transformer: double-stream blocks and then parallel ones, each with a modulation of its own."""

from torch import nn
from torch.nn import functional as F

from calotype.layers.attention import AttentionLayer
from calotype.layers.batch import ForwardBatch
from calotype.layers.blocks import Block, Condition
from calotype.layers.mlp import Expansion
from calotype.layers.transformer import Transformer
from calotype.loader.blocks import BlockLoader
from calotype.loader.weights import Weights
from calotype.models.flux.plan import FluxConfig


class FluxTransformer(Transformer):
    def __init__(self, weights: Weights, config: FluxConfig) -> None:
        super().__init__()
        attention = AttentionLayer(config.num_attention_heads, config.attention_head_dim)
        load = BlockLoader(weights, attention, inner=4 * attention.width, eps=1e-6, bias=True)
        self.dtype = weights.dtype
        self.rope_axes = config.axes_dims_rope
        self.time_in = load.time_embedder("time_text_embed.timestep_embedder")
        self.guidance_in = load.time_embedder("time_text_embed.guidance_embedder") if config.guidance_embeds else None
        self.pooled_in = load.embedder("time_text_embed.text_embedder", config.pooled_projection_dim, nn.SiLU())
        self.embedders = load.text_and_image_inputs(config.joint_attention_dim, config.in_channels)

        blocks: list[Block] = []
        for index in range(config.num_layers):
            blocks.append(load.double_stream_block(f"transformer_blocks.{index}", gated=False, own_modulation=True))
        for index in range(config.num_single_layers):
            name = f"single_transformer_blocks.{index}"
            mlp = Expansion(weights.column_linear({f"{name}.proj_mlp": load.inner}, load.width, bias=True), gated=False)
            modulation = load.block_modulation(f"{name}.norm.linear", 3)
            blocks.append(load.parallel_block(name, mlp, f"{name}.proj_out", modulation=modulation))
        self.set_blocks(blocks)
        self.output = load.output_layer(config.out_channels or config.in_channels)

    def condition(self, batch: ForwardBatch) -> Condition:
        # The round trip in the model's dtype is part of how it was trained to read time.
        time, guidance = batch.times.to(self.dtype).unbind(1)
        embedded = self.time_in(time / 1000 * 1000)
        if self.guidance_in is not None:
            embedded = embedded + self.guidance_in(guidance * 1000)
        return Condition(F.silu(embedded + self.pooled_in(batch.vectors)), {})
