"""FLUX.1 with the hooks that no built-in family uses: its own guidance, which stops midway, and a refiner."""

from calotype.layers.attention import AttentionLayer
from calotype.models.flux.family import Flux
from calotype.models.flux.transformer import FluxTransformer

GUIDED_STEPS = 2
HEADS = 4


def three_way_guidance(positive, negative, empty):
    return empty + 3 * (positive - empty) - 0.5 * (negative - empty)


class RefinedTransformer(FluxTransformer):
    """Before the blocks, each row's picture tokens attend to one another."""

    def __init__(self, weights, config):
        super().__init__(weights, config)
        self.attention_layers["refiner"] = AttentionLayer(HEADS, config.attention_head_dim, stream="image")

    def embed(self, batch):
        streams = batch.split(super().embed(batch))
        heads = streams["image"].unflatten(1, (HEADS, -1))
        streams["image"] = streams["image"] + batch.attention("refiner", heads, heads, heads).flatten(1)
        return batch.merge(streams)


class HookedFlux(Flux):
    def load_transformer(self, loader, build, config_class):
        return super().load_transformer(loader, RefinedTransformer, config_class)

    def active_branches(self, state):
        return super().active_branches(state) if state.step_index < GUIDED_STEPS else 1

    def guide(self, state, predictions):
        if state.prompt == "doomed":
            raise RuntimeError("a fault in the family's guidance")
        return three_way_guidance(*predictions)
