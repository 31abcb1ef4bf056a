"""The Z-Image transformer: a few blocks for the text alone and for the picture alone, and then joint ones."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.layers.attention import AttentionLayer
from calotype.layers.batch import ForwardBatch
from calotype.layers.blocks import JOINT, Condition, Modulation, OutputLayer, SingleStreamBlock, StreamLayers
from calotype.layers.mlp import Sinusoid
from calotype.layers.transformer import Transformer, run_alone
from calotype.loader.blocks import BlockLoader
from calotype.loader.weights import Weights
from calotype.models.z_image.plan import LATENT_CHANNELS, ZImageConfig

TOKEN_WIDTH = 4 * LATENT_CHANNELS


class ZImageCondition(NamedTuple):
    """`time` is [slots, width]. `scales` and `gates` are [blocks, slots, sublayers, width]."""

    time: Tensor
    scales: Tensor
    gates: Tensor


class SandwichLayers(StreamLayers):
    """Each sublayer lies between two RMS norms."""

    def __init__(self, load: BlockLoader, name: str) -> None:
        mlp = load.swiglu_mlp([f"{name}.feed_forward.w1", f"{name}.feed_forward.w3"], f"{name}.feed_forward.w2")
        super().__init__(JOINT, load.heads(name), load.attention_out(f"{name}.attention.to_out.0"), mlp, None)
        self.eps = load.eps
        self.attention_norms: Any = nn.ModuleList(
            load.norm_weight(f"{name}.attention_norm{number}") for number in (1, 2)
        )
        self.mlp_norms: Any = nn.ModuleList(load.norm_weight(f"{name}.ffn_norm{number}") for number in (1, 2))

    def modulations(self, condition: Condition) -> list[Modulation]:
        sublayers = zip(condition.shared[JOINT], (self.attention_norms, self.mlp_norms), strict=True)
        return [
            Modulation(None, given.scale, given.gate, before.value, after.value, self.eps)
            for given, (before, after) in sublayers
        ]


class PictureEmbedder(nn.Module):
    """A token's last feature marks it as padding."""

    def __init__(self, weights: Weights, width: int) -> None:
        super().__init__()
        self.layer = weights.linear("all_x_embedder.2-1", TOKEN_WIDTH, width, bias=True)
        self.pad_token = weights.weight("x_pad_token", 1, width)

    def forward(self, tokens: Tensor) -> Tensor:
        channels_last = tokens[:, :-1].unflatten(1, (LATENT_CHANNELS, -1)).transpose(1, 2).flatten(1)
        return torch.where(tokens[:, -1:] > 0, self.pad_token.value, self.layer(channels_last))


class ZImageTransformer(Transformer):
    refined_streams = ("text",)

    def __init__(self, weights: Weights, config: ZImageConfig) -> None:
        super().__init__()
        width = config.dim
        attention = AttentionLayer(config.n_heads, width // config.n_heads)
        load = BlockLoader(weights, attention, int(width / 3 * 8), config.norm_eps, attention_name="attention")
        self.rope_axes = config.axes_dims
        self.rope_theta = config.rope_theta
        self.time_scale = config.t_scale
        time_width = min(width, 256)
        self.time_in = nn.Sequential(
            Sinusoid(256, weights.dtype),
            weights.linear("t_embedder.mlp.0", 256, 1024, bias=True),
            nn.SiLU(),
            weights.linear("t_embedder.mlp.2", 1024, time_width, bias=True),
        )
        self.embedders = nn.ModuleDict({"image": PictureEmbedder(weights, width)})
        self.text_in = nn.Sequential(
            load.rms_norm("cap_embedder.0", config.cap_feat_dim),
            weights.linear("cap_embedder.1", config.cap_feat_dim, width, bias=True),
        )
        self.text_pad_token = weights.weight("cap_pad_token", 1, width)

        refiners = range(config.n_refiner_layers)
        with weights.for_leader():
            self.precomputing["text"] = nn.ModuleList(_block(load, f"context_refiner.{index}") for index in refiners)
        blocks = [_block(load.within("image"), f"noise_refiner.{index}") for index in refiners]
        blocks += [_block(load, f"layers.{index}") for index in range(config.n_layers)]
        self.set_blocks(blocks)
        self.modulations = nn.ModuleList(
            weights.linear(f"{block.name}.adaLN_modulation.0", time_width, 4 * width, bias=True) for block in blocks
        )
        self.output = OutputLayer(
            weights.linear("all_final_layer.2-1.adaLN_modulation.1", time_width, width, bias=True),
            weights.linear("all_final_layer.2-1.linear", width, TOKEN_WIDTH, bias=True),
            eps=1e-6,
        )

    def refine(self, stream: str, features: Tensor, rope: Tensor) -> Tensor:
        padding = self.text_pad_token.value.expand(len(rope) - len(features), -1)
        hidden = torch.cat([self.text_in(features), padding])
        zeros = hidden.new_zeros(1, 2, hidden.shape[1])
        return run_alone(self.precomputing["text"], hidden, _block_condition(zeros, zeros + 1), rope)

    def condition(self, batch: ForwardBatch) -> ZImageCondition:
        """Its time runs the other way, from noise to picture."""
        time = self.time_in((1000 - batch.times[:, 0]) / 1000 * self.time_scale)
        scales, gates = torch.stack([layer(time) for layer in self.modulations]).unflatten(2, (2, 2, -1)).unbind(3)
        return ZImageCondition(time, scales.contiguous(), gates.tanh())

    def block_condition(self, condition: ZImageCondition, index: int) -> Condition:
        return _block_condition(condition.scales[index], condition.gates[index])

    def head(self, hidden: Tensor, condition: ZImageCondition, batch: ForwardBatch) -> Tensor:
        channels_last = super().head(hidden, Condition(F.silu(condition.time), {}), batch)
        return -channels_last.unflatten(1, (-1, LATENT_CHANNELS)).transpose(1, 2).flatten(1)


def _block(load: BlockLoader, name: str) -> SingleStreamBlock:
    return SingleStreamBlock(name, load.attention, load.eps, SandwichLayers(load, name))


def _block_condition(scales: Tensor, gates: Tensor) -> Condition:
    """Both are [slots, sublayers, width]. No block reads the time itself."""
    sublayers = [Modulation(None, scale, gate) for scale, gate in zip(scales.unbind(1), gates.unbind(1), strict=True)]
    return Condition(scales, {JOINT: sublayers})
