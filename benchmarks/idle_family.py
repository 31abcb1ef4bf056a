"""A model of one token whose transformer and solver do nothing, so that all its time is the engine's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from calotype.layers.attention import AttentionLayer
from calotype.layers.batch import ForwardBatch, Segment
from calotype.layers.transformer import Transformer
from calotype.loader.components import Loader
from calotype.models.base.family import NativeFamily
from calotype.models.base.state import DiffusionRequestState

_WIDTH = 16
_POSITIONS = torch.zeros(1, 1, dtype=torch.long)


class IdleSolver:
    timesteps: Tensor

    def set_begin_index(self, index: int) -> None:
        pass

    def step(self, prediction: Tensor, timestep: Tensor, latents: Tensor, return_dict: bool) -> tuple[Tensor]:
        return (latents,)


class IdleTransformer(Transformer):
    def __init__(self) -> None:
        super().__init__()
        self.attention_layers = {"unused": AttentionLayer(1, _WIDTH)}
        self.blocks = nn.ModuleList()

    def rope(self, positions: Tensor) -> Tensor:
        return positions

    def condition(self, batch: ForwardBatch) -> None:
        return None

    def embed(self, batch: ForwardBatch) -> Tensor:
        return batch.inputs["image"]

    def run_blocks(self, hidden: Tensor, condition: None, batch: ForwardBatch, blocks: range) -> Tensor:
        return hidden

    def head(self, hidden: Tensor, condition: None, batch: ForwardBatch) -> Tensor:
        return hidden


class IdleFamily(NativeFamily):
    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.transformers["transformer"] = IdleTransformer()
        self.solver = IdleSolver()

    def encode(self, state: DiffusionRequestState, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        return {}

    def noise(self, state: DiffusionRequestState, generator: torch.Generator) -> Tensor:
        return torch.zeros(1, _WIDTH)

    def set_timesteps(self, state: DiffusionRequestState, solver: IdleSolver) -> None:
        solver.timesteps = torch.linspace(1000, 1, state.sampling.num_steps)

    def step_segments(self, state: DiffusionRequestState, branch: int, output: int) -> list[Segment]:
        assert state.latents is not None
        return [Segment("image", state.latents[output], _POSITIONS, (state.time,), target=True)]

    def decode(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        return torch.zeros(len(latents), 3, 1, 1)

    def guidance_scale(self, state: DiffusionRequestState) -> float:
        return 1.0
