"""The Triton kernels that store K/V in pages and attend over stored and fresh keys."""

# Triton reads parameter annotations as kernel types, so tensors and plain integers carry none.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)
"""Whether the kernels of this process run in Triton's interpreter. It is settled when they are defined."""

# The interpreter's bfloat16 product is garbage and its float16 product slow, so there the operands are widened.
_WIDEN = tl.constexpr(INTERPRETED)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _load(pointers, is_real, HEAD_SIZE: tl.constexpr):
    """A [tokens, padded head size] tile, zero where it is padded. `is_real` is None if every token is."""
    if pointers.shape[1] != HEAD_SIZE:
        mask = (tl.arange(0, pointers.shape[1]) < HEAD_SIZE)[None, :]
        if is_real is not None:
            mask = mask & is_real[:, None]
        tile = tl.load(pointers, mask, other=0.0)
    elif is_real is not None:
        tile = tl.load(pointers, is_real[:, None], other=0.0)
    else:
        tile = tl.load(pointers)
    if _WIDEN:
        tile = tile.to(tl.float32)
    return tile


@triton.jit
def _load_by_tma(tiles, token, column):
    tile = tiles.load([token.to(tl.int32), column.to(tl.int32)])
    if _WIDEN:
        tile = tile.to(tl.float32)
    return tile


@triton.jit
def _accumulate(result, total, peak, queries, keys, values, visible, scale):
    """One step of the online softmax, in base 2. `visible` is None if every query sees every key."""
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    result = tl.dot(weights.to(values.dtype), values, result * decay[:, None], input_precision="ieee")
    return result, total * decay + tl.sum(weights, 1), new_peak


