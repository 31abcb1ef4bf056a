"""Paged K/V as plain data: what a request asks for, what the scheduler grants, how a worker lays it out."""

from dataclasses import dataclass

SEQUENCE_ROLE = "sequence"
"""The cache role of self-attention layers. Every other role names a kind of context."""


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


@dataclass(frozen=True)
class KVContext:
    """K/V outside a sequence's token axis, such as the text that cross-attention reads."""

    context_id: str
    cache_role: str
    num_tokens: int
    block_hashes: tuple[bytes, ...] = ()


@dataclass(frozen=True)
class DiffusionKVRequest:
    """One sequence: a stored prefix, then a target that is rewritten at every step.

    `block_hashes` has one entry per page of the prefix, or none if the pages must stay private.
    `branch` is 0 for the prompt and 1 for the negative prompt.
    """

    sequence_id: int
    prefix_len: int
    target_len: int
    block_hashes: tuple[bytes, ...] = ()
    contexts: tuple[KVContext, ...] = ()
    branch: int = 0

    @property
    def seq_len(self) -> int:
        return self.prefix_len + self.target_len

    @property
    def context_ids(self) -> tuple[str, ...]:
        return tuple(context.context_id for context in self.contexts)


@dataclass(frozen=True)
class SequenceAllocation:
    """The pages of one sequence: one list per cache group, empty in the groups that it does not use.

    `cached_prefix_len` tokens need no writing. `num_computed_tokens` adds those expected from another replica.
    `guidance_group` says which half of a guidance-parallel replica computes the sequence.
    """

    sequence_id: int
    prefix_len: int
    target_len: int
    block_ids: tuple[tuple[int, ...], ...]
    cached_prefix_len: int = 0
    num_computed_tokens: int = 0
    context_ids: tuple[str, ...] = ()
    guidance_group: int = 0

    @property
    def seq_len(self) -> int:
        return self.prefix_len + self.target_len


@dataclass(frozen=True)
class ContextAllocation:
    """The pages of one context, laid out as in `SequenceAllocation`."""

    context_id: str
    cache_role: str
    num_tokens: int
    block_ids: tuple[tuple[int, ...], ...]
    cached_prefix_len: int = 0
    num_computed_tokens: int = 0
    guidance_group: int = 0


@dataclass(frozen=True)
class DiffusionKVMetadata:
    """Everything that the scheduler reserved for one request."""

    request_id: str
    allocation_generation: int
    sequences: tuple[SequenceAllocation, ...]
    contexts: tuple[ContextAllocation, ...] = ()

    @property
    def num_pages(self) -> int:
        """The most that it holds in any one guidance group's pool."""
        parts: tuple[SequenceAllocation | ContextAllocation, ...] = (*self.sequences, *self.contexts)
        by_group: dict[int, set[int]] = {}
        for part in parts:
            by_group.setdefault(part.guidance_group, set()).update(*part.block_ids)
        return max(map(len, by_group.values()), default=0)


@dataclass(frozen=True)
class KVCacheSpec:
    """The K/V of one attention layer. `dtype` is a torch name such as "bfloat16"."""

    num_kv_heads: int
    head_size: int
    dtype: str
    block_size: int
    cache_role: str = SEQUENCE_ROLE


@dataclass(frozen=True)
class KVCacheGroup:
    """The layers of one role. They share a block table."""

    cache_role: str
    layer_names: tuple[str, ...]


@dataclass(frozen=True)
class KVCacheConfig:
    """A pool of `num_blocks` pages. All groups draw on it, and a page serves one group at a time."""

    num_blocks: int
    groups: tuple[KVCacheGroup, ...]
