"""Threads for blocking work, arranged so that quick work never waits behind slow work."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# (up to so many bytes of pictures and tensors, threads). The last has few, because each takes gigabytes at worst.
_SIZES = ((2**18, 4), (2**23, 4), (2**26, 3), (float("inf"), 2))


class ThreadsBySize:
    """Work on a request's inputs waits only behind work of about its own size."""

    def __init__(self, name: str) -> None:
        self._pools = [(most, threads, ThreadPoolExecutor(threads, name)) for most, threads in _SIZES]

    def start_all(self) -> None:
        """So that the process does not grow under load."""
        for _, threads, pool in self._pools:
            all_started = threading.Barrier(threads)
            for _ in range(threads):
                pool.submit(all_started.wait)

    async def run(self, num_bytes: int, work: Callable[[], T]) -> T:
        """If this is cancelled before `work` has begun, it never does."""
        pool = next(pool for most, _, pool in self._pools if num_bytes <= most)
        pending = [work]  # the pool lets go of what it is given only after the answer, and inputs must be free by then
        return await asyncio.wrap_future(pool.submit(lambda: pending.pop()()))


async def on_own_thread(work: Callable[[], T]) -> T:
    """For work that can take minutes."""
    thread = ThreadPoolExecutor(1)
    try:
        return await asyncio.wrap_future(thread.submit(work))
    finally:
        thread.shutdown(wait=False)
