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

import calotype
from tests import support
from tests.support import eventually, is_gone, shared_memory_of
from tests.support.faults import Faults, assert_serves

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


@pytest.fixture(scope="session")
def qwen():
    """The path of a tiny Qwen-Image 2.1 checkpoint."""
    return support.checkpoint()


@pytest.fixture(scope="session")
def client(qwen):
    """One engine for every test that leaves it as it found it."""
    runner = "tests.support.runners.WatchedRunner"
    with calotype.Client(qwen, device="cpu", max_num_seqs=8, diffusion_model_runner_cls=runner) as client:
        yield client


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
