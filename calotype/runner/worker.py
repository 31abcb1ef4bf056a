"""A worker's loop: load, then answer the engine's messages in order until told to stop."""

import gc
import inspect
import os
import threading
import time
import traceback
from typing import Any

import torch
import zmq

from calotype.errors import CalotypeError, InvalidRequestError, describe, error_name, sendable
from calotype.handle import TensorHandle
from calotype.inputs.attachments import one_by_one
from calotype.inputs.checkpoint import Checkpoint
from calotype.ipc import memfd, messages, tensors, values
from calotype.ipc.messages import (
    AllocatePool,
    Broken,
    Hello,
    Message,
    Phase,
    PoolReady,
    Release,
    Reply,
    Rpc,
    Shutdown,
    Start,
    Step,
    ToWorker,
)
from calotype.ipc.sockets import connect_dealer
from calotype.logs import get_logger
from calotype.memory.shortage import is_out_of_memory
from calotype.models.base.family import NativeFamily
from calotype.outputs import handles_of
from calotype.plugins import import_class
from calotype.runner.faults import sentences
from calotype.runner.model_runner import DiffusionModelRunner
from calotype.runner.parallel import CollectiveError
from calotype.runner.pipeline_runner import PipelineRunner
from calotype.runner.stages import ForwardFailedAloneError
from calotype.runner.step_runner import StepRunner
from calotype.runner.updating import HalfUpdatedError

logger = get_logger(__name__)


class Worker:
    def __init__(self, address: str, identity: bytes) -> None:
        context = zmq.Context()
        self._socket = connect_dealer(context, address, identity)
        # The decoding thread's. It connects now, because the address may be gone by the time of the first decode.
        self._second_socket = connect_dealer(context, address, identity + b"/decode")
        self._main_thread = threading.get_ident()
        self._decode: messages.Decoder[ToWorker] = messages.Decoder(ToWorker)
        self._exported: dict[str, TensorHandle] = {}  # until the engine releases them

    def send(self, message: Message) -> None:
        data = messages.encode(message)
        for handle in _handles(message):
            self._exported[handle.key] = handle
        socket = self._socket if threading.get_ident() == self._main_thread else self._second_socket
        socket.send(data)

    def run(self) -> None:
        self.send(Hello(os.getpid()))
        try:
            with torch.inference_mode():
                self._serve()
            return
        except ForwardFailedAloneError as error:
            self.send(Broken(str(error), failed=error.blamed, out_of_memory=error.out_of_memory))
        except CollectiveError as error:
            time.sleep(1)  # if a peer has died, let the engine report that: it is the cause
            self.send(Broken(str(error)))
        except CalotypeError as error:
            self.send(Broken(describe(error), error_name(error)))
        except Exception as error:
            logger.debug("the worker cannot go on", exc_info=True)
            self.send(Broken(f"{describe(error)} (at {_innermost_line(error)})"))
        threading.Event().wait()  # the engine ends it, and so reads the cause before it sees an exit

    def _serve(self) -> None:
        start = self._decode(self._socket.recv())
        if not isinstance(start, Start):
            return
        with torch.inference_mode(False), torch.no_grad():  # weights must stay ordinary tensors, so that they can move
            runner = import_class(start.runner_class, DiffusionModelRunner)(start.config, start.rank, start.store)
            runner.asleep = start.mode.asleep
            checkpoint = Checkpoint(start.model_path, one_by_one(start.config.components or {}), start.config.variant)
            loaded = runner.load_model(checkpoint, lambda name: self.send(Phase(name)))
            if start.mode.weight_updates:
                self.send(Phase("applying the updated weights"))
            for update in start.mode.weight_updates:
                runner.weight_updater.apply(update, runner.weights_device)
            if start.mode.asleep:
                runner._sleep()
            if start.mode.profile_prefix is not None:
                runner._start_profile(start.mode.profile_prefix)
            self.send(loaded)
        gc.freeze()  # or every full collection walks the libraries' millions of objects, in the middle of a step
        gc.enable()
        cancelled_step = memoryview(memfd.attach(start.cancel_flag, writable=False)).cast("q")
        kind = StepRunner if isinstance(runner.family, NativeFamily) else PipelineRunner
        steps = kind(runner, self.send, lambda step_id: cancelled_step[0] == step_id + 1)
        while True:
            match self._decode(self._socket.recv()):
                case Step(output):
                    steps.execute(output)
                case Release(keys):
                    for key in keys:
                        self._exported.pop(key, None)
                case Rpc() as call:
                    self._answer(runner, call)
                case AllocatePool(num_pages):
                    self.send(PoolReady(_allocate_pool(runner, num_pages)))
                case Shutdown():
                    return

    def _answer(self, runner: DiffusionModelRunner, call: Rpc) -> None:
        try:
            method = inspect.getattr_static(runner, call.method, None)
            if not getattr(method, "is_collective", False):
                raise AttributeError(f"{type(runner).__name__} has no method {call.method!r} marked @collective")
            with torch.inference_mode(False), torch.no_grad():
                args, kwargs = values.unpack([call.args, call.kwargs], list(map(tensors.read, call.handles)))
                value = getattr(runner, call.method)(*args, **kwargs)
            self.send(messages.reply_of(call.call_id, value))
        except HalfUpdatedError:
            raise
        except Exception as error:
            text = sendable(f"{type(error).__name__}: {error}\n{traceback.format_exc()}")
            self.send(Reply(call.call_id, error=text))


def _allocate_pool(runner: DiffusionModelRunner, num_pages: int) -> dict[str, Any] | None:
    try:
        return runner.allocate_pool(num_pages)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        size = f"{num_pages} K/V pages ({num_pages * runner.kv_backend.page_bytes() / 2**30:.2f} GiB)"
        refusal = f"{size} do not fit beside the weights; set a smaller kv_cache_pages"
        raise InvalidRequestError(sentences(refusal, runner.residency.explain_shortage())) from error


def _handles(message: Message) -> list[TensorHandle]:
    if isinstance(message, Reply):
        return message.handles
    return [handle for output in messages.outputs_in(message).values() for handle in handles_of(output)]


def _innermost_line(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{frame.filename}:{frame.lineno}"
