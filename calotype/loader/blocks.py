"""The names that diffusers gives to the layers of the shared blocks, and the building of those blocks from them."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from calotype.layers.attention import AllHeadsNorm, AttentionLayer, QKVProjection
from calotype.layers.blocks import (
    JOINT,
    DoubleStreamBlock,
    LayerNorm,
    OutputLayer,
    ParallelBlock,
    RMSNorm,
    StreamLayers,
)
from calotype.layers.linear import Linear, LinearPart, Weight
from calotype.layers.mlp import Expansion, FeedForward, Sinusoid
from calotype.loader.quantiser import Role
from calotype.loader.weights import Weights

# A stream's projections, head norms and attention output. The braces stand for q, k or v.
_ATTENTION = {
    JOINT: ("to_{}", "norm_{}", "to_out.0"),
    "image": ("to_{}", "norm_{}", "to_out.0"),
    "text": ("add_{}_proj", "norm_added_{}", "to_add_out"),
}
# In a double-stream block, the text's layers have the pictures' names with this suffix.
_SUFFIXES = {"text": "_context", "image": ""}


@dataclass(frozen=True)
class BlockLoader:
    """Builds the parts of a transformer whose feed-forwards are `inner` wide."""

    weights: Weights
    attention: AttentionLayer
    inner: int
    eps: float
    bias: bool = False
    attention_name: str = "attn"
    norm_offset: float = 0.0
    """What the weights of RMS norms are stored less."""

    @property
    def width(self) -> int:
        return self.attention.width

    def within(self, stream: str) -> "BlockLoader":
        """For blocks that see only this stream."""
        return replace(self, attention=replace(self.attention, stream=stream))

    def input_layer(self, name: str, *inputs: int) -> Linear:
        return self.weights.linear(name, inputs, self.width, self.bias)

    def text_and_image_inputs(self, text_width: int, image_width: int) -> nn.ModuleDict:
        text = self.input_layer("context_embedder", text_width)
        image = self.input_layer("x_embedder", image_width)
        return nn.ModuleDict({"text": text, "image": image})

    def modulation(self, name: str, vectors: int) -> Linear:
        """Turns the embedded time into this many shifts, scales and gates."""
        return self.weights.linear(name, self.width, vectors * self.width, self.bias)

    def block_modulation(self, name: str, vectors: int) -> Linear:
        """As `modulation`, for one that every block has. Together they are too large to be left unquantised."""
        part = LinearPart.whole(name, (vectors * self.width, self.width))
        return self.weights.load_linear([part], self.bias, self.weights.dtype, role=Role.MODULATION)

    def embedder(self, name: str, inputs: int, activation: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
        first = self.weights.linear(f"{name}.linear_1", inputs, self.width, self.bias, dtype)
        second = self.weights.linear(f"{name}.linear_2", self.width, self.width, self.bias, dtype)
        return nn.Sequential(first, activation, second)

    def time_embedder(self, name: str, features: int = 256, dtype: torch.dtype | None = None) -> nn.Module:
        sinusoid = Sinusoid(features, dtype or self.weights.dtype)
        return nn.Sequential(sinusoid, self.embedder(name, features, nn.SiLU(), dtype))

    def fused(self, pattern: str, parts: str) -> Linear:
        """The projections whose names are `pattern` with each letter of `parts`, as one column layer."""
        widths = {"q": self.attention.query_heads, "k": self.attention.kv_heads, "v": self.attention.kv_heads}
        return self.weights.column_linear({pattern.format(part): widths[part] for part in parts}, self.width, self.bias)

    def heads(self, block: str, stream: str = JOINT, qkv: Linear | None = None) -> QKVProjection:
        projection, norm, _ = _ATTENTION[stream]
        name = f"{block}.{self.attention_name}"
        query_norm = self.norm_weight(f"{name}.{norm.format('q')}", self.attention.head_size)
        key_norm = self.norm_weight(f"{name}.{norm.format('k')}", self.attention.head_size)
        qkv = qkv or self.fused(f"{name}.{projection}", "qkv")
        return QKVProjection(qkv, query_norm, key_norm, self.eps, self.attention.group_size)

    def all_heads_norm(self, pattern: str, parts: str) -> AllHeadsNorm:
        heads = self.attention.query_heads
        gains = [self.weights.weight(f"{pattern.format(part)}.weight", heads, sharded=True) for part in parts]
        return AllHeadsNorm(gains, self.attention, self.weights.group, self.eps)

    def layer_norm(self, name: str, width: int | None = None) -> LayerNorm:
        scale = self.weights.weight(f"{name}.weight", width or self.width, dtype=torch.float32, offset=-1)
        shift = self.weights.weight(f"{name}.bias", width or self.width, dtype=torch.float32)
        return LayerNorm(scale, shift, self.eps)

    def norm_weight(self, name: str, width: int | None = None) -> Weight:
        dtype = torch.float32 if self.norm_offset else None  # 16 bits would lose a small weight beside the offset
        return self.weights.weight(f"{name}.weight", width or self.width, dtype=dtype, offset=self.norm_offset)

    def rms_norm(self, name: str, width: int | None = None) -> RMSNorm:
        return RMSNorm(self.norm_weight(name, width), self.eps)

    def attention_out(self, name: str) -> Linear:
        return self.weights.row_linear(name, self.attention.query_heads, self.width, self.bias)

    def gelu_mlp(self, name: str) -> FeedForward:
        first = self.weights.column_linear({f"{name}.net.0.proj": self.inner}, self.width, self.bias)
        second = self.weights.row_linear(f"{name}.net.2", self.inner, self.width, self.bias)
        return FeedForward(Expansion(first, gated=False), second)

    def swiglu_mlp(self, inputs: list[str], output: str) -> FeedForward:
        """`inputs` names the gate's layer and the value's, or one layer that holds both."""
        sections = [self.inner] * (2 // len(inputs))
        first = self.weights.column_linear(dict.fromkeys(inputs, sections), self.width, self.bias)
        second = self.weights.row_linear(output, self.inner, self.width, self.bias)
        return FeedForward(Expansion(first, gated=True), second)

    def stream(self, block: str, stream: str, mlp: FeedForward, modulation: Linear | None = None) -> StreamLayers:
        attention_out = self.attention_out(f"{block}.{self.attention_name}.{_ATTENTION[stream][2]}")
        return StreamLayers(stream, self.heads(block, stream), attention_out, mlp, modulation)

    def double_stream_block(self, name: str, *, gated: bool, own_modulation: bool) -> DoubleStreamBlock:
        streams = []
        for stream, suffix in _SUFFIXES.items():
            mlp_name = f"{name}.ff{suffix}"
            if gated:
                mlp = self.swiglu_mlp([f"{mlp_name}.linear_in"], f"{mlp_name}.linear_out")
            else:
                mlp = self.gelu_mlp(mlp_name)
            modulation = self.block_modulation(f"{name}.norm1{suffix}.linear", 6) if own_modulation else None
            streams.append(self.stream(name, stream, mlp, modulation))
        return DoubleStreamBlock(name, self.attention, self.eps, streams)

    def parallel_block(
        self, name: str, mlp: Expansion, out: str, qkv: Linear | None = None, modulation: Linear | None = None
    ) -> ParallelBlock:
        """`out` names the layer that ends both the attention and `mlp`."""
        both_out = self.weights.row_linear(out, (self.attention.query_heads, self.inner), self.width, self.bias)
        return ParallelBlock(name, self.attention, self.eps, self.heads(name, JOINT, qkv), mlp, both_out, modulation)

    def output_layer(self, outputs: int, *, shifts: bool = True) -> OutputLayer:
        modulation = self.modulation("norm_out.linear", 2 if shifts else 1)
        return OutputLayer(modulation, self.weights.linear("proj_out", self.width, outputs, self.bias), self.eps)
