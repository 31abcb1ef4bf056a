"""The cheaper forms of VAE layers equal the stock ones."""

import copy
from types import SimpleNamespace

import diffusers
import pytest
import torch

from calotype.errors import GenerationError
from calotype.models.base.family import NativeFamily
from calotype.vae import specialise
from calotype.vae.layers import DoublingConv, Half
from tests.vae.reference import VAES, check_vae, picture_for, stock_vae


@torch.inference_mode()
def test_doubling_then_convolving_is_one_transposed_convolution():
    torch.manual_seed(0)
    conv, x = torch.nn.Conv2d(5, 7, 3, padding=1), torch.randn(2, 5, 3, 4)
    torch.testing.assert_close(DoublingConv(conv)(x), conv(torch.nn.functional.interpolate(x, scale_factor=2.0)))


@pytest.mark.parametrize("name", VAES)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), pytest.param(torch.float64, 1e-5, marks=pytest.mark.full)]
)
def test_a_still_picture_encodes_and_decodes_as_in_diffusers(name, dtype, tolerance):
    ours = check_vae(stock_vae(name).to(dtype), picture_for(name).to(dtype), tolerance)
    assert isinstance(ours.encoder, Half) and isinstance(ours.decoder, Half)


@pytest.mark.parametrize(("name", "changes"), [("flux2", {"sample_size": 32}), ("qwen 1", {})])
def test_tiles_blend_as_in_diffusers(name, changes):
    stock = stock_vae(name, **changes)
    stock.enable_tiling(*((32, 32, 24, 24) if "qwen" in name else ()))
    check_vae(stock, picture_for(name, 40, 48), 1e-4)


@pytest.mark.parametrize("name", ["flux2", "qwen 1", "qwen 2.1"])
@torch.inference_mode()
def test_every_layer_leaves_the_channels_last_even_after_a_move(name):
    vae = copy.deepcopy(specialise(stock_vae(name))).double()
    layouts = []
    for layer in (*vae.encoder.layers, *vae.decoder.layers):
        layer.register_forward_hook(lambda layer, inputs, result: layouts.append(result.stride(1)))
    vae(picture_for(name).double())
    assert set(layouts) == {1}


@pytest.mark.parametrize(
    "build",
    [
        lambda: stock_vae("flux1", act_fn="gelu"),
        lambda: stock_vae("flux1", up_block_types=["AttnUpDecoderBlock2D"] * 2),
        lambda: stock_vae("qwen 1", attn_scales=[1.0]),
        lambda: diffusers.AutoencoderKLWan(base_dim=4),
    ],
    ids=["activation", "blocks", "attention", "class"],
)
def test_an_unknown_architecture_stays_stock(build):
    vae = build()
    before = list(vae.modules())
    assert list(specialise(vae).modules()) == before


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("where", ["latents", "pixels"])
def test_one_value_that_is_not_finite_fails_the_request(value, where):
    tensors = {"latents": torch.zeros(1, 4, 8), "pixels": torch.zeros(1, 3, 40, 40, dtype=torch.bfloat16)}
    tensors[where].view(-1)[17] = value
    family = SimpleNamespace(decode=lambda state, latents: tensors["pixels"])
    state = SimpleNamespace(latents=tensors["latents"], sampling=SimpleNamespace(output_type="pil"))
    with pytest.raises(GenerationError, match="NaN or infinite"):
        NativeFamily.post_decode(family, state)
