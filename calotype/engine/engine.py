"""`DiffusionEngine`: what other threads may do with a busy loop. The engine process hosts one; so can any program."""

from __future__ import annotations

import asyncio
import atexit
import dataclasses
import enum
import functools
import logging
import re
import time
import warnings
import weakref
from collections.abc import AsyncGenerator, Iterable
from concurrent.futures import Future
from contextlib import aclosing
from typing import Any, Self

from calotype.config import DiffusionConfig
from calotype.engine import control, startup
from calotype.engine.loop import BusyLoop, startup_logger
from calotype.engine.ticket import Ticket
from calotype.errors import (
    DiffusionRequestAbortedError,
    EngineDeadError,
    InvalidRequestError,
    QueueFullError,
    rebuild_error,
)
from calotype.handle import TensorHandle
from calotype.ipc import memfd, messages, tensors
from calotype.ipc.messages import Rpc
from calotype.models.checkpoint import Checkpoint
from calotype.models.registry import planner_class
from calotype.outputs import DiffusionOutput, RequestOutput
from calotype.plugins import import_class
from calotype.request import DiffusionRequest
from calotype.scheduler import BaseScheduler, Capacity, RequestScheduler, StepScheduler

logger = logging.getLogger("calotype.engine")

_STANDARD_RUNNER = "calotype.runner.DiffusionModelRunner"


