import os
import signal
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.lifecycle.faults import Faults, assert_serves
from tests.support import eventually, is_gone, shared_memory_of

_CANCEL_FLAG_DESCRIPTORS = 2  # its handle and its mapping; the worker only maps it


@pytest.fixture(scope="module")
def module_faults(tmp_path_factory):
    """For an engine that a module's tests share."""
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture
def faults(module_faults):
    module_faults.clear()
    yield module_faults
    module_faults.clear()


@pytest.fixture(scope="session")
def _calm_engine(qwen, tmp_path_factory):
    faults = Faults(tmp_path_factory.mktemp("faults"))
    with faults.client(qwen) as client:
        yield client, faults, client.stats()["worker_pids"]


@pytest.fixture
def calm(_calm_engine, qwen):
    """A client and its faults, for tests that must leave the engine serving, with the same worker and no state."""
    client, faults, workers = _calm_engine
    faults.clear()
    yield client, faults
    faults.clear()
    assert_serves(client, qwen)
    assert client.stats()["worker_pids"] == workers
    eventually(lambda: client.collective_rpc("held") == [{"states": 0, "ballast": 0}])
    eventually(lambda: len(shared_memory_of(client.stats()["engine_pid"])) == _CANCEL_FLAG_DESCRIPTORS)
    eventually(lambda: len(shared_memory_of(workers[0])) == 1)


class PrivateTmp:
    """A TMPDIR of its own. It also marks, through their environment, the processes that were started under it."""

    def __init__(self, path):
        self.path = path

    def processes(self):
        marked = (p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("TMPDIR") == self.path)
        return [process.pid for process in marked if not is_gone(process.pid)]

    def folders(self):
        return sorted(Path(self.path).glob("calotype-*"))

    def remains(self):
        return self.processes() + self.folders()


@pytest.fixture
def private_tmp(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as path:  # pytest's own paths are too long for sockets
        monkeypatch.setenv("TMPDIR", path)
        monkeypatch.setattr(tempfile, "tempdir", path)
        private = PrivateTmp(path)
        yield private
        for pid in private.processes():
            os.kill(pid, signal.SIGKILL)
