"""The one thread that owns a client's socket."""

import functools
import itertools
import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import zmq

from calotype.client.launch import EngineProcess
from calotype.client.progress import Progress
from calotype.errors import (
    CalotypeError,
    EngineDeadError,
    GenerationError,
    InvalidRequestError,
    describe,
    rebuild_error,
)
from calotype.handle import TensorHandle
from calotype.ipc import messages, process, read, values
from calotype.ipc.messages import (
    Abort,
    Call,
    CancelRpc,
    Control,
    Failure,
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
    ToClient,
    Welcome,
)
from calotype.ipc.sockets import Mailbox, connect_dealer, poll_until
from calotype.outputs import RequestOutput, handles_of

_GOODBYE_MILLISECONDS = 1000


class Connection:
    """Never blocks its callers: they get futures. Whatever ends it, every one of those is answered."""

    def __init__(
        self, address: str, engine: EngineProcess | None, timeout: float, on_phase: Callable[[str], object] | None
    ) -> None:
        self.address = address
        self.ready: Future[ModelInfo] = Future()
        self.ended: Future[str] = Future()  # gives the cause
        for future in (self.ready, self.ended):
            future.set_running_or_notify_cancel()  # so that one impatient waiter cannot cancel it for all
        self._engine = engine  # if this client started it
        self._engine_has_exited = False
        self._on_phase = on_phase
        self._owner_pid = os.getpid()
        self._hello_deadline = time.monotonic() + timeout
        self._outbox: Mailbox[bytes | None] = Mailbox()  # `None` closes the connection
        self._lock = threading.Lock()  # no call is registered after `_failure` is set, or it would go unanswered
        self._failure: str | None = None
        self._call_ids = itertools.count()
        self._calls: dict[int, Future[Any]] = {}
        self._lent: dict[str, TensorHandle] = {}  # until the engine releases them, since a call may outlast its caller
        self._requests: dict[str, Progress] = {}
        self._poller = zmq.Poller()
        self._engine_pid = 0
        self._exit_watch: int | None = None
        self._decode: messages.Decoder[ToClient] = messages.Decoder(ToClient)
        self._thread = threading.Thread(target=self._run, name="calotype-client", daemon=True)
        self._thread.start()

    def call(self, message: Submit | Call, progress: Progress | None = None) -> Future[Any]:
        """Send a message that gets one reply. Cancelling the future withdraws it."""
        self.refuse_forks()
        lent = message.handles if isinstance(message, Rpc) else []
        if not isinstance(message, Submit):  # whose values are checked one by one
            message = messages.round_trip(message)  # one that the engine cannot decode would end the connection
        call_id = message.call_id = next(self._call_ids)
        data = messages.encode(message)
        if len(data) > (limit := self.ready.result().config.max_message_bytes):
            raise InvalidRequestError(f"the arguments take {len(data)} bytes and max_message_bytes is {limit}")
        future: Future[Any] = Future()
        if progress is None:
            future.add_done_callback(functools.partial(self._withdraw_if_cancelled, call_id))
        else:
            future.set_running_or_notify_cancel()  # a request is withdrawn by `abort`
            future.add_done_callback(functools.partial(self._on_verdict, progress))
        with self._lock:
            if self._failure is not None:
                raise EngineDeadError(self._failure)
            self._calls[call_id] = future
            self._lent.update({handle.key: handle for handle in lent})
            if progress is not None:
                self._requests[progress.request_id] = progress
            self._outbox.put(data)
        return future

    def control(self, action: Any, argument: str | None = None) -> Future[Any]:
        return self.call(Control(0, action, argument))

    def refuse_forks(self) -> None:
        """A forked child has no copy of the thread, so it would wait for ever."""
        if os.getpid() != self._owner_pid:
            raise CalotypeError(f"a client does not survive a fork; use Client.connect({self.address!r}) in the child")

    def _withdraw_if_cancelled(self, call_id: int, future: Future[Any]) -> None:
        if future.cancelled():
            self._calls.pop(call_id, None)
            self.post(CancelRpc(call_id))

    def _on_verdict(self, progress: Progress, accepted: Future[Any]) -> None:
        if accepted.exception() is None:
            progress.on_accepted()
        else:
            self._requests.pop(progress.request_id, None)

    def abort(self, progress: Progress) -> None:
        """Takes no lock, so a finalizer may call it."""
        if not progress.events.closed:
            self.post(Abort(progress.request_id))

    def post(self, message: Message) -> None:
        """Send a message whose outcome does not matter."""
        if self._failure is None and os.getpid() == self._owner_pid:
            self._outbox.put(messages.encode(message))

    def close(self, *, wait: bool = True) -> None:
        if os.getpid() == self._owner_pid:
            self._outbox.put(None)
            if wait and threading.current_thread() is not self._thread:
                self._thread.join()

    def _run(self) -> None:
        context = zmq.Context()
        socket = None
        error: Exception = EngineDeadError("the client is closed")
        try:
            socket = connect_dealer(context, self.address)
            self._serve(socket)
        except CalotypeError as cause:
            error = cause
        except Exception as cause:
            error = EngineDeadError(f"lost the connection to the engine: {describe(cause)}")
        self._fail_waiters(str(error))

        if socket is not None and not self._engine_has_exited:
            socket.send(messages.encode(Shutdown(engine=self._engine is not None)))
        linger = 0
        if self._engine is not None:
            self._engine.reap()
        elif self._exit_watch is not None and not self._engine_has_exited:  # a joined engine should hear the goodbye
            linger = _GOODBYE_MILLISECONDS
        context.destroy(linger)
        if self._exit_watch is not None:
            os.close(self._exit_watch)
        self._outbox.close()
        if not self.ready.done():  # only now, so that a failed start leaves nothing behind
            self.ready.set_exception(error)
        self.ended.set_result(str(error))

    def _fail_waiters(self, cause: str) -> None:
        with self._lock:
            self._failure = cause
        for request_id in list(self._requests):
            self._on_message(Failure("EngineDeadError", cause, request_id))
        for call_id in list(self._calls):
            self._on_message(Reply(call_id, error=cause, error_type="EngineDeadError"))
        self._lent.clear()

    def _serve(self, socket: zmq.Socket) -> None:
        """Returns when the client is closed, and raises whatever else ends the connection."""
        socket.send(messages.encode(Hello(os.getpid())))
        self._poller.register(socket, zmq.POLLIN)
        self._poller.register(self._outbox.fileno(), zmq.POLLIN)
        if self._engine is not None:
            self._watch(self._engine.process.pid)
        while time.monotonic() < self._hello_deadline:
            exited = self._exit_watch in poll_until(self._poller, self._hello_deadline)
            for data in self._outbox.drain():
                if data is None:
                    return
                socket.send(data)
            # After an exit, wait a moment for last words that are still in the socket.
            while socket.poll(100 if exited else 0):
                if keys := self._on_message(self._decode(socket.recv())):
                    socket.send(messages.encode(Release(keys)))
            if exited:
                self._engine_has_exited = True
                how = process.describe_exit(self._engine.process) if self._engine else "has ended"
                raise EngineDeadError(f"the engine process {how}")
        raise EngineDeadError(f"no engine answers at {self.address}; start one with `calotype serve`")

    def _watch(self, pid: int) -> None:
        if self._exit_watch is None:
            self._engine_pid = pid
            self._exit_watch = process.watch(pid)
            self._poller.register(self._exit_watch, zmq.POLLIN)

    def _on_message(self, message: ToClient) -> list[str]:
        """Returns the keys of the handles that the engine may now free."""
        match message:
            case Output(output):
                self._on_output(output)
                return [handle.key for handle in handles_of(output)]
            case Reply():
                self._on_reply(message)
                return [handle.key for handle in message.handles]
            case Release(keys):
                for key in keys:
                    self._lent.pop(key, None)
            case Failure(_, _, str(request_id)):
                if progress := self._requests.pop(request_id, None):
                    progress.end(message)
            case Failure("InvalidRequestError" | "QueueFullError" as error_type, error):
                raise rebuild_error(error_type, error)
            case Failure(_, error):
                raise EngineDeadError(error)
            case Hello(pid):
                self._hello_deadline = math.inf
                self._watch(pid)
            case Phase(name) if self._on_phase:
                self._on_phase(name)
            case Welcome(info):
                self.ready.set_result(info)
        return []

    def _on_output(self, output: RequestOutput) -> None:
        if progress := self._requests.get(output.request_id):
            try:
                progress.add(output)
            except Exception as error:
                self.abort(progress)
                if process.is_alive(self._engine_pid):  # its memory goes before `_exit_watch` fires
                    progress.end(Failure("GenerationError", f"cannot read the result: {describe(error)}"))
                else:
                    progress.end(Failure("EngineDeadError", "the engine ended before this client read the result"))
            if progress.events.closed:
                del self._requests[output.request_id]

    def _on_reply(self, reply: Reply) -> None:
        future = self._calls.pop(reply.call_id, None)
        if future is None or not (future.running() or future.set_running_or_notify_cancel()):
            return  # its caller has cancelled it
        if reply.error is not None:
            future.set_exception(rebuild_error(reply.error_type, reply.error))
            return
        try:
            future.set_result(values.unpack(reply.value, list(map(read, reply.handles))))
        except Exception as error:
            future.set_exception(GenerationError(f"cannot read the answer: {describe(error)}"))
