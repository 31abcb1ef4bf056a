"""The VAEs' fused chains in Triton's interpreter, in its compiler and on the simulated GPU."""

import pytest

from tests.attention.test_triton import run

_CHECKS = ("-m", "tests.vae.kernel_checks")


@pytest.mark.full
def test_interpreted():
    run(*_CHECKS, "interpreted", TRITON_INTERPRET="1")


@pytest.mark.full
@pytest.mark.parametrize("case", ["90 96 128 256 512 144 1152", "80 128", "100 128"])
def test_compiled(case, tmp_path):
    run(*_CHECKS, "compiled", *case.split(), TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.full
@pytest.mark.parametrize("check", ["simulated", "passes"])
def test_on_the_simulated_gpu(check):
    run(*_CHECKS, check)