class DiffusionExecutionMode(str, enum.Enum):  # noqa: UP042
    """What one scheduler cycle computes: whole requests, or one denoising step of each."""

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
        checkpoint = Checkpoint.find(od_config.model, od_config.revision)
        self.planner = planner_class(checkpoint.pipeline, od_config.family)(checkpoint, od_config)
        self.execution_mode = self._resolve_execution_mode(od_config)
        startup.check_layout(od_config, self.planner)
        self._unread: dict[str, Ticket] = {}
        startup_logger.info("starting workers")
        runner_class = od_config.diffusion_model_runner_cls or self.default_diffusion_model_runner_cls
        self._loop = BusyLoop(self._make_schedulers(scheduler), str(checkpoint.path), runner_class or _STANDARD_RUNNER)
        atexit.register(self.close)
        try:
            self._allocate_pages()
        except BaseException:
            self.close()
            raise
        self._loop.recovers = True

    @staticmethod
    def resolve_engine_class(config: DiffusionConfig) -> type[DiffusionEngine]:
        """The class that `config.engine_backend` selects: "default", a subclass, or a subclass's import path."""
        backend = config.engine_backend
        if isinstance(backend, type):
            if not issubclass(backend, DiffusionEngine):
                raise TypeError(f"engine_backend {backend.__name__} is not a subclass of DiffusionEngine")
            return backend
        if backend is not None and not isinstance(backend, str):
            raise ValueError(f"engine_backend must be 'default', a class or an import path, not {backend!r}")
        return DiffusionEngine if backend in (None, "", "default") else import_class(backend, DiffusionEngine)

    @staticmethod
    def make_engine(config: DiffusionConfig, scheduler: BaseScheduler | None = None) -> DiffusionEngine:
        """A warmed-up engine of the configured class."""
        engine = DiffusionEngine.resolve_engine_class(config)(config, scheduler=scheduler)
        engine.run_startup_warmup()
        return engine

    def _resolve_execution_mode(self, od_config: DiffusionConfig) -> DiffusionExecutionMode:
        can_step = self.planner.supports_step_execution
        if od_config.step_execution and not can_step:
            raise InvalidRequestError(f"{self.planner.checkpoint.pipeline} runs whole; leave step_execution unset")
        if od_config.request_batching and can_step:
            raise InvalidRequestError("request_batching is for the diffusers adapter; a native family always batches")
        steps = can_step and od_config.step_execution is not False
        if od_config.request_batch_max_wait_ms and steps:
            raise InvalidRequestError("request_batch_max_wait_ms needs step_execution=False; in step mode none waits")
        return DiffusionExecutionMode.STEP_BATCH if steps else DiffusionExecutionMode.REQUEST_BATCH

    def _make_schedulers(self, given: BaseScheduler | None) -> list[BaseScheduler]:
        """One per replica. Their config, which the workers also get, has the mode settled."""
        steps = self.execution_mode is DiffusionExecutionMode.STEP_BATCH
        config = dataclasses.replace(self.od_config, step_execution=steps, engine_backend="default")
        if not steps and not self.planner.batches_requests:
            config = dataclasses.replace(config, max_num_seqs=1)
        first = given or (StepScheduler if steps else RequestScheduler)(config)
        if isinstance(first, RequestScheduler) == steps:
            raise InvalidRequestError(f"a {type(first).__name__} cannot run in {self.execution_mode.value} mode")
        first.od_config = config
        return [first, *(type(first)(config) for _ in range(config.data_parallel_size - 1))]

    def _allocate_pages(self) -> None:
        config, loaded = self.od_config, self._loop.loaded.result()
        self.planner.adopt_report(loaded.report)
        if num_pages := config.kv_cache_pages or loaded.default_pages:
            if config.gpu_memory_utilization != DiffusionConfig.gpu_memory_utilization:
                logger.warning("gpu_memory_utilization has no effect: the pool is fixed at %d page(s)", num_pages)
            self._allocate(num_pages)
            return
        heavy = self._plan(startup.heavy_request(self.planner, "size"), limited=False)
        self._allocate(1)
        max_pages = max(self._affordable_pages(), startup.pages_needed(heavy, config.page_size))
        self._allocate(self._usual_pages(heavy, max_pages), max_pages)

    def _usual_pages(self, heavy: DiffusionRequest, max_pages: int) -> int:
        """As many as the family has use for, unless `heavy`, a request of the default size, needs their memory."""
        config = self.od_config
        useful = startup.useful_pages(heavy, config)
        harmless = max(1, max_pages // 10)  # too few to be worth a measurement
        if useful <= harmless:
            return useful
        startup_logger.info("measuring memory")
        budget = self._allocate(1, max_pages).token_budget
        copies = max(1, min(config.max_num_seqs, budget // heavy.plan.step_tokens))
        if failure := self._run_own_requests(heavy, copies):
            logger.warning("a request of the default size fails here, though others may work: %s", failure.error)
            return harmless
        needed = startup.pages_needed(heavy, config.page_size)
        affordable = self._affordable_pages()
        if affordable < needed:
            logger.warning("the model fills more than gpu_memory_utilization, so the pool has only %d pages", needed)
        return min(useful, max(affordable, needed))

    def _allocate(self, num_pages: int, max_pages: int = 0) -> Capacity:
        capacity = startup.capacity(self.od_config, self.planner, self._loop.loaded.result(), num_pages, max_pages)
        self._loop.ask(functools.partial(self._loop.allocate, capacity)).result()
        return capacity

    def _affordable_pages(self) -> int:
        return min(self._call("_affordable_pages").result())

    def run_startup_warmup(self) -> None:
        """Send a small request through every replica. If it fails, the engine closes."""
        self._loop.recovers = False
        try:
            if (request := startup.warmup_request(self.od_config, self.planner, "warm-up")) is not None:
                startup_logger.info("warming up")
                if failure := self._run_own_requests(self._plan(request, limited=False), 1):
                    if failure.error_type != "InvalidRequestError":
                        raise EngineDeadError(f"the engine could not start: while warming up, {failure.error}")
                    # A tight pool, or a pipeline that wants other arguments, can still serve the user's requests.
                    logger.warning("starting without a warm-up, which was refused: %s", failure.error)
        except BaseException:
            self.close()
            raise
        self._loop.recovers = True

    def _run_own_requests(self, request: DiffusionRequest, copies: int) -> DiffusionOutput | None:
        """Run copies on every replica. Returns the output of one that failed, if any."""
        tickets = [
            Ticket(dataclasses.replace(request, request_id=f"{request.request_id}-{replica}-{copy}"), pinned=replica)
            for replica in range(self.od_config.data_parallel_size)
            for copy in range(copies)
        ]
        for ticket in tickets:
            self._enter(ticket)
        outputs = [ticket.wait() for ticket in tickets]
        self._loop.ask(functools.partial(control.forget_history, self._loop)).result()
        return next((output for output in outputs if output.error is not None), None)

    # Requests.

    def add_request(self, request: DiffusionRequest) -> str:
        """Check and queue a request, and open its stream. The caller's input handles may be dropped afterwards."""
        ticket = self._submit(request)
        self._unread[request.request_id] = ticket
        return request.request_id

    def _submit(self, request: DiffusionRequest) -> Ticket:
        started, request_id = time.perf_counter(), request.request_id
        if not isinstance(request_id, str) or not request_id or request_id.startswith(startup.RESERVED_ID_PREFIX):
            raise InvalidRequestError(f"{request_id!r} cannot be a request id")
        self._check_room(request_id)
        planned = self._plan(request)
        ticket = Ticket(planned, time.perf_counter() - started)
        self._enter(ticket)
        shown = f": {request.prompt!r}" if self.od_config.log_prompts else ""
        logger.info("request %s accepted, %d steps%s", request_id, ticket.total_steps, shown)
        return ticket

    def _plan(self, request: DiffusionRequest, *, limited: bool = True) -> DiffusionRequest:
        planner = self.planner if limited else self.planner.without_limits()
        try:
            inputs = {
                name: [_hold(handle) for handle in value] if isinstance(value, list) else _hold(value)
                for name, value in request.inputs.items()
            }
            planned = planner.plan(dataclasses.replace(request, inputs=inputs), tensors.read_array)
            messages.round_trip(planned)  # what a worker would refuse must fail here, where it costs nobody else
        except InvalidRequestError:
            raise
        except (OSError, ValueError, TypeError, OverflowError) as error:
            raise InvalidRequestError(f"the request cannot be read: {error}") from error
        return planned

    def _check_room(self, request_id: str) -> None:
        self._loop.check()
        if request_id in self._loop.tickets:
            raise InvalidRequestError(f"request id {request_id!r} is in use")
        limit = self.od_config.max_queue_size
        if len(self._loop.tickets) >= limit and not request_id.startswith(startup.RESERVED_ID_PREFIX):
            raise QueueFullError(f"the engine already holds max_queue_size={limit} requests; try again later")

    def _enter(self, ticket: Ticket) -> None:
        loop = self._loop
        with loop.lock:
            self._check_room(ticket.request.request_id)
            loop.tickets[ticket.request.request_id] = ticket
            loop.post(lambda: loop.desk.place(ticket))

    def abort(self, request_id: str | Iterable[str]) -> None:
        """Returns at once. Each stream then ends with an aborted output."""
        with self._loop.lock:  # so that the abort cannot overtake its request
            found = map(self._loop.tickets.get, [request_id] if isinstance(request_id, str) else request_id)
            self._abandon([ticket for ticket in found if ticket is not None])

    def _abandon(self, tickets: list[Ticket]) -> None:
        if not all(ticket.done for ticket in tickets):
            self._loop.post(lambda: self._loop.desk.abort(tickets))

    async def get_output_stream(self, request_id: str) -> AsyncGenerator[DiffusionOutput, None]:
        """A request's outputs, for one reader. Errors arrive as outputs. Leaving early aborts the request."""
        if (ticket := self._unread.pop(request_id, None)) is None:
            raise RuntimeError(f"there is no unread stream for request {request_id!r}")
        async with aclosing(self._read(ticket)) as outputs:
            async for output in outputs:
                yield output

    async def _read(self, ticket: Ticket) -> AsyncGenerator[DiffusionOutput, None]:
        try:
            while not (output := await ticket.stream.get_async()).finished:
                yield output
            yield output
        finally:
            self._abandon([ticket])

    def async_add_req_and_stream_response(self, request: DiffusionRequest) -> AsyncGenerator[DiffusionOutput, None]:
        """Submit now, and return the stream."""
        ticket = self._submit(request)
        stream = self._read(ticket)
        weakref.finalize(stream, self._abandon, [ticket]).atexit = False  # one never started runs no `finally`
        return stream

    def add_req_and_wait_for_response(self, request: DiffusionRequest) -> DiffusionOutput:
        """Block until the terminal output. A chunked request's has the last chunk alone."""
        ticket = self._submit(request)
        try:
            return ticket.wait()
        finally:
            self._abandon([ticket])

    async def step_streaming(self, request: DiffusionRequest) -> AsyncGenerator[list[RequestOutput], None]:
        """Submit without blocking the event loop, and yield `postprocess_output` of each output."""
        async with aclosing(await asyncio.to_thread(self.async_add_req_and_stream_response, request)) as outputs:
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
        metrics = output.stage_durations | {"postprocess": time.perf_counter() - started} if output.finished else {}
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
        """Run a runner's `@collective` method on every rank. Returns their values, or that of `unique_reply_rank`."""
        future = self._public_call(method, args, kwargs, unique_reply_rank)
        try:
            values = future.result(timeout)
        except TimeoutError:
            raise TimeoutError(f"{method} did not return within {timeout} s") from None
        finally:
            future.cancel()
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
        future = self._public_call(method, args, kwargs, unique_reply_rank)
        try:
            async with asyncio.timeout(timeout):
                values = await asyncio.wrap_future(future)
        except TimeoutError:
            raise TimeoutError(f"{method} did not return within {timeout} s") from None
        finally:
            future.cancel()
        return values if unique_reply_rank is None else values[unique_reply_rank]

    def _public_call(
        self, method: str, args: Iterable[Any], kwargs: dict[str, Any] | None, rank: int | None
    ) -> Future[list[Any]]:
        if not isinstance(method, str) or method.startswith("_"):
            raise ValueError(f"method must name a public method of the runner, not {method!r}")
        if rank is not None and (type(rank) is not int or not 0 <= rank < self.od_config.world_size):
            raise ValueError(f"unique_reply_rank must be from 0 to {self.od_config.world_size - 1}, not {rank!r}")
        return self._call(method, args, kwargs)

    def _call(self, method: str, args: Iterable[Any] = (), kwargs: dict[str, Any] | None = None) -> Future[list[Any]]:
        message = messages.round_trip(Rpc(0, method, list(args), kwargs or {}))
        return self._loop.ask(functools.partial(control.call, self._loop, message))

    def profile(self, is_start: bool = True, profile_prefix: str | None = None) -> None:
        """Start or stop recording. Each rank writes `<profile_dir>/<prefix>_rank<N>.json`, which Perfetto opens."""
        if is_start:
            prefix = profile_prefix or f"diffusion_{int(time.time())}"
            if not re.fullmatch(r"[\w.-]+", prefix):
                raise ValueError(f"profile_prefix must be a plain file name, not {prefix!r}; see profile_dir")
            self._call("_start_profile", [prefix]).result()
            return
        try:
            logger.info("wrote %s", ", ".join(filter(None, self._call("_stop_profile").result())))
        except RuntimeError as error:
            logger.warning("could not stop the profile: %s", str(error).splitlines()[0])

    def latents(self, request_id: str) -> TensorHandle | None:
        """A copy of a running request's current latents, if it has any."""
        values = self._loop.ask(functools.partial(control.latents, self._loop, request_id)).result()
        return next(filter(None, values), None)

    def stats(self) -> dict[str, Any]:
        return self._loop.ask(functools.partial(control.stats, self._loop)).result()

    def sleep(self) -> None:
        """Free the devices' memory. Refused while requests are running; new ones are refused until `wake_up`."""
        self._loop.ask(functools.partial(control.sleep, self._loop)).result()

    def wake_up(self) -> None:
        self._loop.ask(functools.partial(control.wake_up, self._loop)).result()
        self.stats()  # returns once the loop has acted on the answer

    @property
    def num_unfinished(self) -> int:
        return len(self._loop.tickets)

    @property
    def ended(self) -> Future[Exception]:
        """Gives the cause once the engine has closed or failed, and its workers are gone."""
        return self._loop.ended

    def close(self) -> None:
        """End open streams with an error and stop the workers. May be repeated."""
        self._loop.stop(EngineDeadError("the engine is closed"))
        self._loop.join()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_SHARED_FIELDS = [
    field.name for field in dataclasses.fields(RequestOutput) if field.name not in ("request_id", "metrics")
]


def _hold(handle: TensorHandle) -> TensorHandle:
    """Host memory is held by the engine itself, so that a request can run again. GPU memory stays the caller's."""
    return handle if handle.cuda is not None else memfd.adopt(handle)


@functools.cache
def _deprecate(name: str, replacement: str) -> None:
    warnings.warn(f"{name}() is deprecated; use {replacement}()", DeprecationWarning, stacklevel=3)
