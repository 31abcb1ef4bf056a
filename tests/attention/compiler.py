"""Compiles the kernels for a GPU that is not there, through the product's own launches. Needs its own process."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from calotype.attention.tiles import tiles_for
from calotype.attention.triton_backend import TritonBackend
from tests.attention.support import allocation, ready_backend, row, sequence, three_layers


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
    instructions: set[str]


def inspect(kernel):
    cuobjdump = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.run([cuobjdump, "-res-usage", file.name], capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    instructions = set(re.findall(r"^\s*(?:@!?%?\w+\s+)?([a-z][\w.:]+)", kernel.asm["ptx"], re.MULTILINE))
    return Binary(registers, stack, kernel.metadata.shared, instructions)


def launch_attention(architecture, dtype, head_size, page=64, lengths=((100, 300),), tiles=None):
    """A first forward for each (prefix, target), on views of a fused projection. Returns the kernels launched."""
    tiles = tiles or tiles_for(architecture, getattr(torch, dtype), head_size)
    layers = three_layers(heads=8, kv_heads=4, head_size=head_size, dtype=dtype, block_size=page)
    backend = ready_backend(layers, 64, attn_backend=TritonBackend(torch.device("cuda"), head_size, tiles))
    adapter = backend.get_paged_attention_adapter()
    with compiling_for(architecture) as kernels:
        for prefix, target in lengths:
            pages = range(-(-prefix // page))
            backend.install_diffusion_kv_metadata(allocation(sequences=(sequence(0, prefix, pages),)))
            fused = torch.empty(prefix + target, 16, head_size, dtype=getattr(torch, dtype))
            with adapter.activate(adapter.prepare_batch([row(prefix + target, prefix + target)])):
                adapter.attend("full", *fused.split([8, 4, 4], dim=1))
            backend.remove_diffusion_kv_requests(["a"])
    return kernels
