"""The host side of Triton attention: cutting a batch into tiles of queries, and launching."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from calotype.attention.interface import Writes
from calotype.attention.plan import AttentionMetadata, upload
from calotype.attention.tiles import MAX_HEAD_SIZE, TMA_HEAD_SIZES, Tiles, tiles_for
from calotype.attention.triton_kernels import INTERPRETED, paged_attention, store_kv
from calotype.errors import InvalidRequestError


class TritonBackend:
    """`tiles` replaces the architecture's own choice, for benchmarks. Launches go to the current CUDA device.

    With `tma`, whole tiles of keys and values are fetched by the tensor memory accelerator of sm_90 and later.
    On older GPUs Triton turns those fetches into ordinary loads.
    """

    name = "triton"

    def __init__(self, device: torch.device, head_size: int, tiles: Tiles | None = None, *, tma: bool = False) -> None:
        if head_size > MAX_HEAD_SIZE:
            raise InvalidRequestError(f"Triton attention takes head sizes up to {MAX_HEAD_SIZE}, not {head_size}")
        if device.type != "cuda" and not INTERPRETED:
            raise RuntimeError("Triton attention on a CPU needs TRITON_INTERPRET=1 before Triton is first imported")
        if tma:
            if head_size not in TMA_HEAD_SIZES:
                raise InvalidRequestError(f"triton-tma takes the head sizes {TMA_HEAD_SIZES}, not {head_size}")
            self.name = "triton-tma"
        self._tiles = tiles
        self._tma = tma

    def create_impl(self, softmax_scale: float) -> TritonAttention:
        return TritonAttention(softmax_scale, self._tiles, self._tma)


class QueryRange(NamedTuple):
    """Queries `start` to `end` of the row with this index, counted from its first fresh token."""

    row: int
    start: int
    end: int


class Launch(NamedTuple):
    """`work` has a line for each tile of queries. `limits` gives each token the number of fresh keys to walk."""

    tiles: Tiles
    work: Tensor
    limits: Tensor


class PartialAttention(NamedTuple):
    """What the queries from `first_token` on have found among some of their keys.

    `output` is contiguous [tokens, heads, head_size]. `lse`, their scores' log-sum-exp, is [rows, heads, row length].
    """

    first_token: int
    output: Tensor
    lse: Tensor


class TritonAttention:
    def __init__(self, softmax_scale: float, tiles: Tiles | None, tma: bool) -> None:
        self._scale_in_base_2 = softmax_scale * math.log2(math.e)
        self._tiles = tiles
        self._tma = tma

    def store(self, key: Tensor, value: Tensor, cache: Tensor, writes: Writes) -> None:
        key = with_dense_last_dim(key)
        value = with_dense_last_dim(value)
        count = len(writes.tokens)
        _, kv_heads, head_size = key.shape
        tokens = min(power_of_two(count), 1024) if INTERPRETED else 32
        store_kv[-(-count // tokens), kv_heads](
            cache, key, value, writes.tokens, writes.slot_mapping, count,
            *key.stride()[:2], *value.stride()[:2], cache.stride(1),
            kv_heads, head_size, power_of_two(head_size), tokens, enable_fp_fusion=True,
        )  # fmt: skip

    def prepare(self, query: Tensor, key: Tensor | None, cache: Tensor, metadata: AttentionMetadata) -> Launch:
        whole_rows = [QueryRange(index, 0, row.query_len) for index, row in enumerate(metadata.rows)]
        return self.plan(metadata, whole_rows, fresh_key_limits(metadata), query)

    def attend(
        self, query: Tensor, key: Tensor | None, value: Tensor | None, cache: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        if metadata.kernel_inputs is None:
            metadata.kernel_inputs = self.prepare(query, key, cache, metadata)
        output = query.new_empty(query.shape)
        self.launch(metadata.kernel_inputs, output, query, key, value, cache, metadata)
        return output

    def plan(
        self, metadata: AttentionMetadata, ranges: Sequence[QueryRange], limits: np.ndarray, query: Tensor
    ) -> Launch:
        """One launch for the queries in `ranges`. Within a range, `limits` must never fall."""
        tiles = self._tiles or _choose_tiles(metadata, query)
        lines = []
        num_keys = []
        for index, start, end in ranges:
            row = metadata.rows[index]
            firsts = np.arange(start, end, tiles.queries)
            lasts = np.minimum(firsts + tiles.queries, end) - 1
            lines.append(np.broadcast_arrays(index, firsts, lasts, row.fresh_position, row.num_zero_keys))
            num_keys.append(row.num_stored + limits[row.first_token + lasts])
        # The tiles with the most keys start first, so that short ones fill the end of the launch.
        order = np.argsort(-np.concatenate(num_keys), kind="stable")
        work = np.ascontiguousarray(np.concatenate(lines, axis=1).T[order], np.int32)
        return Launch(tiles, upload(work, query.device), upload(limits, query.device))

    def launch(
        self,
        launch: Launch,
        output: Tensor,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        cache: Tensor,
        metadata: AttentionMetadata,
        partial: PartialAttention | None = None,
    ) -> None:
        """Write the launch's queries' share of `output`. Their softmax continues from `partial`, if there is one."""
        tiles, work, limits = launch
        query = with_dense_last_dim(query)
        # Cross-attention reads no fresh key. Passing the query in their place spares it a kernel of its own.
        key = query if key is None else with_dense_last_dim(key)
        value = query if value is None else with_dense_last_dim(value)
        _, heads, head_size = query.shape
        _, page, _, kv_heads, _ = cache.shape
        key_tiles = value_tiles = cache_tiles = None
        if self._tma:
            key_tiles = _describe_tiles(key, tiles)
            value_tiles = _describe_tiles(value, tiles)
            if page % tiles.keys == 0:  # or a tile would span pages, which lie apart
                cache_tiles = _describe_tiles(cache.flatten(0, 1).flatten(1, 2), tiles)
        continued: tuple[Tensor | int | None, ...] = (None, None, 0, 0, 0, 0, 0)
        if partial is not None:
            continued = (partial.output, partial.lse, partial.first_token, partial.lse.shape[2], *partial.lse.stride())
        paged_attention[work.shape[0], heads](
            output, query, key, value, cache, metadata.block_table, metadata.query_start_loc, metadata.seq_lens,
            work, limits, self._scale_in_base_2, metadata.block_table.stride(0),
            *query.stride()[:2], *key.stride()[:2], *value.stride()[:2], cache.stride(1),
            key_tiles, value_tiles, cache_tiles, *continued,
            heads, kv_heads, head_size, max(16, power_of_two(head_size)), page, tiles.queries, tiles.keys,
            num_warps=tiles.num_warps, num_stages=tiles.num_stages, enable_fp_fusion=True,
        )  # fmt: skip


def fresh_key_limits(metadata: AttentionMetadata) -> np.ndarray:
    """The number of fresh keys that each token sees. With these, one tile of queries can cross segments."""
    limits = np.empty(sum(row.query_len for row in metadata.rows), np.int32)
    for row, segments in zip(metadata.rows, metadata.segments, strict=True):
        own = limits[row.first_token :]
        for start, end, num_fresh_keys, causal in segments:
            own[start:end] = np.arange(start + 1, end + 1) if causal else num_fresh_keys
    return limits


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def with_dense_last_dim(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _describe_tiles(tokens: Tensor, tiles: Tiles) -> TensorDescriptor:
    """`tokens` [tokens, heads, head_size] as a matrix whose tiles are one head of `tiles.keys` tokens."""
    return TensorDescriptor.from_tensor(tokens.flatten(1), [tiles.keys, tokens.shape[2]])


def _choose_tiles(metadata: AttentionMetadata, query: Tensor) -> Tiles:
    if INTERPRETED:  # it pays for each operation rather than each element, and compiles nothing
        queries = max(row.query_len for row in metadata.rows)
        keys = max(max(row.query_len, row.num_stored) for row in metadata.rows)
        return Tiles(min(power_of_two(max(queries, 16)), 1024), min(power_of_two(max(keys, 16)), 512), 1, 1)
    major, minor = torch.cuda.get_device_capability(query.device)
    return tiles_for(10 * major + minor, query.dtype, query.shape[2])
