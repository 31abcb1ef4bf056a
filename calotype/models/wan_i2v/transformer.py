"""Wan 2.1's transformer for pictures, whose blocks also attend to what CLIP sees of them."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from calotype.layers.batch import Attention, ForwardBatch
from calotype.layers.linear import Activations
from calotype.layers.mlp import activate_for
from calotype.loader.blocks import BlockLoader
from calotype.loader.weights import Weights
from calotype.models.wan.transformer import WanBlock, WanTransformer, block_loader
from calotype.models.wan_i2v.plan import PictureConfig, picture_role


class ClipBlock(WanBlock):
    def __init__(self, load: BlockLoader, name: str, config: Any, expert: str) -> None:
        super().__init__(load, name, config, expert)
        self.picture_layer = f"{self.text_layer}.picture"
        self.attention_layers[self.picture_layer] = replace(load.attention, cache_role=picture_role(expert))
        self.picture_kv = load.fused(f"{name}.attn2.add_{{}}_proj", "kv")
        self.picture_key_norm = load.all_heads_norm(f"{name}.attn2.norm_added_{{}}", "k")

    def attend_to_contexts(self, query: Tensor, batch: ForwardBatch) -> Activations:
        """Each has a softmax of its own."""
        text, picture = (batch.attention(layer, query).flatten(1) for layer in (self.text_layer, self.picture_layer))
        return activate_for(self.cross_out, text, "sum", picture)

    def write_picture(self, picture: Tensor, attention: Attention) -> None:
        key, value = self.picture_kv(picture).chunk(2, dim=1)
        attention.store(self.picture_layer, self.picture_key_norm(key)[0], self._heads(value))


class ClipTransformer(WanTransformer):
    block_class = ClipBlock

    def __init__(self, weights: Weights, config: PictureConfig, expert: str) -> None:
        super().__init__(weights, config, expert)
        load = replace(block_loader(weights, config), eps=1e-5)
        name = "condition_embedder.image_embedder"
        width = config.image_dim
        assert width is not None
        self.picture_role = picture_role(expert)
        self.picture_in = nn.Sequential(
            load.layer_norm(f"{name}.norm1", width),
            weights.linear(f"{name}.ff.net.0.proj", width, width, bias=True),
            nn.GELU(),
            load.input_layer(f"{name}.ff.net.2", width),
            load.layer_norm(f"{name}.norm2"),
        )
        self.picture_positions = None
        if config.pos_embed_seq_len:
            self.picture_positions = weights.weight(f"{name}.pos_embed", 1, config.pos_embed_seq_len, width)

    def with_positions(self, features: Tensor) -> Tensor:
        """They tell the first picture from the last."""
        return features if self.picture_positions is None else features + self.picture_positions.value[0]

    def write_contexts(self, features: Tensor, attention: Attention) -> None:
        if attention.role != self.picture_role:
            super().write_contexts(features, attention)
            return
        picture = self.picture_in(features)
        for block in self.blocks:
            block.write_picture(picture, attention)


def build_transformer(weights: Weights, config: PictureConfig, expert: str) -> WanTransformer:
    kind = ClipTransformer if config.image_dim else WanTransformer
    return kind(weights, config, expert)
