"""A caller's hold on a submitted request."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from calotype.client.connection import Connection
from calotype.client.progress import Event, Progress
from calotype.client.result import Result


class BaseJob:
    """A job that nobody holds any more is aborted. One whose events are only left unread runs on."""

    def __init__(self, client: object, connection: Connection, progress: Progress) -> None:
        self._client = client  # which would close if it were collected
        self._connection = connection
        self._progress = progress
        self._events = progress.events
        weakref.finalize(self, connection.abort, progress).atexit = False

    @property
    def id(self) -> str:
        """The request's id, as in the engine's logs."""
        return self._progress.request_id

    def done(self) -> bool:
        self._refuse_forks()
        return self._events.closed

    def abort(self) -> None:
        """Returns at once. `result` then raises `DiffusionRequestAbortedError`, unless the job had finished."""
        self._connection.abort(self._progress)

    def _refuse_forks(self) -> None:
        """A forked child may read a job that had ended, but would wait for ever for any other."""
        if not self._events.closed:
            self._connection.refuse_forks()

    def _result_after(self, timeout: float | None) -> Result:
        if not self.done():
            raise TimeoutError(f"job {self.id} has not finished within {timeout} s; it is still running")
        return self._progress.result


class Job(BaseJob):
    def __iter__(self) -> Iterator[Event]:
        """The events not yet read, until the job ends. If it failed, `result` says why."""
        self._refuse_forks()
        while event := self._events.get():
            yield event
            self._refuse_forks()

    def result(self, timeout: float | None = None) -> Result:
        if not self.done():
            self._events.wait_closed(timeout)
        return self._result_after(timeout)

    def latents(self) -> Any:
        """The current latents as a torch tensor, or None if the job is not being denoised step by step."""
        return self._connection.control("latents", self.id).result()


class AsyncJob(BaseJob):
    """`Job` for an event loop. Cancelling a task that waits on it aborts it."""

    async def __aiter__(self) -> AsyncIterator[Event]:
        while event := await self._wait(self._events.get_async):
            yield event

    async def result(self, timeout: float | None = None) -> Result:
        with contextlib.suppress(TimeoutError):
            await self._wait(self._events.wait_closed_async, timeout)
        return self._result_after(timeout)

    async def latents(self) -> Any:
        return await asyncio.wrap_future(self._connection.control("latents", self.id))

    async def _wait(self, wait: Callable[[], Awaitable[Any]], timeout: float | None = None) -> Any:
        self._refuse_forks()
        try:
            async with asyncio.timeout(timeout):
                return await wait()
        except asyncio.CancelledError:
            self.abort()
            raise
