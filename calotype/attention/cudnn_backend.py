"""Attention by SDPA where a forward's tokens all see each other, continued by the Triton kernel over other keys.

SDPA only ever gets a segment's own keys. cuDNN builds a plan for every new shape, and this way the shapes depend
on a picture's size but not on the length of a causal or stored prompt before it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from calotype.attention import sdpa
from calotype.attention.interface import Writes
from calotype.attention.plan import AttentionMetadata
from calotype.attention.triton_backend import (
    Launch,
    PartialAttention,
    QueryRange,
    TritonAttention,
    TritonBackend,
    fresh_key_limits,
    with_dense_last_dim,
)


class CudnnBackend:
    name = "cudnn"

    def __init__(self, triton: TritonBackend) -> None:
        self._triton = triton

    def create_impl(self, softmax_scale: float) -> CudnnAttention:
        return CudnnAttention(softmax_scale, self._triton.create_impl(softmax_scale))


@dataclass
class _Batch:
    """Full segments of one length that follow each other in the packed tokens, so that one SDPA call takes them."""

    first_token: int
    length: int
    segments: list[QueryRange]

    @property
    def tokens(self) -> slice:
        return slice(self.first_token, self.first_token + len(self.segments) * self.length)

    def view(self, packed: Tensor) -> Tensor:
        """[segments, heads, length, head_size], without a copy."""
        return packed[self.tokens].unflatten(0, (-1, self.length)).transpose(1, 2)


class _Plan(NamedTuple):
    """SDPA finishes the `complete` batches and begins the `continued` ones. Triton alone computes the `rest`."""

    complete: list[_Batch]
    continued: list[tuple[_Batch, sdpa.Kernel, Launch]]
    rest: Launch | None


class CudnnAttention:
    def __init__(self, softmax_scale: float, triton: TritonAttention) -> None:
        self._scale = softmax_scale
        self._triton = triton

    def store(self, key: Tensor, value: Tensor, cache: Tensor, writes: Writes) -> None:
        self._triton.store(key, value, cache, writes)

    def attend(
        self, query: Tensor, key: Tensor | None, value: Tensor | None, cache: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        if key is None or value is None:  # cross-attention has all its keys in pages
            return self._triton.attend(query, key, value, cache, metadata)
        query, key, value = map(with_dense_last_dim, (query, key, value))
        if metadata.kernel_inputs is None:
            metadata.kernel_inputs = self.prepare(query, key, cache, metadata)
        plan: _Plan = metadata.kernel_inputs
        if len(plan.complete) == 1 and not plan.continued and plan.rest is None:
            return self._attend_whole(plan.complete[0], query, key, value)

        output = torch.empty_like(query, memory_format=torch.contiguous_format)
        for batch in plan.complete:
            output[batch.tokens] = self._attend_whole(batch, query, key, value)
        for batch, kernel, launch in plan.continued:
            begun, lse = kernel(batch.view(query), batch.view(key), batch.view(value), self._scale)
            partial = PartialAttention(batch.first_token, _packed(begun).contiguous(), lse)
            self._triton.launch(launch, output, query, key, value, cache, metadata, partial)
        if plan.rest is not None:
            self._triton.launch(plan.rest, output, query, key, value, cache, metadata)
        return output

    def _attend_whole(self, batch: _Batch, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        inputs = (batch.view(query), batch.view(key), batch.view(value))
        grouped = query.shape[1] != key.shape[1]
        return _packed(scaled_dot_product_attention(*inputs, scale=self._scale, enable_gqa=grouped))

    def prepare(self, query: Tensor, key: Tensor | None, cache: Tensor, metadata: AttentionMetadata) -> _Plan | Launch:
        if key is None:
            return self._triton.prepare(query, key, cache, metadata)
        batches, rest = _sort_segments(metadata)
        limits = fresh_key_limits(metadata)
        complete = []
        continued = []
        for batch in batches:
            kernel = sdpa.kernel_for(batch.view(query), batch.view(key), batch.view(key))  # values are shaped as keys
            if kernel is None:
                rest += batch.segments
            elif any(_sees_other_keys(metadata, segment) for segment in batch.segments):
                # Of a row's fresh keys, only those before the segment are left to walk.
                limits[batch.tokens].reshape(-1, batch.length)[:] = [[segment.start] for segment in batch.segments]
                continued.append((batch, kernel, self._triton.plan(metadata, batch.segments, limits, query)))
            else:
                complete.append(batch)
        return _Plan(complete, continued, self._triton.plan(metadata, rest, limits, query) if rest else None)


def _sort_segments(metadata: AttentionMetadata) -> tuple[list[_Batch], list[QueryRange]]:
    """The full segments in batches, and the causal ones, which are short and of any length."""
    batches: list[_Batch] = []
    causal = []
    for index, (row, segments) in enumerate(zip(metadata.rows, metadata.segments, strict=True)):
        for segment in segments:
            queries = QueryRange(index, segment.start, segment.end)
            first_token = row.first_token + segment.start
            length = segment.end - segment.start
            if segment.causal:
                causal.append(queries)
            elif batches and batches[-1].length == length and batches[-1].tokens.stop == first_token:
                batches[-1].segments.append(queries)
            else:
                batches.append(_Batch(first_token, length, [queries]))
    return batches, causal


def _sees_other_keys(metadata: AttentionMetadata, segment: QueryRange) -> bool:
    row = metadata.rows[segment.row]
    return segment.start > 0 or row.num_stored > 0 or row.num_zero_keys > 0


def _packed(batched: Tensor) -> Tensor:
    """SDPA's output as [tokens, heads, head_size]. Its kernels lay it out like the query, so this is a view."""
    return batched.transpose(1, 2).flatten(0, 1)
