"""Wan's transformer with a second time to aim for, and coarse patches for the distant past."""

from torch import Tensor

from calotype.loader.weights import Weights
from calotype.models.anyflow.plan import AnyFlowConfig
from calotype.models.wan.transformer import WanTransformer, block_loader


class AnyFlowTransformer(WanTransformer):
    """A segment's `time` is that of the step's start and that of its goal."""

    def __init__(self, weights: Weights, config: AnyFlowConfig, expert: str) -> None:
        super().__init__(weights, config, expert)
        load = block_loader(weights, config)
        self.config = config
        self.embedders["far"] = load.input_layer("far_patch_embedding", self.channels, *config.compressed_patch_size)
        self.goal_in = load.time_embedder("condition_embedder.delta_embedder", config.freq_dim)

    def embed_time(self, times: Tensor) -> Tensor:
        now, goal = times.unbind(1)
        if self.config.deltatime_type == "t-r":
            goal = now - goal
        gate = self.config.gate_value
        return (1 - gate) * super().embed_time(times) + gate * self.goal_in(goal)
