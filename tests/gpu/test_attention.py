"""The attention backends and the fused chains on a CUDA device."""

import pytest
import torch

from calotype.attention import FullAttentionSpans, ops, select_backend, tuning
from calotype.attention.samples import AttentionShape
from calotype.attention.selection import fastest_backend
from calotype.attention.tiles import TMA_HEAD_SIZES
from tests.attention.ops_reference import check_ops
from tests.attention.reference import check_isolation, check_scenario
from tests.attention.support import allocation, ready_backend, row, sequence, three_layers
from tests.gpu.strict_runner import refusing_to_wait

pytestmark = pytest.mark.gpu


BACKENDS = ["cudnn", "triton", "triton-tma", "torch"]
OTHER_SHAPES = [("bfloat16", 64), ("bfloat16", 256), ("float16", 80), ("float32", 64)]


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "head_size", "seeds"),
    [
        ("bfloat16", 128, range(1)),  # every seed compiles kernels of its own
        pytest.param("bfloat16", 128, range(1, 4), marks=pytest.mark.full),
        *(pytest.param(*shape, range(4), marks=pytest.mark.full) for shape in OTHER_SHAPES),
    ],
)
def test_attention_matches_float64(name, dtype, head_size, seeds):
    if name == "triton-tma" and head_size not in TMA_HEAD_SIZES:
        pytest.skip("TMA takes no such head size")
    backend = select_backend(name, "cuda", getattr(torch, dtype), head_size)
    for seed in seeds:
        check_scenario(seed, backend, dtype, head_size, longest=700, device="cuda")


@pytest.mark.parametrize("name", ["cudnn", "triton"])
def test_a_row_of_nan_does_not_reach_its_neighbours(name):
    check_isolation(select_backend(name, "cuda", torch.float32, 8), "cuda")


@pytest.mark.filterwarnings("error:not using")
def test_auto_accepts_every_candidate_and_the_chains():
    shape, device = AttentionShape(heads=32, head_size=128, dtype=torch.bfloat16), torch.device("cuda", 0)
    _, timings = fastest_backend(shape, device)
    assert {"cudnn", "triton", "torch"} <= timings.keys()
    assert min(timings.values()) > 0
    try:
        assert tuning.use_checked_chains(shape, device)
    finally:
        ops.use_triton(False)


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 14), marks=pytest.mark.full)])
def test_chains_match_float64(seeds):
    ops.use_triton(True)
    try:
        for seed in seeds:
            check_ops(seed, torch.bfloat16, "cuda")
    finally:
        ops.use_triton(False)


@pytest.mark.parametrize("name", BACKENDS)
def test_a_forward_never_waits_for_the_device(name):
    attn_backend = select_backend(name, "cuda", torch.bfloat16, 128)
    backend = ready_backend(three_layers(head_size=128, dtype="bfloat16"), attn_backend=attn_backend, device="cuda")
    backend.install_diffusion_kv_metadata(allocation(sequences=(sequence(0, 20, (5, 2)),)))
    adapter, fused = backend.get_paged_attention_adapter(), torch.ones(28, 8, 128, dtype=torch.bfloat16, device="cuda")
    with refusing_to_wait(), adapter.activate(adapter.prepare_batch([row(), row(4, kv_start_pos=20)])):
        output = adapter.attend("full", *fused.split([4, 2, 2], dim=1), FullAttentionSpans([[(20, 24)]] * 2))
    torch.testing.assert_close(output, fused[:, :4])
