"""Checking an allocation from the scheduler, and copying it into the rows that a worker installs."""

from collections.abc import Sequence
from typing import NamedTuple

from calotype.attention.block_tables import BlockIds, BlockTables
from calotype.attention.rows import DiffusionKVIdentity, require_int, require_name
from calotype.kv import SEQUENCE_ROLE, DiffusionKVMetadata, KVCacheConfig, pages_for

DiffusionKVSnapshot = tuple[object, ...]
"""An immutable copy of an allocation's content. Two installs are the same if their snapshots are equal."""


class AllocatedRow(NamedTuple):
    identity: DiffusionKVIdentity
    num_tokens: int
    block_ids: BlockIds


def read_allocation(
    metadata: DiffusionKVMetadata, config: KVCacheConfig, tables: BlockTables
) -> tuple[DiffusionKVSnapshot, list[AllocatedRow]]:
    """The snapshot of `metadata` and its rows, sequences first. Anything malformed is a `ValueError`."""
    request_id = metadata.request_id
    require_name("request_id", request_id)
    require_int("allocation_generation", metadata.allocation_generation)
    if not metadata.sequences:
        raise ValueError(f"the allocation of {request_id!r} has no sequence")
    rows: list[AllocatedRow] = []

    def add_row(
        identity: DiffusionKVIdentity, role: str, num_tokens: int, cached: int, lists: Sequence[Sequence[int]]
    ) -> BlockIds:
        require_int("cached_prefix_len", cached)
        if cached > num_tokens:
            raise ValueError(f"cached_prefix_len {cached} of {identity} exceeds its {num_tokens} stored tokens")
        rows.append(AllocatedRow(identity, num_tokens, tuple(map(tuple, lists))))
        _check_blocks(rows[-1], role, config, tables)
        return rows[-1].block_ids

    sequences = []
    contexts = []
    for sequence in metadata.sequences:
        number = sequence.sequence_id
        prefix_len = sequence.prefix_len
        cached = sequence.cached_prefix_len
        require_int("sequence_id", number)
        require_int("prefix_len", prefix_len)
        require_int("target_len", sequence.target_len)
        for context_id in sequence.context_ids:
            require_name("context_id", context_id)
        blocks = add_row((request_id, number, None), SEQUENCE_ROLE, prefix_len, cached, sequence.block_ids)
        sequences.append((number, prefix_len, sequence.target_len, cached, blocks, tuple(sequence.context_ids)))
    for context in metadata.contexts:
        name = context.context_id
        role = context.cache_role
        length = context.num_tokens
        require_name("context_id", name)
        require_int("num_tokens", length)
        blocks = add_row((request_id, None, name), role, length, context.cached_prefix_len, context.block_ids)
        contexts.append((name, role, length, blocks))
    if len({row.identity for row in rows}) != len(rows):
        raise ValueError(f"the allocation of {request_id!r} repeats a sequence id or a context id")
    return (request_id, tuple(sequences), tuple(contexts)), rows


def _check_blocks(row: AllocatedRow, role: str, config: KVCacheConfig, tables: BlockTables) -> None:
    if len(row.block_ids) != len(config.groups):
        raise ValueError(f"{row.identity} has {len(row.block_ids)} block lists for {len(config.groups)} cache groups")
    needed = pages_for(row.num_tokens, tables.block_size)
    most = pages_for(tables.max_model_len, tables.block_size)
    if needed > most:
        raise ValueError(f"{row.identity} needs {needed} blocks, but a row holds {most}")
    for group, blocks in zip(config.groups, row.block_ids, strict=True):
        expected = needed if group.cache_role == role else 0
        if len(blocks) != expected:
            raise ValueError(f"{row.identity} needs {expected} blocks in group {group.cache_role!r}, not {len(blocks)}")
        if set(map(type, blocks)) - {int}:  # the usual list of plain ints is checked without a Python loop
            for block in blocks:
                require_int("a block id", block)
        if blocks and not 0 <= min(blocks) <= max(blocks) < config.num_blocks:
            raise ValueError(f"{row.identity} has a block id outside the pool of {config.num_blocks}")
    if needed and not any(row.block_ids):
        raise ValueError(f"{row.identity} has the role {role!r}, which no cache group has")
