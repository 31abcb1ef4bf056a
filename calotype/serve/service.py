"""The life of a served engine: loading, ready, then draining or failed. It needs nothing of the `serve` extra."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import time
from collections.abc import Iterable
from typing import Any, Literal, Protocol

from calotype.client import AsyncClient
from calotype.errors import CalotypeError, InvalidRequestError
from calotype.logs import get_logger

logger = get_logger(__name__)

State = Literal["loading", "ready", "asleep", "restarting", "unresponsive", "draining", "failed"]
_ANSWER_SECONDS = 3
_HUNG_SECONDS = 60


class FrontEnd(Protocol):
    """A further way for callers to reach the engine, beside its own socket."""

    async def deliver(self) -> None:
        """Return when the callers have what the engine made for them."""

    async def close(self) -> None: ...


class Service:
    """Owns the client that started the engine. Made inside the event loop that runs it.

    It is ready only once the engine has found that it can use each of `loras`, and stops if it cannot.
    """

    def __init__(self, model: str, options: dict[str, Any], loras: Iterable[str] = ()) -> None:
        self._loras = loras
        self.state: State = "loading"
        self.has_loaded = False
        self.failure: str | None = None
        self.client = AsyncClient(model, **options)
        self._loading = asyncio.create_task(self._load())
        self._following = asyncio.create_task(self._follow_engine())
        self._asking: asyncio.Task[dict[str, Any] | None] | None = None
        self._answer_by = 0.0
        self._asked_to_stop = asyncio.Event()
        self._out_of_patience = asyncio.Event()  # a second signal has come

    async def look(self) -> tuple[State, dict[str, Any] | None]:
        """The present state, with the engine's statistics if it gives them in time.

        Callers share one question, so that a crowd of them does not slow the engine that they ask about.
        """
        if self.state == "loading":
            return "loading", None
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask())
            self._answer_by = time.monotonic() + _ANSWER_SECONDS
        asking = self._asking
        await asyncio.wait([asking], timeout=max(0, self._answer_by - time.monotonic()))
        stats = asking.result() if asking.done() else None
        if self.state != "ready":
            return self.state, stats
        if stats is None:
            return "unresponsive", None
        if stats["asleep"]:
            return "asleep", stats
        return "ready" if stats["replicas_ready"] else "restarting", stats

    def is_live(self, state: State) -> bool:
        """False if only a restart of the whole server can help. `state` is from `look`."""
        if state == "unresponsive":
            return time.monotonic() < self._answer_by + _HUNG_SECONDS
        return state != "failed"

    async def _ask(self) -> dict[str, Any] | None:
        with contextlib.suppress(CalotypeError):
            return await self.client.stats()
        return None

    async def run(self, front_end: FrontEnd | None, drain_seconds: float) -> int:
        """Serve until SIGTERM or SIGINT. Returns the exit status."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        try:
            if front_end is None:
                await _first_of(self._asked_to_stop.wait(), asyncio.wait([self._following]))
            else:  # it outlives a failed engine, so that whoever watches it can see the failure
                await self._asked_to_stop.wait()
        finally:
            await self.stop(front_end, drain_seconds)
        return 1 if self.state == "failed" else 0

    async def until_loaded(self) -> None:
        """After this the state is "ready" or "failed"."""
        await asyncio.wait([self._loading])

    async def stop(self, front_end: FrontEnd | None, drain_seconds: float) -> None:
        """Finish what is running, for at most `drain_seconds`, and close."""
        self._loading.cancel()
        self._following.cancel()
        try:
            if self.state == "ready":
                self.state = "draining"
                logger.info("draining; signal again to stop at once")
                if not await _first_of(self._drain(front_end), self._out_of_patience.wait(), timeout=drain_seconds):
                    logger.warning("aborting what is still running after %g s", drain_seconds)
        finally:
            await self.client.close()
            if front_end is not None:
                await front_end.close()

    def _on_signal(self) -> None:
        if self._asked_to_stop.is_set():
            self._out_of_patience.set()
        self._asked_to_stop.set()

    async def _load(self) -> None:
        try:
            await self.client
            if not await self._can_use_loras():
                self._asked_to_stop.set()
                return
        except CalotypeError:
            await self._fail_with_engine()
            return
        self.state = "ready"
        self.has_loaded = True
        with contextlib.suppress(OSError):  # the log's disk may be full
            print("Ready.", flush=True)

    async def _can_use_loras(self) -> bool:
        try:
            for path in self._loras:
                await self.client._control("check_lora", path)
        except (InvalidRequestError, RuntimeError) as error:
            self._fail(str(error))
            return False
        return True

    async def _follow_engine(self) -> None:
        await self.until_loaded()
        if self.has_loaded:
            await self._fail_with_engine()

    async def _fail_with_engine(self) -> None:
        self._fail(f"the engine has failed: {await self.client.wait_closed()}")

    def _fail(self, cause: str) -> None:
        self.state = "failed"
        self.failure = cause
        logger.error("%s", cause)

    async def _drain(self, front_end: FrontEnd | None) -> None:
        with contextlib.suppress(CalotypeError):  # an engine that has ended has nothing left to finish
            await self.client.drain()
        if front_end is not None:
            await front_end.deliver()


async def _first_of(*coroutines: Any, timeout: float | None = None) -> bool:
    """Run them until one ends, and cancel the rest. False if the time ran out."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    done, pending = await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    return bool(done)
