"""The kinds of block that most diffusion transformers are made of.

Each sublayer leaves its residual unsummed, for the next one's norm to add up in the same kernel.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from calotype.attention import fp8_ops, ops
from calotype.attention.ops import Hidden, Residual
from calotype.layers.attention import AttentionLayer, QKVProjection
from calotype.layers.batch import A, ForwardBatch
from calotype.layers.linear import Activations, Linear, Weight
from calotype.layers.mlp import Expansion, FeedForward

Streams = dict[str, Hidden]


class Modulation(NamedTuple):
    """How a sublayer's input is shifted and scaled, and its output gated. Each is [slots, width].

    With an `input_weight` the input's norm is an RMS norm. With an `output_weight` the output passes one too.
    """

    shift: Tensor | None
    scale: Tensor
    gate: Tensor
    input_weight: Tensor | None = None
    output_weight: Tensor | None = None
    output_eps: float = 0.0

    def normalise(self, hidden: Hidden, slots: Tensor | None, eps: float, fp8: bool) -> tuple[Tensor, Any]:
        """`hidden` as a tensor, and its norm. Pass `fp8` if every layer that reads the latter `takes_fp8`."""
        return _chains(fp8).settle_and_norm(hidden, self.scale, self.shift, slots, eps, self.input_weight)

    def add(self, hidden: Tensor, update: Tensor, slots: Tensor | None, second: Tensor | None = None) -> Residual:
        return Residual(hidden, update, self.gate, slots, second, self.output_weight, self.output_eps)


def split_modulation(values: Tensor, sublayers: int) -> list[Modulation]:
    """`values` has the shift, scale and gate of each sublayer, side by side."""
    by_sublayer = (sublayer.chunk(3, dim=1) for sublayer in values.chunk(sublayers, dim=1))
    return [Modulation(shift, scale, gate) for shift, scale, gate in by_sublayer]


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

    def needed(self, batch: ForwardBatch, tokens: A) -> A:
        """Those that are of use after the block's attention."""
        return batch.targets(tokens) if self.is_last else tokens

    def needed_slots(self, batch: ForwardBatch) -> Tensor | None:
        return batch.layout.target_slots if self.is_last else batch.layout.slots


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

    def normalise(
        self, hidden: Hidden, modulations: list[Modulation], slots: Tensor | None, eps: float
    ) -> tuple[Tensor, Activations]:
        """`hidden` as a tensor, and the input of `heads`."""
        return modulations[0].normalise(hidden, slots, eps, self.heads.qkv.takes_fp8)

    def after_attention(
        self, hidden: Tensor, attended: Tensor, modulations: list[Modulation], slots: Tensor | None, eps: float
    ) -> Residual:
        for_attention, for_mlp = modulations
        residual = for_attention.add(hidden, self.attention_out(attended), slots)
        hidden, normed = for_mlp.normalise(residual, slots, eps, self.mlp.takes_fp8)
        return for_mlp.add(hidden, self.mlp(normed), slots)


class SingleStreamBlock(Block):
    """Attention and then a feed-forward, with the same weights for all tokens."""

    def __init__(self, name: str, attention: AttentionLayer, eps: float, layers: StreamLayers) -> None:
        super().__init__(name, attention, eps)
        self.layers = layers

    def forward(self, hidden: Hidden, condition: Condition, batch: ForwardBatch) -> Residual:
        modulations = self.layers.modulations(condition)
        hidden, normed = self.layers.normalise(hidden, modulations, batch.layout.slots, self.eps)
        attended = batch.attention(self.name, *self.layers.heads(normed, batch.layout.rope)).flatten(1)
        del normed  # the feed-forward can use its memory
        hidden = self.needed(batch, hidden)
        attended = self.needed(batch, attended)
        return self.layers.after_attention(hidden, attended, modulations, self.needed_slots(batch), self.eps)


class DoubleStreamBlock(Block):
    """Text and pictures have weights of their own, and meet only in attention."""

    def __init__(self, name: str, attention: AttentionLayer, eps: float, streams: list[StreamLayers]) -> None:
        super().__init__(name, attention, eps)
        self.streams: Any = nn.ModuleDict({layers.stream: layers for layers in streams})

    def forward(self, hidden: Streams, condition: Condition, batch: ForwardBatch, ropes: dict[str, Tensor]) -> Streams:
        slots = batch.layout.stream_slots
        modulations = {}
        settled = {}
        heads = self.streams["image"].heads
        joint = heads.empty(len(batch.layout.rope))
        for stream, layers in self.streams.items():
            modulations[stream] = layers.modulations(condition)
            settled[stream], normed = layers.normalise(hidden[stream], modulations[stream], slots[stream], self.eps)
            layers.heads.write(joint, batch.layout.stream_tokens[stream], normed, ropes[stream])
        attended = batch.split(batch.attention(self.name, *heads.split(joint)).flatten(1))
        del joint, normed

        result = {}
        for stream, layers in self.streams.items():
            result[stream] = layers.after_attention(
                settled[stream], attended[stream], modulations[stream], slots[stream], self.eps
            )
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

    def forward(self, hidden: Hidden, condition: Condition, batch: ForwardBatch) -> Residual:
        if self.modulation is None:
            (modulation,) = condition.shared[JOINT]
        else:
            (modulation,) = split_modulation(self.modulation(condition.time), 1)
        fp8 = self.heads.qkv.takes_fp8 and self.mlp.layer.takes_fp8
        hidden, normed = modulation.normalise(hidden, batch.layout.slots, self.eps, fp8)
        attended = batch.attention(self.name, *self.heads(normed, batch.layout.rope)).flatten(1)
        update = self.out(self.mlp(self.needed(batch, normed), self.out, self.needed(batch, attended)))
        return modulation.add(self.needed(batch, hidden), update, self.needed_slots(batch))


class LayerNorm(nn.Module):
    """An affine norm is a modulation that never changes. `scale` is its gain less one."""

    def __init__(self, scale: Weight, shift: Weight, eps: float) -> None:
        super().__init__()
        self.scale = scale
        self.shift = shift
        self.eps = eps

    def forward(self, hidden: Tensor) -> Tensor:
        return self.normalise(hidden, fp8=False)[1]

    def normalise(self, hidden: Hidden, fp8: bool) -> tuple[Tensor, Any]:
        """As `Modulation.normalise`."""
        return _chains(fp8).settle_and_norm(hidden, self.scale.value[None], self.shift.value[None], None, self.eps)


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


def _chains(fp8: bool) -> Any:
    return fp8_ops if fp8 else ops
