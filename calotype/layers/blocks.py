"""The kinds of block that most diffusion transformers are made of."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.attention import fp8_ops, ops
from calotype.layers.attention import AttentionLayer, QKVProjection
from calotype.layers.batch import ForwardBatch
from calotype.layers.linear import Activations, Linear, Weight
from calotype.layers.mlp import Expansion, FeedForward

Streams = dict[str, Tensor]


class Modulation(NamedTuple):
    """How a sublayer's input is shifted and scaled, and its output gated. Each is [slots, width].

    With an `input_weight` the input's norm is an RMS norm. With an `output_weight` the output passes one too.
    """

    shift: Tensor | None
    scale: Tensor
    gate: Tensor
    input_weight: Tensor | None = None
    output_weight: Tensor | None = None

    def normalise(self, hidden: Tensor, slots: Tensor | None, eps: float, fp8: bool = False) -> Activations:
        """Pass `fp8` if every layer that reads the result `takes_fp8`."""
        return _norm_modulate(hidden, self.scale, self.shift, slots, eps, fp8, self.input_weight)

    def add(self, hidden: Tensor, update: Tensor, slots: Tensor | None, eps: float = 0.0) -> Tensor:
        if self.output_weight is not None:
            return ops.normed_residual(hidden, update, self.gate, slots, eps, self.output_weight)
        return ops.gated_residual(hidden, update, self.gate, slots)


def split_modulation(values: Tensor, sublayers: int) -> list[Modulation]:
    """`values` has the shift, scale and gate of each sublayer, side by side."""
    return [Modulation(*sublayer.chunk(3, dim=1)) for sublayer in values.chunk(sublayers, dim=1)]


class Condition(NamedTuple):
    """`time` is the embedded time of each slot. `shared` has, by stream, the modulation of blocks that have none."""

    time: Tensor
    shared: dict[str, list[Modulation]]


JOINT = "joint"
"""The stream of blocks that treat all tokens alike."""


class Block(nn.Module):
    """`name` is that of its self-attention layer. The last block returns only the targets, and may skip the rest.

    If that layer has a stream, the block is given only the tokens of that stream.
    """

    def __init__(self, name: str, attention: AttentionLayer, eps: float) -> None:
        super().__init__()
        self.name = name
        self.attention_layers = {name: attention}
        self.stream = attention.stream
        self.eps = eps
        self.is_last = False


class StreamLayers(nn.Module):
    """The weights with which one stream passes attention and then a feed-forward."""

    def __init__(
        self, stream: str, heads: QKVProjection, attention_out: Linear, mlp: FeedForward, modulation: Linear | None
    ) -> None:
        super().__init__()
        self.stream = stream
        self.heads = heads
        self.attention_out = attention_out
        self.mlp = mlp
        self.modulation = modulation

    def modulations(self, condition: Condition) -> list[Modulation]:
        if self.modulation is None:
            return condition.shared[self.stream]
        return split_modulation(self.modulation(condition.time), 2)

    def normalise(self, hidden: Tensor, modulations: list[Modulation], slots: Tensor | None, eps: float) -> Activations:
        """The input of `heads`."""
        return modulations[0].normalise(hidden, slots, eps, self.heads.qkv.takes_fp8)

    def after_attention(
        self, hidden: Tensor, attended: Tensor, modulations: list[Modulation], slots: Tensor | None, eps: float
    ) -> Tensor:
        for_attention, for_mlp = modulations
        hidden = for_attention.add(hidden, self.attention_out(attended), slots, eps)
        return for_mlp.add(hidden, self.mlp(for_mlp.normalise(hidden, slots, eps, self.mlp.takes_fp8)), slots, eps)


class SingleStreamBlock(Block):
    """Attention and then a feed-forward, with the same weights for all tokens."""

    def __init__(self, name: str, attention: AttentionLayer, eps: float, layers: StreamLayers) -> None:
        super().__init__(name, attention, eps)
        self.layers = layers

    def forward(self, hidden: Tensor, condition: Condition, batch: ForwardBatch) -> Tensor:
        slots = batch.layout.slots
        modulations = self.layers.modulations(condition)
        heads = self.layers.heads(self.layers.normalise(hidden, modulations, slots, self.eps), batch.layout.rope)
        attended = batch.attention(self.name, *heads).flatten(1)
        del heads  # five times the size of `hidden`, which the feed-forward can use
        if self.is_last:
            hidden = batch.targets(hidden)
            attended = batch.targets(attended)
            slots = batch.layout.target_slots
        return within_range(self.layers.after_attention(hidden, attended, modulations, slots, self.eps))


class DoubleStreamBlock(Block):
    """Text and pictures have weights of their own, and meet only in attention."""

    def __init__(self, name: str, attention: AttentionLayer, eps: float, streams: list[StreamLayers]) -> None:
        super().__init__(name, attention, eps)
        self.streams: Any = nn.ModuleDict({layers.stream: layers for layers in streams})

    def forward(self, hidden: Streams, condition: Condition, batch: ForwardBatch, ropes: Streams) -> Streams:
        slots = batch.layout.stream_slots
        modulations = {}
        joint = self.streams["image"].heads.empty(len(batch.layout.rope), like=hidden["image"])
        for stream, layers in self.streams.items():
            modulations[stream] = layers.modulations(condition)
            normed = layers.normalise(hidden[stream], modulations[stream], slots[stream], self.eps)
            layers.heads.write(joint, batch.layout.stream_tokens[stream], normed, ropes[stream])
        attended = batch.split(batch.attention(self.name, *joint).flatten(1))
        del joint, normed

        result = {}
        for stream, layers in self.streams.items():
            result[stream] = layers.after_attention(
                hidden[stream], attended[stream], modulations[stream], slots[stream], self.eps
            )
        result["text"] = within_range(result["text"])
        return result


class ParallelBlock(Block):
    """A single-stream block whose attention and feed-forward run side by side, with one layer `out` over both."""

    def __init__(
        self,
        name: str,
        attention: AttentionLayer,
        eps: float,
        heads: QKVProjection,
        mlp: Expansion,
        out: Linear,
        modulation: Linear | None = None,
    ) -> None:
        super().__init__(name, attention, eps)
        self.heads = heads
        self.mlp = mlp
        self.out = out
        self.modulation = modulation

    def forward(self, hidden: Tensor, condition: Condition, batch: ForwardBatch) -> Tensor:
        slots = batch.layout.slots
        if self.modulation is None:
            (modulation,) = condition.shared[JOINT]
        else:
            (modulation,) = split_modulation(self.modulation(condition.time), 1)
        normed = modulation.normalise(hidden, slots, self.eps, self.heads.qkv.takes_fp8 and self.mlp.layer.takes_fp8)
        attended = batch.attention(self.name, *self.heads(normed, batch.layout.rope)).flatten(1)
        if self.is_last:
            hidden = batch.targets(hidden)
            normed = batch.targets(normed)
            attended = batch.targets(attended)
            slots = batch.layout.target_slots
        update = self.out(self.mlp(normed, self.out, attended))
        return within_range(modulation.add(hidden, update, slots))


class LayerNorm(nn.Module):
    """An affine norm is a modulation that never changes. `scale` is its gain less one."""

    def __init__(self, scale: Weight, shift: Weight, eps: float) -> None:
        super().__init__()
        self.scale = scale
        self.shift = shift
        self.eps = eps

    def forward(self, hidden: Tensor, fp8: bool = False) -> Activations:
        return _norm_modulate(hidden, self.scale.value[None], self.shift.value[None], None, self.eps, fp8)


class RMSNorm(nn.Module):
    def __init__(self, weight: Weight, eps: float) -> None:
        super().__init__()
        self.weight = weight
        self.eps = eps

    def forward(self, hidden: Tensor) -> Tensor:
        return F.rms_norm(hidden.float(), hidden.shape[-1:], self.weight.value.float(), self.eps).to(hidden.dtype)


class OutputLayer(nn.Module):
    """A modulated norm and a projection. `modulation` gives the scale and then, if it is twice as wide, the shift."""

    def __init__(self, modulation: Linear, projection: Linear, eps: float) -> None:
        super().__init__()
        self.modulation = modulation
        self.projection = projection
        self.eps = eps

    def forward(self, hidden: Tensor, condition: Condition, slots: Tensor | None) -> Tensor:
        scale = self.modulation(condition.time)
        shift = None
        if scale.shape[1] > hidden.shape[1]:
            scale, shift = scale.chunk(2, dim=1)
        return self.projection(ops.norm_modulate(hidden, scale, shift, slots, self.eps))


def _norm_modulate(
    hidden: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    slots: Tensor | None,
    eps: float,
    fp8: bool,
    rms_weight: Tensor | None = None,
) -> Activations:
    if fp8:
        return fp8_ops.norm_modulate(hidden, scale, shift, slots, eps, rms_weight)
    return ops.norm_modulate(hidden, scale, shift, slots, eps, rms_weight)


def within_range(hidden: Tensor) -> Tensor:
    if hidden.dtype == torch.float16:
        return hidden.clamp(-65504, 65504)
    return hidden
