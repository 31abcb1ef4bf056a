"""The memory and descriptors that the engine holds for its clients: their queued inputs and uncollected results."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from calotype.errors import InvalidRequestError, QueueFullError
from calotype.handle import TensorHandle
from calotype.ipc import process

_MIB = 2**20
_DESCRIPTOR_SHARE = 0.75  # the rest is for sockets, workers and the results of requests that are under way


@dataclass(frozen=True)
class Amount:
    num_bytes: int = 0
    descriptors: int = 0

    @classmethod
    def of(cls, handles: Iterable[TensorHandle]) -> Amount:
        return sum((cls(handle.nbytes, int(handle.cuda is None)) for handle in handles), cls())

    def __add__(self, other: Amount) -> Amount:
        return Amount(self.num_bytes + other.num_bytes, self.descriptors + other.descriptors)

    def __sub__(self, other: Amount) -> Amount:
        return Amount(self.num_bytes - other.num_bytes, self.descriptors - other.descriptors)

    def exceeds(self, other: Amount) -> bool:
        return self.num_bytes > max(0, other.num_bytes) or self.descriptors > max(0, other.descriptors)


class Reservation:
    """Room for a result that is still to be made. It counts for as long as this object lives."""


_NOTHING = Amount()
_Accounts = dict[int | None, Amount]  # by client id


class Budget:
    """A client's inputs may never take more than they leave free, and neither may its results.

    So one client gets half of the budget at most, and the next finds room. A handle counts for as long as it lives.
    Every method is safe from any thread.
    """

    def __init__(self, max_held_mb: int) -> None:
        self._max_held_mb = max_held_mb
        self._lock = threading.Lock()
        self._inputs: _Accounts = {}
        self._results: _Accounts = {}
        self._total = _NOTHING
        self._released: deque[tuple[_Accounts, int | None, Amount]] = deque()  # finalizers may take no lock

    def check_inputs(self, client: int | None, amount: Amount) -> None:
        """Raise unless the client may queue a request that brings `amount`."""
        if amount.exceeds(half := self._half()):
            advice = "a request may take at most half, once decoded, so send fewer or smaller ones"
            raise InvalidRequestError(f"the request's inputs {self._shortage(amount, half)}; {advice}")
        self._check_queue(client, amount, "queued inputs")

    def _check_queue(self, client: int | None, amount: Amount, queued: str) -> None:
        with self._lock:
            free = self._free()
            results = self._results.get(client, _NOTHING)
            inputs = self._inputs.get(client, _NOTHING) + amount
        if results.exceeds(free):
            raise QueueFullError(f"this client's uncollected results {self._shortage(results, free)}; try again later")
        if amount != _NOTHING and inputs.exceeds(free - amount):
            raise QueueFullError(f"this client's {queued} {self._shortage(inputs, free - amount)}; try again later")

    def check_result(self, client: int) -> None:
        """Raise if even a request that is under way must go without: its client has let descriptors run out."""
        with self._lock:
            free = self._free()
            results = self._results.get(client, _NOTHING)
        if free.descriptors <= 0 and results.descriptors > self._limit().descriptors // 4:
            raise QueueFullError(f"this client's uncollected results {self._shortage(results, free)}")

    def backlogged_clients(self) -> set[int | None]:
        """Those that have to collect results before more of their requests start."""
        if not self._results:  # as in nearly every scheduler step
            return set()
        with self._lock:
            free = self._free()
            return {client for client, results in self._results.items() if results.exceeds(free)}

    def add_input(self, client: int | None, handle: TensorHandle) -> None:
        self._add(self._inputs, client, Amount.of([handle]), handle)

    def add_result(self, client: int, handle: TensorHandle) -> None:
        self._add(self._results, client, Amount.of([handle]), handle)

    def reserve_trajectory(self, client: int | None, num_bytes: int) -> Reservation:
        """It counts among the client's inputs, so that what is accepted can also be delivered."""
        amount = Amount(num_bytes)
        if amount.exceeds(half := self._half()):
            advice = "a request may take at most half, so ask for fewer steps, outputs or pixels"
            raise InvalidRequestError(f"the trajectory would {self._shortage(amount, half)}; {advice}")
        self._check_queue(client, amount, "queued inputs and trajectories")
        reservation = Reservation()
        self._add(self._inputs, client, amount, reservation)
        return reservation

    def stats(self) -> dict[str, int]:
        with self._lock:
            self._settle()
            return {"held_bytes": self._total.num_bytes, "held_descriptors": self._total.descriptors}

    def _add(self, accounts: _Accounts, client: int | None, amount: Amount, owner: object) -> None:
        with self._lock:
            self._settle()
            accounts[client] = accounts.get(client, _NOTHING) + amount
            self._total += amount
        weakref.finalize(owner, self._released.append, (accounts, client, amount)).atexit = False

    def _settle(self) -> None:
        while self._released:
            accounts, client, amount = self._released.popleft()
            self._total -= amount
            left = accounts.pop(client, _NOTHING) - amount
            if left != _NOTHING:
                accounts[client] = left

    def _free(self) -> Amount:
        self._settle()
        return self._limit() - self._total

    def _limit(self) -> Amount:
        return Amount(self._max_held_mb * _MIB, int(_DESCRIPTOR_SHARE * process.descriptor_limit()))

    def _half(self) -> Amount:
        limit = self._limit()
        return Amount(limit.num_bytes // 2, limit.descriptors // 2)

    def _shortage(self, taken: Amount, free: Amount) -> str:
        if taken.descriptors > max(0, free.descriptors):
            limit = process.descriptor_limit()
            return f"take {taken.descriptors} descriptors, too large a share of the engine's `ulimit -n {limit}`"
        return f"take {taken.num_bytes / _MIB:.1f} MiB, too large a share of max_held_mb={self._max_held_mb}"
