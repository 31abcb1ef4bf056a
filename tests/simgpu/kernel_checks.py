"""Checks that need the simulated GPU in their own process. `test_kernels.py` runs each in a new one."""

import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map

from calotype.attention import ops, select_backend, tuning
from calotype.attention.samples import AttentionShape
from calotype.attention.selection import fastest_backend
from calotype.attention.torch_backend import TorchAttention, TorchBackend
from calotype.errors import InvalidRequestError
from tests.attention.reference import check_scenario
from tests.simgpu import graph_checks, runtime
from tests.simgpu.card import Kernel, card

GPU = torch.device("cuda", 0)
QWEN = AttentionShape(heads=32, head_size=128, dtype=torch.bfloat16, rows=((20, 4096), (4116, 4096)))
TINY = AttentionShape(heads=2, head_size=16, dtype=torch.float32, rows=((0, 64),))


def kernels_of(run):
    card.log.clear()
    run()
    return [entry.name for entry in card.log if isinstance(entry, Kernel)]


def choice():
    """At published dimensions, under the card's assumed rates."""
    runtime.install(values=False)
    first, timings = fastest_backend(QWEN, GPU)
    assert (first.name, list(timings)) == ("cudnn", ["cudnn", "triton", "triton-tma", "torch"])

    card.rates["triton attention"] = 900e12
    assert len(kernels_of(lambda: fastest_backend(QWEN, GPU))) < 100, "it measured again"
    assert fastest_backend(QWEN, GPU)[1] == timings
    with mock.patch.object(torch.cuda, "get_device_name", return_value="Another GPU"):
        assert fastest_backend(QWEN, GPU)[0].name == "triton"
    with mock.patch.object(torch, "__version__", "3.0"):
        assert fastest_backend(QWEN, GPU)[0].name == "triton"
    for record in Path(os.environ["XDG_CACHE_HOME"]).rglob("*.json"):
        record.write_text('{"cudnn": 0.')
    assert fastest_backend(QWEN, GPU)[0].name == "triton"

    card.capability = (8, 9)
    with mock.patch.dict(os.environ, XDG_CACHE_HOME="/dev/null/unwritable"):
        assert list(fastest_backend(QWEN, GPU)[1]) == ["cudnn", "triton", "torch"]
        card.set_size(0.9)  # the check fits, and a usual row does not
        backend, timings = fastest_backend(QWEN, GPU)
    assert (backend.name, timings) == ("cudnn", {})


def fallbacks():
    runtime.install(values=True)
    from calotype.attention import triton_ops

    class Wrong(TorchBackend):
        def create_impl(self, softmax_scale):
            return TorchAttention(2 * softmax_scale)

    with pytest.warns(RuntimeWarning, match="not using wrong attention: the result differs"):
        backend, timings = tuning.fastest({"wrong": Wrong, "torch": TorchBackend}, TINY, GPU)
    assert (type(backend), list(timings)) == (TorchBackend, ["torch"])
    assert list(tuning.fastest({"wrong": TorchBackend, "torch": TorchBackend}, TINY, GPU)[1]) == ["wrong", "torch"]
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="not using wrong attention"):  # although it is remembered as the best
            assert type(tuning.fastest({"wrong": Wrong, "torch": TorchBackend}, TINY, GPU)[0]) is TorchBackend

    illegal_access = mock.Mock(side_effect=RuntimeError("CUDA error: an illegal memory access was encountered"))
    with (
        mock.patch.object(torch.Tensor, "item", illegal_access),
        pytest.raises(InvalidRequestError, match=r"wild attention left the GPU unusable.*another attention_backend"),
    ):
        tuning.is_right("wild", illegal_access, TINY, GPU)

    x = torch.ones(3, 8, device=GPU)
    assert tuning.use_checked_chains(TINY, GPU)
    assert kernels_of(lambda: ops.swiglu(x)) == ["activate"]

    def off_by_a_hundredth(right):
        return lambda *arguments: tree_map(lambda result: 1.01 * result, right(*arguments))

    for name in ("settle", "settle_and_norm", "activate", "norm_rope"):
        with (
            mock.patch.object(triton_ops, name, off_by_a_hundredth(getattr(triton_ops, name))),
            pytest.warns(RuntimeWarning, match="not using the fused chains"),
        ):
            assert not tuning.use_checked_chains(TINY, GPU)
        assert kernels_of(lambda: ops.swiglu(x)) == ["silu", "mul_"]


def graphs():
    graph_checks.all_of_them()


def sdpa_kernels():
    """Each of CUDA's kernels shapes its log-sum-exp in its own way."""
    runtime.install(values=True)
    warnings.simplefilter("ignore")
    cases = {"cudnn": ((9, 0), "bfloat16"), "flash": ((8, 0), "float16"), "efficient": ((8, 0), "float32")}
    for name, (card.capability, dtype) in cases.items():
        backend = select_backend("cudnn", GPU, getattr(torch, dtype), 16)
        card.log.clear()
        with torch.inference_mode():
            for seed in range(6):
                check_scenario(seed, backend, dtype, 16, longest=50, device=GPU)
        assert f"_scaled_dot_product_{name}_attention" in {entry[1] for entry in card.log}


if __name__ == "__main__":
    globals()[sys.argv[1]]()
