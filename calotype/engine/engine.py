"""`DiffusionEngine`, the engine's API. The engine process hosts one, and so can any program."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import dataclasses
import enum
import functools
import os
import re
import time
import warnings
import weakref
from collections.abc import AsyncGenerator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Self

from calotype.config import DiffusionConfig
from calotype.engine import startup
from calotype.engine.budget import Budget
from calotype.engine.core import EngineCore, startup_logger
from calotype.engine.intake import Intake
from calotype.engine.output_processor import RequestTracker
from calotype.engine.rpc import RpcFuture
from calotype.engine.updates import PendingUpdate
from calotype.errors import DiffusionRequestAbortedError, InvalidRequestError, rebuild_error
from calotype.handle import TensorHandle
from calotype.inputs.checkpoint import Checkpoint
from calotype.inputs.lora_files import find_merged_loras
from calotype.inputs.update_files import with_files
from calotype.ipc import messages
from calotype.ipc.messages import Rpc
from calotype.ipc.threads import call_for_loop
from calotype.logs import get_logger
from calotype.models.registry import choose_planner
from calotype.outputs import DiffusionOutput, RequestOutput
from calotype.plugins import import_class
from calotype.request import RESERVED_ID_PREFIX, DiffusionRequest
from calotype.scheduler import BaseScheduler, RequestScheduler, StepScheduler

logger = get_logger("calotype.engine")

_STANDARD_RUNNER = "calotype.runner.DiffusionModelRunner"
_SHARED_FIELDS = {field.name for field in dataclasses.fields(RequestOutput)} - {"request_id", "metrics"}


class DiffusionExecutionMode(str, enum.Enum):  # noqa: UP042
    """What a batch is formed for: a whole pipeline call, or one denoising step."""

    REQUEST_BATCH = "request_batch"
    STEP_BATCH = "step_batch"


class DiffusionEngine:
    """Starts its workers and loads the model. Every method is safe from any thread."""

    default_diffusion_model_runner_cls: str | None = None
    dp_concurrent: bool = False

    def __init__(self, od_config: DiffusionConfig, scheduler: BaseScheduler | None = None) -> None:
        self.od_config = od_config
        self.dp_concurrent = od_config.data_parallel_size > 1
        startup_logger.info("finding the checkpoint")
        self._merged_loras = find_merged_loras(od_config)  # first, because they are the quicker to find wrong
        checkpoint = Checkpoint.find(
            od_config.model, od_config.revision, components=od_config.components, variant=od_config.variant
        )
        self.planner = choose_planner(checkpoint, od_config)(checkpoint, od_config)
        self.execution_mode = self._resolve_execution_mode(od_config)
        startup.check_layout(od_config, self.planner)
        self.budget = Budget(od_config.max_held_mb)
        self.intake = Intake(self.planner, self.budget)
        self._unread: dict[str, RequestTracker] = {}
        startup_logger.info("starting workers")
        self._core = self._start_core(scheduler)
        atexit.register(self.close)
        with self._core.starting_up(on_failure=self.close):
            startup.allocate_pools(self._core, od_config, self.planner)

    @staticmethod
    def resolve_engine_class(config: DiffusionConfig) -> type[DiffusionEngine]:
        """The class that `config.engine_backend` selects: "default", a subclass, or a subclass's import path."""
        backend = config.engine_backend
        if isinstance(backend, type):
            if not issubclass(backend, DiffusionEngine):
                raise TypeError(f"engine_backend {backend.__name__} is not a subclass of DiffusionEngine")
            return backend
        if not isinstance(backend, str | None):
            raise ValueError(f"engine_backend must be 'default', a class or an import path, not {backend!r}")
        if not backend or backend == "default":
            return DiffusionEngine
        return import_class(backend, DiffusionEngine)

    @staticmethod
    def make_engine(config: DiffusionConfig, scheduler: BaseScheduler | None = None) -> DiffusionEngine:
        """A warmed-up engine of the configured class."""
        engine = DiffusionEngine.resolve_engine_class(config)(config, scheduler=scheduler)
        engine.run_startup_warmup()
        return engine

    def _resolve_execution_mode(self, od_config: DiffusionConfig) -> DiffusionExecutionMode:
        can_step = self.planner.supports_step_execution
        if od_config.step_execution and not can_step:
            raise InvalidRequestError(
                f"{self.planner.checkpoint.pipeline} keeps its own loop; leave step_execution unset"
            )
        if od_config.request_batching and can_step:
            raise InvalidRequestError("request_batching is for the diffusers adapter; a native family always batches")
        if od_config.max_paused_calls != DiffusionConfig.max_paused_calls and can_step:
            raise InvalidRequestError(
                "max_paused_calls is for the diffusers adapter; a native family runs step by step"
            )
        if not can_step or od_config.step_execution is False:
            return DiffusionExecutionMode.REQUEST_BATCH
        if od_config.request_batch_max_wait_ms:
            raise InvalidRequestError("request_batch_max_wait_ms needs step_execution=False; in step mode none waits")
        return DiffusionExecutionMode.STEP_BATCH

    def _start_core(self, scheduler: BaseScheduler | None) -> EngineCore:
        """The core, its schedulers and the workers get a config with a settled mode, and only local paths."""
        steps = self.execution_mode is DiffusionExecutionMode.STEP_BATCH
        config = dataclasses.replace(
            self.od_config,
            step_execution=steps,
            engine_backend="default",
            components=self.planner.checkpoint.local_components(),
            merged_lora=[lora.as_entry() for lora in self._merged_loras] or None,
        )
        if not steps and not self.planner.batches_requests:
            config = dataclasses.replace(config, max_num_seqs=1)
        if scheduler is None:
            scheduler = StepScheduler(config) if steps else RequestScheduler(config)
        elif isinstance(scheduler, RequestScheduler) == steps:
            raise InvalidRequestError(f"a {type(scheduler).__name__} cannot run in {self.execution_mode.value} mode")
        others = [type(scheduler)(config) for _ in range(config.data_parallel_size - 1)]
        runner = config.diffusion_model_runner_cls or self.default_diffusion_model_runner_cls or _STANDARD_RUNNER
        return EngineCore(config, [scheduler, *others], self.budget, str(self.planner.checkpoint.path), runner)

    def run_startup_warmup(self) -> None:
        """Send a small request through every replica. If it fails and so does the default size, the engine closes."""
        with self._core.starting_up(on_failure=self.close):
            startup.warm_up(self._core, self.od_config, self.planner)

    # Requests.

    def add_request(self, request: DiffusionRequest) -> str:
        """Check and queue a request, and open its stream. The caller's input handles may be dropped afterwards."""
        self._unread[request.request_id] = self._submit(request)
        return request.request_id

    def check_room(self) -> None:
        """Raise if a request would be refused now, whatever it asks for."""
        self._core.check_room()

    def _submit(self, request: DiffusionRequest) -> RequestTracker:
        request_id = request.request_id
        if not isinstance(request_id, str) or not request_id or request_id.startswith(RESERVED_ID_PREFIX):
            raise InvalidRequestError(f"{request_id!r} cannot be a request id")
        self._core.check_room(request_id)  # before the work of planning
        request = self.intake.hold_inputs(request)
        request = self.intake.fetch_loras(request)
        started = time.perf_counter()
        planned = self.intake.plan(request)
        tracker = RequestTracker(planned, time.perf_counter() - started)
        tracker.reservation = self.intake.reserve_trajectory(planned)
        self._core.add_request(tracker)
        shown = f": {request.prompt!r}" if self.od_config.log_prompts else ""
        logger.info("request %s accepted, %d steps%s", request_id, planned.total_steps, shown)
        return tracker

    def abort(self, request_id: str | Iterable[str]) -> None:
        """Returns at once. Each stream then ends with an aborted output."""
        self._core.abort_ids([request_id] if isinstance(request_id, str) else request_id)

    async def get_output_stream(self, request_id: str) -> AsyncGenerator[DiffusionOutput, None]:
        """A request's outputs, for one reader. Errors arrive as outputs. Leaving early aborts the request."""
        if (tracker := self._unread.pop(request_id, None)) is None:
            raise RuntimeError(f"there is no unread stream for request {request_id!r}")
        async with contextlib.aclosing(self._read(tracker)) as outputs:
            async for output in outputs:
                yield output

    async def _read(self, tracker: RequestTracker) -> AsyncGenerator[DiffusionOutput, None]:
        try:
            while output := await tracker.stream.get_async():
                yield output
        finally:
            self._core.abort(tracker)

    def async_add_req_and_stream_response(self, request: DiffusionRequest) -> AsyncGenerator[DiffusionOutput, None]:
        """Submit now, and return the stream."""
        tracker = self._submit(request)
        stream = self._read(tracker)
        # A generator that is dropped before it has started never runs its `finally`.
        weakref.finalize(stream, self._core.abort, tracker).atexit = False
        return stream

    def add_req_and_wait_for_response(self, request: DiffusionRequest) -> DiffusionOutput:
        """Block until the last output. For a chunked request, that holds only the last chunk."""
        tracker = self._submit(request)
        try:
            return tracker.wait()
        finally:
            self._core.abort(tracker)

    async def step_streaming(self, request: DiffusionRequest) -> AsyncGenerator[list[RequestOutput], None]:
        """Submit without blocking the event loop, and yield `postprocess_output` of each output."""
        local = await self.intake.async_fetch_loras(self.intake.hold_inputs(request))
        outputs = await asyncio.to_thread(call_for_loop, lambda: self.async_add_req_and_stream_response(local))
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                yield self.postprocess_output(request, output)

    async def step(self, request: DiffusionRequest) -> list[RequestOutput]:
        """Deprecated: the last item of `step_streaming`."""
        _deprecate("step", "step_streaming")
        return [outputs async for outputs in self.step_streaming(request)][-1]

    async def async_add_req_and_wait_for_response(self, request: DiffusionRequest) -> DiffusionOutput:
        """Deprecated: the last item of `async_add_req_and_stream_response`."""
        _deprecate("async_add_req_and_wait_for_response", "async_add_req_and_stream_response")
        return [output async for output in self.async_add_req_and_stream_response(request)][-1]

    def postprocess_output(self, request: DiffusionRequest, output: DiffusionOutput) -> list[RequestOutput]:
        """Raise an output's error or abort, or wrap its handles. `calotype.ipc.read` opens them."""
        started = time.perf_counter()
        if output.aborted:
            raise DiffusionRequestAbortedError(f"request {request.request_id} was aborted")
        if output.error is not None:
            raise rebuild_error(output.error_type, output.error)
        shared = {name: getattr(output, name) for name in _SHARED_FIELDS}
        metrics = {}
        if output.finished:
            metrics = output.stage_durations | {"postprocess": time.perf_counter() - started}
        return [RequestOutput(request.request_id, metrics=metrics, **shared)]

    # Calls to the workers.

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        unique_reply_rank: int | None = None,
    ) -> Any:
        """Run a runner's `@collective` method on every rank. Returns their values, or that of `unique_reply_rank`.

        Tensors among the arguments go by handle, and those in the values come as handles.
        """
        with self._public_rpc(method, timeout, args, kwargs, unique_reply_rank) as future:
            values = future.result(timeout)
        return values if unique_reply_rank is None else values[unique_reply_rank]

    async def async_collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        unique_reply_rank: int | None = None,
    ) -> Any:
        """`collective_rpc` for an event loop."""
        with self._public_rpc(method, timeout, args, kwargs, unique_reply_rank) as future:
            async with asyncio.timeout(timeout):
                values = await asyncio.wrap_future(future)
        return values if unique_reply_rank is None else values[unique_reply_rank]

    @contextlib.contextmanager
    def _public_rpc(
        self, method: str, timeout: float | None, args: Iterable[Any], kwargs: dict[str, Any] | None, rank: int | None
    ) -> Iterator[RpcFuture]:
        """Check and queue a caller's call. If the block is left before the call has started, it never runs."""
        if not isinstance(method, str) or method.startswith("_"):
            raise ValueError(f"method must name a public method of the runner, not {method!r}")
        if rank is not None and (type(rank) is not int or not 0 <= rank < self.od_config.world_size):
            raise ValueError(f"unique_reply_rank must be from 0 to {self.od_config.world_size - 1}, not {rank!r}")
        message = messages.rpc_of(method, args, kwargs)
        future = self._core.collective_rpc(message)
        try:
            yield future
        except TimeoutError:
            raise TimeoutError(f"{method} did not return within {timeout} s") from None
        finally:
            future.cancel()

    def profile(self, is_start: bool = True, profile_prefix: str | None = None) -> None:
        """Start or stop recording. Each rank writes `<profile_dir>/<prefix>_rank<N>.json`, which Perfetto opens."""
        if is_start:
            prefix = profile_prefix or f"diffusion_{int(time.time())}"
            if not re.fullmatch(r"[\w.-]+", prefix):
                raise ValueError(f"profile_prefix must be a plain file name, not {prefix!r}; see profile_dir")
            self._core.start_profile(prefix).result()
            return
        try:
            paths = self._core.stop_profile().result()
            logger.info("wrote %s", ", ".join(filter(None, paths)))
        except RuntimeError as error:
            logger.warning("could not stop the profile: %s", str(error).splitlines()[0])

    def _check_lora(self, path: str) -> None:
        """Raise what a request with this local LoRA would raise."""
        self.planner.all_parameters()["lora"].check("lora", path)  # the model may take none
        refusals = self._core.collective_rpc(Rpc(0, "_why_not_lora", [os.path.abspath(path)])).result()
        if refusal := next(filter(None, refusals), None):
            raise InvalidRequestError(refusal)

    def _update_weights(self, pending: PendingUpdate) -> None:
        """Find any files, and queue the update."""
        if self._merged_loras:
            raise InvalidRequestError("update_weights would undo merged_lora; pass that as each request's lora instead")
        pending.update = with_files(pending.update, self.planner.checkpoint.variant)
        self._core.update_weights(pending)

    def latents(self, request_id: str) -> TensorHandle | None:
        """A copy of a running request's current latents, if it has any."""
        values = self._core.latents(request_id).result()
        return next(filter(None, values), None)

    def stats(self) -> dict[str, Any]:
        return self._core.stats()

    def sleep(self) -> None:
        """Free the devices' memory. Refused while requests are running; new ones are refused until `wake_up`."""
        self._core.sleep().result()

    def wake_up(self) -> None:
        self._core.wake_up().result()
        self.stats()  # returns once the core has acted on the answer

    @property
    def num_unfinished(self) -> int:
        return self._core.num_unfinished

    @property
    def num_active(self) -> int:
        """The unfinished requests, but for those that wait for their client to collect its results."""
        return self._core.num_active

    @property
    def ended(self) -> Future[Exception]:
        """Gives the cause once the engine has closed or failed, and its workers are gone."""
        return self._core.ended

    def close(self) -> None:
        """End open streams with an error and stop the workers. May be repeated."""
        self.intake.close()
        self._core.close()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@functools.cache
def _deprecate(name: str, replacement: str) -> None:
    warnings.warn(f"{name}() is deprecated; use {replacement}()", DeprecationWarning, stacklevel=3)
