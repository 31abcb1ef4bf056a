"""ZeroMQ sockets with safe options, the folder that holds their files, and a way to wake a poll."""

import contextlib
import fcntl
import math
import os
import shutil
import socket
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import zmq

from calotype.errors import InvalidRequestError

MAX_SOCKET_PATH = 107
_PREFIX = "calotype-run-"
_RING = (1).to_bytes(8, "little")  # what is written to an eventfd to make it readable

S = TypeVar("S", bound=zmq.Socket)
T = TypeVar("T")


def check_socket_path(path: Path) -> None:
    """ZeroMQ would silently replace whatever is at the path, even another engine's socket."""
    if len(os.fsencode(path)) > MAX_SOCKET_PATH:
        raise InvalidRequestError(f"socket_path may have at most {MAX_SOCKET_PATH} bytes: {path}")
    with socket.socket(socket.AF_UNIX) as probe:
        if path.exists() and (not path.is_socket() or probe.connect_ex(str(path)) == 0):
            raise InvalidRequestError(f"{path} is in use; choose another socket_path")


def open_router(context: zmq.Context[S]) -> S:
    socket = context.socket(zmq.ROUTER)
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.ROUTER_MANDATORY, 1)  # otherwise undeliverable messages vanish
    return socket


class Listener:
    """A socket's file, which cleaners of temporary folders remove from under it. Connections that exist live on."""

    def __init__(self, socket: zmq.Socket, path: Path) -> None:
        self.path = path
        self._socket = socket
        socket.bind(f"ipc://{path}")
        self._trusted_users = (os.getuid(), path.parent.lstat().st_uid)

    def restore(self) -> None:
        """Put the file back if it is gone, unless another user has taken its folder's name meanwhile."""
        with contextlib.suppress(OSError, zmq.ZMQError):  # the next call tries again
            if not self.path.exists():
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                if self.path.parent.lstat().st_uid in self._trusted_users:
                    self._socket.bind(f"ipc://{self.path}")


def connect_dealer(context: zmq.Context, path: str | Path, identity: bytes | None = None) -> zmq.Socket:
    socket = context.socket(zmq.DEALER)
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.SNDHWM, 0)  # a send must never block; queue limits bound what is sent
    socket.setsockopt(zmq.RECONNECT_IVL, 10)
    if identity is not None:
        socket.setsockopt(zmq.ROUTING_ID, identity)
    socket.connect(f"ipc://{path}")
    return socket


def poll_until(poller: zmq.Poller, deadline: float) -> dict[Any, int]:
    """The sockets and descriptors that are ready. `deadline` is a `time.monotonic()`, or infinite."""
    if deadline == math.inf:
        return dict(poller.poll())
    seconds = min(max(deadline - time.monotonic(), 0), 3600)
    return dict(poller.poll(int(seconds * 1000) + 1))


class SocketFolder:
    """A fresh private folder. Its owner locks it, so one that is unlocked was left by a killed process."""

    def __init__(self) -> None:
        sweep_socket_folders()
        while True:
            self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=_root()))
            with contextlib.suppress(FileNotFoundError):
                self._lock: int | None = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
                fcntl.flock(self._lock, fcntl.LOCK_EX)
                if self.path.exists():  # another start may have swept it before the lock
                    return
                os.close(self._lock)

    def close(self) -> None:
        if self._lock is not None:
            shutil.rmtree(self.path, ignore_errors=True)
            os.close(self._lock)
            self._lock = None


def sweep_socket_folders() -> None:
    """Remove this user's folders whose owners have died."""
    for path in _root().glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if os.fstat(lock).st_uid == os.getuid():
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path)
            finally:
                os.close(lock)


def _root() -> Path:
    usual = tempfile.gettempdir()
    return Path(usual if len(os.fsencode(usual)) < MAX_SOCKET_PATH - 50 else "/tmp")


class Mailbox(Generic[T]):
    """Hands items to a thread that sleeps in a poll on `fileno()`.

    `put` takes no lock, so finalizers may call it from anywhere.
    """

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._bell = os.fdopen(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK), "r+b", buffering=0)

    def fileno(self) -> int:
        return self._bell.fileno()

    def put(self, item: T) -> None:
        self._items.append(item)
        with contextlib.suppress(ValueError):  # closed: nobody is left to wake
            self._bell.write(_RING)

    def drain(self) -> Iterator[T]:
        if not self._bell.closed:
            self._bell.read(8)
        for _ in range(len(self._items)):  # later ones ring again, so a flood cannot keep the reader here
            yield self._items.popleft()

    def close(self) -> None:
        self._bell.close()
