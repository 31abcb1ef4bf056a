"""The layers that families share. They own the sharding and the adapters, so a family needs neither."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.kv import SEQUENCE_ROLE
from calotype.models.batch import Attention, PackedBatch

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


class ShardGroup(Protocol):
    """The ranks that share one copy of the weights."""

    rank: int
    size: int

    def all_reduce(self, tensor: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class LinearPart:
    """Where a `Linear` came from: these rows and columns of the checkpoint's `name`, which is `shape` in full."""

    name: str
    shape: tuple[int, int]
    rows: tuple[slice, ...]
    columns: tuple[slice, ...]

    @property
    def width(self) -> int:
        return sum(rows.stop - rows.start for rows in self.rows)


@dataclass(frozen=True)
class LowRankUpdate:
    """Adds `scale * (x @ down.T @ up.T + bias)` to a `Linear`'s outputs from `offset` on."""

    down: Tensor
    up: Tensor
    offset: int
    scale: float
    bias: Tensor | None = None


@torch.library.custom_op("calotype::onednn_linear", mutates_args=())
def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """An operator of our own, because the compiler takes torch's only with constant weights."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


_onednn_linear.register_fake(lambda x, weight, bias: x.new_empty(*x.shape[:-1], len(weight)))


class Linear(nn.Module):
    """One or more of the checkpoint's linear layers, side by side. Made by `Weights`."""

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self, weight: Tensor, bias: Tensor | None, parts: Sequence[LinearPart], sum_over: ShardGroup | None = None
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.parts = tuple(parts)
        self.updates: Sequence[LowRankUpdate] = ()
        self._sum_over = sum_over
        # On x86 it beats torch's default by about a tenth on large layers that widen their input, and on no others.
        outputs, inputs = weight.shape
        self._suits_onednn = _HAS_ONEDNN and weight.dtype == torch.float32 and outputs >= max(1024, 2 * inputs)

    def forward(self, x: Tensor) -> Tensor:
        y = (_onednn_linear if self._suits_onednn and x.is_cpu else F.linear)(x, self.weight, self.bias)
        for update in self.updates:
            low_rank = F.linear(F.linear(x, update.down), update.up, update.bias)
            y[..., update.offset : update.offset + len(update.up)].add_(low_rank, alpha=update.scale)
        return y if self._sum_over is None else self._sum_over.all_reduce(y)


def frozen(tensor: Tensor) -> nn.Parameter:
    """A weight that moves with its module."""
    return nn.Parameter(tensor, requires_grad=False)


def sinusoid(values: Tensor, width: int) -> Tensor:
    """The usual timestep features, cosines first, in float32."""
    half = width // 2
    frequencies = torch.exp(-math.log(10_000) * torch.arange(half, dtype=torch.float32, device=values.device) / half)
    angles = values.float()[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def rope_table(positions: Tensor, axes: Sequence[int], theta: float, precision: torch.dtype = torch.float64) -> Tensor:
    """(cos, sin) for every pair of a head, as float32 [tokens, pairs, 2]. Axis i turns `axes[i]` of its channels."""
    angles = torch.cat(
        [
            positions[:, axis, None].to(precision) * (1 / theta ** (torch.arange(0, width, 2).to(precision) / width))
            for axis, width in enumerate(axes)
        ],
        dim=-1,
    )
    return torch.stack([angles.cos(), angles.sin()], dim=-1).float()


def grid(*axes: Tensor | range | int) -> Tensor:
    """The positions of a block of tokens, last axis fastest, as [tokens, axes]. An integer fixes its axis."""
    values = [torch.as_tensor(list(axis) if isinstance(axis, range) else axis).reshape(-1) for axis in axes]
    return torch.cartesian_prod(*values)


@dataclass(frozen=True)
class AttentionLayer:
    """An attention layer of the whole model, before any sharding."""

    num_heads: int
    head_size: int
    cache_role: str = SEQUENCE_ROLE
    causal: bool = False

    @property
    def softmax_scale(self) -> float:
        return self.head_size**-0.5


class Transformer(nn.Module, ABC):
    """A diffusion transformer over packed tokens, in stages so that the runner can stop after the first block."""

    attention_layers: dict[str, AttentionLayer]
    blocks: nn.ModuleList

    @abstractmethod
    def rope(self, positions: Tensor) -> Tensor:
        """The `rope_table` of some tokens. It is kept while the batch is unchanged."""

    @abstractmethod
    def condition(self, batch: PackedBatch) -> Any:
        """The modulation of each of `batch.times`, computed once per forward."""

    @abstractmethod
    def embed(self, batch: PackedBatch) -> Tensor:
        """The input of the first block, [tokens, width]."""

    @abstractmethod
    def run_blocks(self, hidden: Tensor, condition: Any, batch: PackedBatch, blocks: range) -> Tensor:
        """Apply some blocks. The model's last block returns only `batch.targets`, so it can skip the rest."""

    @abstractmethod
    def head(self, hidden: Tensor, condition: Any, batch: PackedBatch) -> Tensor:
        """The prediction for the target tokens."""

    def write_contexts(self, features: Tensor, attention: Attention) -> None:
        """Store the cross-attention K/V of `features`, [tokens, width]."""
        raise NotImplementedError(f"{type(self).__name__} has no cross-attention")

    def forward(self, batch: PackedBatch) -> Tensor:
        condition = self.condition(batch)
        hidden = self.run_blocks(self.embed(batch), condition, batch, range(len(self.blocks)))
        return self.head(hidden, condition, batch)
