"""Random inputs of a model's shape, on which kernels are compared with torch and timed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from calotype.attention import ops
from calotype.attention.interface import AttentionBackend, Writes
from calotype.attention.plan import AttentionMetadata, QuerySegment, RowKeys, slots_of, upload
from calotype.kv import pages_for


@dataclass(frozen=True)
class AttentionShape:
    """A model's attention on one rank. `rows` holds the (stored, fresh) tokens of its usual requests."""

    heads: int
    head_size: int
    dtype: torch.dtype
    page_size: int = 64
    rows: tuple[tuple[int, int], ...] = ((0, 4096),)


class AttentionSample:
    """One forward whose rows share a prefix. The prefix lies in shuffled pages, and all else in the pool is NaN."""

    def __init__(
        self,
        shape: AttentionShape,
        device: torch.device,
        prefix: int,
        rows: Sequence[Sequence[QuerySegment]],
        zeros: int,
    ) -> None:
        self._shape = shape
        self._device = device
        self._prefix = prefix
        self._segments = rows
        self._blocks = tuple(np.random.default_rng(0).permutation(pages_for(prefix, shape.page_size) + 1).tolist())
        self._rows: list[RowKeys] = []
        tokens = 0
        for segments in rows:
            self._rows.append(RowKeys(tokens, segments[-1].end, prefix, prefix, zeros, self._blocks))
            tokens += segments[-1].end
        noise = _noise(device, shape.dtype, prefix + tokens, 3, shape.heads, shape.head_size)
        self.stored = noise[:prefix].unbind(1)[1:]
        self.fresh = noise[prefix:].unbind(1)

    @classmethod
    def of_a_step(cls, shape: AttentionShape, device: torch.device, prefix: int, target: int) -> AttentionSample:
        """One row whose `target` tokens see each other and the prefix."""
        return cls(shape, device, prefix, [[QuerySegment(0, target, target, causal=False)]], zeros=0)

    @classmethod
    def of_every_path(cls, shape: AttentionShape, device: torch.device) -> AttentionSample:
        """Stored, zero, causal and full keys, in whole and partial tiles, and neighbouring rows of one length."""
        piecewise = [
            QuerySegment(0, 20, 20, True),
            QuerySegment(20, 170, 170, False),
            QuerySegment(170, 300, 300, True),
        ]
        full = [QuerySegment(0, 150, 150, False)]
        return cls(shape, device, 300, [piecewise, full, full], zeros=3)

    def prepare(self, backend: AttentionBackend) -> Callable[[], Tensor]:
        """Have `backend` store the prefix. Returns a call that attends."""
        shape = self._shape
        device = self._device
        impl = backend.create_impl(shape.head_size**-0.5)
        size = (len(self._blocks), shape.page_size, 2, shape.heads, shape.head_size)
        cache = torch.full(size, torch.nan, dtype=shape.dtype, device=device)
        if self._prefix:
            tokens = np.arange(self._prefix)
            slots = slots_of(self._blocks, tokens, shape.page_size)
            key, value = self.stored
            impl.store(key, value, cache, Writes(upload(tokens, device), upload(slots, device)))
        metadata = AttentionMetadata.of_rows(self._rows, self._segments, device)
        query, key, value = self.fresh
        return functools.partial(impl.attend, query, key, value, cache, metadata)


def run_chains(shape: AttentionShape, device: torch.device) -> Tensor:
    """The results of every chain of `ops`, side by side, with one slot and with several."""
    tokens = 37
    slots = 3
    width = shape.heads * shape.head_size
    noise = _noise(device, shape.dtype, tokens, 5 * width)
    x, update, *modulation = noise.chunk(5, dim=1)
    scale, shift, gate = (part[:slots] for part in modulation)
    index = torch.arange(tokens, device=device) % slots
    angles = _noise(device, torch.float32, tokens, shape.head_size // 2)
    rope = torch.stack([angles.cos(), angles.sin()], dim=-1)
    heads = noise[:, : 3 * width].unflatten(1, (-1, shape.head_size))
    weights = gate[:2, : shape.head_size].unbind()
    joint = heads.new_empty(heads.shape)
    backwards = torch.arange(tokens - 1, -1, -1, device=device)
    ops.norm_rope_qkv_into(joint, backwards, heads, shape.heads, weights, rope, 1e-6)
    sandwich = ops.Residual(x, update.clone(), gate, index, x, scale[0], 1e-6)
    # Small whole numbers, whose products are exact whichever kernel takes them.
    factors = x[:, :16].round().contiguous()
    results = [
        joint,
        *ops.norm_rope_qk(noise[:, : 2 * width].unflatten(1, (2, width)), 1, gate[:2].unbind(), rope, 1e-6),
        ops.norm_rope(heads, weights[0], None, 1e-6),
        ops.norm_rope(heads, None, rope, 0.0),
        ops.norm_modulate(x, scale[:1], None, None, 1e-6),
        ops.gated_residual(x, update, gate[:1], None),
        *ops.settle_and_norm(ops.Residual(x, update.clone(), gate, index), scale, shift, index, 1e-6),
        *ops.settle_and_norm(sandwich, scale, None, index, 1e-6, gate[0]),
        ops.swiglu(noise[:, : 2 * width]),
        ops.activate(x, "gelu"),
        ops.activate(x, "sigmoid_gate", update),
        ops.activate(x, "sum", update),
        ops.linear_gelu(factors, factors[:32] / 4, factors[:2].flatten()),
    ]
    return torch.cat([result.flatten(1) for result in results], dim=1)


def _noise(device: torch.device, dtype: torch.dtype, *size: int) -> Tensor:
    return torch.randn(size, generator=torch.Generator(device).manual_seed(0), dtype=dtype, device=device)
