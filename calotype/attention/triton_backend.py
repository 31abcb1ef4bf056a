"""The host side of Triton attention: cutting a batch into tiles of queries, and launching."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from calotype.attention.interface import Writes
from calotype.attention.plan import AttentionMetadata, upload
from calotype.attention.tiles import MAX_HEAD_SIZE, Tiles, tiles_for
from calotype.attention.triton_kernels import INTERPRETED, paged_attention, store_kv
from calotype.errors import InvalidRequestError


class TritonBackend:
    """`tiles` replaces the architecture's own choice, for benchmarks. Launches go to the current CUDA device."""

    name = "triton"

    def __init__(self, device: torch.device, head_size: int, tiles: Tiles | None = None) -> None:
        if head_size > MAX_HEAD_SIZE:
            raise InvalidRequestError(f"Triton attention takes head sizes up to {MAX_HEAD_SIZE}, not {head_size}")
        if device.type != "cuda" and not INTERPRETED:
            raise RuntimeError("Triton attention on a CPU needs TRITON_INTERPRET=1 before Triton is first imported")
        self._tiles = tiles

    def create_impl(self, softmax_scale: float) -> TritonAttention:
        return TritonAttention(softmax_scale, self._tiles)


class _Launch(NamedTuple):
    tiles: Tiles
    work: Tensor
    limits: Tensor


class TritonAttention:
    def __init__(self, softmax_scale: float, tiles: Tiles | None) -> None:
        self._scale_in_base_2 = softmax_scale * math.log2(math.e)
        self._tiles = tiles

    def store(self, key: Tensor, value: Tensor, cache: Tensor, writes: Writes) -> None:
        key, value = with_dense_last_dim(key), with_dense_last_dim(value)
        count, (_, kv_heads, head_size) = writes.tokens.shape[0], key.shape
        tokens = min(power_of_two(count), 1024) if INTERPRETED else 32
        store_kv[-(-count // tokens), kv_heads](
            cache, key, value, writes.tokens, writes.slots, count,
            *key.stride()[:2], *value.stride()[:2], cache.stride(1),
            kv_heads, head_size, power_of_two(head_size), tokens, enable_fp_fusion=True,
        )  # fmt: skip

    def attend(
        self, query: Tensor, key: Tensor | None, value: Tensor | None, cache: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        if metadata.kernel_inputs is None:
            metadata.kernel_inputs = _plan_launch(metadata, self._tiles or _choose_tiles(metadata, query), query.device)
        tiles, work, limits = metadata.kernel_inputs
        query = with_dense_last_dim(query)
        # Cross-attention reads no fresh key. Passing the query in their place spares it a kernel of its own.
        key = query if key is None else with_dense_last_dim(key)
        value = query if value is None else with_dense_last_dim(value)
        (_, heads, head_size), (_, page, _, kv_heads, _) = query.shape, cache.shape
        output, table = query.new_empty(query.shape), metadata.block_table
        paged_attention[work.shape[0], heads](
            output, query, key, value, cache, table, work, limits, self._scale_in_base_2, table.stride(0),
            *query.stride()[:2], *key.stride()[:2], *value.stride()[:2], cache.stride(1),
            heads, kv_heads, head_size, max(16, power_of_two(head_size)), page, tiles.queries, tiles.keys,
            num_warps=tiles.num_warps, num_stages=tiles.num_stages, enable_fp_fusion=True,
        )  # fmt: skip
        return output


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def with_dense_last_dim(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _choose_tiles(metadata: AttentionMetadata, query: Tensor) -> Tiles:
    if INTERPRETED:  # it pays for each operation rather than each element, and compiles nothing
        queries = max(row.query_len for row in metadata.rows)
        keys = max(max(row.query_len, row.num_stored) for row in metadata.rows)
        return Tiles(min(power_of_two(max(queries, 16)), 1024), min(power_of_two(max(keys, 16)), 512), 1, 1)
    major, minor = torch.cuda.get_device_capability(query.device)
    return tiles_for(10 * major + minor, query.dtype, query.shape[2])


def _plan_launch(metadata: AttentionMetadata, tiles: Tiles, device: torch.device) -> _Launch:
    """Give each token the number of fresh keys that it sees, so that one tile of queries can cross segments."""
    limits = np.empty(sum(row.query_len for row in metadata.rows), np.int32)
    lines = []
    for index, (row, segments) in enumerate(zip(metadata.rows, metadata.segments, strict=True)):
        own = limits[row.first_token :]
        for start, end, num_fresh_keys, causal in segments:
            own[start:end] = np.arange(start + 1, end + 1) if causal else num_fresh_keys
        shared = (index, row.first_token, row.query_len, row.fresh_position, row.num_stored, row.num_zero_keys)
        for first in range(0, row.query_len, tiles.queries):
            lines.append((*shared, first, min(first + tiles.queries, row.query_len) - 1))
    work = np.array(lines, np.int32)
    _, first_token, _, _, num_stored, _, _, last_query = work.T
    # The tiles with the most keys start first, so that short ones fill the end of the launch.
    order = np.argsort(-(num_stored + limits[first_token + last_query]), kind="stable")
    return _Launch(tiles, upload(work[order], device), upload(limits, device))
