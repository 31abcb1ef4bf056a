"""The engine process: one `DiffusionEngine` behind a socket, for the client that started it and any that join."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import os
import signal
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import zmq
import zmq.asyncio

from calotype.config import DiffusionConfig
from calotype.engine.core import startup_logger
from calotype.engine.engine import DiffusionEngine
from calotype.errors import (
    CalotypeError,
    EngineDeadError,
    InvalidRequestError,
    QueueFullError,
    describe,
    error_name,
    sendable,
)
from calotype.handle import TensorHandle
from calotype.ipc import messages, process
from calotype.ipc.messages import (
    Abort,
    CancelRpc,
    Control,
    Failure,
    FromClient,
    Hello,
    Message,
    ModelInfo,
    Output,
    Phase,
    Release,
    Reply,
    Rpc,
    Shutdown,
    Submit,
    Welcome,
)
from calotype.ipc.sockets import bind_router, check_socket_path
from calotype.logs import get_logger
from calotype.outputs import RequestOutput, handles_of
from calotype.request import DiffusionRequest, DiffusionSamplingParams

logger = get_logger(__name__)

_FAREWELL_MILLISECONDS = 500
_INTAKE_THREADS = 8
_ROOM_FOR_HOUSEKEEPING = 1024  # bytes; a greeting, abort or release that was dropped would hang its client
_POLL_SECONDS = 0.05
_MAX_UNSENT = 100_000


class EngineServer:
    """Lives as long as its owner, the process that started it."""

    def __init__(self, config: DiffusionConfig, address: str, owner_pid: int) -> None:
        self._config = config
        self._address = address
        self._owner_pid = owner_pid
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.MAXMSGSIZE, max(config.max_message_bytes, _ROOM_FOR_HOUSEKEEPING))
        self._decode: messages.Decoder[FromClient] = messages.Decoder(FromClient)
        self._sessions: dict[bytes, ClientSession] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._engine: DiffusionEngine | None = None
        self._greeting: Message = Phase("starting the engine")
        self._public_path: Path | None = None
        self._draining = False
        self._stopped = asyncio.Event()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(_intake_threads())
        bind_router(self._socket, self._address)
        loop.add_reader(process.watch(self._owner_pid), self._stopped.set)
        loop.add_signal_handler(signal.SIGTERM, lambda: self._spawn(self._drain(then=self._stopped.set)))
        self._spawn(self._serve())
        self._spawn(self._run_engine())
        await self._stopped.wait()
        if self._engine is not None:  # while it is still loading, its workers die with this process
            await asyncio.to_thread(self._engine.close)
        if not isinstance(self._greeting, Failure):
            self._announce(Failure("EngineDeadError", "the engine has shut down"))
        for task in self._tasks:
            task.cancel()
        self._socket.close(linger=_FAREWELL_MILLISECONDS)
        self._context.term()
        if self._public_path is not None:
            self._public_path.unlink(missing_ok=True)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(asyncio.create_task(work))

    async def _run_engine(self) -> None:
        """After a failure the process stays, to tell each client the cause, until its owner ends it."""
        loop = asyncio.get_running_loop()
        phases = _PhaseHandler(lambda name: loop.call_soon_threadsafe(self._announce, Phase(name)))
        startup_logger.addHandler(phases)
        startup_logger.setLevel(logging.INFO)
        try:
            self._open_public_socket()
            engine = self._engine = await _on_own_thread(lambda: DiffusionEngine.make_engine(self._config))
        except CalotypeError as error:
            self._announce(Failure(error_name(error), describe(error)))
            return
        except Exception as error:
            self._announce(Failure("EngineDeadError", f"cannot start: {describe(error)}"))
            return
        planner = engine.planner
        info = ModelInfo(
            planner.checkpoint.pipeline,
            planner.output_kind,
            tuple(planner.argument_names()),
            tuple(planner.known_words),
            dataclasses.replace(self._config, engine_backend="default"),
            planner.default_steps(),
        )
        self._announce(Welcome(info))
        cause = await asyncio.shield(asyncio.wrap_future(engine.ended))
        if not self._stopped.is_set():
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
        self._public_path = path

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
            session = self._sessions[identity] = ClientSession(
                message.pid, lambda data: self._send(identity, data), lambda: self._sessions.pop(identity, None)
            )
            session.send(Hello(os.getpid()))
            session.send(self._greeting)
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
        while self._has_requests():
            await asyncio.sleep(_POLL_SECONDS)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(5):
                await asyncio.gather(*(session.until_all_read() for session in self._sessions.values()))
        then()

    def _has_requests(self) -> bool:
        if any(session.is_submitting for session in self._sessions.values()):
            return True
        return self._engine is not None and self._engine.num_unfinished > 0


class ClientSession:
    """One client. It sees only its own requests, and can neither stall nor swamp the others.

    The session holds each result's memory until the client releases it, leaves or dies.
    """

    def __init__(self, pid: int, transmit: Callable[[bytes], bool], on_close: Callable[[], object]) -> None:
        self.pid = pid
        self._transmit = transmit
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._exit_watch = process.watch(pid)
        self._loop.add_reader(self._exit_watch, self.close)
        self._requests: dict[str, asyncio.Task[None]] = {}
        self._accepted: set[str] = set()  # the requests that have passed intake
        self._aborted: set[str] = set()
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._held: dict[str, TensorHandle] = {}  # results that the client has not released yet
        self._released = asyncio.Event()
        self._unsent: deque[bytes] = deque()
        self._closed = False

    @property
    def is_submitting(self) -> bool:
        """Whether it has a request that the engine does not know yet."""
        return len(self._requests) > len(self._accepted)

    def handle(self, engine: DiffusionEngine, message: Message, *, draining: bool) -> None:
        match message:
            case Submit(call_id, request_id):
                if refusal := self._refusal(engine, request_id, draining):
                    self._refuse(call_id, refusal)
                else:
                    self._requests[request_id] = task = self._loop.create_task(self._run_request(engine, message))
                    task.add_done_callback(lambda _: self._forget_request(request_id))
            case Abort(request_id) if request_id in self._requests:
                self._aborted.add(request_id)  # it may still be in intake, where the engine does not know it
                if request_id in self._accepted:
                    engine.abort(request_id)
            case Release(keys):
                for key in keys:
                    self._held.pop(key, None)
                self._released.set()
            case Rpc(call_id) | Control(call_id) if call_id not in self._calls:
                self._calls[call_id] = task = self._loop.create_task(self._answer(engine, message))
                task.add_done_callback(lambda _: self._calls.pop(call_id))
            case CancelRpc(call_id) if call_id in self._calls:
                self._calls[call_id].cancel()

    def _refusal(self, engine: DiffusionEngine, request_id: str, draining: bool) -> Exception | None:
        if draining:
            return EngineDeadError("the engine is shutting down")
        if request_id in self._requests:
            return InvalidRequestError(f"request id {request_id!r} is in use")
        if len(self._held) + len(self._requests) >= 2 * engine.od_config.max_queue_size + 64:
            return QueueFullError("this client has too many requests and unread results; try again later")
        return None

    def _forget_request(self, request_id: str) -> None:
        del self._requests[request_id]
        self._aborted.discard(request_id)
        self._accepted.discard(request_id)

    async def _run_request(self, engine: DiffusionEngine, submit: Submit) -> None:
        arguments = dict(submit.arguments)
        priority = arguments.pop("priority", None)
        request = DiffusionRequest(
            submit.request_id,
            submit.prompt,
            DiffusionSamplingParams.from_arguments(arguments),
            submit.inputs,
            0 if priority is None else priority,
            emit_progress=submit.emit_progress,
        )
        try:
            # If this task is cancelled meanwhile, the dropped stream aborts the request.
            stream = await asyncio.to_thread(engine.async_add_req_and_stream_response, request)
        except Exception as error:
            self._refuse(submit.call_id, error)
            return
        self._accepted.add(request.request_id)
        self.send(Reply(submit.call_id))
        if request.request_id in self._aborted:
            engine.abort(request.request_id)
        try:
            async with contextlib.aclosing(stream):
                async for output in stream:
                    for wrapped in engine.postprocess_output(request, output):
                        await self._deliver(wrapped)
        except Exception as error:
            self.send(Failure(error_name(error), sendable(str(error)), request.request_id))

    async def _deliver(self, output: RequestOutput) -> None:
        """Send an output and, if it has memory and more will follow, wait until the client has read it."""
        handles = {handle.key: handle for handle in handles_of(output)}
        if not handles and not output.finished and self._unsent:
            return  # plain progress is not worth queueing for a client that is not reading
        self._held |= handles
        self.send(Output(output))
        while not output.finished and not handles.keys().isdisjoint(self._held):
            self._released.clear()
            await self._released.wait()

    async def until_all_read(self) -> None:
        while self._requests or self._held or self._unsent:
            await asyncio.sleep(_POLL_SECONDS)

    async def _answer(self, engine: DiffusionEngine, call: Rpc | Control) -> None:
        try:
            value = await self._start_call(engine, call)
        except Exception as error:
            self._refuse(call.call_id, error)
            return
        if isinstance(value, TensorHandle):
            self._held[value.key] = value
            self.send(Reply(call.call_id, handle=value))
        else:
            self.send(Reply(call.call_id, value))

    def _start_call(self, engine: DiffusionEngine, call: Rpc | Control) -> Awaitable[Any]:
        if isinstance(call, Rpc):
            return engine.async_collective_rpc(
                call.method, call.timeout, tuple(call.args), call.kwargs, call.unique_reply_rank
            )
        own_request = call.argument if call.argument in self._accepted else ""  # another client's stays hidden
        actions: dict[str, Callable[[], Any]] = {
            "stats": engine.stats,
            "sleep": engine.sleep,
            "wake_up": engine.wake_up,
            "start_profile": lambda: engine.profile(True, call.argument),
            "stop_profile": lambda: engine.profile(False),
            "latents": lambda: engine.latents(own_request or ""),
        }
        if call.action not in actions:
            raise InvalidRequestError(f"only the client that started the engine may {call.action} it")
        return _on_own_thread(actions[call.action])

    def _refuse(self, call_id: int, error: Exception) -> None:
        self.send(Reply(call_id, error=sendable(str(error)), error_type=error_name(error)))

    def send(self, message: Message) -> None:
        if self._closed:
            return
        self._unsent.append(messages.encode(message))
        if len(self._unsent) == 1:
            self._flush()
        elif len(self._unsent) > _MAX_UNSENT:
            logger.warning("dropping client %d, which has stopped reading", self.pid)
            self.close()

    def _flush(self) -> None:
        while self._unsent and self._transmit(self._unsent[0]):
            if not self._closed:
                self._unsent.popleft()
        if self._unsent:
            self._loop.call_later(_POLL_SECONDS, self._flush)

    def close(self) -> None:
        """The client has left or died: abort its requests and free its results."""
        if self._closed:
            return
        self._closed = True
        self._loop.remove_reader(self._exit_watch)
        os.close(self._exit_watch)
        for task in (*self._requests.values(), *self._calls.values()):
            task.cancel()
        self._held.clear()
        self._unsent.clear()
        self._on_close()


async def _on_own_thread(action: Callable[[], Any]) -> Any:
    """For work that can take minutes, and so must not use up the threads of intake."""
    thread = ThreadPoolExecutor(1)
    try:
        return await asyncio.wrap_future(thread.submit(action))
    finally:
        thread.shutdown(wait=False)


def _intake_threads() -> ThreadPoolExecutor:
    """All started at once, so that the process does not grow under load."""
    pool = ThreadPoolExecutor(_INTAKE_THREADS, "intake")
    all_started = threading.Barrier(_INTAKE_THREADS)
    for _ in range(_INTAKE_THREADS):
        pool.submit(all_started.wait)
    return pool


class _PhaseHandler(logging.Handler):
    """Turns the lines that start-up logs into announcements."""

    def __init__(self, announce: Callable[[str], object]) -> None:
        super().__init__()
        self._announce = announce

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(RuntimeError):  # the process is on its way out
            self._announce(record.getMessage())
