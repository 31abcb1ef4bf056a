"""Accepting connections, and ending those that stall. uvicorn would wait for a silent caller for ever."""

import asyncio
import contextlib
import math
import socket
import time
from collections.abc import Callable
from http import HTTPStatus

from calotype.errors import describe
from calotype.logs import Throttle, get_logger
from calotype.serve.errors import ApiError

logger = get_logger(__name__)
logger.addFilter(Throttle())

_LEAST_BYTES_PER_SECOND = 4096
_SWEEP_SECONDS = 0.5
_PAUSE_SECONDS = 0.1


class Connection:
    """Whenever the server waits for its caller, the caller has `stall_seconds` in hand.

    Headers must come within that. Each byte of a body or a response earns a little back, so a trickle runs out too.
    """

    transport: asyncio.WriteTransport

    def __init__(self, peer: socket.socket, stall_seconds: float) -> None:
        self.unsent_bytes = 0
        self.ended_with: int | None = None  # the status that `end` has answered with
        self._peer = peer
        self._stall_seconds = stall_seconds
        self._requests = 0  # in progress; the next may begin just before the last is cleared away
        self._in_body = False
        self._read_by = self._from_now()
        self._write_by = math.inf

    @property
    def is_open(self) -> bool:
        return self._peer.fileno() != -1

    @property
    def deadline(self) -> float:
        """Infinite while it is the caller who waits."""
        return self._write_by if self.unsent_bytes else self._read_by

    def on_request(self, *, has_body: bool) -> None:
        self._requests += 1
        self._in_body = has_body
        self._read_by = self._from_now() if has_body else math.inf

    def on_body(self, num_bytes: int, *, is_last: bool) -> None:
        self._in_body = not is_last
        self._read_by = math.inf if is_last else self._extended(self._read_by, num_bytes)

    def on_response(self) -> None:
        self._requests -= 1
        if not self._requests:
            self._in_body = False
            self._read_by = self._from_now()

    def note_progress(self) -> None:
        """See how much of its response the caller has read since the last call."""
        before = self.unsent_bytes
        self.unsent_bytes = self.transport.get_write_buffer_size()
        if not before:
            self._write_by = self._from_now()
        elif self.unsent_bytes:
            self._write_by = self._extended(self._write_by, abs(before - self.unsent_bytes))
        elif not self._requests:
            self._read_by = self._from_now()

    def end(self, error: ApiError) -> None:
        """Close it at once, with `error` as the answer if the caller is in the midst of a request."""
        if self._in_body and not self.transport.is_closing():
            self.transport.write(_raw_response(error))
            self.ended_with = error.status_code
        self.transport.abort()

    def _from_now(self) -> float:
        return time.monotonic() + self._stall_seconds

    def _extended(self, deadline: float, num_bytes: int) -> float:
        return min(deadline + num_bytes / _LEAST_BYTES_PER_SECOND, self._from_now())


class UnwatchedConnection:
    """One that belongs to another server, such as Ray's proxy."""

    ended_with = None

    def on_request(self, *, has_body: bool) -> None:
        pass

    def on_body(self, num_bytes: int, *, is_last: bool) -> None:
        pass

    def on_response(self) -> None:
        pass


class Connections:
    """At the cap, a newcomer takes the place of the caller who has kept the server waiting longest."""

    def __init__(self, max_connections: int, stall_seconds: float) -> None:
        self.max_busy = max(1, max_connections * 7 // 8)  # the rest stay free for /health and for refusals
        self.unsent_bytes = 0
        self._max_connections = max_connections
        self._stall_seconds = stall_seconds
        self._open: set[Connection] = set()

    async def accept(self, listener: socket.socket, make_protocol: Callable[[Connection], asyncio.Protocol]) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                peer, _ = await loop.sock_accept(listener)
                await self._welcome(peer, make_protocol)
            except OSError as error:
                logger.warning("cannot accept a connection: %s", describe(error))
                await asyncio.sleep(_PAUSE_SECONDS)

    async def sweep(self) -> None:
        stalled = ApiError(408, f"the request stalled for {self._stall_seconds:g} s", code="request_timeout")
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self._forget_closed()
            now = time.monotonic()
            for connection in self._open:
                connection.note_progress()
                if connection.deadline <= now:
                    connection.end(stalled)
            self.unsent_bytes = sum(connection.unsent_bytes for connection in self._open)

    async def _welcome(self, peer: socket.socket, make_protocol: Callable[[Connection], asyncio.Protocol]) -> None:
        if not self._make_room():
            with peer, contextlib.suppress(OSError):
                peer.send(_raw_response(_CROWDED))
            await asyncio.sleep(0)  # while callers are queued, accepting does not yield
            return
        connection = Connection(peer, self._stall_seconds)
        loop = asyncio.get_running_loop()
        connection.transport, _ = await loop.connect_accepted_socket(lambda: make_protocol(connection), peer)
        self._open.add(connection)

    def _make_room(self) -> bool:
        if len(self._open) >= self._max_connections:
            self._forget_closed()
        if len(self._open) < self._max_connections:
            return True
        logger.warning("all %d connections are in use", self._max_connections)
        slowest = min(self._open, key=lambda connection: connection.deadline)
        if slowest.deadline == math.inf:
            return False
        slowest.end(_CROWDED)
        self._open.remove(slowest)
        return True

    def _forget_closed(self) -> None:
        self._open = {connection for connection in self._open if connection.is_open}


_CROWDED = ApiError(503, "the server has too many connections", code="too_many_connections")


def _raw_response(error: ApiError) -> bytes:
    """For where no request is being answered, so that uvicorn cannot write it."""
    body = error.as_json()
    status = HTTPStatus(error.status_code)
    headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
    return f"HTTP/1.1 {status.value} {status.phrase}\r\n{headers}\r\n\r\n{body}".encode()
