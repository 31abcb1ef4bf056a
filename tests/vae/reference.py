"""Small stock VAEs, and the fused chains in float64."""

import copy

import pytest
import torch
from torch.nn import functional as F

from calotype.vae import ops, specialise

_TWO_LEVELS = {
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
    "block_out_channels": [8, 12],
    "layers_per_block": 1,
    "norm_num_groups": 4,
}
_QWEN = {"base_dim": 8, "decoder_base_dim": 8}
VAES = {
    "flux1": ("AutoencoderKL", _TWO_LEVELS | {"use_quant_conv": False, "use_post_quant_conv": False}),
    "no attention": ("AutoencoderKL", _TWO_LEVELS | {"mid_block_add_attention": False}),
    "flux2": ("AutoencoderKLFlux2", _TWO_LEVELS),
    "flux2, small decoder": ("AutoencoderKLFlux2", _TWO_LEVELS | {"decoder_block_out_channels": [4, 8]}),
    "qwen 1": ("AutoencoderKLQwenImage", {"base_dim": 6, "num_res_blocks": 1}),
    "qwen 2.1": ("AutoencoderKLQwenImage21", {"base_dim": 6, "decoder_base_dim": 9}),
    "qwen 2.1, patches": (
        "AutoencoderKLQwenImage21",
        _QWEN
        | {"dim_mult": [1, 2, 2], "temperal_downsample": [False, False]}
        | {"patch_size": 4, "in_channels": 64, "out_channels": 64},
    ),
    "qwen 2.1, plain": ("AutoencoderKLQwenImage21", _QWEN | {"dim_mult": [1, 2, 4, 4, 4], "is_residual": False}),
}
# Half a unit in the last place, or a whole one in bfloat16, which the interpreter truncates to.
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}


def stock_vae(name, **changes):
    """Its norms' weights and biases are random too."""
    import diffusers

    torch.manual_seed(0)
    class_name, config = VAES[name]
    vae = getattr(diffusers, class_name)(**config | changes).eval().requires_grad_(False)
    for path, weight in vae.named_parameters():
        if "norm" in path:
            weight.add_(0.3 * torch.randn_like(weight))
    return vae


def picture_for(name, height=32, width=48):
    frames = [1] if "qwen" in name else []
    return torch.randn(1, 4 if "2.1" in name else 3, *frames, height, width)


def check_vae(stock, pixels, tolerance, device="cpu"):
    """Returns the specialised one."""
    ours = specialise(copy.deepcopy(stock).to(device))
    with torch.inference_mode():
        latents = stock.encode(pixels).latent_dist.mode()
        encoded = ours.encode(pixels.to(device)).latent_dist.mode()
        torch.testing.assert_close(encoded.cpu(), latents, rtol=0, atol=tolerance)
        decoded = ours.decode(latents.to(device)).sample
        torch.testing.assert_close(decoded.cpu(), stock.decode(latents).sample, rtol=0, atol=tolerance)
    return ours


def check_chains(dtype, shape, groups, device="cpu"):
    """With the kernels that are switched on. Each result is as near to float64's as one rounding leaves it."""
    generator = torch.Generator().manual_seed(0)
    count, channels, height, width = shape

    def draw(*sides):
        return torch.randn(sides, generator=generator).to(dtype)

    def check(result, expected):
        assert result.dtype == dtype and result.is_contiguous(memory_format=torch.channels_last)
        torch.testing.assert_close(result.cpu().double(), expected, rtol=_TOLERANCE[dtype], atol=1e-5)

    def there(tensor):
        return None if tensor is None else tensor.to(device, copy=True)

    slope = torch.linspace(-2, 2, count * height).view(count, 1, height, 1)  # so that tiles and pictures differ
    x = ops.channels_last((draw(*shape) + slope).to(dtype))
    x[0, :, 0, 0] = 0
    weight, bias, offset = draw(channels), draw(channels), draw(channels)
    shifted = x.double() + offset.double()[:, None, None]
    for own, exact, silu in ((None, x.double(), False), (offset, shifted, True)):
        activate = F.silu if silu else torch.clone
        normed = ops.group_norm(there(x), there(own), groups, there(weight), there(bias), 1e-6, silu)
        check(normed, activate(F.group_norm(exact, groups, weight.double(), bias.double(), 1e-6)))
        normed = ops.rms_norm(there(x), there(own), there(weight), silu)
        check(normed, activate(F.normalize(exact) * channels**0.5 * weight.double()[:, None, None]))

    residual = draw(*shape)  # with its channels first
    check(ops.add_residual(there(x), there(offset), there(residual)), shifted + residual)
    if height % 2 == width % 2 == 0:
        small = ops.channels_last(draw(count, 5, height // 2, width // 2))
        sources = torch.randint(5, (2, 2, channels), generator=generator, dtype=torch.int32)
        copies = F.pixel_shuffle(small[:, sources.permute(2, 0, 1).flatten()], 2)
        check(ops.add_doubled(there(x), there(offset), there(small), there(sources.flatten())), shifted + copies)


def check_a_mean_far_from_zero(device="cpu"):
    """In float32, the mean square less the squared mean would be off by more than the variance itself."""
    x = ops.channels_last(1e4 + torch.randn(1, 64, 90, 70, generator=torch.Generator().manual_seed(0))).to(device)
    ones = torch.ones(64, device=device)
    first, second = (ops.group_norm(x, None, 8, ones, 0 * ones, 1e-6, False).cpu() for _ in range(2))
    assert torch.equal(first, second)
    assert first.std().item() == pytest.approx(1, abs=1e-3)
    torch.testing.assert_close(first.double(), F.group_norm(x.cpu().double(), 8), rtol=0, atol=1e-2)
