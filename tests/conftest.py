import contextlib
import os

# Tests share the machine with the engines that they start, and need no network.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("TQDM_DISABLE", "1")

import pytest

import calotype
from tests import support

with contextlib.suppress(ImportError):  # the GPU tests need only pytest
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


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
    runner = "tests.runners.WatchedRunner"
    with calotype.Client(qwen, device="cpu", max_num_seqs=8, diffusion_model_runner_cls=runner) as client:
        yield client
