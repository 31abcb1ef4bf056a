"""Choosing, checking and calling kernels on the simulated GPU."""

import pytest

from tests.attention.test_triton import full, run


@pytest.mark.parametrize("check", [full("choice"), "fallbacks", "graphs", full("sdpa_kernels")])
def test_on_the_simulated_gpu(check, tmp_path):
    run("-m", "tests.simgpu.kernel_checks", check, XDG_CACHE_HOME=str(tmp_path))
