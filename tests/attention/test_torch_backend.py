from unittest import mock

import pytest
import torch

from calotype.attention import ops, select_backend, torch_backend, tuning
from calotype.attention.samples import AttentionShape
from calotype.attention.torch_backend import TorchAttention, TorchBackend
from calotype.errors import InvalidRequestError
from tests.attention.ops_reference import check_ops
from tests.attention.reference import check_isolation, check_scenario
from tests.attention.support import allocation, ready_backend, row, sequence

CPU = torch.device("cpu")
DTYPES = ("float32", "float16", "bfloat16")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 400), marks=pytest.mark.full)])
def test_attention_matches_float64(dtype, seeds):
    for seed in seeds:
        check_scenario(seed, TorchBackend(), dtype, (8, 24, 64)[seed % 3], (20, 150)[seed % 2], most_requests=6)


def test_a_row_of_nan_does_not_reach_its_neighbours():
    check_isolation(TorchBackend())


def test_small_rows_with_different_prefixes_share_a_call():
    backend, prefixes = ready_backend(), (3, 16, 9, 1)
    for page, prefix in enumerate(prefixes):
        backend.install_diffusion_kv_metadata(allocation(str(page), sequences=(sequence(0, prefix, [page]),)))
    rows = [row(4, prefix + 4, str(page), kv_start_pos=prefix) for page, prefix in enumerate(prefixes)]
    adapter, sdpa = backend.get_paged_attention_adapter(), torch_backend.scaled_dot_product_attention
    with (
        mock.patch.object(torch_backend, "scaled_dot_product_attention", wraps=sdpa) as spy,
        adapter.activate(adapter.prepare_batch(rows)),
    ):
        adapter.attend("full", *torch.ones(16, 8, 8).split([4, 2, 2], dim=1))
    assert spy.call_count == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_chains_match_float64(dtype):
    for seed in range(21):
        check_ops(seed, getattr(torch, dtype))


def test_compilation_traces_the_torch_chains_without_complex_numbers(monkeypatch):
    graphs = []

    def keep_graph(graph, example_inputs):
        graphs.append(graph.code)
        return graph

    monkeypatch.setattr(ops, "_kernels", object())  # it has no kernel to call
    for seed in range(2):
        check_ops(seed, torch.float32, wrap=lambda chain: torch.compile(chain, backend=keep_graph, fullgraph=True))
    assert len(graphs) >= 4
    assert not any("complex" in code for code in graphs)


def test_a_cpu_gets_torch_unless_asked():
    assert [select_backend(name, CPU, torch.float32, 16).name for name in ("auto", "torch")] == ["torch", "torch"]
    with pytest.raises(InvalidRequestError, match="auto, triton, torch"):
        select_backend("flash", CPU, torch.float32, 16)


class WrongScale(TorchBackend):
    def create_impl(self, softmax_scale):
        return TorchAttention(1.2 * softmax_scale)


class StoresNothing(TorchBackend):
    def create_impl(self, softmax_scale):
        return mock.Mock(attend=TorchAttention(softmax_scale).attend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("load", "cause"),
    [
        (WrongScale, r"differs from torch by \d"),
        (StoresNothing, "differs from torch by nan"),
        (mock.Mock(side_effect=OSError("no C compiler")), "no C compiler"),
    ],
)
def test_a_faulty_backend_fails_its_check(load, cause, dtype):
    shape = AttentionShape(heads=2, head_size=16, dtype=dtype)
    assert tuning.is_right("torch", TorchBackend, shape, CPU)
    with pytest.warns(RuntimeWarning, match=cause):
        assert not tuning.is_right("faulty", load, shape, CPU)
