"""What has arrived for one request. The connection's thread writes it, and any thread or event loop may wait on it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from calotype.client.result import Result, to_pictures
from calotype.errors import rebuild_error
from calotype.ipc import read
from calotype.outputs import RequestOutput
from calotype.request import Inputs

_UNREAD_PREVIEWS = 16


@dataclass
class Event:
    """A step has finished. `preview` is a PIL picture if one was due; `frames` is a video's newly decoded chunk."""

    step: int
    total_steps: int
    preview: Any = None
    frames: Any = None


class Progress:
    def __init__(self, request_id: str, prompt: str | None, inputs: Inputs, *, keep_events: bool) -> None:
        self.request_id = request_id
        self.ended = False
        self._prompt, self._keep_events = prompt, keep_events
        self._inputs = inputs  # their memory must last until the request's end
        self._changed = threading.Condition()
        self._waiters: set[asyncio.Future[None]] = set()
        self._events: deque[Event] = deque()
        self._previews: deque[Event] = deque()
        self._last_step = 0
        self._parts: list[Any] = []
        self._last: RequestOutput | None = None
        self._error: tuple[str, str] | None = None

    def add(self, output: RequestOutput) -> None:
        """Copy an output out of the engine's memory."""
        event = Event(output.step, output.total_steps, output.preview and read(output.preview))
        if output.media is not None:
            data = read(output.media.data)
            self._parts.append(data)
            if output.chunk_index is not None and self._keep_events:
                event.frames = to_pictures(data) if output.media.output_type == "pil" else data
        with self._changed:
            if self._keep_events and (event.step > self._last_step or event.frames is not None):
                self._last_step = event.step
                self._events.append(event)
                self._previews.extend([event] if event.preview is not None else [])
                if len(self._previews) > _UNREAD_PREVIEWS:
                    self._previews.popleft().preview = None
            if output.finished:
                self._last, self.ended, self._inputs = output, True, {}
            self._notify()

    def fail(self, error_type: str, message: str) -> None:
        with self._changed:
            if not self.ended:
                self._error, self.ended, self._inputs, self._parts = (error_type, message), True, {}, []
            self._notify()

    def has_events(self) -> bool:
        return bool(self._events)

    def next_event(self) -> Event | None:
        with self._changed:
            event = self._events.popleft() if self._events else None
            if self._previews and self._previews[0] is event:
                self._previews.popleft()
            return event

    def wait(self, condition: Callable[[], bool], timeout: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(condition, timeout)

    async def wait_async(self, condition: Callable[[], bool]) -> None:
        while True:
            waiter = asyncio.get_running_loop().create_future()
            with self._changed:
                if condition():
                    return
                self._waiters.add(waiter)
            try:
                await waiter
            finally:
                with self._changed:
                    self._waiters.discard(waiter)

    def _notify(self) -> None:
        self._changed.notify_all()
        for waiter in self._waiters:
            with contextlib.suppress(RuntimeError):  # its loop has closed
                waiter.get_loop().call_soon_threadsafe(lambda w=waiter: w.done() or w.set_result(None))  # type: ignore[misc]

    def result(self) -> Result:
        if self._error is not None:
            raise rebuild_error(*self._error)
        return self._result

    @functools.cached_property
    def _result(self) -> Result:
        last = self._last
        assert last is not None
        facts = {"seeds": last.seeds, "timings": last.metrics, "settings": last.settings}
        fields: dict[str, Any] = {"prompt": self._prompt, "peak_memory_mb": last.peak_memory_mb, **facts}
        if (media := last.media) is not None:
            data = _join(self._parts, axis=2 if media.output_type == "latent" else 1)
            if last.settings.get("output_device") == "cuda":
                data = data.cuda()  # a no-op, unless it had to come through host memory
            fields |= {media.kind: to_pictures(data) if media.output_type == "pil" else data, "rate": media.rate}
        return Result(**fields)


def _join(chunks: list[Any], axis: int) -> Any:
    if len(chunks) == 1:
        return chunks[0]
    if isinstance(chunks[0], np.ndarray):
        return np.concatenate(chunks, axis)
    import torch

    return torch.cat(chunks, axis)
