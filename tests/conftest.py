import contextlib
import os
import signal
import tempfile
from pathlib import Path

# Tests share the machine with the engines that they start, and need no network.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("TQDM_DISABLE", "1")

import psutil
import pytest

from tests import support
from tests.support import assert_serves, eventually, is_gone, shared_memory_of, steering

with contextlib.suppress(ImportError):  # the GPU tests need only pytest
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")

_CANCEL_FLAG_DESCRIPTORS = 2  # its handle and its mapping; the worker only maps it


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    """Engines remember their attention timings there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _fresh_steering():
    """A test finds no orders and no log, and leaves none for an engine that starts before the next test."""
    steering.reset()
    yield
    steering.reset()


@pytest.fixture(scope="session")
def qwen():
    """The path of a tiny Qwen-Image 2.1 checkpoint."""
    return support.checkpoint()


@pytest.fixture(scope="session")
def client(qwen):
    """One steered engine for every test that leaves it as it found it."""
    with steering.start(qwen, max_num_seqs=8) as client:
        yield client


@pytest.fixture
def calm(client, qwen):
    """The same engine, and a check that the test has left it serving, with the same worker and no state."""
    workers = client.stats()["worker_pids"]
    yield client
    steering.reset()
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
