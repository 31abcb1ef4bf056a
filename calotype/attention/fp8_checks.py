"""Trying FP8 on the device at hand. What it cannot do is done in another way, with a warning."""

import warnings

import torch
from torch import Tensor

from calotype.attention import fp8_ops
from calotype.attention.ops import Residual
from calotype.attention.tuning import agrees

_FIRST_WITH_FP8_UNITS = (8, 9)
_ONE_CODE = 0.15  # two ways to a value may end on codes an eighth apart, under scales that differ in 16 bits
_WIDTH = 256


def may_have_fp8_units(device: torch.device) -> bool:
    """A CPU emulates them."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= _FIRST_WITH_FP8_UNITS


@torch.inference_mode()
def has_fp8_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `torch._scaled_mm` runs with a scale for each token and output, and is right."""
    if not may_have_fp8_units(device):
        message = "this GPU has no FP8 units, so FP8 weights are widened for each product"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    x = fp8_ops.activate(_noise(37, device, dtype))
    weight = fp8_ops.activate(_noise(64, device, dtype) / _WIDTH**0.5)
    bias = _noise(1, device, dtype)[0, :64]
    expected = x.widened() @ weight.widened().T + bias

    def multiply() -> Tensor:
        return fp8_ops.multiply(x, weight.codes, weight.scales, bias, dtype)

    return agrees("FP8 products", multiply, expected, "pass quantization='int8'", tolerance=0.02)


@torch.inference_mode()
def use_checked_chains(device: torch.device, dtype: torch.dtype) -> bool:
    """Turn the fused FP8 chains on if they agree with torch's. Returns whether they are on."""
    x = _noise(37, device, dtype)
    scale, shift = x[:2].split(1)

    def run(fused: bool) -> Tensor:
        fp8_ops.use_triton(fused)
        results = [
            fp8_ops.settle_and_norm(x, scale, shift, None, 1e-6)[1],
            fp8_ops.settle_and_norm(Residual(x, x.flip(0), shift), scale, shift, None, 1e-6, x[2])[1],
            fp8_ops.activate(x),
            fp8_ops.activate(x, "gelu"),
            fp8_ops.activate(x, "silu_gate", x.flip(0), before=x),
        ]
        return torch.cat([rows.widened() for rows in results], dim=1)

    is_right = agrees("the fused FP8 chains", lambda: run(True), run(False), "pass fused_chains=False", _ONE_CODE)
    fp8_ops.use_triton(is_right)
    return is_right


def _noise(rows: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.randn(rows, _WIDTH, generator=torch.Generator().manual_seed(rows)).to(device, dtype)
