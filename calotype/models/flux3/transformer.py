"""The FLUX 3 transformer: a few blocks for each of target, text and references alone, and then joint ones."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.attention.ops import Hidden, Residual
from calotype.layers.attention import AttentionLayer
from calotype.layers.batch import ForwardBatch
from calotype.layers.blocks import JOINT, Block, Condition, split_modulation
from calotype.layers.transformer import Transformer, run_alone
from calotype.loader.blocks import BlockLoader
from calotype.loader.weights import Weights
from calotype.models.flux3.plan import REFERENCE, Flux3Config

# Each stream's name in the checkpoint, and that of its early blocks. `quality="fast"` needs the target's first.
STREAMS = {
    "image": ("image", "mode_blocks.image"),
    "text": ("txt", "txt_mode_blocks"),
    REFERENCE: ("image_cond", "mode_blocks.image_cond"),
}


class Flux3Block(Block):
    """Attention and a feed-forward side by side, under one modulation."""

    def __init__(self, load: BlockLoader, name: str) -> None:
        super().__init__(name, load.attention, load.eps)
        self.heads = load.heads(name)
        self.attention_out = load.attention_out(f"{name}.attn.to_out.0")
        self.mlp = load.swiglu_mlp([f"{name}.ff.linear_in"], f"{name}.ff.linear_out")

    def forward(self, hidden: Hidden, condition: Condition, batch: ForwardBatch) -> Residual:
        (modulation,) = condition.shared[self.stream or JOINT]
        fp8 = self.heads.qkv.takes_fp8 and self.mlp.takes_fp8
        hidden, normed = modulation.normalise(hidden, batch.layout.slots, self.eps, fp8)
        attended = batch.attention(self.name, *self.heads(normed, batch.layout.rope)).flatten(1)
        from_attention = self.attention_out(self.needed(batch, attended))
        from_mlp = self.mlp(self.needed(batch, normed))
        return modulation.add(self.needed(batch, hidden), from_attention, self.needed_slots(batch), from_mlp)


class Flux3Transformer(Transformer):
    """A slot's times are its own, that at which the step ends, and the number of its stream."""

    def __init__(self, weights: Weights, config: Flux3Config) -> None:
        super().__init__()
        attention = AttentionLayer(config.num_attention_heads, config.attention_head_dim)
        load = BlockLoader(weights, attention, int(attention.width * config.mlp_ratio), config.eps)
        self.dtype = weights.dtype
        self.rope_axes = config.axes_dims_rope
        self.rope_theta = config.rope_theta
        self.time_in = load.time_embedder("timestep_embedder", config.timestep_channels)
        self.goal_in = None
        if config.flow_map:
            self.goal_in = load.time_embedder("target_timestep_embedder", config.timestep_channels)
        else:  # only then does nothing in their early blocks change with the step
            self.refined_streams = ("text", REFERENCE)
        self.embedders = nn.ModuleDict(
            {
                "image": load.input_layer("x_embedders.image", config.in_channels),
                "text": load.input_layer("context_embedder", config.joint_attention_dim),
                REFERENCE: load.input_layer("x_embedders.image_cond", config.cond_in_channels),
            }
        )

        self.early_modulations = nn.ModuleDict()
        self.joint_modulations = nn.ModuleList()
        blocks: list[Block] = []
        for stream, (own_name, blocks_name) in STREAMS.items():
            self.early_modulations[stream] = load.modulation(f"early_stream_modulations.{own_name}.linear", 3)
            self.joint_modulations.append(load.modulation(f"single_stream_modulations.{own_name}.linear", 3))
            early = (Flux3Block(load.within(stream), f"{blocks_name}.{index}") for index in range(config.num_layers))
            if stream in self.refined_streams:
                with weights.for_leader():
                    self.precomputing[stream] = nn.ModuleList(early)
            else:
                blocks += early
        blocks += [Flux3Block(load, f"single_transformer_blocks.{index}") for index in range(config.num_single_layers)]
        self.set_blocks(blocks)
        self.output = load.output_layer(config.in_channels)

    def refine(self, stream: str, features: Tensor, rope: Tensor) -> Tensor:
        time = F.silu(self.time_in(rope.new_zeros(1)))
        condition = Condition(time, {stream: split_modulation(self.early_modulations[stream](time), 1)})
        return run_alone(self.precomputing[stream], self.embedders[stream](features), condition, rope)

    def condition(self, batch: ForwardBatch) -> Condition:
        # The round trip through the model's dtype is part of how it was trained to read time.
        times = (batch.times / 1000).to(self.dtype) * 1000
        time = self.time_in(times[:, 0])
        if self.goal_in is not None:
            time = time + self.goal_in(times[:, 1])
        time = F.silu(time)

        by_stream = torch.stack([layer(time) for layer in self.joint_modulations], dim=1)
        own_stream = batch.times[:, 2].long()[:, None, None].expand(-1, 1, by_stream.shape[2])
        shared = {JOINT: split_modulation(by_stream.gather(1, own_stream)[:, 0], 1)}
        for stream, layer in self.early_modulations.items():
            if stream not in self.refined_streams:
                shared[stream] = split_modulation(layer(time), 1)
        return Condition(time, shared)
