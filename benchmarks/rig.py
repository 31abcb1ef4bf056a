"""A `calotype serve` process to put under load, with a temporary folder and a silent hub of its own."""

from __future__ import annotations

import contextlib
import http.client
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import calotype

PATIENCE = 300
_FLAGS = "--http --port 0 --device cpu"


class Rig(contextlib.ExitStack):
    def __init__(self, model: str, flags: str) -> None:
        super().__init__()
        self._model = model
        self._flags = f"{_FLAGS} {flags}".split()

    def __enter__(self) -> Rig:
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def _start(self) -> None:
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="rig-")))
        self.temporary = self.folder / "tmp"
        self.temporary.mkdir()
        hub = self.enter_context(socket.create_server(("127.0.0.1", 0)))  # it listens, and never answers
        environment = os.environ | {
            "TMPDIR": str(self.temporary),
            "XDG_RUNTIME_DIR": str(self.temporary),
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}",
            "HF_HOME": str(self.folder / "hub"),
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }
        environment.pop("CALOTYPE_API_KEY", None)
        command = [sys.executable, "-m", "calotype", "serve", self._model, *self._flags]
        with (self.folder / "log").open("wb") as log:
            self.server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        self.callback(self.server.wait)
        self.callback(self.server.kill)
        wait_until(lambda: re.search(r"Ready\.|has failed", self.log) or self.server.poll() is not None)
        printed = re.search(r"connect\('(.*)'\)\n.*:(\d+)/v1.*Ready\.", self.log, re.DOTALL)
        if printed is None:
            raise RuntimeError(f"the server did not start:\n{self.log}")
        self.address = printed[1]
        self.port = int(printed[2])
        self.client = self.enter_context(calotype.Client.connect(self.address, timeout=PATIENCE))
        self.engine_pid: int = self.client.stats()["engine_pid"]

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text()

    def workers(self) -> list[int]:
        """Waits until all are up."""
        self.client.collective_rpc("ping")
        return self.client.stats()["worker_pids"]

    def ask(self, path: str, body: bytes | None = None, content_type: str = "application/json") -> tuple[int, bytes]:
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.port, timeout=12 * PATIENCE)
        ) as connection:
            connection.request("POST" if body else "GET", path, body, {"Content-Type": content_type})
            response = connection.getresponse()
            return response.status, response.read()

    def upload(self, picture: bytes, **fields: object) -> tuple[int, bytes]:
        parts = [f'name="{name}"\r\n\r\n{value}'.encode() for name, value in fields.items()]
        parts.append(b'name="image"; filename="a.png"\r\n\r\n' + picture)
        body = b"".join(b"--next-part\r\nContent-Disposition: form-data; " + part + b"\r\n" for part in parts)
        return self.ask("/v1/images/edits", body + b"--next-part--\r\n", "multipart/form-data; boundary=next-part")


@contextlib.contextmanager
def frozen(pids: Sequence[int]) -> Iterator[None]:
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the server never got there")
        time.sleep(0.05)
