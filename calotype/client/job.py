"""A caller's hold on a submitted request."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from typing import Any

from calotype.client.connection import Connection
from calotype.client.progress import Event, Progress
from calotype.client.result import Result
from calotype.ipc.messages import Control

__all__ = ["AsyncJob", "Event", "Job"]


class BaseJob:
    """A job that nobody holds any more is aborted. Leaving its events early is not that: it runs on."""

    def __init__(self, client: object, connection: Connection, progress: Progress) -> None:
        self._client = client  # which would close if it were collected
        self._connection, self._progress = connection, progress
        weakref.finalize(self, connection.abort, progress).atexit = False

    @property
    def id(self) -> str:
        """The request's id, as in the engine's logs."""
        return self._progress.request_id

    def done(self) -> bool:
        if not self._progress.ended:
            self._connection.refuse_forks()
        return self._progress.ended

    def _has_news(self) -> bool:
        return self.done() or self._progress.has_events()

    def abort(self) -> None:
        """Returns at once. `result` then raises `DiffusionRequestAbortedError`, unless the job had finished."""
        self._connection.abort(self._progress)

    def _ask_for_latents(self) -> Future[Any]:
        return self._connection.call(Control(0, "latents", self.id))

    def _timed_out(self, timeout: float | None) -> TimeoutError:
        return TimeoutError(f"job {self.id} has not finished within {timeout} s; it is still running")


class Job(BaseJob):
    def __iter__(self) -> Iterator[Event]:
        """The events not yet read, until the job ends. If it failed, `result` says why."""
        while True:
            self._progress.wait(self._has_news)
            if event := self._progress.next_event():
                yield event
            elif self.done():
                return

    def result(self, timeout: float | None = None) -> Result:
        if not self._progress.wait(self.done, timeout):
            raise self._timed_out(timeout)
        return self._progress.result()

    def latents(self) -> Any:
        """The current latents as a torch tensor, or None if the job is not being denoised step by step."""
        return self._ask_for_latents().result()


class AsyncJob(BaseJob):
    """`Job` for an event loop. Cancelling a task that waits on it aborts it."""

    async def __aiter__(self) -> AsyncIterator[Event]:
        while True:
            await self._wait(self._has_news)
            if event := self._progress.next_event():
                yield event
            elif self.done():
                return

    async def result(self, timeout: float | None = None) -> Result:
        if not self.done():
            waiting = asyncio.ensure_future(self._progress.wait_async(self.done))
            try:
                await asyncio.wait([waiting], timeout=timeout)
            except asyncio.CancelledError:
                self.abort()
                raise
            finally:
                waiting.cancel()
        if not self.done():
            raise self._timed_out(timeout)
        return self._progress.result()

    async def latents(self) -> Any:
        return await asyncio.wrap_future(self._ask_for_latents())

    async def _wait(self, condition: Any) -> None:
        try:
            await self._progress.wait_async(condition)
        except asyncio.CancelledError:
            self.abort()
            raise
