"""The scheduler's side of copying prefix pages from another replica. Each copy is called a load."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from calotype.scheduler.pool import PagePool
from calotype.scheduler.state import Allocation
from calotype.scheduler_output import DiffusionSchedulerOutput, KVConnectorMetadata, KVLoad, SenderInfo, kv_load_id


@dataclass(frozen=True)
class PinnedBlocks:
    """Pages that the sending replica holds in `pool` while another replica copies them."""

    pool: PagePool
    group: int
    pages: tuple[int, ...]


PinOnSender = Callable[[SenderInfo, Sequence[bytes]], PinnedBlocks | None]
"""Pins the leading pages of some hashes on the replica that a `kv_sender_info` names."""


class KVTransferTracker:
    """The loads that have been planned or started, and the blocks that they pin on their senders.

    A pin ends at its load's deadline even if the receiver hangs. The receiver uses no page that it reads after that.
    """

    def __init__(self, pin_on_sender: PinOnSender | None = None, timeout: float = math.inf) -> None:
        self._pin_on_sender = pin_on_sender
        self._timeout = timeout
        self._loads: dict[str, KVLoad] = {}  # those that have not ended, by id
        self._pinned: dict[str, PinnedBlocks] = {}  # by load id, oldest first

        # What the workers will be told in the next scheduler step.
        self._planned: list[KVLoad] = []
        self._prefetches: list[KVLoad] = []
        self._required: set[str] = set()
        self._retired: set[str] = set()

    @property
    def has_news(self) -> bool:
        return bool(self._planned or self._prefetches or self._required or self._retired)

    @property
    def in_flight(self) -> bool:
        return bool(self._loads)

    @property
    def deadline(self) -> float:
        """When the oldest pin expires."""
        if not self._pinned:
            return math.inf
        return self._loads[next(iter(self._pinned))].deadline

    def is_loading(self, allocation: Allocation | None) -> bool:
        return allocation is not None and not allocation.load_ids.isdisjoint(self._loads)

    def plan(self, allocation: Allocation, sender: SenderInfo | None, *, prefetch: bool) -> None:
        """Plan to copy whatever the sender holds of the pages that a new allocation would have to write."""
        if sender is None or self._pin_on_sender is None:
            return
        loads = self._prefetches if prefetch else self._planned
        deadline = time.monotonic() + self._timeout
        for position, blocks in enumerate(allocation.ranges):
            if pinned := self._pin_on_sender(sender, blocks.hashes[blocks.cached :]):
                load_id = kv_load_id(allocation.generation, position)
                targets = blocks.receive(len(pinned.pages))
                load = KVLoad(load_id, sender, pinned.group, blocks.group, pinned.pages, targets, deadline)
                loads.append(load)
                allocation.load_ids.add(load_id)
                self._loads[load_id] = load
                self._pinned[load_id] = pinned

    def require(self, allocation: Allocation) -> None:
        """Have the workers wait for these loads before the next forward."""
        self._required |= allocation.load_ids

    def retire(self, allocation: Allocation) -> None:
        """Have the workers forget these loads."""
        self._retired |= allocation.load_ids

    def describe(self, output: DiffusionSchedulerOutput) -> None:
        """Move everything that was decided since the last scheduler step into `output`."""
        if self._planned or self._retired:
            output.kv_connector_metadata = KVConnectorMetadata(self._planned)
        if self._prefetches:
            output.kv_prefetch_connector_metadata = KVConnectorMetadata(self._prefetches)
        output.kv_prefetch_request_ids = {load.load_id for load in self._prefetches}
        output.kv_transfer_request_ids = {load.load_id for load in self._planned + self._prefetches}
        output.kv_required_request_ids = self._required
        output.kv_finished_request_ids = self._retired
        self._planned = []
        self._prefetches = []
        self._required = set()
        self._retired = set()

    def end(self, outcomes: Mapping[str, bool]) -> int:
        """Unpin the blocks of the loads that have ended. Returns how many pages arrived."""
        received = 0
        for load_id, succeeded in outcomes.items():
            self._unpin(load_id)
            load = self._loads.pop(load_id, None)
            if load and succeeded:
                received += len(load.source_pages)
        return received

    def expire(self, now: float) -> None:
        while self.deadline <= now:
            self._unpin(next(iter(self._pinned)))

    def fail_all(self) -> None:
        self.end(dict.fromkeys(self._loads, False))

    def _unpin(self, load_id: str) -> None:
        if pinned := self._pinned.pop(load_id, None):
            pinned.pool.release(pinned.pages)
