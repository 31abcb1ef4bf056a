"""The base class of every family's transformer. It owns the loop over the blocks."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from calotype.layers.attention import AttentionLayer
from calotype.layers.batch import Attention, ForwardBatch
from calotype.layers.blocks import Block, DoubleStreamBlock
from calotype.layers.positions import rope_table


class Transformer(nn.Module, ABC):
    """A diffusion transformer over packed tokens, in stages so that the runner can stop after the first block.

    A subclass implements `condition`, and fills the attributes below or overrides the stages that use them.
    """

    attention_layers: dict[str, AttentionLayer]
    blocks: nn.ModuleList
    embedders: nn.ModuleDict
    """The input layer of each stream."""
    output: nn.Module
    rope_axes: Sequence[int]
    rope_theta: float = 10_000
    rope_precision = torch.float64

    def set_blocks(self, blocks: Sequence[Block]) -> None:
        """Fill `blocks` and `attention_layers` from blocks of the shared kinds."""
        blocks[-1].is_last = True
        self.blocks = nn.ModuleList(blocks)
        self.attention_layers = {name: layer for block in blocks for name, layer in block.attention_layers.items()}

    def forward(self, batch: ForwardBatch) -> Tensor:
        condition = self.condition(batch)
        hidden = self.run_blocks(self.embed(batch), condition, batch, range(len(self.blocks)))
        return self.head(hidden, condition, batch)

    def rope(self, positions: Tensor) -> Tensor:
        """A table with an entry for each token. It is kept, as `batch.layout.rope`, while the batch is unchanged."""
        return rope_table(positions, self.rope_axes, self.rope_theta, self.rope_precision)

    @abstractmethod
    def condition(self, batch: ForwardBatch) -> Any:
        """What the blocks need to know of `batch.times` and `batch.vectors`, computed once per forward."""

    def embed(self, batch: ForwardBatch) -> Tensor:
        """The input of the first block, [tokens, width]."""
        return batch.merge({stream: self.embedders[stream](features) for stream, features in batch.inputs.items()})

    def run_blocks(self, hidden: Tensor, condition: Any, batch: ForwardBatch, blocks: range) -> Tensor:
        """Apply some blocks. After the model's last one, only `batch.targets` are left."""
        chosen = (self.blocks[index] for index in blocks)
        for by_stream, neighbours in itertools.groupby(chosen, lambda block: isinstance(block, DoubleStreamBlock)):
            if by_stream:
                hidden = self._run_by_stream(hidden, condition, batch, neighbours)
            else:
                for block in neighbours:
                    hidden = block(hidden, condition, batch)
        return hidden

    def _run_by_stream(self, hidden: Tensor, condition: Any, batch: ForwardBatch, blocks: Iterable[Any]) -> Tensor:
        """The streams stay apart for as long as double-stream blocks follow one another."""
        streams = batch.split(hidden)
        ropes = batch.split(batch.layout.rope)
        for block in blocks:
            streams = block(streams, condition, batch, ropes)
        hidden = batch.merge(streams)
        return batch.targets(hidden) if block.is_last else hidden

    def head(self, hidden: Tensor, condition: Any, batch: ForwardBatch) -> Tensor:
        """The prediction for the target tokens."""
        return self.output(hidden, condition, batch.layout.target_slots)

    def write_contexts(self, features: Tensor, attention: Attention) -> None:
        """Store the K/V of `features`, [tokens, width], for the cross-attention layers of `attention.role`."""
        raise NotImplementedError(f"{type(self).__name__} has no cross-attention")
