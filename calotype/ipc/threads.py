"""Threads for blocking work, arranged so that quick work never waits behind slow work."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class _Lane(NamedTuple):
    max_bytes: float  # of a request's pictures and tensors
    threads: int
    niceness: int = 0  # on Linux, each thread has its own


# Work in the last takes gigabytes and seconds, so it has few threads, and they yield the cores to other requests.
_LANES = (_Lane(2**18, 4), _Lane(2**23, 4), _Lane(2**26, 3), _Lane(float("inf"), 2, niceness=5))


class ThreadsBySize:
    """Work on a request's inputs waits only behind work of about its own size."""

    def __init__(self, name: str) -> None:
        self._pools = {lane: ThreadPoolExecutor(lane.threads, name, os.nice, (lane.niceness,)) for lane in _LANES}

    def start_all(self) -> None:
        """So that the process does not grow under load."""
        for lane, pool in self._pools.items():
            all_started = threading.Barrier(lane.threads)
            for _ in range(lane.threads):
                pool.submit(all_started.wait)

    async def run(self, num_bytes: int, work: Callable[[], T]) -> T:
        """If this is cancelled before `work` has begun, it never does."""
        pool = next(pool for lane, pool in self._pools.items() if num_bytes <= lane.max_bytes)
        pending = [work]  # the pool lets go of what it is given only after the answer, and inputs must be free by then
        return await asyncio.wrap_future(pool.submit(lambda: call_for_loop(pending.pop())))


async def on_own_thread(work: Callable[[], T]) -> T:
    """For work that can take minutes."""
    thread = ThreadPoolExecutor(1)
    try:
        return await asyncio.wrap_future(thread.submit(call_for_loop, work))
    finally:
        thread.shutdown(wait=False)


def call_for_loop(work: Callable[[], T]) -> T:
    """Call `work` on behalf of a task. asyncio loses a `StopIteration`, and takes a `CancelledError` for the task's."""
    try:
        return work()
    except (StopIteration, CancelledError) as error:
        raise RuntimeError(f"unexpected {type(error).__name__}") from error
