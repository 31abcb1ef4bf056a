"""One attention layer as the cache sees it, and its inputs for one forward."""

import dataclasses
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from calotype.attention.interface import AttentionBackend
from calotype.attention.plan import AttentionMetadata, PagedPiecewisePlan
from calotype.attention.rows import require_int
from calotype.kv import KVCacheSpec

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class AttentionLayer(Protocol):
    """What a model's layer declares. `num_heads` counts the query heads of all ranks."""

    @property
    def num_heads(self) -> int: ...

    @property
    def softmax_scale(self) -> float: ...

    @property
    def causal(self) -> bool: ...


class DiffusionPagedAttentionLayerAdapter:
    """A layer's share of heads on this rank, its kernels and, once bound, its view of the pool."""

    def __init__(
        self,
        layer_name: str,
        layer: AttentionLayer,
        spec: KVCacheSpec,
        attn_backend: AttentionBackend,
        *,
        head_parallel_size: int = 1,
        head_size_v: int | None = None,
    ) -> None:
        require_int("head_parallel_size", head_parallel_size, 1)
        require_int(f"num_heads of {layer_name}", layer.num_heads, 1)
        require_int(f"num_kv_heads of {layer_name}", spec.num_kv_heads, 1)
        require_int(f"head_size of {layer_name}", spec.head_size, 1)
        require_int(f"block_size of {layer_name}", spec.block_size, 1)
        heads = f"{layer_name} has {layer.num_heads} query heads and {spec.num_kv_heads} K/V heads"
        if layer.num_heads % spec.num_kv_heads:
            raise ValueError(f"{heads}; the first must be a multiple of the second")
        if spec.num_kv_heads % head_parallel_size:
            raise ValueError(f"{heads}, which cannot be divided among {head_parallel_size} ranks")
        if head_size_v not in (None, spec.head_size):
            raise ValueError(f"head_size_v of {layer_name} must equal head_size {spec.head_size}, not {head_size_v}")
        if not layer.softmax_scale > 0:
            raise ValueError(f"softmax_scale of {layer_name} must be positive, not {layer.softmax_scale}")
        if spec.dtype not in _DTYPES:
            raise ValueError(f"the dtype of {layer_name} must be one of {', '.join(_DTYPES)}, not {spec.dtype!r}")
        self.layer_name = layer_name
        self.num_heads = layer.num_heads // head_parallel_size
        self.num_kv_heads = spec.num_kv_heads // head_parallel_size
        self.head_size = self.head_size_v = spec.head_size
        self.softmax_scale = float(layer.softmax_scale)
        self.causal = bool(layer.causal)
        self.dtype = _DTYPES[spec.dtype]
        self.spec = dataclasses.replace(spec, num_kv_heads=self.num_kv_heads)
        self.attn_backend = attn_backend
        self.impl = attn_backend.create_impl(self.softmax_scale)
        self.kv_cache: Tensor | None = None

    def get_attn_backend(self) -> AttentionBackend:
        return self.attn_backend

    def get_kv_cache_spec(self) -> KVCacheSpec:
        return self.spec

    def bound_cache(self) -> Tensor:
        if self.kv_cache is None:
            raise RuntimeError(f"{self.layer_name} has no K/V cache: it was never bound, or has been released")
        return self.kv_cache


@dataclass(slots=True, eq=False)
class DiffusionPagedAttentionContext:
    """One layer's inputs, packed to [tokens, heads, head_size]. Cross-attention has no key or value."""

    layer: DiffusionPagedAttentionLayerAdapter
    query: Tensor
    key_write: Tensor | None
    value_write: Tensor | None
    slot_mapping: Tensor
    native_metadata: AttentionMetadata
    piecewise_plan: PagedPiecewisePlan | None
    piecewise_native_metadata: tuple[AttentionMetadata, ...]
    query_token_shape: tuple[int, ...]
    query_has_head_dims: bool
    output_scatter_indices: Tensor | None = None

    def restore_output(self, output: Tensor) -> Tensor:
        """The kernel's packed `output` in the shape that the query had, with zeros where that was padded."""
        if len(self.query_token_shape) == 2:
            if self.output_scatter_indices is not None:
                rows, length = self.query_token_shape
                padded = output.new_zeros(rows * length, *output.shape[1:])
                output = padded.index_copy_(0, self.output_scatter_indices, output)
            output = output.unflatten(0, self.query_token_shape)
        return output if self.query_has_head_dims else output.flatten(-2)