@triton.jit
def _pages_of_tile(blocks, start, end, PAGE: tl.constexpr, KEYS: tl.constexpr):
    """The page of each key from `start` on, or one scalar if the tile lies in a single page."""
    positions = start if PAGE % KEYS == 0 else start + tl.arange(0, KEYS)
    return tl.load(blocks + positions // PAGE, positions < end, other=0)


@triton.jit(
    do_not_specialize=[
        "table_stride", "partial_token", "lse_length", "lse_row_stride", "lse_head_stride", "lse_query_stride",
    ]
)  # fmt: skip
def paged_attention(
    output, query, key, value, cache, block_table, query_start_loc, seq_lens, work, limits, scale, table_stride,
    query_stride, query_head_stride, key_stride, key_head_stride, value_stride, value_head_stride, slot_stride,
    key_tiles, value_tiles, cache_tiles,
    partial, lse, partial_token, lse_length, lse_row_stride, lse_head_stride, lse_query_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr,
    PAGE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One program attends one head of one line of `work`: up to QUERIES neighbouring queries of a row.

    Every query sees all the row's stored keys, and as many of its fresh keys as `limits` gives for that token.
    Each part has a loop without masks over its whole tiles, then a masked loop over the rest.

    The `*_tiles` are TMA descriptors, or None for ordinary loads. `partial` and `lse` are None, or the result of
    attending over other keys, from which the softmax goes on.
    """
    line = work + tl.program_id(0) * 5
    row = tl.load(line)
    first_query = tl.load(line + 1)
    last_query = tl.load(line + 2)
    fresh_position = tl.load(line + 3)
    num_zero_keys = tl.load(line + 4)

    blocks = block_table + row * table_stride
    row_start = tl.load(query_start_loc + row)
    query_len = tl.load(query_start_loc + row + 1) - row_start
    num_stored = tl.load(seq_lens + row) - query_len
    row_token = row_start.to(tl.int64)

    head = tl.program_id(1).to(tl.int64)
    kv_head = head // (HEADS // KV_HEADS)
    lanes = tl.arange(0, QUERIES)
    columns = tl.arange(0, KEYS)
    dims = tl.arange(0, PADDED_SIZE)[None, :]
    query += (row_token + first_query) * query_stride + head * query_head_stride
    is_real_query = first_query + lanes <= last_query
    queries = _load(query + lanes[:, None] * query_stride + dims, is_real_query, HEAD_SIZE)
    output_offsets = lanes[:, None] * (HEADS * HEAD_SIZE) + dims

    # Zero keys score 0 and add nothing to the result, so they are only the softmax's starting state.
    result = tl.full([QUERIES, PADDED_SIZE], 0.0, tl.float32)
    total = tl.full([QUERIES], 0.0, tl.float32) + num_zero_keys
    peak = tl.where(total > 0, 0.0, float("-inf"))
    if partial is not None:
        # The other keys act as a single one, whose score is their log-sum-exp and whose value is their result.
        token = row_token + first_query - partial_token
        lse += token // lse_length * lse_row_stride + head * lse_head_stride
        score = tl.load(lse + (token % lse_length + lanes) * lse_query_stride, is_real_query, other=0.0) * _LOG2_E
        new_peak = tl.maximum(peak, score)
        weight = tl.exp2(score - new_peak)
        partial += (token * HEADS + head) * HEAD_SIZE
        result = _load(partial + output_offsets, is_real_query, HEAD_SIZE).to(tl.float32) * weight[:, None]
        total = total * tl.exp2(peak - new_peak) + weight
        peak = new_peak

    cache += kv_head * HEAD_SIZE
    whole = fresh_position // KEYS * KEYS
    # Page ids are loaded a step ahead. Otherwise the lookup would take one of the pipeline's K/V buffers.
    pages = _pages_of_tile(blocks, 0, whole, PAGE, KEYS)
    for start in range(0, whole, KEYS):
        if PAGE % KEYS == 0:
            slot = pages.to(tl.int64) * PAGE + start % PAGE
            stored = cache + slot * slot_stride + (columns[:, None] * slot_stride + dims)
        else:
            stored = cache + (pages.to(tl.int64) * PAGE + (start + columns) % PAGE)[:, None] * slot_stride + dims
        pages = _pages_of_tile(blocks, start + KEYS, whole, PAGE, KEYS)
        if cache_tiles is not None:
            keys = _load_by_tma(cache_tiles, slot, kv_head * HEAD_SIZE)
            values = _load_by_tma(cache_tiles, slot, (KV_HEADS + kv_head) * HEAD_SIZE)
        else:
            keys = _load(stored, None, HEAD_SIZE)
            values = _load(stored + KV_HEADS * HEAD_SIZE, None, HEAD_SIZE)
        result, total, peak = _accumulate(result, total, peak, queries, keys, values, None, scale)
    for start in tl.range(whole, num_stored, KEYS, num_stages=1):
        is_real = start + columns < num_stored
        positions = start + columns + tl.where(start + columns < fresh_position, 0, query_len)
        slots = tl.load(blocks + positions // PAGE, is_real, other=0).to(tl.int64) * PAGE + positions % PAGE
        stored = cache + slots[:, None] * slot_stride + dims
        keys = _load(stored, is_real, HEAD_SIZE)
        values = _load(stored + KV_HEADS * HEAD_SIZE, is_real, HEAD_SIZE)
        result, total, peak = _accumulate(result, total, peak, queries, keys, values, is_real[None, :], scale)

    # Limits never fall along a line: the first query's bounds the unmasked keys, the last one's all that is read.
    limits += row_token
    whole = tl.load(limits + first_query) // KEYS * KEYS
    end = tl.load(limits + last_query)
    key += kv_head * key_head_stride
    value += kv_head * value_head_stride
    key_offsets = columns[:, None] * key_stride + dims
    value_offsets = columns[:, None] * value_stride + dims
    for start in range(0, whole, KEYS):
        if key_tiles is not None:
            keys = _load_by_tma(key_tiles, row_token + start, kv_head * HEAD_SIZE)
            values = _load_by_tma(value_tiles, row_token + start, kv_head * HEAD_SIZE)
        else:
            keys = _load(key + (row_token + start) * key_stride + key_offsets, None, HEAD_SIZE)
            values = _load(value + (row_token + start) * value_stride + value_offsets, None, HEAD_SIZE)
        result, total, peak = _accumulate(result, total, peak, queries, keys, values, None, scale)
    own_limits = tl.load(limits + tl.minimum(first_query + lanes, last_query))
    for start in tl.range(whole, end, KEYS, num_stages=1):
        is_real = start + columns < end
        keys = _load(key + (row_token + start) * key_stride + key_offsets, is_real, HEAD_SIZE)
        values = _load(value + (row_token + start) * value_stride + value_offsets, is_real, HEAD_SIZE)
        visible = (start + columns)[None, :] < own_limits[:, None]
        result, total, peak = _accumulate(result, total, peak, queries, keys, values, visible, scale)

    output += ((row_token + first_query) * HEADS + head) * HEAD_SIZE
    tl.store(output + output_offsets, result / total[:, None], is_real_query[:, None] & (dims < HEAD_SIZE))


@triton.jit(do_not_specialize=["count"])
def store_kv(
    cache, key, value, tokens, slot_mapping, count,
    key_stride, key_head_stride, value_stride, value_head_stride, slot_stride,
    KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """One program copies one head of up to TOKENS of the `count` listed tokens into their slots."""
    entries = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    head = tl.program_id(1).to(tl.int64)
    dims = tl.arange(0, PADDED_SIZE)[None, :]
    mask = (entries < count) & (dims < HEAD_SIZE)
    sources = tl.load(tokens + entries, entries < count, other=0)
    slots = tl.load(slot_mapping + sources, entries < count, other=0)
    stored = cache + slots * slot_stride + head * HEAD_SIZE + dims
    tl.store(stored, tl.load(key + sources * key_stride + head * key_head_stride + dims, mask), mask)
    stored += KV_HEADS * HEAD_SIZE
    tl.store(stored, tl.load(value + sources * value_stride + head * value_head_stride + dims, mask), mask)
