"""The scheduler's side of copying prefix pages from another replica."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from calotype.scheduler.allocator import Allocation, PageAllocator
from calotype.scheduler_output import DiffusionSchedulerOutput, KVConnectorMetadata, KVLoad, kv_load_id


@dataclass(frozen=True)
class Loan:
    """Published pages that their replica keeps pinned until `release` is called."""

    group: int
    pages: tuple[int, ...]
    release: Callable[[], None]


Lender = Callable[[dict[str, Any], Sequence[bytes]], Loan | None]
"""Pins the leading pages of some hashes on the replica that a `kv_sender_info` names."""


class LoadTracker:
    """Loads that have been planned or started, with the loans that they hold."""

    def __init__(self) -> None:
        self.lender: Lender | None = None
        self.pages_received = 0
        self._loans: dict[str, Loan] = {}
        self._planned: list[KVLoad] = []
        self._planned_ahead: list[KVLoad] = []
        self._required: set[str] = set()
        self._retired: set[str] = set()

    @property
    def has_news(self) -> bool:
        return bool(self._planned or self._planned_ahead or self._required or self._retired)

    @property
    def in_flight(self) -> bool:
        return bool(self._loans)

    def is_loading(self, allocation: Allocation | None) -> bool:
        return allocation is not None and not allocation.load_ids.isdisjoint(self._loans)

    def plan(self, allocation: Allocation, sender: dict[str, Any] | None, *, ahead: bool) -> None:
        """Borrow whatever the sender holds of the pages that a fresh allocation would have to write."""
        if sender is None or self.lender is None:
            return
        for position, extent in enumerate(allocation.extents):
            loan = self.lender(sender, extent.hashes[extent.cached :])
            if loan is None:
                continue
            load_id = kv_load_id(allocation.generation, position)
            extent.received = len(loan.pages)
            targets = tuple(extent.pages[extent.cached : extent.cached + extent.received])
            load = KVLoad(load_id, sender, loan.group, extent.group, loan.pages, targets)
            (self._planned_ahead if ahead else self._planned).append(load)
            allocation.load_ids.add(load_id)
            self._loans[load_id] = loan

    def require(self, allocation: Allocation) -> None:
        self._required |= allocation.load_ids

    def retire(self, allocation: Allocation) -> None:
        self._retired |= allocation.load_ids

    def describe(self, output: DiffusionSchedulerOutput) -> None:
        """Move everything decided since the last cycle into `output`."""
        if self._planned or self._retired:
            output.kv_connector_metadata = KVConnectorMetadata(self._planned)
        if self._planned_ahead:
            output.kv_prefetch_connector_metadata = KVConnectorMetadata(self._planned_ahead)
        output.kv_prefetch_request_ids = {load.load_id for load in self._planned_ahead}
        output.kv_transfer_request_ids = {load.load_id for load in self._planned} | output.kv_prefetch_request_ids
        output.kv_required_request_ids = self._required
        output.kv_finished_request_ids = self._retired
        self._planned, self._planned_ahead, self._required, self._retired = [], [], set(), set()

    def end(self, outcomes: Mapping[str, bool]) -> None:
        for load_id, succeeded in outcomes.items():
            if loan := self._loans.pop(load_id, None):
                loan.release()
                self.pages_received += len(loan.pages) if succeeded else 0

    def abandon(self) -> None:
        """The workers are gone, and with them every copy."""
        self.end(dict.fromkeys(self._loans, False))


def lend(allocator: PageAllocator, hashes: Sequence[bytes]) -> Loan | None:
    """Pin the longest published run of `hashes` in any of a replica's pools."""
    runs = [pool.leading_hits(hashes) for pool in allocator.pools]
    pages = max(runs, key=len)
    if not pages:
        return None
    pool = allocator.pools[runs.index(pages)]
    pool.hold(pages)
    return Loan(runs.index(pages), tuple(pages), lambda: pool.release(pages))
