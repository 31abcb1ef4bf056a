"""The base class of every family's transformer. It owns the loop over the blocks."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from calotype.attention.ops import Hidden, settle
from calotype.attention.plan import upload
from calotype.layers.attention import AttentionLayer
from calotype.layers.batch import Attention, ForwardBatch
from calotype.layers.blocks import Block, DoubleStreamBlock, Streams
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
    refined_streams: Collection[str] = ()
    """Those whose features pass `refine`, once for each prompt or list of pictures, in place of an input layer."""
    scheduled_width = 0
    """Of the vectors that `modulate_schedule` makes, if it makes any."""
    replays = False
    """Whether a forward depends only on the tensors of its batch and their shapes, so that it may be a CUDA graph."""

    def __init__(self) -> None:
        super().__init__()
        self.precomputing = nn.ModuleDict()
        """The layers of those two methods. They are made `for_leader`, and are offloaded as encoders are."""
        self.on_leader: list[nn.Module] = []
        """On other ranks, those layers without their values. A LoRA may name them."""

    def leave_precomputing_to_leader(self) -> None:
        self.on_leader = [self.precomputing]
        self.precomputing = nn.ModuleDict()

    def set_blocks(self, blocks: Sequence[Block]) -> None:
        """Fill `blocks` and `attention_layers` from blocks of the shared kinds."""
        blocks[-1].is_last = True
        self.replays = True
        self.blocks = nn.ModuleList(blocks)
        self.attention_layers = {name: layer for block in blocks for name, layer in block.attention_layers.items()}

    def forward(self, batch: ForwardBatch) -> Tensor:
        condition = self.condition(batch)
        hidden = self.run_blocks(self.embed(batch), condition, batch, range(len(self.blocks)))
        return self.head(hidden, condition, batch)

    def rope(self, positions: Tensor) -> Tensor:
        """A table with an entry for each token, which becomes `batch.layout.rope`."""
        return rope_table(positions, self.rope_axes, self.rope_theta, self.rope_precision)

    @abstractmethod
    def condition(self, batch: ForwardBatch) -> Any:
        """What the blocks need to know of `batch.times` and `batch.vectors`, computed once per forward."""

    def embed(self, batch: ForwardBatch) -> Tensor:
        """The input of the first block, [tokens, width]."""
        embedded = {}
        for stream, features in batch.inputs.items():
            embedded[stream] = features if stream in self.refined_streams else self.embedders[stream](features)
        return batch.merge(embedded)

    def run_blocks(self, hidden: Tensor, condition: Any, batch: ForwardBatch, blocks: range) -> Tensor:
        """Apply some blocks. After the model's last one, only `batch.targets` are left."""
        state: Hidden = hidden
        del hidden  # or its memory would be held through all blocks
        for by_stream, neighbours in itertools.groupby(blocks, lambda index: _goes_by_stream(self.blocks[index])):
            if by_stream:
                state = self._run_by_stream(settle(state), condition, batch, neighbours)
            else:
                for index in neighbours:
                    state = self.blocks[index](state, self.block_condition(condition, index), batch)
        return settle(state)

    def _run_by_stream(self, hidden: Tensor, condition: Any, batch: ForwardBatch, blocks: Iterable[int]) -> Tensor:
        """The streams stay apart for as long as blocks that tell them apart follow one another."""
        streams: Streams = dict(batch.split(hidden))
        ropes = batch.split(batch.layout.rope)
        for index in blocks:
            block: Any = self.blocks[index]
            own = self.block_condition(condition, index)
            if block.stream is None:
                streams = block(streams, own, batch, ropes)
            elif block.stream in streams:
                streams[block.stream] = block(streams[block.stream], own, batch.only(block.stream, ropes[block.stream]))
        hidden = batch.merge({name: settle(stream) for name, stream in streams.items()})
        return batch.targets(hidden) if block.is_last else hidden

    def block_condition(self, condition: Any, index: int) -> Any:
        """One block's part of the condition. A block that picked it by its own index would be compiled by itself."""
        return condition

    def head(self, hidden: Tensor, condition: Any, batch: ForwardBatch) -> Tensor:
        """The prediction for the target tokens."""
        return self.output(hidden, condition, batch.layout.target_slots)

    def write_contexts(self, features: Tensor, attention: Attention) -> None:
        """Store the K/V of `features`, [tokens, width], for the cross-attention layers of `attention.role`."""
        raise NotImplementedError(f"{type(self).__name__} has no cross-attention")

    def refine(self, stream: str, features: Tensor, rope: Tensor) -> Tensor:
        """All that a row has of one of the `refined_streams`, as the first block takes it."""
        raise NotImplementedError(f"{type(self).__name__} refines no stream")

    def modulate_schedule(self, times: Tensor) -> Tensor:
        """[times, `scheduled_width`]. Each comes back in `batch.vectors`, for the slots that have that time."""
        raise NotImplementedError(f"{type(self).__name__} computes nothing for a whole schedule")


def position_table(transformer: Transformer, positions: Tensor, device: torch.device) -> Tensor:
    """The usual table is made on the device. A family's own `rope` has always been given positions on the CPU."""
    if type(transformer).rope is Transformer.rope:
        positions = upload(positions, device)
    return upload(transformer.rope(positions), device)


def run_alone(blocks: Any, hidden: Tensor, condition: Any, rope: Tensor) -> Tensor:
    """Apply unsharded blocks to one row, outside the steps."""
    batch = ForwardBatch.alone(rope)
    for block in blocks:
        hidden = block(hidden, condition, batch)
    return settle(hidden)


def _goes_by_stream(block: nn.Module) -> bool:
    return isinstance(block, DoubleStreamBlock) or (isinstance(block, Block) and block.stream is not None)
