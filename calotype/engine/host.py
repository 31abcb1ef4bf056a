"""The engine process: one `DiffusionEngine` behind a socket, for the client that started it and any that join."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import os
import signal
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import zmq
import zmq.asyncio

from calotype.config import DiffusionConfig
from calotype.engine.engine import DiffusionEngine
from calotype.engine.loop import startup_logger
from calotype.engine.session import Session
from calotype.errors import CalotypeError, EngineDeadError, InvalidRequestError, describe, error_name
from calotype.ipc import messages, process
from calotype.ipc.messages import Control, Failure, FromClient, Hello, Message, Phase, Reply, Shutdown, Welcome
from calotype.ipc.sockets import bind_router, check_socket_path

logger = logging.getLogger(__name__)

_FAREWELL_MILLISECONDS = 500
_INTAKE_THREADS = 8
_ROOM_FOR_HOUSEKEEPING = 1024  # bytes; a greeting, abort or release that was dropped would hang its client


class Host:
    """Lives as long as its owner, the process that started it."""

    def __init__(self, config: DiffusionConfig, address: str, owner_pid: int) -> None:
        self._config, self._address, self._owner_pid = config, address, owner_pid
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.MAXMSGSIZE, max(config.max_message_bytes, _ROOM_FOR_HOUSEKEEPING))
        self._decode: messages.Decoder[FromClient] = messages.Decoder(FromClient)
        self._sessions: dict[bytes, Session] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._engine: DiffusionEngine | None = None
        self._greeting: Message = Phase("starting the engine")
        self._public_path: str | None = None
        self._draining = False

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self._stopped: asyncio.Future[None] = loop.create_future()
        loop.set_default_executor(_intake_threads())
        bind_router(self._socket, self._address)
        loop.add_reader(process.watch(self._owner_pid), self._stop)
        loop.add_signal_handler(signal.SIGTERM, lambda: self._spawn(self._drain_and_stop()))
        self._spawn(self._serve())
        self._spawn(self._run_engine())
        await self._stopped
        if self._engine is not None:  # while it is still loading, its workers die with this process
            await asyncio.to_thread(self._engine.close)
        if not isinstance(self._greeting, Failure):
            self._announce(Failure("EngineDeadError", "the engine has shut down"))
        for task in self._tasks:
            task.cancel()
        self._socket.close(linger=_FAREWELL_MILLISECONDS)
        self._context.term()
        if self._public_path is not None:
            Path(self._public_path).unlink(missing_ok=True)

    def _stop(self) -> None:
        if not self._stopped.done():
            self._stopped.set_result(None)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run_engine(self) -> None:
        """After a failure the process stays, to tell each client the cause, until its owner ends it."""
        loop, made = asyncio.get_running_loop(), Future[DiffusionEngine]()
        phases = _PhaseHandler(lambda name: loop.call_soon_threadsafe(self._announce, Phase(name)))
        startup_logger.addHandler(phases)
        startup_logger.setLevel(logging.INFO)

        def make() -> None:
            try:
                made.set_result(DiffusionEngine.make_engine(self._config))
            except Exception as error:
                made.set_exception(error)

        try:
            self._open_public_socket()
            threading.Thread(target=make, daemon=True).start()
            engine = self._engine = await asyncio.wrap_future(made)
        except Exception as error:
            known = error if isinstance(error, CalotypeError) else EngineDeadError(f"cannot start: {describe(error)}")
            self._announce(Failure(error_name(known), describe(known)))
            return
        planner = engine.planner
        config = dataclasses.replace(self._config, engine_backend="default")
        facts = (planner.output_kind, planner.argument_names(), planner.known_words, planner.default_steps())
        self._announce(Welcome(config, planner.checkpoint.pipeline, *facts))
        cause = await asyncio.shield(asyncio.wrap_future(engine.ended))
        if not self._stopped.done():
            self._announce(Failure("EngineDeadError", str(cause)))

    def _open_public_socket(self) -> None:
        if self._config.socket_path is None:
            return
        path = Path(self._config.socket_path).absolute()
        check_socket_path(path)
        mask = os.umask(0o077)  # connecting takes write permission, so only this user can
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._socket.bind(f"ipc://{path}")
        except (OSError, zmq.ZMQError) as error:
            raise InvalidRequestError(f"cannot listen at {path}: {error}") from error
        finally:
            os.umask(mask)
        self._public_path = str(path)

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
                logger.debug("refused a message", exc_info=True)
                self._send(identity, messages.encode(Failure("ProtocolError", describe(error))))
            await asyncio.sleep(0)  # a flood of messages must not starve the outputs

    def _handle(self, identity: bytes, message: FromClient) -> None:
        session = self._sessions.get(identity)
        if isinstance(message, Hello) and session is None:
            session = self._sessions[identity] = Session(
                message.pid, lambda data: self._send(identity, data), lambda: self._sessions.pop(identity, None)
            )
            session.send(Hello(os.getpid()))
            session.send(self._greeting)
        elif session is None or isinstance(message, Hello):
            raise messages.ProtocolError("a client says Hello first, and once")
        elif isinstance(message, Shutdown):
            session.close()
            if message.engine and session.pid == self._owner_pid:
                self._stop()
        elif self._engine is None:
            raise messages.ProtocolError("the engine is not ready")
        elif isinstance(message, Control) and message.action == "drain" and session.pid == self._owner_pid:
            self._spawn(self._drain_and_reply(session, message.call_id))
        else:
            session.handle(self._engine, message, draining=self._draining)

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

    async def _drain(self) -> None:
        """Refuse new requests and wait until the running ones have ended, then briefly for their readers."""
        self._draining = True
        while any(s.is_submitting for s in self._sessions.values()) or (self._engine and self._engine.num_unfinished):
            await asyncio.sleep(0.05)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(5):
                await asyncio.gather(*(session.until_all_read() for session in self._sessions.values()))

    async def _drain_and_reply(self, session: Session, call_id: int) -> None:
        await self._drain()
        session.send(Reply(call_id))

    async def _drain_and_stop(self) -> None:
        await self._drain()
        self._stop()


def _intake_threads() -> ThreadPoolExecutor:
    """All started at once, so that the process does not grow under load."""
    pool, all_started = ThreadPoolExecutor(_INTAKE_THREADS, "intake"), threading.Barrier(_INTAKE_THREADS)
    for _ in range(_INTAKE_THREADS):
        pool.submit(all_started.wait)
    return pool


class _PhaseHandler(logging.Handler):
    def __init__(self, announce: Any) -> None:
        super().__init__()
        self._announce = announce

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(RuntimeError):  # the process is on its way out
            self._announce(record.getMessage())
