"""Reserves all pages of a request or none, sharing those whose content is already known."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from calotype.kv import (
    SEQUENCE_ROLE,
    ContextAllocation,
    DiffusionKVMetadata,
    DiffusionKVRequest,
    KVContext,
    SequenceAllocation,
    pages_for,
)
from calotype.scheduler.pool import PagePool


@dataclass(eq=False)
class Extent:
    """The stored tokens of one sequence or context.

    Its first `cached` pages need no writing: they were published, or an earlier extent of the same request
    writes them in the same forward. The next `received` come from another replica.
    """

    source: DiffusionKVRequest | KVContext
    group: int
    role: str
    tokens: int
    hashes: tuple[bytes, ...]
    pages: list[int] = field(default_factory=list)
    cached: int = 0
    received: int = 0


@dataclass(eq=False)
class Allocation:
    """One reservation: sequences first, then contexts. `load_ids` names its copies from another replica."""

    extents: list[Extent]
    generation: int = 0
    load_ids: set[str] = field(default_factory=set)


class PageAllocator:
    """One pool per guidance group: a page is a hit only on the ranks that wrote it."""

    def __init__(self, num_pages: int, page_size: int, roles: Sequence[str], groups: int, caching: bool) -> None:
        self.pools = [PagePool(num_pages) for _ in range(groups)]
        self.page_size = page_size
        self._roles = tuple(roles)
        self._caching = caching
        self._generations = itertools.count(1)
        self._group_load = [0] * groups
        self._writers: dict[tuple[int, bytes], Allocation] = {}

    @property
    def num_held(self) -> int:
        return sum(pool.num_held for pool in self.pools)

    @property
    def num_pages(self) -> int:
        """Of each pool."""
        return self.pools[0].num_pages

    def resize(self, num_pages: int) -> None:
        """Start again with empty pools. No page may be held."""
        assert not self.num_held
        self.pools = [PagePool(num_pages) for _ in self.pools]

    def forget_content(self) -> None:
        for pool in self.pools:
            pool.forget_content()

    def lay_out(self, sequences: Sequence[DiffusionKVRequest]) -> Allocation:
        """An allocation without pages yet. An unguided request goes to the group where it adds least."""
        if len(self.pools) == 1 or any(sequence.branch for sequence in sequences):
            return self._lay_out(sequences, [sequence.branch % len(self.pools) for sequence in sequences])
        choices = [self._lay_out(sequences, [group] * len(sequences)) for group in range(len(self.pools))]
        costs = [load + self.tokens_to_write(choice) for load, choice in zip(self._group_load, choices, strict=True)]
        return choices[costs.index(min(costs))]

    def _lay_out(self, sequences: Sequence[DiffusionKVRequest], groups: Sequence[int]) -> Allocation:
        placed = list(zip(sequences, groups, strict=True))
        contexts = {(group, c.context_id): c for sequence, group in placed for c in sequence.contexts}
        extents = [Extent(s, group, SEQUENCE_ROLE, s.prefix_len, s.block_hashes) for s, group in placed]
        extents += [Extent(c, group, c.cache_role, c.num_tokens, c.block_hashes) for (group, _), c in contexts.items()]
        if not self._caching:
            for extent in extents:
                extent.hashes = ()
        return Allocation(extents)

    def pages_needed(self, allocation: Allocation) -> int:
        """The most pages that it takes from any one empty pool."""
        return max(self._count_new_pages(allocation, group, set()) for group in range(len(self.pools)))

    def _count_new_pages(self, allocation: Allocation, group: int, known: set[bytes]) -> int:
        count = 0
        for extent in allocation.extents:
            if extent.group == group:
                count += pages_for(extent.tokens, self.page_size) - _leading(extent.hashes, known)
                known.update(extent.hashes)
        return count

    def tokens_to_write(self, allocation: Allocation) -> int:
        """The prefix tokens that its first forward would have to compute."""
        if allocation.generation:
            return sum(max(0, e.tokens - (e.cached + e.received) * self.page_size) for e in allocation.extents)
        return sum(max(0, e.tokens - len(self._hits(e)) * self.page_size) for e in allocation.extents)

    def is_being_written(self, allocation: Allocation) -> bool:
        """Whether another request is about to publish the first page that this one lacks."""
        for extent in allocation.extents if self._writers else ():
            missing = extent.hashes[len(self._hits(extent)) :]
            if missing and (extent.group, missing[0]) in self._writers:
                return True
        return False

    def reserve(self, allocation: Allocation) -> bool:
        """Give it all its pages, or change nothing and return False."""
        hits = {extent: self._hits(extent) for extent in allocation.extents}
        known: list[dict[bytes, int]] = [{} for _ in self.pools]
        for extent, pages in hits.items():
            known[extent.group].update(zip(extent.hashes, pages, strict=False))
        for group, pool in enumerate(self.pools):
            revived = pool.count_unheld(known[group].values())
            if revived + self._count_new_pages(allocation, group, set(known[group])) > pool.num_available:
                return False
        for extent, pages in hits.items():  # before taking any page, which could evict a hit
            self.pools[extent.group].hold(pages)
        for extent, pages in hits.items():
            pool, page_of = self.pools[extent.group], known[extent.group]
            extent.cached = _leading(extent.hashes, page_of)
            shared = [page_of[page_hash] for page_hash in extent.hashes[len(pages) : extent.cached]]
            pool.hold(shared)
            fresh = [pool.take() for _ in range(pages_for(extent.tokens, self.page_size) - extent.cached)]
            extent.pages = pages + shared + fresh
            for page_hash, page in zip(extent.hashes, extent.pages, strict=False):
                page_of.setdefault(page_hash, page)
            self._group_load[extent.group] += _target_len(extent)
        allocation.generation = next(self._generations)
        return True

    def begin_writing(self, allocation: Allocation) -> None:
        """Its first forward is being dispatched, so requests with the same prefix should wait for that."""
        for extent, _, page_hash in _written_pages(allocation):
            self._writers.setdefault((extent.group, page_hash), allocation)

    def end_writing(self, allocation: Allocation, *, succeeded: bool) -> None:
        for extent, page, page_hash in _written_pages(allocation):
            if self._writers.get((extent.group, page_hash)) is allocation:
                del self._writers[extent.group, page_hash]
            if succeeded:
                self.pools[extent.group].publish(page, page_hash)

    def release(self, allocation: Allocation) -> None:
        self.end_writing(allocation, succeeded=False)
        for extent in reversed(allocation.extents):
            self.pools[extent.group].release(extent.pages)
            self._group_load[extent.group] -= _target_len(extent)

    def snapshot(self, request_id: str, allocation: Allocation) -> DiffusionKVMetadata:
        sequences, contexts = [], []
        for extent in allocation.extents:
            source = extent.source
            blocks = tuple(tuple(extent.pages) if role == extent.role else () for role in self._roles)
            cached = min(extent.tokens, extent.cached * self.page_size)
            computed = min(extent.tokens, (extent.cached + extent.received) * self.page_size)
            if isinstance(source, KVContext):
                lengths = (source.context_id, source.cache_role, source.num_tokens)
                contexts.append(ContextAllocation(*lengths, blocks, cached, computed, extent.group))
            else:
                ids = (source.sequence_id, source.prefix_len, source.target_len)
                sequences.append(SequenceAllocation(*ids, blocks, cached, computed, source.context_ids, extent.group))
        return DiffusionKVMetadata(request_id, allocation.generation, tuple(sequences), tuple(contexts))

    def _hits(self, extent: Extent) -> list[int]:
        return self.pools[extent.group].leading_hits(extent.hashes)


def _leading(hashes: Sequence[bytes], known: set[bytes] | dict[bytes, int]) -> int:
    return sum(1 for _ in itertools.takewhile(known.__contains__, hashes))


def _target_len(extent: Extent) -> int:
    return extent.source.target_len if isinstance(extent.source, DiffusionKVRequest) else 0


def _written_pages(allocation: Allocation) -> Iterator[tuple[Extent, int, bytes]]:
    for extent in allocation.extents:
        for page, page_hash in zip(extent.pages[extent.cached :], extent.hashes[extent.cached :], strict=False):
            yield extent, page, page_hash
