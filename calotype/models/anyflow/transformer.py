"""Wan's transformer with a second time to aim for, and coarse patches for the distant past."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from calotype.errors import InvalidRequestError
from calotype.models.batch import PackedBatch
from calotype.models.wan.transformer import TimeEmbedding, WanTransformer
from calotype.models.weights import Weights


class AnyFlowTransformer(WanTransformer):
    def __init__(self, weights: Weights, config: dict[str, Any], expert: str) -> None:
        super().__init__(weights, config, expert)
        if config["deltatime_type"] not in ("r", "t-r"):
            raise InvalidRequestError(f"deltatime_type must be 'r' or 't-r', not {config['deltatime_type']!r}")
        self.reads_interval, self.gate = config["deltatime_type"] == "t-r", config["gate_value"]
        self.far_patch, self.full_chunk_limit = tuple(config["compressed_patch_size"]), config["full_chunk_limit"]
        self.far_in = weights.linear("far_patch_embedding", (self.channels, *self.far_patch), self.width, True)
        self.goal_embedding = TimeEmbedding(weights, "delta_embedder", config["freq_dim"], self.width, self.dtype)

    def times(self, now: float, goal: float) -> tuple[float, float]:
        """A segment's `time` for a step from `now` to `goal`."""
        return now, now - goal if self.reads_interval else goal

    def embed_time(self, times: Tensor) -> Tensor:
        return (1 - self.gate) * super().embed_time(times) + self.gate * self.goal_embedding(times[:, 1])

    def embed(self, batch: PackedBatch) -> Tensor:
        layers = {"video": self.video_in, "far": self.far_in}
        return batch.merge({stream: layers[stream](features) for stream, features in batch.inputs.items()})
