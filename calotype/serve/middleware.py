"""What holds for every route: the key, the bounds on requests, the abort on a dropped connection, ids and logs."""

from __future__ import annotations

import asyncio
import functools
import hashlib
import logging
import re
import secrets
import time
import uuid
from collections.abc import Callable

from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from calotype.client import AsyncJob
from calotype.ipc.process import descriptor_limit
from calotype.logs import Throttle, get_logger
from calotype.serve.connections import Connection, Connections, UnwatchedConnection
from calotype.serve.errors import ApiError, too_busy
from calotype.serve.metrics import Metrics
from calotype.serve.options import MIB, HttpOptions

logger = get_logger(__name__)
jobless_logger = get_logger(f"{__name__}.jobless")  # such requests cost a caller nothing, so there may be a flood
jobless_logger.addFilter(Throttle())

HEALTH = "/health"
LIVE = "/health/live"
METRICS = "/metrics"
PAGE = "/page/"
EDITS = "/v1/images/edits"
FILES = "/v1/images/files/"
VIDEOS = "/v1/videos"
_SAFE_ID = re.compile(r"[\w.:=+/-]{1,128}", re.ASCII)
_CORS_EXPOSED = ["x-request-id", "retry-after", "openai-poll-after-ms"]
_MAX_JSON_BYTES = MIB  # JSON is parsed on the event loop, and holds no pictures
_SMALL_BODY_BYTES = 2**16  # the cap on connections bounds these
_DROPPED = 499  # the status recorded for a caller that left before its response ended


class RequestContext:
    """One request with its response. `job_id` is the engine's id for the work that it has started."""

    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        connection: Connection | UnwatchedConnection,
        check_size: Callable[[RequestContext, int], None],
    ) -> None:
        self.job: AsyncJob | None = None
        self.job_id: str | None = None
        self.answered = False
        self.received_bytes = 0
        self._status = _DROPPED
        given = Headers(scope=scope).get("x-request-id", "")
        self._given_id = given if _SAFE_ID.fullmatch(given) else None
        self._own_id = uuid.uuid4().hex
        self._receive = receive
        self._send = send
        self._connection = connection
        self._check_size = check_size
        self._body_read = asyncio.Event()
        self._dropped = asyncio.Event()

    @property
    def id(self) -> str:
        """The caller's id for the request, or else the engine's once it has one."""
        return self._given_id or self.job_id or self._own_id

    def own(self, job: AsyncJob) -> None:
        """Have the job aborted when the request ends."""
        self.job = job
        self.job_id = job.id

    @property
    def status(self) -> int:
        """What the caller has got."""
        if self.answered:
            return self._status
        return self._connection.ended_with or _DROPPED

    async def receive(self) -> Message:
        if self._body_read.is_set():  # from here on, only `cancel_when_dropped` listens to the connection
            await self._dropped.wait()
            return {"type": "http.disconnect"}
        message = await self._receive()
        size = len(message.get("body", b""))
        self.received_bytes += size
        self._check_size(self, self.received_bytes)
        self._connection.on_body(size, is_last=not message.get("more_body"))
        if message["type"] == "http.disconnect":
            self._dropped.set()
        if not message.get("more_body"):
            self._body_read.set()
        return message

    async def send(self, message: Message) -> None:
        if self._dropped.is_set():
            return
        if message["type"] == "http.response.start":
            self._status = message["status"]
            MutableHeaders(scope=message)["x-request-id"] = self.id
        await self._send(message)
        self.answered = message["type"] == "http.response.body" and not message.get("more_body")

    async def cancel_when_dropped(self, answering: asyncio.Future[None]) -> None:
        await self._body_read.wait()
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._dropped.set()
        if not self.answered:  # servers also report the end of a complete response as a disconnection
            answering.cancel()


def context_of(scope: Scope) -> RequestContext:
    return scope["calotype.context"]


