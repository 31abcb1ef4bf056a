"""The picture VAEs and their fused chains on a CUDA device."""

import pytest
import torch

from calotype.vae import checks, ops
from tests.vae import reference

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _fused():
    ops.use_triton(True)
    yield
    ops.use_triton(False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_chains_against_float64(dtype):
    reference.check_chains(dtype, (2, 96, 202, 150), 32, GPU)


def test_a_mean_far_from_zero():
    reference.check_a_mean_far_from_zero(GPU)


@pytest.mark.parametrize("name", ["flux2", pytest.param("qwen 1", marks=pytest.mark.full), "qwen 2.1"])
def test_a_picture_encodes_and_decodes_as_in_diffusers(name):
    stock = reference.stock_vae(name)
    assert checks.use_checked_chains(type(stock).__name__, GPU, torch.float32)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        reference.check_vae(stock, reference.picture_for(name), 1e-3, GPU)


@pytest.mark.full
def test_offsets_beyond_32_bits():
    """The picture repeats one line, so its last line must be normed like that line alone."""
    if torch.cuda.mem_get_info(GPU)[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB")
    line = torch.randn(1, 128, 1, 4096, dtype=torch.bfloat16, device=GPU)
    x = ops.channels_last(line.expand(-1, -1, 4100, -1))
    ones = line.new_ones(128)
    for norm in (
        lambda x: ops.group_norm(x, None, 32, ones, ones, 1e-6, True),
        lambda x: ops.rms_norm(x, None, ones, True),
    ):
        torch.testing.assert_close(norm(x)[:, :, -1:], norm(line))
