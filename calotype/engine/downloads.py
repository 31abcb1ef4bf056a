"""Hub LoRAs. Each is fetched by a process of its own, because a download on a thread cannot be stopped."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import Future
from typing import NamedTuple

import cachetools

from calotype.errors import EngineDeadError, GenerationError, InvalidRequestError, describe, rebuild_error
from calotype.ipc import messages, process
from calotype.ipc.messages import Reply

_AT_ONCE = 16
_AT_ONCE_PER_CLIENT = 4
_POLL_SECONDS = 0.1
_CLEAN_UP_SECONDS = 1.0


class _Waiter(NamedTuple):
    future: Future[str]
    client: int | None
    deadline: float


class _Download(NamedTuple):
    thread: threading.Thread
    client: int | None  # whose share it takes


class Downloads:
    """All who want a name share one download, which stops when the last of them has cancelled or timed out."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._lock = threading.Lock()
        self._paths: cachetools.LRUCache[str, str] = cachetools.LRUCache(1024)
        self._waiters: dict[str, list[_Waiter]] = {}  # by name, oldest first
        self._running: dict[str, _Download] = {}
        self._closed = False

    def fetch(self, name: str, client: int | None = None) -> Future[str]:
        """The path of the LoRA's file."""
        future: Future[str] = Future()
        with self._lock:
            path = self._paths.get(name)
            if self._closed:
                future.set_exception(EngineDeadError("the engine is closed"))
            elif path is not None and os.path.exists(path):  # the hub cache may have been cleaned
                future.set_result(path)
            else:
                self._waiters.setdefault(name, []).append(_Waiter(future, client, time.monotonic() + self._timeout))
                self._start_next()
        return future

    def close(self) -> None:
        with self._lock:
            self._closed = True
            threads = [download.thread for download in self._running.values()]
            for name in list(self._waiters):
                self._answer(name, EngineDeadError("the engine is closed"))
        for thread in threads:
            thread.join()

    def _start_next(self) -> None:
        taken = Counter(download.client for download in self._running.values())
        for name, waiters in self._waiters.items():
            client = min((waiter.client for waiter in waiters), key=lambda client: taken[client])
            if name not in self._running and len(self._running) < _AT_ONCE and taken[client] < _AT_ONCE_PER_CLIENT:
                thread = threading.Thread(target=self._run, args=(name,), name="download", daemon=True)
                thread.start()
                self._running[name] = _Download(thread, client)
                taken[client] += 1

    def _run(self, name: str) -> None:
        outcome: str | Exception | None
        try:
            outcome = self._download(name)
        except Exception as error:
            outcome = error
        with self._lock:
            if isinstance(outcome, str):
                self._paths[name] = outcome
            if outcome is not None:
                self._answer(name, outcome)
            del self._running[name]
            self._start_next()

    def _download(self, name: str) -> str | None:
        """None if nobody wants it any more."""
        if not self._is_wanted(name):
            return None
        try:
            child = process.spawn(
                "calotype.download_main", str(os.getpid()), name, new_session=True, pipe=subprocess.PIPE
            )
        except OSError as error:
            raise GenerationError(f"cannot start the download of {name}: {describe(error)}") from error
        with child:
            try:
                while self._is_wanted(name):
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        answer, _ = child.communicate(timeout=_POLL_SECONDS)
                        return _path_in(answer, name, child)
            finally:
                child.send_signal(signal.SIGINT)  # on which the hub client removes what it has written
                process.stop([child], _CLEAN_UP_SECONDS)
        return None

    def _is_wanted(self, name: str) -> bool:
        """Running downloads ask this often, so they also keep the deadlines of those that have yet to start."""
        with self._lock:
            for each in list(self._waiters):
                self._drop_ended_waiters(each)
            return name in self._waiters

    def _drop_ended_waiters(self, name: str) -> None:
        now = time.monotonic()
        for waiter in self._waiters[name]:
            if waiter.deadline < now:
                message = f"cannot get {name} within download_timeout={self._timeout:g} s"
                advice = "check the network, or pass a file downloaded elsewhere"
                _settle(waiter.future, InvalidRequestError(f"{message}; {advice}"))
        self._waiters[name] = [waiter for waiter in self._waiters[name] if not waiter.future.done()]
        if not self._waiters[name]:
            del self._waiters[name]

    def _answer(self, name: str, outcome: str | Exception) -> None:
        for waiter in self._waiters.pop(name, ()):
            _settle(waiter.future, outcome)


def _settle(future: Future[str], outcome: str | Exception) -> None:
    if not future.set_running_or_notify_cancel():
        return
    if isinstance(outcome, str):
        future.set_result(outcome)
    else:
        future.set_exception(outcome)


def _path_in(answer: bytes, name: str, child: subprocess.Popen[bytes]) -> str:
    if child.returncode:
        raise GenerationError(f"the download of {name} {process.describe_exit(child)}")
    reply: Reply = messages.Decoder[Reply](Reply)(answer)
    if reply.error is not None:
        raise rebuild_error(reply.error_type, reply.error)
    return os.fsdecode(reply.value)
