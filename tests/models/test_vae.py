"""The cheaper forms of VAE layers equal the stock ones."""

import copy

import diffusers
import pytest
import torch

from calotype.layers.upsampling import DoublingConv
from calotype.models.qwen_image.still_vae import specialise

SHAPES = {
    "published depth": {"base_dim": 6, "decoder_base_dim": 9},
    "patches": {"base_dim": 8, "decoder_base_dim": 8, "dim_mult": [1, 2, 2], "temperal_downsample": [False, False]}
    | {"patch_size": 4, "in_channels": 64, "out_channels": 64},
    "plain": {"base_dim": 8, "decoder_base_dim": 8, "dim_mult": [1, 2, 4, 4, 4], "is_residual": False},
}


@torch.inference_mode()
def test_doubling_then_convolving_is_one_transposed_convolution():
    torch.manual_seed(0)
    conv, x = torch.nn.Conv2d(5, 7, 3, padding=1), torch.randn(2, 5, 3, 4)
    torch.testing.assert_close(DoublingConv(conv)(x), conv(torch.nn.functional.interpolate(x, scale_factor=2.0)))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-5)])
def test_a_still_picture_encodes_and_decodes_as_in_diffusers(shape, dtype, tolerance):
    torch.manual_seed(0)
    stock = diffusers.AutoencoderKLQwenImage21(**SHAPES[shape]).to(dtype).requires_grad_(False)
    ours = specialise(copy.deepcopy(stock))
    pixels, latents = torch.randn(1, 4, 1, 32, 48, dtype=dtype), torch.randn(1, 64, 1, 2, 3, dtype=dtype)
    for run in (lambda vae: vae.encode(pixels).latent_dist.mode(), lambda vae: vae.decode(latents).sample):
        torch.testing.assert_close(run(ours), run(stock), rtol=0, atol=tolerance)
