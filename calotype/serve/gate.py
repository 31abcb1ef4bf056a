"""What holds for every route: the key, the bound on bodies, the abort on a dropped connection, ids and logs."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import secrets
import time
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from calotype.client import AsyncJob
from calotype.serve.errors import ApiError
from calotype.serve.metrics import Metrics
from calotype.serve.options import MIB, HttpOptions

logger = logging.getLogger(__name__)

HEALTH = "/health"
EDITS = "/v1/images/edits"
FILES = "/v1/images/files/"
_MAX_JSON_BYTES = MIB  # JSON is parsed on the event loop, and holds no pictures
_DROPPED = 499


class Exchange:
    """One request with its response. A route that starts a job leaves it in `job`, to be aborted at the end."""

    def __init__(self, receive: Receive, send: Send, max_bytes: int) -> None:
        self.job: AsyncJob | None = None
        self.status = _DROPPED
        self.answered = False
        self._own_id = uuid.uuid4().hex
        self._receive, self._send = receive, send
        self._max_bytes, self._num_bytes = max_bytes, 0
        self._body_read, self._dropped = asyncio.Event(), asyncio.Event()

    @property
    def id(self) -> str:
        """The engine's id for the request, once it has one."""
        return self._own_id if self.job is None else self.job.id

    def check_size(self, num_bytes: int) -> None:
        if num_bytes > self._max_bytes:
            raise ApiError(413, f"the body may have at most {self._max_bytes} bytes", code="body_too_large")

    async def receive(self) -> Message:
        if self._body_read.is_set():  # from here on, only `until_dropped` listens to the connection
            await self._dropped.wait()
            return {"type": "http.disconnect"}
        message = await self._receive()
        self._num_bytes += len(message.get("body", b""))
        self.check_size(self._num_bytes)
        if message["type"] == "http.disconnect":
            self._dropped.set()
        if not message.get("more_body"):
            self._body_read.set()
        return message

    async def send(self, message: Message) -> None:
        if self._dropped.is_set():
            return
        if message["type"] == "http.response.start":
            self.status = message["status"]
            MutableHeaders(scope=message)["x-request-id"] = self.id
        await self._send(message)
        self.answered = message["type"] == "http.response.body" and not message.get("more_body")

    async def until_dropped(self) -> None:
        """Servers also report the end of a complete response as a disconnection."""
        await self._body_read.wait()
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._dropped.set()


class Gate:
    """ASGI middleware. It checks the key before a byte of the body is read."""

    def __init__(self, app: ASGIApp, options: HttpOptions, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics
        self._key_digest = None if options.api_key is None else hashlib.sha256(options.api_key.encode()).digest()
        self._max_bytes = int(options.max_body_mb * MIB)
        self._exchanges: set[Exchange] = set()

    @property
    def open_jobs(self) -> int:
        """The responses that wait for, or are sending, the pictures of a job."""
        return sum(exchange.job is not None for exchange in self._exchanges)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        limit = self._max_bytes if scope["path"] == EDITS else min(self._max_bytes, _MAX_JSON_BYTES)
        exchange = scope["calotype.exchange"] = Exchange(receive, send, limit)
        self._exchanges.add(exchange)
        answering = asyncio.create_task(self._answer(scope, exchange))
        watching = asyncio.create_task(exchange.until_dropped())
        watching.add_done_callback(lambda _: exchange.answered or answering.cancel())
        try:
            await asyncio.wait([answering])
        finally:
            watching.cancel()
            self._exchanges.remove(exchange)
            if exchange.job is not None:
                exchange.job.abort()
            self._record(scope, exchange, time.monotonic() - started)
        if not answering.cancelled():
            answering.result()

    async def _answer(self, scope: Scope, exchange: Exchange) -> None:
        headers = Headers(scope=scope)
        try:
            if scope["path"] != HEALTH and not scope["path"].startswith(FILES):  # a picture's name is its own key
                self._check_key(headers.get("authorization", ""))
            exchange.check_size(int(headers.get("content-length", 0)))
        except ApiError as error:
            await error.as_response()(scope, exchange.receive, exchange.send)
        else:
            await self._app(scope, exchange.receive, exchange.send)

    def _check_key(self, authorization: str) -> None:
        if self._key_digest is None:
            return
        scheme, _, key = authorization.partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()  # so that not even the length shows
        if not secrets.compare_digest(digest, self._key_digest) or scheme.lower() != "bearer":
            message = "send this server's API key as `Authorization: Bearer KEY`"
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    def _record(self, scope: Scope, exchange: Exchange, seconds: float) -> None:
        """By the route's pattern: a path is the caller's text, and may be a stored picture's secret name."""
        route = scope["route"].path if "route" in scope else "other"
        status = exchange.status if exchange.answered else _DROPPED
        self._metrics.count_response(route, status, seconds)
        level = logging.DEBUG if route in (HEALTH, "/metrics") else logging.INFO
        logger.log(
            level, "request %s: %s %s gave %d after %.2f s", exchange.id, scope["method"], route, status, seconds
        )
