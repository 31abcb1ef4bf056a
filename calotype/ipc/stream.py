"""The queue that carries one request's outputs from the thread that receives them to whoever reads them."""

import asyncio
import contextlib
import threading
from collections import defaultdict, deque
from typing import Any, Generic, TypeVar

T = TypeVar("T", bound=Any)  # anything with a `preview`


class Stream(Generic[T]):
    """Any thread or event loop may wait on it. `put` never waits: a slow reader loses old previews and nothing else."""

    def __init__(self, max_previews: int) -> None:
        self.closed = False
        self._max_previews = max_previews
        self._items: deque[T] = deque()
        self._previews: deque[T] = deque()  # the unread items that still have their preview
        self._changed = threading.Condition()
        # For each event loop that waits, the event that the next change will set.
        self._async_waiters: dict[asyncio.AbstractEventLoop, asyncio.Event] = defaultdict(asyncio.Event)

    def put(self, item: T) -> None:
        with self._changed:
            self._items.append(item)
            if item.preview is not None:
                self._previews.append(item)
                if len(self._previews) > self._max_previews:
                    self._previews.popleft().preview = None
            self._notify()

    def close(self, last: T | None = None) -> None:
        """Whoever reads `last` already finds the stream closed."""
        with self._changed:
            self.closed = True
            if last is not None:
                self.put(last)
            self._notify()

    def get(self) -> T | None:
        """Wait for the next item. Returns `None` when the stream is closed and has been read to its end."""
        with self._changed:
            self._changed.wait_for(lambda: self._items or self.closed)
            if not self._items:
                return None
            item = self._items.popleft()
            if item.preview is not None:
                self._previews.popleft()
            return item

    async def get_async(self) -> T | None:
        while True:
            with self._changed:
                if self._items or self.closed:
                    return self.get()
                changed = self._async_waiters[asyncio.get_running_loop()]
            await changed.wait()

    def wait_closed(self, timeout: float | None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.closed, timeout)

    async def wait_closed_async(self) -> None:
        while True:
            with self._changed:
                if self.closed:
                    return
                changed = self._async_waiters[asyncio.get_running_loop()]
            await changed.wait()

    def _notify(self) -> None:
        self._changed.notify_all()
        while self._async_waiters:
            loop, changed = self._async_waiters.popitem()
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(changed.set)
