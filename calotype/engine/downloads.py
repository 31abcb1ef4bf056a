"""Hub LoRAs. Each is fetched by a process of its own, because a download on a thread cannot be stopped."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import Future

import cachetools

from calotype.errors import EngineDeadError, GenerationError, InvalidRequestError, describe, rebuild_error
from calotype.ipc import messages, process
from calotype.ipc.messages import Reply

_AT_ONCE = 8
_POLL_SECONDS = 0.1
_CLEAN_UP_SECONDS = 1.0


class Downloads:
    """All who want a name share one download, which stops when the last of them has cancelled its future."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._lock = threading.Lock()
        self._paths: cachetools.LRUCache[str, str] = cachetools.LRUCache(1024)
        self._waiters: dict[str, list[Future[str]]] = {}  # by name, oldest first
        self._threads: dict[str, threading.Thread] = {}
        self._closed = False

    def fetch(self, name: str) -> Future[str]:
        """The path of the LoRA's file."""
        future: Future[str] = Future()
        with self._lock:
            path = self._paths.get(name)
            if self._closed:
                future.set_exception(EngineDeadError("the engine is closed"))
            elif path is not None and os.path.exists(path):  # the hub cache may have been cleaned
                future.set_result(path)
            else:
                self._waiters.setdefault(name, []).append(future)
                self._start_next()
        return future

    def close(self) -> None:
        with self._lock:
            self._closed = True
            threads = list(self._threads.values())
            for name in list(self._waiters):
                self._answer(name, EngineDeadError("the engine is closed"))
        for thread in threads:
            thread.join()

    def _start_next(self) -> None:
        for name in self._waiters:
            if name not in self._threads and len(self._threads) < _AT_ONCE:
                self._threads[name] = threading.Thread(target=self._run, args=(name,), name="download", daemon=True)
                self._threads[name].start()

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
            del self._threads[name]
            self._start_next()

    def _download(self, name: str) -> str | None:
        """None if nobody wants it any more."""
        if self._drop_if_unwanted(name):
            return None
        deadline = time.monotonic() + self._timeout
        try:
            child = process.spawn(
                "calotype.download_main", str(os.getpid()), name, new_session=True, pipe=subprocess.PIPE
            )
        except OSError as error:
            raise GenerationError(f"cannot start the download of {name}: {describe(error)}") from error
        with child:
            try:
                while not self._drop_if_unwanted(name):
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        answer, _ = child.communicate(timeout=_POLL_SECONDS)
                        return _path_in(answer, name, child)
                    if time.monotonic() > deadline:
                        raise InvalidRequestError(
                            f"cannot get {name} within download_timeout={self._timeout:g} s; "
                            "check the network, or pass a file downloaded elsewhere"
                        )
            finally:
                child.send_signal(signal.SIGINT)  # on which the hub client removes what it has written
                process.stop([child], _CLEAN_UP_SECONDS)
        return None

    def _drop_if_unwanted(self, name: str) -> bool:
        with self._lock:
            waiters = [future for future in self._waiters.get(name, ()) if not future.cancelled()]
            if waiters:
                self._waiters[name] = waiters
            else:
                self._waiters.pop(name, None)
            return not waiters

    def _answer(self, name: str, outcome: str | Exception) -> None:
        for future in self._waiters.pop(name, ()):
            if not future.set_running_or_notify_cancel():
                continue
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
