"""One client of the engine process. It sees only its own requests, and can neither stall nor swamp the others."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from calotype.engine.engine import DiffusionEngine
from calotype.errors import EngineDeadError, InvalidRequestError, QueueFullError, error_name, sendable
from calotype.handle import TensorHandle
from calotype.ipc import messages, process
from calotype.ipc.messages import Abort, CancelRpc, Control, Failure, Message, Output, Release, Reply, Rpc, Submit
from calotype.outputs import RequestOutput, handles_of
from calotype.request import DiffusionRequest, DiffusionSamplingParams

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.05
_MAX_UNSENT = 100_000


class Session:
    """Holds each result's memory until the client releases it, leaves or dies."""

    def __init__(self, pid: int, transmit: Callable[[bytes], bool], forget: Callable[[], object]) -> None:
        self.pid, self._transmit, self._forget = pid, transmit, forget
        self._loop = asyncio.get_running_loop()
        self._exit_watch = process.watch(pid)
        self._loop.add_reader(self._exit_watch, self.close)
        self._requests: dict[str, asyncio.Task[None]] = {}
        self._accepted: set[str] = set()
        self._aborted: set[str] = set()
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._held: dict[str, TensorHandle] = {}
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
                    self._requests[request_id] = task = self._loop.create_task(self._run(engine, message))
                    task.add_done_callback(lambda _: self._retire(request_id))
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

    def _retire(self, request_id: str) -> None:
        del self._requests[request_id]
        self._aborted.discard(request_id)
        self._accepted.discard(request_id)

    async def _run(self, engine: DiffusionEngine, submit: Submit) -> None:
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
            await asyncio.sleep(_RETRY_SECONDS)

    async def _answer(self, engine: DiffusionEngine, call: Rpc | Control) -> None:
        try:
            value = await self._start(engine, call)
        except Exception as error:
            self._refuse(call.call_id, error)
            return
        if isinstance(value, TensorHandle):
            self._held[value.key] = value
            self.send(Reply(call.call_id, handle=value))
        else:
            self.send(Reply(call.call_id, value))

    def _start(self, engine: DiffusionEngine, call: Rpc | Control) -> Awaitable[Any]:
        if isinstance(call, Rpc):
            return engine.async_collective_rpc(
                call.method, call.timeout, tuple(call.args), call.kwargs, call.unique_reply_rank
            )
        own_request = call.argument if call.argument in self._accepted else ""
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
            self._loop.call_later(_RETRY_SECONDS, self._flush)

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
        self._forget()


async def _on_own_thread(action: Callable[[], Any]) -> Any:
    """These can wait for a whole generation, so they must not use up the threads of intake."""
    thread = ThreadPoolExecutor(1)
    try:
        return await asyncio.wrap_future(thread.submit(action))
    finally:
        thread.shutdown(wait=False)
