"""CUDA graphs: calls that are recorded once for each shape of their inputs, and then cost the host a single launch."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import torch
from cachetools import LRUCache
from torch import Tensor

from calotype.errors import describe
from calotype.logs import get_logger
from calotype.memory.held import HeldCache
from calotype.memory.shortage import is_out_of_memory

logger = get_logger(__name__)

T = TypeVar("T")

MOST_GRAPHS = 32
_CALLS_TO_DISPLACE = 8  # a graph costs about two calls, so shapes that keep changing lose a quarter at most
_CALLS_AFTER_SHORTAGE = 100
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 3e-2}


class GraphCache:
    """All graphs share one pool of memory, so they must run on one stream, and a result is copied out at once.

    Whoever plans the memory sets `replays_encoders`, and `make_room`, which says whether one more may be recorded.
    """

    def __init__(self, device: torch.device) -> None:
        self.make_room: Callable[[], bool] = lambda: False
        self.replays_encoders: Callable[[], bool] = lambda: False
        self._device = device
        self._graphs: HeldCache[_Graph] = HeldCache(MOST_GRAPHS)
        self._calls: LRUCache[Hashable, int] = LRUCache(16 * MOST_GRAPHS)  # of the shapes that have no graph
        self._failed: set[str] = set()
        self._stream: torch.cuda.Stream | None = None
        self._pool: Any = None
        self._pool_bytes = 0

    def __len__(self) -> int:
        return len(self._graphs)

    def held_bytes(self) -> int:
        return self._pool_bytes + self._graphs.nbytes

    def clear(self) -> None:
        """Call before anything moves that a graph reads, such as weights or the K/V pool."""
        self._graphs.clear()
        self._pool = None  # torch cannot use a pool again once its last graph has gone
        self._pool_bytes = 0

    def run(self, name: str, key: Hashable, function: Callable[[T], Tensor], inputs: T) -> Tensor:
        """`function(inputs)`, whose kernels must follow from `name`, `key` and all of `inputs` but its tensors' values.

        `inputs` may nest tensors in tuples, lists, dicts and dataclasses. After a failure, `name` gets no more graphs.
        """
        if name in self._failed:
            return function(inputs)
        tensors: list[Tensor] = []
        key = (name, key, _shape_of(inputs, tensors))
        graph = self._graphs.get(key)
        if graph is None:
            return self._record(name, key, function, inputs) if self._is_worth_recording(key) else function(inputs)
        if graph.is_checked:
            return graph.replay(tensors)

        # These are other values than it was recorded with, so whatever it has kept of those shows.
        expected = function(inputs)
        try:
            graph.check(tensors, expected)
        except Exception as error:
            self._give_up(name, key, error)
        return expected

    def _is_worth_recording(self, key: Hashable) -> bool:
        self._calls[key] = self._calls.get(key, 0) + 1
        needed = _CALLS_TO_DISPLACE if self._graphs.is_full else 1
        return self._calls[key] >= needed and self.make_room()

    def _record(self, name: str, key: Hashable, function: Callable[[T], Tensor], inputs: T) -> Tensor:
        buffers: list[Tensor] = []
        inputs = _copy_of(inputs, buffers)
        result = function(inputs)  # it also compiles kernels and makes cuDNN's plans, which a recording cannot
        self._stream = self._stream or torch.cuda.Stream(self._device)
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        try:
            self._graphs[key] = _Graph(lambda: function(inputs), buffers, self._pool, self._stream)
        except Exception as error:
            self._give_up(name, key, error)
            return result
        del self._calls[key]
        segments = torch.cuda.memory_snapshot()
        self._pool_bytes = sum(own["total_size"] for own in segments if own["segment_pool_id"] == self._pool)
        return result

    def _give_up(self, name: str, key: Hashable, error: Exception) -> None:
        self.clear()  # nobody knows what has become of the pool
        if is_out_of_memory(error):
            self._calls[key] = -_CALLS_AFTER_SHORTAGE
            logger.warning("for now the %s runs without a CUDA graph, which ran out of memory", name)
        else:
            self._failed.add(name)
            logger.warning("the %s runs without CUDA graphs from now on: %s", name, describe(error))


class _Graph:
    """The kernels of `call`, which reads `buffers`."""

    def __init__(self, call: Callable[[], Tensor], buffers: list[Tensor], pool: Any, stream: torch.cuda.Stream) -> None:
        self.is_checked = False
        self.nbytes = sum(buffer.nbytes for buffer in buffers)
        self._buffers = buffers
        self._graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would wait for the device and empty the allocator's cache. A decode may run meanwhile.
        with torch.cuda.stream(stream):
            self._graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self._output = call()
            except Exception:
                with contextlib.suppress(RuntimeError):  # which would hide the cause
                    self._end_capture(pool, stream)
                raise
            self._end_capture(pool, stream)

    def _end_capture(self, pool: Any, stream: torch.cuda.Stream) -> None:
        try:
            self._graph.capture_end()
        except RuntimeError:
            with contextlib.suppress(RuntimeError):  # torch 2.11 leaves its allocator believing that it still records
                torch._C._cuda_endAllocateToPool(stream.device.index, pool)
            raise

    def replay(self, tensors: list[Tensor]) -> Tensor:
        for buffer, tensor in zip(self._buffers, tensors, strict=True):
            buffer.copy_(tensor)
        self._graph.replay()
        return self._output.clone()

    def check(self, tensors: list[Tensor], expected: Tensor) -> None:
        """Here the host waits for the device. A result that is not finite proves nothing, either way."""
        tolerance = _TOLERANCE[expected.dtype]
        expected = expected.float()
        errors = (self.replay(tensors) - expected).norm(dim=-1)
        is_close = (errors <= tolerance * expected.norm(dim=-1)).all()
        is_finite, self.is_checked = torch.stack([expected.isfinite().all(), is_close]).tolist()
        if is_finite and not self.is_checked:
            raise RuntimeError("a replay differs from the eager result")


def _shape_of(value: Any, tensors: list[Tensor]) -> Hashable:
    """All of `value` but the values of its tensors, which are added to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.dtype
    if isinstance(value, tuple | list):
        return tuple([_shape_of(item, tensors) for item in value])
    if isinstance(value, dict):
        return tuple(value), _shape_of(list(value.values()), tensors)
    if dataclasses.is_dataclass(value):
        return _shape_of(vars(value), tensors)
    return (value.start, value.stop, value.step) if isinstance(value, slice) else value


def _copy_of(value: Any, copies: list[Tensor]) -> Any:
    """`value` with tensors of its own, which are added to `copies` in the order of `_shape_of`."""
    if isinstance(value, Tensor):
        copies.append(value.clone(memory_format=torch.contiguous_format))
        return copies[-1]
    if isinstance(value, tuple | list):
        items = [_copy_of(item, copies) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        return {name: _copy_of(item, copies) for name, item in value.items()}
    if dataclasses.is_dataclass(value):
        return dataclasses.replace(cast(Any, value), **_copy_of(vars(value), copies))
    return value
