"""The one thread that owns a client's socket."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

import zmq

from calotype.client.launch import EngineProcess
from calotype.client.progress import Progress
from calotype.errors import CalotypeError, EngineDeadError, InvalidRequestError, describe, rebuild_error
from calotype.ipc import messages, process, read
from calotype.ipc.messages import (
    Abort,
    CancelRpc,
    Control,
    Failure,
    Hello,
    Message,
    Output,
    Phase,
    Release,
    Reply,
    Rpc,
    Shutdown,
    Submit,
    ToClient,
    Welcome,
)
from calotype.ipc.sockets import Mailbox, connect_dealer
from calotype.outputs import handles_of

_GOODBYE_MILLISECONDS = 1000


class Connection:
    """Never blocks its callers: they get futures. Whatever ends it, every one of those is answered."""

    def __init__(
        self, address: str, engine: EngineProcess | None, timeout: float, on_phase: Callable[[str], object] | None
    ) -> None:
        self.address = address
        self.ready: Future[Welcome] = Future()
        self.ready.set_running_or_notify_cancel()  # so that one impatient waiter cannot cancel it for all
        self.ended: Future[str] = Future()
        self.ended.set_running_or_notify_cancel()
        self._engine, self._on_phase, self._owner_pid = engine, on_phase, os.getpid()
        self._hello_deadline = time.monotonic() + timeout
        self._outbox: Mailbox[bytes | None] = Mailbox()
        self._lock = threading.Lock()  # orders new work against `_failure`
        self._failure: tuple[str, str] | None = None
        self._call_ids = itertools.count()
        self._calls: dict[int, Future[Any]] = {}
        self._requests: dict[str, Progress] = {}
        self._exit_watch: int | None = None
        self._decode: messages.Decoder[ToClient] = messages.Decoder(ToClient)
        self._thread = threading.Thread(target=self._run, name="calotype-client", daemon=True)
        self._thread.start()

    def call(self, message: Submit | Rpc | Control, progress: Progress | None = None) -> Future[Any]:
        """Send a message that gets one reply. Cancelling the future withdraws it."""
        self.refuse_forks()
        if not isinstance(message, Submit):  # whose values are checked one by one
            message = messages.round_trip(message)  # one that the engine cannot decode would end the connection
        call_id = message.call_id = next(self._call_ids)
        data = messages.encode(message)
        if len(data) > (limit := self.ready.result().config.max_message_bytes):
            raise InvalidRequestError(f"the arguments take {len(data)} bytes and max_message_bytes is {limit}")
        future: Future[Any] = Future()
        if progress is None:
            future.add_done_callback(lambda done: self._withdraw(call_id) if done.cancelled() else None)
        else:
            future.set_running_or_notify_cancel()  # a request is withdrawn by `abort`
            future.add_done_callback(lambda done: done.exception() and self._requests.pop(progress.request_id, None))
        with self._lock:
            if self._failure is not None:
                raise EngineDeadError(self._failure[1])
            self._calls[call_id] = future
            if progress is not None:
                self._requests[progress.request_id] = progress
            self._outbox.put(data)
        return future

    def refuse_forks(self) -> None:
        """A forked child has no copy of the thread, so it would wait for ever."""
        if os.getpid() != self._owner_pid:
            raise CalotypeError(f"a client does not survive a fork; use Client.connect({self.address!r}) in the child")

    def _withdraw(self, call_id: int) -> None:
        self._calls.pop(call_id, None)
        self._post(CancelRpc(call_id))

    def abort(self, progress: Progress) -> None:
        """Takes no lock, so a finalizer may call it."""
        if not progress.ended:
            self._post(Abort(progress.request_id))

    def _post(self, message: Message) -> None:
        if self._failure is None and os.getpid() == self._owner_pid:
            self._outbox.put(messages.encode(message))

    def close(self, *, wait: bool = True) -> None:
        if os.getpid() == self._owner_pid:
            self._outbox.put(None)
            if wait and threading.current_thread() is not self._thread:
                self._thread.join()

    def _run(self) -> None:
        context = zmq.Context()
        failure, engine_alive, socket = ("EngineDeadError", "the client is closed"), True, None
        try:
            socket = connect_dealer(context, self.address)
            socket.send(messages.encode(Hello(os.getpid())))
            self._converse(socket)
        except _Ended as end:
            failure, engine_alive = end.failure, end.engine_alive
        except Exception as error:
            failure = ("EngineDeadError", f"lost the connection to the engine: {describe(error)}")
        with self._lock:
            self._failure = failure
        if self.ready.done():
            self._fail_waiters(failure[1])
        if socket is not None and engine_alive:
            socket.send(messages.encode(Shutdown(engine=self._engine is not None)))
        if self._engine is not None:
            self._engine.reap(asked=engine_alive)
        heard = engine_alive and self._engine is None and self._exit_watch is not None
        context.destroy(linger=_GOODBYE_MILLISECONDS if heard else 0)
        if self._exit_watch is not None:
            os.close(self._exit_watch)
        self._outbox.close()
        _settle(self.ready, error=rebuild_error(*failure))  # only now, so that a failed start leaves nothing
        self.ended.set_result(failure[1])

    def _fail_waiters(self, cause: str) -> None:
        for progress in list(self._requests.values()):
            progress.fail("EngineDeadError", cause)
        for future in list(self._calls.values()):
            _settle(future, error=EngineDeadError(cause))
        self._requests.clear()
        self._calls.clear()

    def _converse(self, socket: zmq.Socket) -> None:
        poller = zmq.Poller()
        poller.register(socket, zmq.POLLIN)
        poller.register(self._outbox.fileno(), zmq.POLLIN)
        if self._engine is not None:
            self._watch(poller, self._engine.process.pid)
        while True:
            patience = self._hello_deadline - time.monotonic()
            if patience <= 0:
                raise _Ended(f"no engine answers at {self.address}; start one with `calotype serve`")
            ready = dict(poller.poll(None if patience == math.inf else int(min(patience, 3600) * 1000) + 1))
            for data in self._outbox.drain():
                if data is None:
                    return
                socket.send(data)
            # After an exit, wait a moment for last words that are still in the socket.
            while socket.poll(100 if self._exit_watch in ready else 0):
                message = self._decode(socket.recv())
                if isinstance(message, Hello):
                    self._hello_deadline = math.inf
                    self._watch(poller, message.pid)
                elif keys := self._handle(message):
                    socket.send(messages.encode(Release(keys)))
            if self._exit_watch in ready:
                how = process.describe_exit(self._engine.process) if self._engine is not None else "has ended"
                raise _Ended(f"the engine process {how}", engine_alive=False)

    def _watch(self, poller: zmq.Poller, pid: int) -> None:
        if self._exit_watch is None:
            self._exit_watch = process.watch(pid)
            poller.register(self._exit_watch, zmq.POLLIN)

    def _handle(self, message: ToClient) -> list[str]:
        """Returns the keys of the handles that the engine may now free."""
        match message:
            case Output(output):
                self._take_output(message)
                return [handle.key for handle in handles_of(output)]
            case Reply(call_id, value, handle, error, error_type):
                if (future := self._calls.pop(call_id, None)) is not None:
                    try:
                        value = value if handle is None else read(handle)
                    except Exception as failure:
                        error, error_type = f"cannot read the answer: {describe(failure)}", None
                    _settle(future, value, None if error is None else rebuild_error(error_type, error))
                return [] if handle is None else [handle.key]
            case Failure(error_type, error, None):
                raise _Ended(error, error_type if error_type == "InvalidRequestError" else "EngineDeadError")
            case Failure(error_type, error, str(request_id)):
                if (progress := self._requests.pop(request_id, None)) is not None:
                    progress.fail(error_type, error)
            case Welcome():
                _settle(self.ready, message)
            case Phase(name) if self._on_phase is not None:
                self._on_phase(name)
        return []

    def _take_output(self, message: Output) -> None:
        if (progress := self._requests.get(message.output.request_id)) is None:
            return
        try:
            progress.add(message.output)
        except Exception as error:
            self.abort(progress)
            progress.fail("GenerationError", f"cannot read the result: {describe(error)}")
        if progress.ended:
            del self._requests[progress.request_id]


class _Ended(Exception):
    def __init__(self, cause: str, error_type: str = "EngineDeadError", *, engine_alive: bool = True) -> None:
        self.failure, self.engine_alive = (error_type, cause), engine_alive


def _settle(future: Future[Any], value: Any = None, error: Exception | None = None) -> None:
    with contextlib.suppress(InvalidStateError):  # cancelled meanwhile, or settled before
        if error is None:
            future.set_result(value)
        else:
            future.set_exception(error)
