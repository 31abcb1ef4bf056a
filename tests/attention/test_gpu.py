import pytest
import torch

from calotype.attention import FullAttentionSpans, ops, select_backend
from tests.attention.ops_reference import check_ops
from tests.attention.reference import check_isolation, check_scenario
from tests.attention.support import allocation, ready_backend, row, sequence, three_layers

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["triton", "torch"])
@pytest.mark.parametrize(
    ("dtype", "head_size"), [("bfloat16", 128), ("bfloat16", 64), ("bfloat16", 256), ("float16", 80), ("float32", 64)]
)
def test_attention_matches_float64(name, dtype, head_size):
    backend = select_backend(name, "cuda", getattr(torch, dtype), head_size)
    for seed in range(4):
        check_scenario(seed, backend, dtype, head_size, longest=700, device="cuda")


def test_a_row_of_nan_does_not_reach_its_neighbours():
    check_isolation(select_backend("triton", "cuda", torch.float32, 8), "cuda")


def test_auto_accepts_triton():
    assert select_backend("auto", "cuda", torch.bfloat16, 128).name == "triton"


def test_chains_match_float64():
    ops.use_triton(True)
    try:
        for seed in range(14):
            check_ops(seed, torch.bfloat16, "cuda")
    finally:
        ops.use_triton(False)


@pytest.mark.parametrize("name", ["triton", "torch"])
def test_a_forward_never_waits_for_the_device(name):
    attn_backend = select_backend(name, "cuda", torch.bfloat16, 128)
    backend = ready_backend(three_layers(head_size=128, dtype="bfloat16"), attn_backend=attn_backend, device="cuda")
    backend.install_diffusion_kv_metadata(allocation(sequences=(sequence(0, 20, (5, 2)),)))
    adapter, fused = backend.get_paged_attention_adapter(), torch.ones(28, 8, 128, dtype=torch.bfloat16, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with adapter.activate(adapter.prepare_batch([row(), row(4, kv_start_pos=20)])):
            output = adapter.attend("full", *fused.split([4, 2, 2], dim=1), FullAttentionSpans([[(20, 24)]] * 2))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(output, fused[:, :4])
