"""The engine process's side of one client: its requests, its calls, and what it has not read yet."""

import asyncio
import contextlib
import functools
import itertools
import os
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable
from typing import Any

from calotype.engine.budget import Amount
from calotype.engine.engine import DiffusionEngine
from calotype.engine.session_updates import SessionUpdates
from calotype.errors import EngineDeadError, InvalidRequestError, QueueFullError, error_name, sendable
from calotype.handle import TensorHandle
from calotype.ipc import messages, process, values
from calotype.ipc.messages import (
    Abort,
    BeginUpdate,
    Call,
    CancelRpc,
    CheckRoom,
    CommitUpdate,
    Control,
    Failure,
    Message,
    Output,
    Release,
    Reply,
    Rpc,
    Submit,
    WithdrawUpdate,
)
from calotype.ipc.threads import ThreadsBySize, on_own_thread
from calotype.logs import get_logger
from calotype.outputs import DiffusionOutput, RequestOutput, handles_of
from calotype.request import DiffusionRequest, DiffusionSamplingParams, all_handles

logger = get_logger(__name__)

_POLL_SECONDS = 0.05
_MAX_UNSENT = 100_000
_CONTROL_THREADS = 32
_client_ids = itertools.count()


class ClientSession:
    """One client. It sees only its own requests, and can neither stall nor swamp the others.

    The session holds each result's memory until the client releases it, leaves or dies.
    """

    def __init__(
        self, pid: int, intake_threads: ThreadsBySize, transmit: Callable[[bytes], bool], on_close: Callable[[], object]
    ) -> None:
        self.pid = pid
        self._client_id = next(_client_ids)
        self._intake_threads = intake_threads
        self._control_threads = asyncio.Semaphore(_CONTROL_THREADS)
        self._transmit = transmit
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._exit_watch = process.watch(pid)
        self._loop.add_reader(self._exit_watch, self.close)
        self._requests: dict[str, asyncio.Task[None]] = {}
        self._in_intake: dict[str, int] = {}  # the requests that the engine does not know yet, with their call ids
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._updates = SessionUpdates()
        self._held: dict[str, TensorHandle] = {}  # results that the client has not released yet
        self._released = asyncio.Event()
        self._unsent: deque[bytes] = deque()
        self._closed = False

    @property
    def is_submitting(self) -> bool:
        """Whether it has a request that the engine does not know yet."""
        return bool(self._in_intake)

    @property
    def has_unread(self) -> bool:
        return bool(self._requests or self._held or self._unsent)

    def handle(self, engine: DiffusionEngine, message: Message, *, draining: bool) -> None:
        match message:
            case Submit(call_id) | CheckRoom(call_id) | BeginUpdate(call_id) if draining:
                self._refuse(call_id, EngineDeadError("the engine is shutting down"))
            case Submit():
                self._submit(engine, message)
            case Abort(request_id) if request_id in self._in_intake:
                self._requests[request_id].cancel()
                self.send(Reply(self._in_intake.pop(request_id)))
                self.send(Failure("DiffusionRequestAbortedError", f"request {request_id} was aborted", request_id))
            case Abort(request_id) if request_id in self._requests:
                engine.abort(request_id)
            case Release(keys):
                for key in keys:
                    self._held.pop(key, None)
                self._released.set()
            case Rpc() | Control() | CheckRoom() | BeginUpdate() | CommitUpdate() if message.call_id not in self._calls:
                self._start_call(engine, message)
            case CancelRpc(call_id) if call_id in self._calls:
                self._calls[call_id].cancel()
            case WithdrawUpdate(update_id):
                self._loop.call_soon(self._updates.withdraw, update_id)  # after the tasks of earlier messages begin

    # Requests.

    def _submit(self, engine: DiffusionEngine, submit: Submit) -> None:
        request_id = submit.request_id
        if request_id in self._requests:
            self._refuse(submit.call_id, InvalidRequestError(f"request id {request_id!r} is in use"))
        elif len(self._requests) >= 2 * engine.od_config.max_queue_size + 64:  # those in intake are in no queue yet
            self._refuse(submit.call_id, QueueFullError("this client has too many requests; try again later"))
        else:
            self._in_intake[request_id] = submit.call_id
            self._requests[request_id] = task = self._loop.create_task(self._run_request(engine, submit))
            task.add_done_callback(lambda _: self._requests.pop(request_id))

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
            client_id=self._client_id,
        )
        try:
            stream = await self._take_in(engine, request)
        except Exception as error:
            self._refuse(submit.call_id, error)
            return
        finally:
            self._in_intake.pop(request.request_id, None)
        self.send(Reply(submit.call_id))
        try:
            async with contextlib.aclosing(stream):
                async for output in stream:
                    for wrapped in engine.postprocess_output(request, output):
                        await self._deliver(wrapped)
        except Exception as error:
            self.send(Failure(error_name(error), sendable(str(error)), request.request_id))

    async def _take_in(
        self, engine: DiffusionEngine, request: DiffusionRequest
    ) -> AsyncGenerator[DiffusionOutput, None]:
        """The inputs count against the budget before they wait for anything, and no thread waits for a download."""
        engine.check_room()
        request = engine.intake.hold_inputs(request)
        request = await engine.intake.async_fetch_loras(request)
        size = Amount.of(all_handles(request.inputs)).num_bytes
        # If this is cancelled while the thread runs, the dropped stream aborts the request.
        return await self._intake_threads.run(
            size, functools.partial(engine.async_add_req_and_stream_response, request)
        )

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
        while self.has_unread:
            await asyncio.sleep(_POLL_SECONDS)

    # Calls.

    def _start_call(self, engine: DiffusionEngine, call: Call) -> None:
        call_id = call.call_id
        if isinstance(call, Rpc):
            for handle in call.handles:
                weakref.finalize(handle, self._release_lent, handle.key).atexit = False
        self._calls[call_id] = task = self._loop.create_task(self._answer(engine, call))
        task.add_done_callback(lambda _: self._calls.pop(call_id))

    async def _answer(self, engine: DiffusionEngine, call: Call) -> None:
        try:
            plain, handles = values.pack(await self._call(engine, call))
            for handle in handles:
                engine.budget.add_result(self._client_id, handle)
                self._held[handle.key] = handle
            self.send(Reply(call.call_id, plain, handles))
        except Exception as error:
            self._refuse(call.call_id, error)

    async def _call(self, engine: DiffusionEngine, call: Call) -> Any:
        match call:
            case Rpc(_, method, args, kwargs, timeout, rank, handles):
                if handles:  # a call that brings none is not held to the budget
                    held = engine.intake.hold(handles, self._client_id)
                    args, kwargs = values.unpack([args, kwargs], [held.get(handle, handle) for handle in handles])
                return await engine.async_collective_rpc(method, timeout, tuple(args), kwargs, rank)
            case CheckRoom(_, num_bytes, descriptors):
                # It waits its turn behind inputs of this size, so that a client decodes no faster than they shrink.
                check = functools.partial(self._check_room, engine, Amount(num_bytes, descriptors))
                return await self._intake_threads.run(num_bytes, check)
            case BeginUpdate(_, update_id, update):
                return await self._updates.begin(engine, update_id, update)
            case CommitUpdate(_, update_id):
                return await self._updates.commit(update_id)
            case Control():
                async with self._control_threads:
                    return await on_own_thread(self._action(engine, call))

    def _release_lent(self, key: str) -> None:
        """On whichever thread lets go of a call's argument last, when no worker can read it any more."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.send, Release([key]))

    def _check_room(self, engine: DiffusionEngine, inputs: Amount) -> None:
        engine.budget.check_inputs(self._client_id, inputs)
        engine.check_room()

    def _action(self, engine: DiffusionEngine, call: Control) -> Callable[[], Any]:
        def latents() -> TensorHandle | None:
            if call.argument not in self._requests or call.argument in self._in_intake:  # another client's stay hidden
                return None
            engine.budget.check_result(self._client_id)
            return engine.latents(call.argument)

        actions: dict[str, Callable[[], Any]] = {
            "stats": engine.stats,
            "sleep": engine.sleep,
            "wake_up": engine.wake_up,
            "start_profile": lambda: engine.profile(True, call.argument),
            "stop_profile": lambda: engine.profile(False),
            "latents": latents,
            "check_lora": lambda: engine._check_lora(call.argument or ""),
        }
        if call.action not in actions:
            raise InvalidRequestError(f"only the client that started the engine may {call.action} it")
        return actions[call.action]

    # Sending.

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
        self._updates.withdraw_all()
        self._held.clear()
        self._unsent.clear()
        self._on_close()