class Middleware:
    """Wraps the whole application. It checks the key before a byte of the body is read."""

    def __init__(self, app: ASGIApp, options: HttpOptions, metrics: Metrics, connections: Connections) -> None:
        self._app = app
        self._metrics = metrics
        self._api_key = options.api_key
        self._max_bytes = int(options.max_body_mb * MIB)
        self._max_buffered = int(options.max_buffered_mb * MIB)
        self._connections = connections
        self._contexts: set[RequestContext] = set()
        self._open_paths = {"/", HEALTH, LIVE}
        if options.open_metrics:
            self._open_paths.add(METRICS)
        self._answer: ASGIApp = self._check_and_answer
        if options.cors_origins:  # outside the checks: a preflight has no key, and a page must see its refusals
            self._answer = CORSMiddleware(
                self._answer, options.cors_origins, ["GET", "POST", "DELETE"], ["*"], expose_headers=_CORS_EXPOSED
            )

    @property
    def open_jobs(self) -> int:
        """The responses that wait for, or are sending, the pictures of a job."""
        return sum(context.job is not None for context in self._contexts)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        connection = scope["state"].get("connection", UnwatchedConnection())
        check_size = functools.partial(self._check_size, scope)
        context = scope["calotype.context"] = RequestContext(scope, receive, send, connection, check_size)
        self._contexts.add(context)
        connection.on_request(has_body=scope["method"] == "POST")
        answering = asyncio.ensure_future(self._answer(scope, context.receive, context.send))
        watching = asyncio.create_task(context.cancel_when_dropped(answering))
        try:
            await asyncio.wait([answering])
        finally:
            watching.cancel()
            answering.cancel()  # in case this task was cancelled first
            self._contexts.remove(context)
            connection.on_response()
            if context.job is not None:
                context.job.abort()
            self._record(scope, context, time.monotonic() - started)
        if not answering.cancelled():
            answering.result()

    async def _check_and_answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = context_of(scope)
        headers = Headers(scope=scope)
        path = _route_path(scope)
        try:
            if path not in self._open_paths and not path.startswith((PAGE, FILES)):  # a picture's name is its key
                self._check_key(headers.get("authorization", ""))
            self._check_size(scope, context, int(headers.get("content-length", 0)))
            if scope["method"] == "POST" and len(self._contexts) > self._connections.max_busy:
                raise too_busy(f"the server is working on {self._connections.max_busy} requests; try again later")
        except ApiError as error:
            await error.as_response()(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check_size(self, scope: Scope, context: RequestContext, num_bytes: int) -> None:
        limit = self._max_bytes
        if _route_path(scope) not in (EDITS, VIDEOS):
            limit = min(limit, _MAX_JSON_BYTES)
        if num_bytes > limit:
            raise ApiError(413, f"the body may have at most {limit} bytes", code="body_too_large")
        if num_bytes <= _SMALL_BODY_BYTES:
            return
        # Each MiB of an upload may be a temporary file, and those get an eighth of the descriptors.
        budget = min(self._max_buffered, descriptor_limit() // 8 * MIB)
        held = self._buffered_beside(context)
        if held and held + num_bytes > budget:
            raise too_busy(f"the server holds {held} bytes of uploads and responses; try again later")

    def _buffered_beside(self, context: RequestContext) -> int:
        """Only bytes that have arrived count, because declaring a length costs a caller nothing."""
        bodies = (other.received_bytes for other in self._contexts if other.job is None and other is not context)
        return sum(size for size in bodies if size > _SMALL_BODY_BYTES) + self._connections.unsent_bytes

    def _check_key(self, authorization: str) -> None:
        if self._api_key is None:
            return
        scheme, _, key = authorization.partition(" ")
        if not secrets.compare_digest(_digest(key.strip()), _digest(self._api_key)) or scheme.lower() != "bearer":
            message = "send this server's API key as `Authorization: Bearer KEY`"
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    def _record(self, scope: Scope, context: RequestContext, seconds: float) -> None:
        """Uses the route's pattern, because a path is the caller's text and may be a picture's secret name."""
        route = scope["route"].path if "route" in scope else "other"
        status = context.status
        self._metrics.count_response(route, status, seconds)
        is_polled = route in (HEALTH, LIVE, METRICS) or (scope["method"], route) == ("GET", VIDEOS + "/{video_id}")
        level = logging.DEBUG if is_polled else logging.INFO
        log = logger if context.job_id is not None else jobless_logger
        name = context.id if context.job_id in (None, context.id) else f"{context.id} ({context.job_id})"
        log.log(level, "request %s: %s %s gave %d after %.2f s", name, scope["method"], route, status, seconds)


def _route_path(scope: Scope) -> str:
    """Without the prefix under which the application is mounted."""
    return scope["path"].removeprefix(scope.get("root_path", "")) or "/"


def _digest(key: str) -> bytes:
    """Keys are compared by their digests, so that the time taken shows not even their length."""
    return hashlib.sha256(key.encode()).digest()
