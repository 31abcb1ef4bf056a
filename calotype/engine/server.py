"""The engine process: one `DiffusionEngine` behind a socket, for the client that started it and any that join."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any

import zmq
import zmq.asyncio

from calotype.config import DiffusionConfig
from calotype.engine.core import startup_logger
from calotype.engine.engine import DiffusionEngine
from calotype.engine.model_info import model_info
from calotype.engine.session import ClientSession
from calotype.errors import (
    CalotypeError,
    InvalidRequestError,
    describe,
    error_name,
    sendable,
)
from calotype.ipc import messages, process
from calotype.ipc.messages import (
    Control,
    Failure,
    FromClient,
    Hello,
    Message,
    Phase,
    Reply,
    Shutdown,
    Welcome,
)
from calotype.ipc.sockets import Listener, check_socket_path, open_router
from calotype.ipc.threads import ThreadsBySize, on_own_thread
from calotype.logs import get_logger

logger = get_logger(__name__)

_FAREWELL_MILLISECONDS = 500
_ROOM_FOR_HOUSEKEEPING = 1024  # bytes; a greeting, abort or release that was dropped would hang its client
_POLL_SECONDS = 0.05
_LAST_READ_SECONDS = 5
_RESTORE_SECONDS = 1
_DESCRIPTORS_PER_CLIENT = 16  # each takes two, and together they must fit beside the budget


class EngineServer:
    """Lives as long as its owner, the process that started it."""

    def __init__(self, config: DiffusionConfig, address: str, owner_pid: int) -> None:
        self._config = config
        self._address = address
        self._owner_pid = owner_pid
        self._context = zmq.asyncio.Context()
        self._socket = open_router(self._context)
        self._socket.setsockopt(zmq.MAXMSGSIZE, max(config.max_message_bytes, _ROOM_FOR_HOUSEKEEPING))
        self._decode: messages.Decoder[FromClient] = messages.Decoder(FromClient)
        self._sessions: dict[bytes, ClientSession] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._engine: DiffusionEngine | None = None
        self._greeting: Message = Phase("starting the engine")
        self._listeners: list[Listener] = []  # the owner's, and any public one
        self._intake_threads = ThreadsBySize("intake")
        self._draining = False
        self._stopped = asyncio.Event()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self._intake_threads.start_all()
        self._listeners.append(Listener(self._socket, Path(self._address)))
        loop.add_reader(process.watch(self._owner_pid), self._stopped.set)
        loop.add_signal_handler(signal.SIGTERM, lambda: self._spawn(self._drain(then=self._stopped.set)))
        self._spawn(self._serve())
        self._spawn(self._run_engine())
        self._spawn(self._restore_sockets())
        await self._stopped.wait()
        if self._engine is not None:  # while it is still loading, its workers die with this process
            await on_own_thread(self._engine.close)
        if not isinstance(self._greeting, Failure):
            self._announce(Failure("EngineDeadError", "the engine has shut down"))
        for task in self._tasks:
            task.cancel()
        self._socket.close(linger=_FAREWELL_MILLISECONDS)
        self._context.term()
        for listener in self._listeners:
            with contextlib.suppress(OSError):
                listener.path.unlink()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        task.add_done_callback(self._stop_if_failed)
        self._tasks.append(task)

    def _stop_if_failed(self, task: asyncio.Task[None]) -> None:
        """Clients would wait for ever for the work of a task that has died."""
        if not task.cancelled() and (error := task.exception()) is not None:
            self._stopped.set()
            logger.error("the engine process has failed", exc_info=error)
            self._announce(Failure("EngineDeadError", f"the engine process has failed: {describe(error)}"))

    async def _run_engine(self) -> None:
        """After a failure the process stays, to tell each client the cause, until its owner ends it."""
        loop = asyncio.get_running_loop()
        phases = _PhaseHandler(lambda name: loop.call_soon_threadsafe(self._announce, Phase(name)))
        startup_logger.addHandler(phases)
        startup_logger.setLevel(logging.INFO)
        try:
            self._open_public_socket()
            engine = self._engine = await on_own_thread(lambda: DiffusionEngine.make_engine(self._config))
            welcome = messages.round_trip(Welcome(model_info(engine.planner, self._config)))
        except CalotypeError as error:
            self._announce(Failure(error_name(error), describe(error)))
            return
        except Exception as error:
            self._announce(Failure("EngineDeadError", f"cannot start: {describe(error)}"))
            return
        self._announce(welcome)
        cause = await asyncio.shield(asyncio.wrap_future(engine.ended))
        if not self._stopped.is_set():
            self._announce(Failure("EngineDeadError", sendable(str(cause))))

    def _open_public_socket(self) -> None:
        if self._config.socket_path is None:
            return
        path = Path(self._config.socket_path).absolute()
        check_socket_path(path)
        try:
            with _for_this_user_alone():
                path.parent.mkdir(parents=True, exist_ok=True)
                self._listeners.append(Listener(self._socket, path))
        except (OSError, zmq.ZMQError) as error:
            raise InvalidRequestError(f"cannot listen at {path}: {error}") from error

    async def _restore_sockets(self) -> None:
        while True:
            await asyncio.sleep(_RESTORE_SECONDS)
            for listener in self._listeners:
                if not os.path.exists(listener.path):  # `Path.exists` raises in a folder that cannot be searched
                    with _for_this_user_alone():
                        listener.restore()

    def _announce(self, greeting: Message) -> None:
        """Tell present clients, and remember for later ones."""
        self._greeting = greeting
        for session in list(self._sessions.values()):
            session.send(greeting)

    async def _serve(self) -> None:
        while True:
            identity, *frames = await self._socket.recv_multipart()
            try:
                if len(frames) != 1:
                    raise messages.ProtocolError("a message is one frame")
                self._handle(identity, self._decode(frames[0]))
            except Exception as error:
                is_clients_fault = isinstance(error, messages.ProtocolError | ProcessLookupError)
                logger.log(logging.DEBUG if is_clients_fault else logging.ERROR, "refused a message", exc_info=True)
                self._send(identity, messages.encode(Failure("ProtocolError", describe(error))))
            await asyncio.sleep(0)  # a flood of messages must not starve the outputs

    def _handle(self, identity: bytes, message: FromClient) -> None:
        session = self._sessions.get(identity)
        if isinstance(message, Hello) and session is None:
            self._open_session(identity, message.pid)
        elif session is None or isinstance(message, Hello):
            raise messages.ProtocolError("a client says Hello first, and once")
        elif isinstance(message, Shutdown):
            session.close()
            if message.engine and session.pid == self._owner_pid:
                self._stopped.set()
        elif self._engine is None:
            raise messages.ProtocolError("the engine is not ready")
        elif isinstance(message, Control) and message.action == "drain" and session.pid == self._owner_pid:
            self._spawn(self._drain(then=lambda: session.send(Reply(message.call_id))))
        else:
            session.handle(self._engine, message, draining=self._draining)

    def _open_session(self, identity: bytes, pid: int) -> None:
        limit = process.descriptor_limit()
        if len(self._sessions) >= limit // _DESCRIPTORS_PER_CLIENT:
            refusal = f"the engine has {len(self._sessions)} clients, the most that its `ulimit -n {limit}` allows"
            self._send(identity, messages.encode(Failure("QueueFullError", refusal)))
            return
        session = self._sessions[identity] = ClientSession(
            pid,
            self._intake_threads,
            lambda data: self._send(identity, data),
            lambda: self._sessions.pop(identity, None),
        )
        session.send(Hello(os.getpid()))
        session.send(self._greeting)

    def _send(self, identity: bytes, data: bytes) -> bool:
        """False if the client's queue is full, so that the message can be kept or dropped. Never waits."""
        try:
            self._socket.send_multipart([identity, data], zmq.NOBLOCK).result()  # type: ignore[attr-defined]
        except zmq.Again:
            return False
        except zmq.ZMQError:  # it has gone without a word
            if session := self._sessions.get(identity):
                session.close()
        return True

    async def _drain(self, then: Callable[[], None]) -> None:
        """Refuse new requests and wait until the running ones have ended, then briefly for their readers."""
        self._draining = True
        while True:
            while self._has_requests():
                await asyncio.sleep(_POLL_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LAST_READ_SECONDS):
                    await asyncio.gather(*(session.until_all_read() for session in self._sessions.values()))
            if not self._has_requests():  # a reader that has caught up gets the requests that were held back
                break
        for session in self._sessions.values():
            if session.has_unread:
                logger.warning("client %d has not collected its results, and will lose them", session.pid)
        then()

    def _has_requests(self) -> bool:
        if any(session.is_submitting for session in self._sessions.values()):
            return True
        return self._engine is not None and self._engine.num_active > 0


@contextlib.contextmanager
def _for_this_user_alone() -> Iterator[None]:
    """Connecting to a socket takes write permission."""
    mask = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(mask)


class _PhaseHandler(logging.Handler):
    """Turns the lines that start-up logs into announcements."""

    def __init__(self, announce: Callable[[str], object]) -> None:
        super().__init__()
        self._announce = announce

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(RuntimeError):  # the process is on its way out
            self._announce(record.getMessage())
