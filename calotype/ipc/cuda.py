"""GPU memory behind CUDA IPC handles.

Torch counts one importer per export. Here a handle may be opened by every rank, again after a restart, or never,
so the exporter settles torch's counter at once and keeps the memory alive itself until it drops the handle.
"""

import functools
import secrets
import subprocess
import sys
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec
import torch

from calotype.handle import CudaAddress, TensorHandle
from calotype.ipc import process
from calotype.ipc.tensors import dtype_name

# An importer decrements the counter of this name when it lets go. Torch ignores one that does not exist.
_NO_COUNTER = b"/calotype-no-counter"
_exported: dict[str, torch.Tensor] = {}
_counter_files: set[Path] = set()


def export(tensor: torch.Tensor) -> TensorHandle:
    """Share a non-empty contiguous tensor. Importers wait for the work queued on it so far, and no later work."""
    device, memory, size, offset, counter, counter_offset, event, event_sync = tensor.untyped_storage()._share_cuda_()
    torch.UntypedStorage._release_ipc_counter_cuda(counter, counter_offset)
    _counter_files.add(Path("/dev/shm", counter.decode().lstrip("/")))
    skipped = int(tensor.storage_offset()) * tensor.element_size()
    address = CudaAddress(_uuid(device), memory, size - skipped, offset + skipped, event or b"", bool(event_sync))
    handle = TensorHandle(secrets.token_hex(8), "torch", dtype_name(tensor), tuple(tensor.shape), cuda=address)
    _exported[handle.key] = tensor
    weakref.finalize(handle, _exported.pop, handle.key).atexit = False
    return handle


def attach(handle: TensorHandle, device: torch.device | None = None) -> torch.Tensor:
    """The exporter's memory itself, valid only while the exporter holds the handle.

    With `device`, that GPU maps it as a peer. Otherwise this process opens a context on the exporter's GPU,
    which takes some hundred MiB there.
    """
    if handle.key in _exported:  # CUDA refuses to open a handle in the process that made it
        return _exported[handle.key]
    address = handle.cuda
    assert address is not None
    devices = {_uuid(index): index for index in range(torch.cuda.device_count())}
    if address.gpu_uuid not in devices:
        raise RuntimeError(f"the tensor is on GPU {address.gpu_uuid}, which this process cannot see")
    if handle.nbytes > address.size:
        raise ValueError("the tensor handle is larger than its allocation")
    owner = devices[address.gpu_uuid]
    reader = owner if device is None else device.index
    if reader != owner and not torch.cuda.can_device_access_peer(reader, owner):
        raise RuntimeError(f"cuda:{reader} has no peer access to cuda:{owner}")
    torch.cuda.init()
    storage = torch.UntypedStorage._new_shared_cuda(
        reader,
        address.memory,
        address.size,
        address.offset,
        _NO_COUNTER,
        0,
        address.event,
        address.event_sync,
    )
    empty = torch.empty(0, dtype=getattr(torch, handle.dtype), device=storage.device)
    return empty.set_(storage, 0, handle.shape, torch.empty(handle.shape, device="meta").stride())


def works(device: torch.device) -> bool:
    """Whether another process can really read this one's tensors. Some allocators and containers forbid it."""
    return start_probe(device).result()


@functools.cache
def start_probe(device: torch.device) -> Future[bool]:
    """The probe takes seconds and a second CUDA context, so it runs once, and only for those who need IPC."""
    return ThreadPoolExecutor(1, "cuda-ipc-probe").submit(_probe, device)


def remove_counter_files() -> None:
    """For a process that is about to skip torch's teardown, which would have removed them."""
    for path in list(_counter_files):
        path.unlink(missing_ok=True)


def _probe(device: torch.device) -> bool:
    try:
        handle = export(torch.arange(8, device=device))
    except RuntimeError:
        return False
    reader = process.spawn(__name__, msgspec.json.encode(handle).decode())
    try:
        return reader.wait(60) == 0
    except subprocess.TimeoutExpired:
        process.stop([reader], patience=0)
        return False


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


if __name__ == "__main__":
    try:
        sys.exit(attach(msgspec.json.decode(sys.argv[1], type=TensorHandle)).tolist() != list(range(8)))
    except RuntimeError:
        sys.exit(1)
