"""A request's outputs on their way from the busy loop to one reader, on any thread or event loop."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import deque

from calotype.outputs import DiffusionOutput

_UNREAD_PREVIEWS = 8


class OutputStream:
    """`put` never waits. A slow reader loses old previews, and nothing else."""

    def __init__(self) -> None:
        self._outputs: deque[DiffusionOutput] = deque()
        self._previews: deque[DiffusionOutput] = deque()
        self._changed = threading.Condition()
        self._waiter: asyncio.Future[None] | None = None

    def put(self, output: DiffusionOutput) -> None:
        with self._changed:
            self._outputs.append(output)
            if output.preview is not None:
                self._previews.append(output)
                if len(self._previews) > _UNREAD_PREVIEWS:
                    self._previews.popleft().preview = None
            waiter, self._waiter = self._waiter, None
            self._changed.notify()
        if waiter is not None:
            with contextlib.suppress(RuntimeError):  # the reader's loop has closed
                waiter.get_loop().call_soon_threadsafe(_wake, waiter)

    def get(self) -> DiffusionOutput:
        with self._changed:
            self._changed.wait_for(lambda: self._outputs)
            return self._pop()

    async def get_async(self) -> DiffusionOutput:
        while True:
            with self._changed:
                if self._outputs:
                    return self._pop()
                waiter = self._waiter = asyncio.get_running_loop().create_future()
            await waiter

    def _pop(self) -> DiffusionOutput:
        output = self._outputs.popleft()
        if self._previews and self._previews[0] is output:
            self._previews.popleft()
        return output


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
