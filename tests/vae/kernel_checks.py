"""Checks that need Triton's interpreter, its compiler or the simulated GPU. Each runs in a process of its own."""

import sys
from unittest import mock

import pytest
import torch

from calotype.vae import checks, ops, specialise
from tests.vae import reference

GPU = torch.device("cuda", 0)


def interpreted():
    ops.use_triton(True)
    reference.check_chains(torch.float32, (2, 96, 62, 50), 32)  # seven tiles for four parts, the last one ragged
    reference.check_chains(torch.bfloat16, (1, 12, 4, 6), 4)
    reference.check_chains(torch.float16, (3, 16, 1, 1), 1)
    reference.check_a_mean_far_from_zero()


def compiled(architecture, *widths):
    """No picture size compiles anything again, nothing spills, and rows are read 16 bytes at a time."""
    from tests.attention.compiled import compiling_for, inspect

    ops.use_triton(True)
    for width in map(int, widths):
        vector = torch.empty(width, dtype=torch.bfloat16)
        with compiling_for(int(architecture)) as kernels:
            for count, height, length in ((1, 2, 2), (2, 32, 64), (1, 38, 26)):
                x = ops.channels_last(vector.new_empty(count, width, height, length))
                ops.group_norm(x, vector, 16 if width % 32 else 32, vector, vector, 1e-6, True)
                ops.rms_norm(x, vector, vector, True)
                ops.add_residual(x, vector, x)
                ops.add_doubled(x, vector, x[:, :, ::2, ::2], torch.empty(4 * width, dtype=torch.int32))
        distinct = {kernel.hash: kernel for kernel in kernels}.values()
        assert len(distinct) == 6
        for kernel in distinct:
            binary = inspect(kernel)
            print(width, kernel.name, binary)
            assert binary.spilled_bytes == 0
            assert "ld.global.v4" in kernel.asm["ptx"] or kernel.name == "_group_statistics"


def _kernels_of(run):
    from tests.simgpu.card import Kernel, card

    card.log.clear()
    with torch.inference_mode():
        run()
    assert all(isinstance(entry, Kernel) for entry in card.log), "the host waited"
    return list(card.log)


def simulated():
    """With values: each architecture gives diffusers' results, and wrong kernels are not used."""
    from tests.simgpu import runtime

    runtime.install(values=True)
    from calotype.vae import triton_ops

    for name in ("flux2", "qwen 1", "qwen 2.1"):
        stock = reference.stock_vae(name)
        assert checks.use_checked_chains(type(stock).__name__, GPU, torch.float32)
        reference.check_vae(stock, reference.picture_for(name), 1e-4, GPU)

    users = {"group_norm": "AutoencoderKL", "add_residual": "AutoencoderKLFlux2"}
    users |= {"rms_norm": "AutoencoderKLQwenImage", "add_doubled": "AutoencoderKLQwenImage21"}
    for chain, vae_class in users.items():
        right = getattr(triton_ops, chain)
        with (
            mock.patch.object(triton_ops, chain, lambda *arguments, right=right: 1.01 * right(*arguments)),
            pytest.warns(RuntimeWarning, match="not using the VAE's fused chains: the result differs"),
        ):
            assert not checks.use_checked_chains(vae_class, GPU, torch.float32)
        assert not ops.is_fused()
    reference.check_vae(reference.stock_vae("flux2"), reference.picture_for("flux2"), 1e-4, GPU)
    assert not _kernels_of(lambda: checks.use_checked_chains("AutoencoderKLWan", GPU, torch.float32))


def passes():
    """At published dimensions, a decode of 1024 px changes no large tensor's layout and moves no more than this."""
    from tests.simgpu import runtime

    runtime.install(values=False)
    ops.use_triton(True)
    four_levels = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    wide = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "norm_num_groups": 32}
    for name, changes, shape, most_gb in (
        ("flux2", four_levels | wide, (1, 32, 128, 128), 16),
        ("qwen 1", {"base_dim": 96, "num_res_blocks": 2}, (1, 16, 1, 128, 128), 8.5),
        ("qwen 2.1", {"base_dim": 96, "decoder_base_dim": 144}, (1, 64, 1, 64, 64), 17),
    ):
        with torch.device("meta"):
            stock = reference.stock_vae(name, **changes)
        vae = specialise(torch.nn.Module.to(stock, torch.bfloat16).to_empty(device=GPU))
        latents = torch.empty(shape, dtype=torch.bfloat16, device=GPU)
        kernels = _kernels_of(lambda vae=vae, latents=latents: vae.decode(latents))
        assert sum(kernel.bytes for kernel in kernels if kernel.kind == "memory") <= most_gb * 1e9, name
        assert sum(kernel.bytes for kernel in kernels if kernel.name in ("clone", "copy_", "_to_copy")) < 1e7, name


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
