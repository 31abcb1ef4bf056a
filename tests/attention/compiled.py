"""Checks of the kernels as compiled for an absent GPU. `test_triton.py` runs each in a process of its own."""

import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from calotype.attention import FullAttentionSpans, fp8_ops, ops, select_backend
from calotype.attention.cudnn_backend import CudnnBackend
from calotype.attention.tiles import tiles_for
from calotype.attention.triton_backend import TritonBackend
from calotype.errors import InvalidRequestError
from tests.attention.ops_reference import fp8_arguments, random_arguments
from tests.attention.support import allocation, ready_backend, row, sequence, three_layers

SHARED_MEMORY_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # the most that one block can ask for
MATRIX_INSTRUCTION = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}


class AbsentGpu:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture  # Triton keeps kernels by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


@contextmanager
def compiling_for(architecture):
    """Launches compile instead of running. Yields the list of their kernels."""
    triton.runtime.driver.set_active(AbsentGpu(architecture))
    kernels, run = [], triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernels.append(run(self, *arguments, warmup=True, **options))

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        yield kernels


class Binary(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int


def inspect(kernel):
    cuobjdump = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.run([cuobjdump, "-res-usage", file.name], capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Binary(registers, stack, kernel.metadata.shared)


def launch_attention(architecture, dtype, head_size, page=64, lengths=((100, 300),), heads=32, name="triton"):
    """A first forward for each (prefix, target), on views of a fused projection. Returns the kernels launched."""
    tiles = tiles_for(architecture, getattr(torch, dtype), head_size)
    layers = three_layers(heads=heads, kv_heads=heads, head_size=head_size, dtype=dtype, block_size=page)
    triton_backend = TritonBackend(torch.device("cuda"), head_size, tiles, tma=name == "triton-tma")
    backend = ready_backend(
        layers, 16, attn_backend=CudnnBackend(triton_backend) if name == "cudnn" else triton_backend
    )
    adapter = backend.get_paged_attention_adapter()
    with compiling_for(architecture) as kernels:
        for prefix, target in lengths:
            pages = range(-(-prefix // page))
            backend.install_diffusion_kv_metadata(allocation(sequences=(sequence(0, prefix, pages),)))
            fused = torch.zeros(prefix + target, 3, heads, head_size, dtype=getattr(torch, dtype))
            with adapter.activate(adapter.prepare_batch([row(prefix + target, prefix + target)])):
                spans = FullAttentionSpans([[(0, prefix), (prefix, prefix + target)]])
                adapter.attend("full", *fused.unbind(1), spans)
            backend.remove_diffusion_kv_requests(["a"])
    return kernels


def common_case(architecture):
    """bfloat16 heads of 128, on a data-centre GPU."""
    # Lengths and table widths of 1, a multiple of 16 and neither: Triton would specialise on each.
    kernels = launch_attention(architecture, "bfloat16", 128, lengths=((1, 1), (1024, 256), (150, 301)))
    assert [kernel.name for kernel in kernels] == ["store_kv", "paged_attention"] * 3
    assert len({kernel.hash for kernel in kernels}) == 2, "a new length compiled a new kernel"
    attention = kernels[-1]
    assert MATRIX_INSTRUCTION[architecture] in attention.asm["ptx"] and "cp.async" in attention.asm["ptx"]
    assert inspect(attention).shared_bytes <= 1024 * SHARED_MEMORY_KIB[architecture]
    if architecture == 90:
        assert inspect(attention).spilled_bytes == 0
        buffers = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x", attention.asm["ttgir"])
        assert buffers == ["3"] * 4, "K and V should have three buffers each, in the paged loop as in the fresh"


def other_forms(architecture):
    """The kernel that continues from SDPA, and the one that loads by TMA."""
    for name in ("cudnn", "triton-tma"):
        kernels = launch_attention(architecture, "bfloat16", 128, lengths=((1, 2), (128, 256), (50, 101)), name=name)
        assert [kernel.name for kernel in kernels] == ["store_kv", "paged_attention"] * 3
        assert len({kernel.hash for kernel in kernels}) == 2, "a new length compiled a new kernel"
        binary = inspect(kernels[-1])
        print(architecture, name, binary)
        assert binary.shared_bytes <= 1024 * SHARED_MEMORY_KIB[architecture]
        assert ("cp.async.bulk.tensor" in kernels[-1].asm["ptx"]) == (name == "triton-tma" and architecture >= 90)
        if architecture == 90:
            assert binary.spilled_bytes == 0


def chains():
    ops.use_triton(True)
    with compiling_for(90) as kernels:
        for seed in range(3):
            for name, arguments in random_arguments(seed, torch.bfloat16).items():
                getattr(ops, name)(*arguments)
    assert len(kernels) == 24
    assert all(inspect(kernel).spilled_bytes == 0 for kernel in kernels)
    x = torch.zeros(5, 64, dtype=torch.bfloat16)
    with compiling_for(90) as kernels:
        for index in (None, torch.arange(5)):
            ops.norm_modulate(x, x, x, index, 1e-6)
            ops.gated_residual(x, x, x, index)
    assert len({kernel.hash for kernel in kernels}) == 2, "a batch of mixed timesteps compiled new kernels"


def fp8_chains(architecture):
    """At the width of Qwen-Image and klein 9B."""
    fp8_ops.use_triton(True)
    calls = fp8_arguments(0, torch.bfloat16, width=4096)
    with compiling_for(architecture) as kernels:
        for chain, arguments in calls:
            chain(*arguments)
    assert len(kernels) == len(calls)
    for kernel in kernels:
        assert "cvt.rn.satfinite.e4m3x2" in kernel.asm["ptx"]
        assert inspect(kernel).spilled_bytes == 0


def refusals():
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET"):
        select_backend("triton", "cpu", torch.float32, 64)
    with pytest.raises(InvalidRequestError, match="up to 256"):
        select_backend("triton", "cuda", torch.bfloat16, 320)
    with pytest.raises(InvalidRequestError, match="head sizes"):
        select_backend("triton-tma", "cuda", torch.bfloat16, 80)


def every_tile(architecture):
    """Each entry of the table, at the largest head size that it serves and at one that needs padding."""
    cases = [(dtype, size, 64) for dtype in ("bfloat16", "float32") for size in (64, 128, 256)]
    for dtype, head_size, page in [*cases, ("float16", 80, 16), ("float16", 160, 128), ("bfloat16", 8, 16)]:
        binary = inspect(launch_attention(architecture, dtype, head_size, page)[-1])
        print(architecture, dtype, head_size, page, binary)
        assert binary.shared_bytes <= 1024 * SHARED_MEMORY_KIB[architecture]
    other_forms(architecture)


def sample():
    refusals()
    common_case(90)
    assert "tf32" not in launch_attention(90, "float32", 64)[-1].asm["ptx"]
    other_forms(90)
    chains()
    fp8_chains(90)


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(int, sys.argv[2:]))
