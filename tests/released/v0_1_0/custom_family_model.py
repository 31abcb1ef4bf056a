"""The mathematics of the family in custom_family.py. The workers import it.

Batching, guidance, cancellation and every parallel layout come from the runner and the shared layers.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from diffusers.models.embeddings import get_2d_sincos_pos_embed, get_timestep_embedding
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.attention import ops
from calotype.models import (
    AttentionLayer,
    DiffusionRequestState,
    Loader,
    NativeFamily,
    PackedBatch,
    Segment,
    Transformer,
    Weights,
)


class Block(nn.Module):
    def __init__(self, weights: Weights, name: str, config: dict[str, Any]) -> None:
        super().__init__()
        self.name, self.head_size, self.eps = name, config["attention_head_dim"], config["norm_eps"]
        width, embedder = config["num_attention_heads"] * self.head_size, f"{name}.norm1.emb"
        self.time_in = weights.linear(f"{embedder}.timestep_embedder.linear_1", 256, width, bias=True)
        self.time_out = weights.linear(f"{embedder}.timestep_embedder.linear_2", width, width, bias=True)
        classes = config["num_embeds_ada_norm"] + 1
        self.classes = nn.Embedding.from_pretrained(
            weights.tensor(f"{embedder}.class_embedder.embedding_table.weight", classes, width)
        )
        self.modulation = weights.linear(f"{name}.norm1.linear", width, 6 * width, bias=True)
        # A column layer followed by a row layer is all that tensor parallelism asks of a family.
        self.qkv = weights.column_linear({f"{name}.attn1.to_{part}": width for part in "qkv"}, width, bias=True)
        self.attention_out = weights.row_linear(f"{name}.attn1.to_out.0", width, width, bias=True)
        self.mlp_in = weights.column_linear({f"{name}.ff.net.0.proj": 4 * width}, width, bias=True)
        self.mlp_out = weights.row_linear(f"{name}.ff.net.2", 4 * width, width, bias=True)

    def conditioning(self, time: Tensor, labels: Tensor) -> Tensor:
        return F.silu(self.time_out(F.silu(self.time_in(time))) + self.classes(labels))

    def forward(self, hidden: Tensor, condition: tuple[Tensor, Tensor], batch: PackedBatch) -> Tensor:
        slots = batch.layout.slots  # each token's row of the modulation
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(self.conditioning(*condition)).chunk(6, 1)
        qkv = self.qkv(ops.norm_modulate(hidden, scale, shift, slots, 1e-6))
        attended = batch.attention(self.name, *qkv.unflatten(1, (3, -1, self.head_size)).unbind(1))
        hidden = ops.gated_residual(hidden, self.attention_out(attended.flatten(1)), gate, slots)
        inner = self.mlp_in(ops.norm_modulate(hidden, mlp_scale, mlp_shift, slots, self.eps))
        return ops.gated_residual(hidden, self.mlp_out(F.gelu(inner, approximate="tanh")), mlp_gate, slots)


class DiTTransformer(Transformer):
    def __init__(self, weights: Weights, config: dict[str, Any]) -> None:
        super().__init__()
        heads, head_size = config["num_attention_heads"], config["attention_head_dim"]
        self.width, self.channels, self.patch = heads * head_size, config["in_channels"], config["patch_size"]
        self.side, self.dtype = config["sample_size"] // self.patch, weights.dtype
        self.input = weights.linear("pos_embed.proj", (self.channels, self.patch, self.patch), self.width, bias=True)
        names = [f"transformer_blocks.{index}" for index in range(config["num_layers"])]
        self.blocks = nn.ModuleList(Block(weights, name, config) for name in names)
        self.attention_layers = dict.fromkeys(names, AttentionLayer(heads, head_size))
        self.output_modulation = weights.linear("proj_out_1", self.width, 2 * self.width, bias=True)
        outputs = self.patch**2 * (config["out_channels"] or self.channels)
        self.output = weights.linear("proj_out_2", self.width, outputs, bias=True)

    def rope(self, positions: Tensor) -> Tensor:
        """DiT adds its position code rather than rotating by it, but the runner keeps any table by token."""
        return get_2d_sincos_pos_embed(self.width, self.side, base_size=self.side)[positions[:, 0]].float()

    def condition(self, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        times, labels = batch.times.unbind(1)
        return get_timestep_embedding(times, 256, flip_sin_to_cos=True).to(self.dtype), labels.long()

    def embed(self, batch: PackedBatch) -> Tensor:
        return (self.input(batch.inputs["image"]) + batch.layout.rope).to(self.dtype)

    def run_blocks(self, hidden: Tensor, condition: Any, batch: PackedBatch, blocks: range) -> Tensor:
        for index in blocks:
            hidden = self.blocks[index](hidden, condition, batch)
        return hidden  # every token is a target

    def head(self, hidden: Tensor, condition: Any, batch: PackedBatch) -> Tensor:
        shift, scale = self.output_modulation(self.blocks[0].conditioning(*condition)).chunk(2, 1)
        output = self.output(ops.norm_modulate(hidden, scale, shift, batch.layout.slots, 1e-6))
        noise = output.unflatten(1, (self.patch**2, -1))[:, :, : self.channels]  # the rest is a learned variance
        return noise.transpose(1, 2).flatten(1)


class DiT(NativeFamily):
    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        transformer = self.transformers["transformer"] = loader.transformer(DiTTransformer)
        self.channels, self.side, self.patch = transformer.channels, transformer.side, transformer.patch
        self.solver = loader.solver()
        if loader.is_leader:
            self.vae = loader.model("vae")

    def encode(self, state: DiffusionRequestState, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        return {}  # a class needs no encoder

    def noise(self, state: DiffusionRequestState, generator: torch.Generator) -> Tensor:
        side = self.side * self.patch
        latents = torch.randn(self.channels, side, side, generator=generator, dtype=self.dtype)
        return F.pixel_unshuffle(latents, self.patch).flatten(1).T

    def unpack_latents(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        return F.pixel_shuffle(latents.transpose(1, 2).unflatten(2, (self.side, self.side)), self.patch)

    def set_timesteps(self, state: DiffusionRequestState, solver: Any) -> None:
        solver.set_timesteps(state.sampling.num_steps)

    def begin_chunk(self, state: DiffusionRequestState) -> None:
        """As in the base class, except that DDIM has no first index to be told."""
        state.latents, state.scheduler = state.encoded["latents"], copy.deepcopy(self.solver)
        self.set_timesteps(state, state.scheduler)
        state.timesteps = state.scheduler.timesteps
        state.step_index = state.step_in_chunk = state.sampling.step_index

    def step_segments(self, state: DiffusionRequestState, branch: int, output: int) -> list[Segment]:
        assert state.latents is not None
        time = (state.time, state.plan.details["labels"][branch])
        return [Segment("image", state.latents[output], torch.arange(self.side**2)[:, None], time, target=True)]

    def guidance_scale(self, state: DiffusionRequestState) -> float:
        assert state.sampling.guidance_scale is not None
        return state.sampling.guidance_scale

    def decode(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        vae = self.private_vae(tiling=bool(state.sampling.vae_tiling))
        return vae.decode(self.unpack_latents(state, latents) / vae.config.scaling_factor).sample
