"""Pulls prefix pages from another replica's pool, beside this replica's steps."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import torch
from torch import Tensor

from calotype.handle import TensorHandle
from calotype.ipc import process, tensors
from calotype.kv import ContextAllocation, DiffusionKVMetadata, SequenceAllocation
from calotype.logs import get_logger
from calotype.runner import device as devices
from calotype.runner.kv_backend import DiffusionKVModelRunnerBackend
from calotype.runner.parallel import RankGrid
from calotype.scheduler_output import DiffusionSchedulerOutput, KVLoad, kv_load_id

logger = get_logger(__name__)

_POLL_SECONDS = 0.02
_PAGES_AT_ONCE = 4


class _Copy:
    """One load on this rank. Once `outcome` is set, its thread writes no more pages."""

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.lock = threading.Lock()
        self.ended = threading.Event()
        self.outcome: bool | None = None

    def end(self, outcome: bool) -> None:
        with self.lock:
            if self.outcome is None:
                self.outcome = outcome
        self.ended.set()

    def wait(self, until: float) -> bool | None:
        if not self.ended.wait(max(0.0, min(until, self.deadline) - time.monotonic())) and until >= self.deadline:
            self.end(False)
        return self.outcome


class KVConnector:
    """Every load ends, done or failed, by its deadline and without the sender's help."""

    def __init__(
        self,
        backend: DiffusionKVModelRunnerBackend,
        grid: RankGrid,
        read_pages: Callable[[Tensor, Sequence[int]], Tensor],
    ) -> None:
        self._backend = backend
        self._grid = grid
        self._read_pages = read_pages
        self._stream = devices.side_stream(backend.device)
        self._copies: dict[str, _Copy] = {}
        # Opening and closing another GPU's memory both block, so neither happens on the stepping thread.
        self._opener = ThreadPoolExecutor(1, "open-sender", devices.bind_thread, (backend.device,))
        self._senders: dict[str, Tensor] = {}  # used by the opener alone
        self._outcomes: dict[str, bool] = {}
        """Loads that have ended on all ranks, until they are retired."""

    def advance(self, output: DiffusionSchedulerOutput) -> dict[str, bool]:
        """Retire, start and await as `output` says. Returns the loads that have just ended."""
        for load_id in output.kv_finished_request_ids:
            if self._outcomes.pop(load_id, None) is None:
                raise ValueError(f"{load_id} cannot be retired: it is unknown or still in flight")
        if output.kv_prefetch_job is not None:
            # If this fails, so will its loads, which report it.
            self._opener.submit(self._open, output.kv_prefetch_job["kv_sender_info"], self._grid.guidance.rank)
        for metadata in (output.kv_connector_metadata, output.kv_prefetch_connector_metadata):
            if metadata is not None:
                for load in metadata.loads:
                    self._start(load)
        awaited = output.awaited_load_ids if output.has_sync_kv_loads else set()
        if unknown := awaited - self._copies.keys() - self._outcomes.keys():
            raise ValueError(f"{min(unknown)} is required but was never started")
        if not self._copies:
            return {}
        until = time.monotonic() + (_POLL_SECONDS if output.kv_poll_only else 0)
        local = [copy.wait(copy.deadline if load_id in awaited else until) for load_id, copy in self._copies.items()]
        by_load = zip(self._copies, zip(*self._grid.control.gather_values(local), strict=True), strict=True)
        ended = {load_id: all(ranks) for load_id, ranks in by_load if None not in ranks}
        self._outcomes |= ended
        self._copies = {load_id: copy for load_id, copy in self._copies.items() if load_id not in ended}
        if not self._copies:
            self._opener.submit(self._senders.clear)  # an open pool would outlive its owner
        return ended

    def stored_tokens(self, allocation: DiffusionKVMetadata) -> dict[int | str, int]:
        """The tokens that a new allocation's pages hold, by sequence id and by context id, loads included."""
        parts: dict[int | str, SequenceAllocation | ContextAllocation] = {}
        parts |= {sequence.sequence_id: sequence for sequence in allocation.sequences}
        parts |= {context.context_id: context for context in allocation.contexts}
        stored = {}
        for position, (key, part) in enumerate(parts.items()):
            has_arrived = self._outcomes.get(kv_load_id(allocation.allocation_generation, position))
            stored[key] = part.num_computed_tokens if has_arrived else part.cached_prefix_len
        return stored

    def _start(self, load: KVLoad) -> None:
        if load.load_id in self._copies or load.load_id in self._outcomes:
            raise ValueError(f"{load.load_id} was started twice")
        copy = self._copies[load.load_id] = _Copy(load.deadline)
        if load.target_group != self._grid.guidance.rank:
            copy.end(True)
            return
        queued = devices.mark(self._backend.device)  # a step still on the device may be reading these pages
        threading.Thread(target=self._pull, args=(load, copy, queued), daemon=True).start()

    def _pull(self, load: KVLoad, copy: _Copy, queued: torch.cuda.Event | None) -> None:
        pool = self._backend.pool
        try:
            devices.bind_thread(self._backend.device)
            assert pool is not None
            pid, source = self._opener.submit(self._open, load.kv_sender_info, load.source_group).result()
            for first in range(0, len(load.source_pages), _PAGES_AT_ONCE):
                some = slice(first, first + _PAGES_AT_ONCE)
                with devices.beside_steps(self._stream, queued):
                    pages = self._read_pages(source, load.source_pages[some])
                if not process.is_alive(pid):  # what a dead process's GPU memory holds is anyone's guess
                    raise ConnectionError("the sender has died")
                if time.monotonic() >= load.deadline:  # the sender may have used the pages again
                    raise TimeoutError("kv_transfer_timeout has passed")
                with copy.lock, devices.beside_steps(self._stream, queued):
                    if copy.outcome is not None:
                        return
                    pool[:, list(load.target_pages[some])] = pages
            copy.end(True)
        except Exception as error:
            logger.warning("computing a prefix that could not be copied from another replica: %s", error)
            copy.end(False)

    def _open(self, sender: dict[str, Any], group: int) -> tuple[int, Tensor]:
        """The process and pool of the sender's rank that holds the same heads as this one."""
        ranks_per_group = self._grid.replica.size // self._grid.guidance.size
        rank = group * ranks_per_group + self._grid.rank % ranks_per_group
        handle = msgspec.convert(sender["pools"][rank], TensorHandle)
        if handle.key not in self._senders:
            self._senders[handle.key] = tensors.attach_tensor(handle, device=self._backend.device)
        return sender["pids"][rank], self._senders[handle.key]
