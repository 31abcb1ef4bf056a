"""CUDA graphs on the simulated card. A recording keeps addresses and plain values, as a real one does.

So a replay is stale in whatever was not in a tensor, fails if memory that it uses has been freed, and spoils the
results of the other graphs in its pool.
"""

import itertools
import weakref
from typing import NamedTuple

import torch

from tests.simgpu.card import Kernel, card
from tests.simgpu.dispatch import SimTensor, map_tensors

_pool_numbers = itertools.count(1)
_pools = weakref.WeakValueDictionary()
_used_handles = set()
_open_handles = set()


def new_pool_handle():
    return 0, next(_pool_numbers)


def memory_snapshot():
    return [{"segment_pool_id": handle, "total_size": pool.nbytes} for handle, pool in list(_pools.items())]


def pool_bytes():
    """Torch counts them as reserved, and not as allocated."""
    return sum(segment["total_size"] for segment in memory_snapshot())


def end_allocating_to_pool(device, handle):
    _open_handles.remove(handle)


def empty_cache():
    assert not _open_handles or card.recording_threads, "a failed recording was left open, as torch 2.11 leaves it"
    card.empty_cache()


class _Pool:
    """It keeps the most memory that any of its graphs needs, for as long as one of them lives."""

    def __init__(self):
        self.graphs = weakref.WeakSet()
        self._segments = []

    @property
    def nbytes(self):
        return sum(segment.nbytes for segment in self._segments)

    def grow_to(self, size):
        if size > self.nbytes:
            self._segments.append(torch.empty(size - self.nbytes, dtype=torch.uint8, device="meta"))
            card.hold(self._segments[-1].untyped_storage())


class _Memory:
    """With `is_own`, the recording allocated it, and it belongs to the pool."""

    def __init__(self, storage, is_own):
        self.storage = weakref.ref(storage)
        self.nbytes = storage.nbytes()
        self.is_own = is_own


class _Address:
    def __init__(self, memory, tensor):
        self.memory = memory
        self.dtype = tensor.dtype
        self.layout = (tensor.storage_offset(), tensor.shape, tensor.stride())


class _Node(NamedTuple):
    """`compute(*arguments)` runs `kernel` on the host."""

    kernel: Kernel
    compute: object
    arguments: tuple


class CUDAGraph:
    def __init__(self):
        self._nodes = []
        self._memories = []
        self._by_key = {}
        self.fault = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if card.streams.current is card.streams.default:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream (simulated)")
        if pool in _used_handles and pool not in _pools:
            raise RuntimeError("use_count > 0 INTERNAL ASSERT FAILED: this pool has lost its last graph (simulated)")
        self._handle = pool or new_pool_handle()
        self._pool = _pools.setdefault(self._handle, _Pool())
        self._pool.graphs.add(self)
        _used_handles.add(self._handle)
        _open_handles.add(self._handle)
        self._allocated_at_start = self.most_allocated = card.allocated
        card.recording = self
        card.recordings += 1

    def capture_end(self):
        card.recording = None
        if self.fault:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture (simulated)")
        _open_handles.remove(self._handle)
        self._spoil_results()  # nothing has run
        self._pool.grow_to(self.most_allocated - self._allocated_at_start)

    def allocate(self, storage):
        self._memory_of(storage, is_own=True)
        self.most_allocated = max(self.most_allocated, card.allocated)

    def refuse(self, what):
        self.fault = what
        raise RuntimeError(f"CUDA error: {what} is not permitted when stream is capturing (simulated)")

    def add(self, kernel, compute, *arguments):
        def address_of(tensor):
            if isinstance(tensor, SimTensor):
                return _Address(self._memory_of(tensor.held.untyped_storage(), is_own=False), tensor)
            if tensor.ndim:
                self.refuse("reading the host's memory")
            return tensor.clone()

        self._nodes.append(_Node(kernel, compute, map_tensors(arguments, address_of)))

    def replay(self):
        storages = {memory: memory.storage() for memory in self._memories}
        if any(storage is None and not memory.is_own for memory, storage in storages.items()):
            card.streams.fail("a graph uses memory that has been freed")
        live = {memory: storage._cdata for memory, storage in storages.items() if storage is not None}
        card.streams.access("a graph", live.values(), [key for memory, key in live.items() if memory.is_own])
        card.replay([node.kernel for node in self._nodes])
        if not card.has_values:
            return

        def tensor_at(address):
            if storages[address.memory] is None:
                storages[address.memory] = torch.UntypedStorage(address.memory.nbytes)
            return torch.empty(0, dtype=address.dtype).set_(storages[address.memory], *address.layout)

        for other in self._pool.graphs:
            other._spoil_results()
        with torch._C._DisableTorchDispatch():
            for node in self._nodes:
                node.compute(*map_tensors(node.arguments, tensor_at, _Address))

    def _memory_of(self, storage, is_own):
        memory = self._by_key.get(storage._cdata)
        if memory is None or memory.storage() is not storage:
            memory = self._by_key[storage._cdata] = _Memory(storage, is_own)
            self._memories.append(memory)
        return memory

    def _spoil_results(self):
        for memory in self._memories:
            if card.has_values and memory.is_own and (storage := memory.storage()) is not None:
                storage.fill_(255)  # NaN in every kind of float
