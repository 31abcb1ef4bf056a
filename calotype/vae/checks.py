"""Trying a VAE's fused chains on the GPU at hand."""

import torch
from torch import Tensor

from calotype.attention.tuning import agrees
from calotype.vae import kl, ops, qwen

_SIDES = (38, 26)  # several tiles, and a ragged last one
_GROUPS = 32
# The narrowest layers of the published VAEs, so that the check compiles what a decode needs anyway.
_GROUP_NORM_WIDTH = 128
_RMS_NORM_WIDTH = 96


@torch.inference_mode()
def use_checked_chains(vae_class: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Turn the chains on if a VAE of this class has use for them, and they agree with torch's. Returns which."""
    ops.use_triton(False)
    if vae_class not in (*kl.CLASSES, *qwen.CLASSES):
        return False
    expected = _run_chains(vae_class, device, dtype)

    def run_fused() -> Tensor:
        ops.use_triton(True)
        return _run_chains(vae_class, device, dtype)

    are_right = agrees("the VAE's fused chains", run_fused, expected, way_out="pass fused_chains=False")
    ops.use_triton(are_right)
    return are_right


def _run_chains(vae_class: str, device: torch.device, dtype: torch.dtype) -> Tensor:
    has_groups = vae_class in kl.CLASSES
    width = _GROUP_NORM_WIDTH if has_groups else _RMS_NORM_WIDTH
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return (2 * torch.rand(shape, generator=generator) - 1).to(device, dtype)

    x, residual = (ops.channels_last(draw(1, width, *_SIDES)) for _ in range(2))
    offset, weight, bias = (draw(width) for _ in range(3))
    if has_groups:
        results = [ops.group_norm(x, own, _GROUPS, weight, bias, 1e-6, silu=True) for own in (None, offset)]
    else:
        results = [ops.rms_norm(x, own, weight, silu=True) for own in (None, offset)]
        sources = torch.randint(width, (4 * width,), generator=generator, dtype=torch.int32).to(device)
        results.append(ops.add_doubled(x.clone(), offset, residual[:, :, ::2, ::2], sources))
    return torch.cat([*results, ops.add_residual(x, offset, residual)])
