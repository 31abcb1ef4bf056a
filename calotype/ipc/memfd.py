"""Host memory behind anonymous files. Nothing has a name, so nothing outlives its processes."""

import ctypes
import fcntl
import mmap
import os
import secrets
import weakref
from collections.abc import Iterable

import numpy as np

from calotype.errors import is_shortage
from calotype.handle import HandleKind, MemfdAddress, TensorHandle

_NAME = "calotype"

# Conda builds Python for an old C library, and so without `os.memfd_create` and these constants of Linux.
_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_SEAL_SHRINK = 2
_F_SEAL_GROW = 4
_F_SEAL_WRITE = 8


class StaleHandleError(OSError):
    """The memory behind a handle has been released, or never was what the handle says."""


def anonymous_file(name: str) -> int:
    """The descriptor of a new file in memory. Its `name` shows only in /proc."""
    descriptor = _LIBC.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return descriptor


def create(
    kind: HandleKind, dtype: str, shape: tuple[int, ...], pieces: Iterable[bytes | memoryview] | None = None
) -> TensorHandle:
    """Own new memory: sealed around the bytes of `pieces`, or writable, zero and untouched."""
    descriptor = anonymous_file(_NAME)
    handle = _own(descriptor, secrets.token_hex(8), kind, dtype, shape)
    os.ftruncate(descriptor, handle.nbytes)
    seals = _F_SEAL_SHRINK | _F_SEAL_GROW
    if pieces is not None:
        seals |= _F_SEAL_WRITE
        with open(descriptor, "wb", closefd=False) as file:
            file.writelines(pieces)
    fcntl.fcntl(descriptor, _F_ADD_SEALS, seals)
    return handle


def adopt(handle: TensorHandle) -> TensorHandle:
    """Become an owner of another process's memory, without copying it."""
    return _own(_open(handle), handle.key, handle.kind, handle.dtype, handle.shape)


def read_into(handle: TensorHandle, target: np.ndarray) -> None:
    """Copy the content into the flat bytes `target`."""
    with open(_open(handle), "rb") as file:
        file.readinto(target.data)


def attach(handle: TensorHandle, *, writable: bool) -> mmap.mmap:
    """Map live memory. Drop the result rather than closing it: tensors over a closed map crash their reader."""
    if writable:
        return _map(handle, os.O_RDWR, access=mmap.ACCESS_WRITE)
    return _map(handle, os.O_RDONLY, access=mmap.ACCESS_READ)


def attach_for_filling(handle: TensorHandle) -> mmap.mmap:
    """As `attach`, with all pages mapped at once, which is several times quicker than a fault for each."""
    return _map(handle, os.O_RDWR, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)


def discard(handle: TensorHandle, spans: Iterable[slice]) -> None:
    """Give back the pages of writable memory that lie wholly within these spans of its bytes."""
    with attach(handle, writable=True) as memory:
        for span in spans:
            start = span.start + -span.start % mmap.PAGESIZE
            stop = span.stop - span.stop % mmap.PAGESIZE
            if start < stop:
                memory.madvise(mmap.MADV_REMOVE, start, stop - start)


def _map(handle: TensorHandle, mode: int, **options: int) -> mmap.mmap:
    descriptor = _open(handle, mode)
    try:
        return mmap.mmap(descriptor, handle.nbytes, **options)
    finally:
        os.close(descriptor)


def _own(descriptor: int, key: str, kind: HandleKind, dtype: str, shape: tuple[int, ...]) -> TensorHandle:
    try:
        address = MemfdAddress(os.getpid(), descriptor, os.fstat(descriptor).st_ino)
        handle = TensorHandle(key, kind, dtype, shape, memfd=address)
    except BaseException:
        os.close(descriptor)
        raise
    weakref.finalize(handle, os.close, descriptor).atexit = False
    return handle


def _open(handle: TensorHandle, flags: int = os.O_RDONLY) -> int:
    assert handle.memfd is not None
    path = handle.memfd.path
    try:
        if not os.readlink(path).lstrip("/").startswith(f"memfd:{_NAME}"):
            raise FileNotFoundError("it is not a tensor")
        descriptor = os.open(path, flags | os.O_NONBLOCK)
    except OSError as error:
        if is_shortage(error):
            raise
        raise StaleHandleError(f"cannot open the shared memory of process {handle.memfd.pid}: {error}") from error
    status = os.fstat(descriptor)
    if (status.st_ino, status.st_size) != (handle.memfd.inode, handle.nbytes):
        os.close(descriptor)
        raise StaleHandleError(f"process {handle.memfd.pid} holds no tensor that matches this handle")
    return descriptor
