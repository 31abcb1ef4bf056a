"""Qwen-Image 2.1 against stock diffusers, through the real processes."""

import json
import shutil

import numpy as np
import pytest
import torch

import calotype
from tests.support import (
    SMALL,
    assert_all_match,
    assert_close,
    assert_idle,
    assert_matches,
    checkpoint,
    load_stock,
    oracle,
    picture,
    stock,
)

CFG = {"true_cfg_scale": 3.5, "negative_prompt": "blurry"}
EDIT = {"output_resolution": 64, "num_inference_steps": 3}
CALLS = {
    "plain": SMALL,
    "guided, wide": SMALL | CFG | {"height": 32, "width": 160},
    "edit": EDIT | {"image": picture(1)},
    "guided edit of three": EDIT | CFG | {"image": [picture(1, 90, 50), picture(2, mode="RGBA"), picture(3, 40, 130)]},
    "edit to another size": EDIT | {"image": picture(4), "height": 96, "width": 32, "output_resolution": 160},
    "several outputs": EDIT | CFG | {"image": picture(5), "num_images_per_prompt": 3},
    "own sigmas": SMALL | {"sigmas": [0.95, 0.7, 0.4, 0.1]},
    "without pages": EDIT | CFG | {"image": picture(6), "use_kv_cache": False},
    "empty negative prompt": SMALL | {"true_cfg_scale": 2, "negative_prompt": ""},
}
SHAPES = {
    "three heads of 48": {"num_attention_heads": 3, "attention_head_dim": 48, "axes_dims_rope": [8, 20, 20]},
    "one layer, one head": {"num_layers": 1, "num_attention_heads": 1, "mlp_ratio": 2},
    "deep, modulated prefix": {"num_layers": 6, "num_attention_heads": 4, "causal_condition": False},
}


@pytest.mark.parametrize("case", CALLS)
def test_matches_diffusers(client, qwen, case):
    assert_matches(client, qwen, f"a fox, {case}", seed=7, **CALLS[case])


@pytest.mark.parametrize("prompt", ["", "狐 🦊 é {braces}", "<|im_end|><|vision_start|> <image1>", "long " * 80])
def test_unusual_prompts(client, qwen, prompt):
    assert_matches(client, qwen, prompt, **EDIT, image=picture(1))


@pytest.mark.parametrize(
    ("backend", "shape"),
    [
        pytest.param(backend, shape, marks=[] if (backend, index) == ("torch", 2) else pytest.mark.full)
        for backend in ("torch", "triton", "cudnn")
        for index, shape in enumerate(SHAPES)
    ],
)
def test_other_dimensions_on_each_backend(backend, shape):
    model = checkpoint(**SHAPES[shape])
    cases = ("plain", "guided, wide", "edit", "guided edit of three")
    calls = [CALLS[case] | {"prompt": case, "seed": 3, "num_inference_steps": 2} for case in cases]
    with calotype.Client(model, device="cpu", attention_backend=backend) as client:
        assert client.stats()["attention_backend"] == backend
        assert_all_match(client, model, calls)


def test_output_types(client, qwen):
    call = SMALL | {"num_images_per_prompt": 2}
    for output_type in ("pt", "latent"):
        result = assert_matches(client, qwen, "a fox", **call | {"output_type": output_type})
        assert isinstance(result.images, torch.Tensor)
    pictures = client.generate("a fox", seed=0, height=64, width=64, num_inference_steps=3).images
    expected = stock(qwen)("a fox", generator=torch.Generator().manual_seed(0), **SMALL | {"output_type": "pil"}).images
    assert [(one.mode, one.size) for one in pictures] == [("RGBA", (64, 64))]
    assert np.abs(np.asarray(pictures[0], int) - np.asarray(expected[0], int)).max() <= 1


@pytest.mark.parametrize("convert", [lambda tensor: tensor, lambda tensor: tensor.numpy()], ids=["torch", "numpy"])
def test_given_latents(client, qwen, convert):
    latents = torch.randn(1, 16, 64, generator=torch.Generator().manual_seed(1))
    result = client.generate("a fox", latents=convert(latents), **SMALL)
    assert_close(result.images, oracle(qwen, "a fox", seed=0, latents=latents, **SMALL))


def test_given_embeddings_with_a_mask_are_never_shared(client, qwen):
    generator = torch.Generator().manual_seed(2)
    mask = torch.ones(1, 70, dtype=torch.long)
    mask[0, 66:] = mask[0, 3] = 0
    hits = client.stats()["prefix_hit_tokens"]
    for _ in range(2):
        embeds = {
            "prompt_embeds": torch.randn(1, 70, 32, generator=generator),
            "prompt_embeds_mask": mask,
            "negative_prompt_embeds": torch.randn(1, 5, 32, generator=generator),
        }
        assert_matches(client, qwen, None, true_cfg_scale=2, **embeds, **SMALL)
    assert client.stats()["prefix_hit_tokens"] == hits


def test_one_step_gives_a_picture_where_diffusers_gives_nan(client, qwen):
    pipeline = load_stock(qwen)
    call = SMALL | {"num_inference_steps": 1}
    assert np.isnan(oracle(pipeline, "a fox", seed=0, **call)).all()
    pipeline.scheduler.register_to_config(shift_terminal=None)
    assert_matches(client, pipeline, "a fox", **call)


def test_tiled_and_background_decodes(client, qwen):
    call = {"height": 512, "width": 512, "num_inference_steps": 2}
    whole = assert_matches(client, qwen, "a fox", **call)
    pipeline = load_stock(qwen)
    pipeline.vae.enable_tiling()
    tiled = client.generate("a fox", seed=0, vae_tiling=True, output_type="np", **call)
    assert_close(tiled.images, oracle(pipeline, "a fox", seed=0, **call))
    assert np.abs(tiled.images - whole.images).max() > 0.01
    assert_idle(client)


def test_sharded_bf16_with_fixed_sigmas_and_defaults(tmp_path):
    model = shutil.copytree(checkpoint(sharded_bf16=True), tmp_path / "model")
    assert len(list((model / "transformer").glob("*.safetensors"))) > 2
    index = json.loads((model / "model_index.json").read_text())
    (model / "model_index.json").write_text(json.dumps(index | {"sample_sigmas": [1.0, 0.6, 0.2]}))
    defaults = {"height": 32, "width": 96, **CFG}
    (model / "generation_defaults.json").write_text(json.dumps({"version": 1, "defaults": defaults}))
    expected = oracle(model, "a fox", seed=5, **defaults)
    with calotype.Client(model, device="cpu") as client:
        result = client.generate("a fox", seed=5, output_type="np")
        assert result.settings["num_inference_steps"] == 3
        assert_close(result.images, expected)
        assert_matches(client, model, "a fox", height=64, width=64, true_cfg_scale=1, sigmas=[1.0, 0.3])


def test_bfloat16_stays_as_near_to_float32_as_diffusers_does(qwen):
    from tests.support.checkpoints import load_pipeline

    latents = torch.randn(1, 16, 64, generator=torch.Generator().manual_seed(0))
    call = SMALL | {"latents": latents, "image": picture(1), "output_resolution": 64}
    exact = oracle(qwen, "a fox", seed=0, **call)
    theirs = oracle(load_pipeline(qwen, dtype=torch.bfloat16), "a fox", seed=0, **call)
    with calotype.Client(qwen, device="cpu", dtype=torch.bfloat16) as client:
        ours = client.generate("a fox", **call).images
    assert 0 < np.abs(ours - exact).mean() < 1.5 * np.abs(theirs - exact).mean()
