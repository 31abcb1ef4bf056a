"""Small K/V backends and allocations for the tests, on pools filled with NaN."""

from types import SimpleNamespace

import torch

from calotype.attention import DiffusionPagedAttentionRow, select_backend
from calotype.config import DiffusionConfig
from calotype.kv import (
    SEQUENCE_ROLE,
    ContextAllocation,
    DiffusionKVMetadata,
    KVCacheConfig,
    KVCacheGroup,
    KVCacheSpec,
    SequenceAllocation,
)
from calotype.runner.kv_backend import DiffusionKVModelRunnerBackend

PAGE = 16
HEADS, KV_HEADS, HEAD_SIZE = 4, 2, 8
GROUPS = (KVCacheGroup(SEQUENCE_ROLE, ("full", "causal")), KVCacheGroup("text", ("cross",)))


def layer(heads=HEADS, kv_heads=KV_HEADS, head_size=HEAD_SIZE, causal=False, role=SEQUENCE_ROLE, **spec):
    spec = {"dtype": "float32", "block_size": PAGE, **spec}
    declared = SimpleNamespace(num_heads=heads, softmax_scale=0.9 * head_size**-0.5, causal=causal)
    return declared, KVCacheSpec(kv_heads, head_size, cache_role=role, **spec)


def three_layers(**geometry):
    """The cross-attention layer has one K/V head, so its group is usually the narrower."""
    return {
        "full": layer(**geometry),
        "causal": layer(causal=True, **geometry),
        "cross": layer(role="text", **{**geometry, "kv_heads": 1}),
    }


def new_backend(attn_backend=None, device="cpu", options=None, **arguments):
    arguments.setdefault("allocate", lambda shape, dtype: torch.full(shape, torch.nan, dtype=dtype, device=device))
    attn_backend = attn_backend or select_backend("torch", device, torch.float32, HEAD_SIZE)
    config = DiffusionConfig("model", **(options or {}))
    return DiffusionKVModelRunnerBackend(config, device, attn_backend=attn_backend, **arguments)


def ready_backend(layers=None, num_blocks=12, **arguments):
    backend = new_backend(**arguments)
    backend.register_kv_cache_layers(layers or three_layers())
    backend.initialize_kv_cache(KVCacheConfig(num_blocks, GROUPS))
    return backend


def sequence(sequence_id=0, prefix_len=20, blocks=(5, 2), target_len=4, **fields):
    return SequenceAllocation(sequence_id, prefix_len, target_len, (tuple(blocks), ()), **fields)


def context(context_id="prompt", num_tokens=3, blocks=(7,), role="text", **fields):
    return ContextAllocation(context_id, role, num_tokens, ((), tuple(blocks)), **fields)


def allocation(request_id="a", generation=1, sequences=None, contexts=()):
    return DiffusionKVMetadata(request_id, generation, (sequence(),) if sequences is None else sequences, contexts)


def row(query_len=24, seq_len=24, request_id="a", **fields):
    if "context_id" not in fields:
        fields.setdefault("sequence_id", 0)
    return DiffusionPagedAttentionRow(request_id=request_id, query_len=query_len, seq_len=seq_len, **fields)
