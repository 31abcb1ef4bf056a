"""Checks of the Triton kernels in the interpreter. `test_triton.py` runs each in a process of its own."""

import sys
import tempfile
import warnings

import torch
from torch.utils._pytree import tree_map_only

from calotype.attention import fp8_checks, fp8_ops, ops, select_backend, tuning
from calotype.attention.cudnn_backend import CudnnBackend
from calotype.attention.samples import AttentionShape
from calotype.attention.tiles import Tiles
from calotype.attention.triton_backend import TritonBackend
from calotype.kv import SEQUENCE_ROLE, KVCacheConfig, KVCacheGroup, SequenceAllocation
from tests.attention.ops_reference import check_ops, fp8_arguments
from tests.attention.reference import TOLERANCE, check_isolation, check_scenario, exact_attention
from tests.attention.support import allocation, layer, new_backend, row

CPU = torch.device("cpu")
DTYPES = ("float32", "float16", "bfloat16")
# Tiles smaller than the rows enter all four loops; they are narrower than, equal to and wider than a page.
TILES = (Tiles(32, 16, 4, 2), Tiles(64, 32, 4, 2), Tiles(16, 64, 4, 2), None)


def attention(first_seed, last_seed):
    for seed in range(first_seed, last_seed):
        head_size = (16, 24, 128, 8, 256, 80, 200)[seed % 7]
        backend = TritonBackend(CPU, head_size, TILES[seed % 4])
        check_scenario(seed, backend, DTYPES[seed % 3], head_size, longest=90, most_requests=2)


def sdpa_then_pages(first_seed, last_seed):
    """The CPU's SDPA stands in for cuDNN."""
    for seed in range(first_seed, last_seed):
        head_size = (16, 24, 128, 8, 256, 80, 200)[seed % 7]
        backend = CudnnBackend(TritonBackend(CPU, head_size, TILES[seed % 4]))
        check_scenario(seed, backend, DTYPES[seed % 3], head_size, longest=90)


def tma(first_seed, last_seed):
    for seed in range(first_seed, last_seed):
        head_size = (16, 128, 32, 256, 64)[seed % 5]
        backend = TritonBackend(CPU, head_size, TILES[seed % 4], tma=True)
        check_scenario(seed, backend, DTYPES[seed % 3], head_size, longest=90, most_requests=2)


def chains(first_seed, last_seed):
    ops.use_triton(True)
    for seed in range(first_seed, last_seed):
        check_ops(seed, getattr(torch, DTYPES[seed % 3]))
    ops.use_triton(False)
    _fp8_chains(first_seed, last_seed)


def _fp8_chains(first_seed, last_seed):
    """Where the torch forms work in float32 too, only a tie may fall the other way."""
    for seed in range(first_seed, last_seed):
        for chain, arguments in fp8_arguments(seed, getattr(torch, DTYPES[seed % 3])):
            fp8_ops.use_triton(True)
            fused = chain(*arguments)
            fp8_ops.use_triton(False)
            plain = chain(*tree_map_only(torch.Tensor, _in_float32, arguments))
            if chain is fp8_ops.settle_and_norm:
                fused, plain = fused[1], plain[1]
            torch.testing.assert_close(fused.scales, plain.scales, rtol=1e-5, atol=0)
            steps = (fused.codes.view(torch.uint8).int() - plain.codes.view(torch.uint8).int()).abs()
            steps[(fused.codes.float() == 0) & (plain.codes.float() == 0)] = 0
            assert steps.max() <= 1 and steps.float().mean() < 1e-3
            assert fused.codes.float().abs().amax(1).unique().tolist() in ([448], [0, 448])
    assert fp8_checks.use_checked_chains(CPU, torch.bfloat16)


def _in_float32(tensor):
    return tensor.float() if tensor.is_floating_point() else tensor


def edge_cases():
    shape = AttentionShape(heads=2, head_size=16, dtype=torch.float32)
    assert tuning.use_checked_chains(shape, CPU)
    for name in ("triton", "triton-tma", "cudnn"):
        backend = select_backend(name, CPU, torch.float32, 16)
        assert backend.name == name
        assert tuning.is_right(name, lambda backend=backend: backend, shape, CPU)
        with warnings.catch_warnings(action="ignore"):  # numpy remarks on the NaN rows
            check_isolation(backend, head_size=16)
    for tiles in (Tiles(16, 16, 4, 2), Tiles(16, 32, 4, 2)):
        _pages_beyond_32_bits(TritonBackend(CPU, 128, tiles))


def _pages_beyond_32_bits(attn_backend):
    """The pool is a sparse file, of which only the last three pages are ever touched."""
    num_blocks = 2**31 // (2 * 16 * 128) + 3
    with tempfile.NamedTemporaryFile() as file:

        def allocate(shape, dtype):
            return torch.from_file(file.name, shared=True, size=torch.Size(shape).numel(), dtype=dtype).view(shape)

        backend = new_backend(attn_backend, allocate=allocate)
        backend.register_kv_cache_layers({"full": layer(1, 1, 128, dtype="float16")})
        backend.initialize_kv_cache(KVCacheConfig(num_blocks, (KVCacheGroup(SEQUENCE_ROLE, ("full",)),)))
        pages = (num_blocks - 1, num_blocks - 3, num_blocks - 2)
        backend.install_diffusion_kv_metadata(allocation(sequences=(SequenceAllocation(0, 40, 4, (pages,)),)))
        query, key, value = torch.randn(3, 44, 1, 128, generator=torch.Generator().manual_seed(0)).half()
        adapter = backend.get_paged_attention_adapter()
        with adapter.activate(adapter.prepare_batch([row(40, 40), row(4, 44, kv_start_pos=40)])):
            output = adapter.attend("full", query, key, value)
        expected = exact_attention(query, key, value, [40] * 40 + [44] * 4, adapter.layers["full"].softmax_scale)
        torch.testing.assert_close(output.double(), expected, rtol=0, atol=TOLERANCE["float16"])


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(int, sys.argv[2:]))
