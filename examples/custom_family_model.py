"""The mathematics of the family in custom_family.py. The workers import it.

Batching, guidance, cancellation and every parallel layout come from the runner and the shared layers.
"""

from typing import Any

import torch
from custom_family import DiTConfig
from diffusers.models.embeddings import get_2d_sincos_pos_embed, get_timestep_embedding
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.attention import ops
from calotype.models import (
    AttentionLayer,
    Autoencoder,
    DiffusionRequestState,
    ForwardBatch,
    Loader,
    Prompt,
    SegmentFamily,
    Transformer,
    Weights,
)

Condition = tuple[Tensor, Tensor]
"""The time's features and the class of each modulation slot."""


class Block(nn.Module):
    def __init__(self, weights: Weights, name: str, config: DiTConfig) -> None:
        super().__init__()
        self.name = name
        self.head_size = config.attention_head_dim
        self.eps = config.norm_eps
        width = config.num_attention_heads * self.head_size
        embedder = f"{name}.norm1.emb"
        self.time_in = weights.linear(f"{embedder}.timestep_embedder.linear_1", 256, width, bias=True)
        self.time_out = weights.linear(f"{embedder}.timestep_embedder.linear_2", width, width, bias=True)
        classes = config.num_embeds_ada_norm + 1
        self.classes = weights.weight(f"{embedder}.class_embedder.embedding_table.weight", classes, width)
        self.modulation = weights.linear(f"{name}.norm1.linear", width, 6 * width, bias=True)
        # A column layer followed by a row layer is all that tensor parallelism asks of a family.
        heads = AttentionLayer(config.num_attention_heads, self.head_size).query_heads
        self.qkv = weights.column_linear({f"{name}.attn1.to_{part}": heads for part in "qkv"}, width, bias=True)
        self.attention_out = weights.row_linear(f"{name}.attn1.to_out.0", heads, width, bias=True)
        self.mlp_in = weights.column_linear({f"{name}.ff.net.0.proj": 4 * width}, width, bias=True)
        self.mlp_out = weights.row_linear(f"{name}.ff.net.2", 4 * width, width, bias=True)

    def conditioning(self, time: Tensor, labels: Tensor) -> Tensor:
        return F.silu(self.time_out(F.silu(self.time_in(time))) + self.classes.value[labels])

    def forward(self, hidden: Tensor, condition: Condition, batch: ForwardBatch) -> Tensor:
        slots = batch.layout.slots  # each token's row of the modulation
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(self.conditioning(*condition)).chunk(6, 1)
        qkv = self.qkv(ops.norm_modulate(hidden, scale, shift, slots, 1e-6))
        attended = batch.attention(self.name, *qkv.unflatten(1, (3, -1, self.head_size)).unbind(1))
        hidden = ops.gated_residual(hidden, self.attention_out(attended.flatten(1)), gate, slots)
        inner = self.mlp_in(ops.norm_modulate(hidden, mlp_scale, mlp_shift, slots, self.eps))
        return ops.gated_residual(hidden, self.mlp_out(F.gelu(inner, approximate="tanh")), mlp_gate, slots)


class DiTTransformer(Transformer):
    """The base class runs the blocks. Every token is a target, so the last block has none to drop."""

    def __init__(self, weights: Weights, config: DiTConfig) -> None:
        super().__init__()
        attention = AttentionLayer(config.num_attention_heads, config.attention_head_dim)
        patch = config.patch_size
        self.width = attention.width
        self.channels = config.in_channels
        self.patch_area = patch**2
        self.side = config.sample_size // patch
        self.dtype = weights.dtype
        self.input = weights.linear("pos_embed.proj", (self.channels, patch, patch), self.width, bias=True)
        names = [f"transformer_blocks.{index}" for index in range(config.num_layers)]
        self.blocks = nn.ModuleList(Block(weights, name, config) for name in names)
        self.attention_layers = dict.fromkeys(names, attention)
        self.output_modulation = weights.linear("proj_out_1", self.width, 2 * self.width, bias=True)
        outputs = self.patch_area * (config.out_channels or self.channels)
        self.output = weights.linear("proj_out_2", self.width, outputs, bias=True)

    def rope(self, positions: Tensor) -> Tensor:
        """DiT adds its position code rather than rotating by it, but the runner keeps any table by token."""
        _, rows, columns = positions.long().unbind(1)
        return get_2d_sincos_pos_embed(self.width, self.side, base_size=self.side)[rows * self.side + columns].float()

    def condition(self, batch: ForwardBatch) -> Condition:
        time = get_timestep_embedding(batch.times[:, 0], 256, flip_sin_to_cos=True)
        return time.to(self.dtype), batch.vectors[:, 0]

    def embed(self, batch: ForwardBatch) -> Tensor:
        return (self.input(batch.inputs["image"]) + batch.layout.rope).to(self.dtype)

    def head(self, hidden: Tensor, condition: Condition, batch: ForwardBatch) -> Tensor:
        shift, scale = self.output_modulation(self.blocks[0].conditioning(*condition)).chunk(2, 1)
        output = self.output(ops.norm_modulate(hidden, scale, shift, batch.layout.slots, 1e-6))
        noise = output.unflatten(1, (self.patch_area, -1))[:, :, : self.channels]  # the rest is a learned variance
        return noise.transpose(1, 2).flatten(1)


class DiT(SegmentFamily):
    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        config = self.load_transformer(loader, DiTTransformer, DiTConfig)
        self.channels = config.in_channels
        self.patch = (config.patch_size, config.patch_size)
        if loader.is_leader:
            self.autoencoder = Autoencoder(loader.model("vae"), self.patch, stride=8 * config.patch_size)

    def encode_pooled(self, prompt: Prompt) -> Tensor:
        """Each block has a class embedding of its own, so the vector is just the class's number."""
        return torch.tensor(prompt.ids, device=self.device)

    def set_timesteps(self, state: DiffusionRequestState, solver: Any) -> None:
        solver.set_timesteps(state.sampling.num_steps)
