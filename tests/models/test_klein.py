"""FLUX.2 klein and klein KV against stock diffusers, in every state of the prefix cache and every layout."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import calotype
from tests.support import (
    SMALL,
    assert_all_match,
    assert_close,
    assert_idle,
    assert_matches,
    assert_scheduler_matches,
    checkpoint,
    load_stock,
    media,
    oracle,
    picture,
    steering,
)
from tests.support.loras import lora_oracle, lora_tensors, make_lora

KV, PLAIN = "flux2-klein-kv", "flux2-klein"
QUICK = SMALL | {"max_sequence_length": 48}
PAGE, POOL = 16, 4
"""A 64x64 reference is one page, so the pool holds four."""


@pytest.fixture(scope="module")
def kv():
    with steering.start(checkpoint(KV), page_size=PAGE, kv_cache_pages=POOL) as client:
        yield client


@pytest.fixture(scope="module")
def plain():
    with steering.start(checkpoint(PLAIN)) as client:
        yield client


@pytest.fixture(params=[KV, PLAIN])
def either(request):
    return request.getfixturevalue("kv" if request.param == KV else "plain"), checkpoint(request.param)


def references(*seeds):
    return [picture(seed) for seed in seeds]


def hit_tokens(client, image, prompt="a fox", **arguments):
    """Check a KV edit against diffusers, and return how many of its tokens came from the cache."""
    call = QUICK | {"prompt": prompt, "image": image, "seed": 0} | arguments
    before = client.stats()["prefix_hit_tokens"]
    assert_close(media(client.generate(**call)), lora_oracle(checkpoint(KV), **call))
    return client.stats()["prefix_hit_tokens"] - before


def test_the_default_text_length_and_guidance(either):
    assert_matches(*either, "a red fox", height=64, width=48, num_inference_steps=2)


def test_default_steps(kv, plain):
    for client, steps in ((kv, 4), (plain, 50)):
        job = client.submit("", height=16, width=16, max_sequence_length=32)
        assert {event.total_steps for event in job} == {steps}


def test_a_mixed_batch(either):
    client, model = either
    uneven = [picture(1, 90, 70), picture(2, 64, 100, "RGBA")]
    calls = [
        QUICK | {"prompt": "a long run", "seed": 0, "num_inference_steps": 8},
        QUICK
        | {"prompt": "cropped, and sized by the first", "seed": 1, "image": uneven, "height": None, "width": None},
        QUICK | {"prompt": "two outputs", "seed": 2, "image": picture(3), "num_images_per_prompt": 2, "width": 32},
        QUICK | {"prompt": "sigmas \u732b", "seed": 3, "sigmas": [1.0, 0.7, 0.2], "num_inference_steps": 30},
        QUICK | {"prompt": "cut short " * 20, "seed": 4, "max_sequence_length": 21},
        QUICK | {"prompt": "other layers", "seed": 5, "text_encoder_out_layers": (0, 27, 5)},
    ]
    before = client.stats()["forward_passes"]
    assert_all_match(client, model, calls)
    assert client.stats()["forward_passes"] - before < 8 + 3 * 5, "no two requests shared a forward"
    assert_idle(client)


def test_guided_and_unguided_requests_together(plain):
    scales = enumerate((1.0, 2.5, 7.0))
    calls = [
        QUICK | {"prompt": "a fox", "seed": s, "guidance_scale": scale, "image": picture(s)} for s, scale in scales
    ]
    assert_all_match(plain, checkpoint(PLAIN), calls)


def test_given_latents_and_embeddings(either):
    client, model = either
    generator = torch.Generator().manual_seed(0)
    given = {
        "latents": torch.randn(1, 128, 4, 4, generator=generator),
        "prompt_embeds": torch.randn(1, 7, 96, generator=generator),
    }
    assert_matches(client, model, image=picture(4), **QUICK, **given)
    if model == checkpoint(PLAIN):
        negative = torch.randn(1, 11, 96, generator=generator)
        assert_matches(client, model, negative_prompt_embeds=negative, **QUICK, **given)


@pytest.mark.parametrize("output_type", ["pt", "latent", "pil"])
def test_output_types(kv, output_type):
    call = QUICK | {"prompt": "a fox", "seed": 1, "width": 96, "output_type": output_type}
    images = kv.generate(**call).images
    if output_type == "pil":
        expected = oracle(checkpoint(KV), **call | {"output_type": "np"})
        assert np.abs(np.asarray(images[0]) - 255 * expected[0]).max() <= 1
    else:
        assert isinstance(images, torch.Tensor)
        assert_close(images, oracle(checkpoint(KV), **call))


def test_vae_tiling_is_for_one_request(kv):
    tiled = load_stock(checkpoint(KV))
    tiled.vae.enable_tiling()
    wide = QUICK | {"height": 16, "width": 1056}  # a tile is 1024 pixels wide
    result = media(kv.generate("a fox", seed=0, vae_tiling=True, **wide))
    assert_close(result, oracle(tiled, "a fox", seed=0, **wide))
    assert np.abs(result - media(assert_matches(kv, checkpoint(KV), "a fox", **wide))).max() > 0.01


def assert_fast_quality_skips(client, model):
    """Random weights change much with time, so the second sigma is close enough to the first to be skipped."""
    call = QUICK | {"prompt": "a fox", "seed": 0, "image": picture(5), "sigmas": [1.0, 0.997, 0.5, 0.2]}
    fast, exact = client.submit(quality="fast", **call), client.submit(**call)
    expected = oracle(model, **call)
    assert_close(media(exact.result(300)), expected)
    assert 1e-5 < np.abs(media(fast.result(300)) - expected).mean() < 0.01


def test_fast_quality_skips_blocks_and_leaves_its_neighbour_exact(either):
    assert_fast_quality_skips(*either)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"image": picture(0, 63, 64)}, "63x64.* at least 64"),
        ({"image": picture(0, 520, 64)}, "aspect ratio up to 8"),
        ({"height": 72}, "multiple of 16"),
        ({"guidance_scale": 2.0}, "guidance_scale"),
        ({"negative_prompt": "blur"}, "negative_prompt"),
        ({"text_encoder_out_layers": [9, 18]}, "3 layers"),
        ({"text_encoder_out_layers": [9, 18, 28]}, "0 to 27"),
        ({"latents": torch.zeros(1, 128, 4, 5)}, r"shape \(1, 128, 4, 4\)"),
        ({"prompt_embeds": torch.zeros(1, 4, 96)}, "either prompt or prompt_embeds"),
    ],
)
def test_bad_arguments(kv, arguments, message):
    with pytest.raises(calotype.InvalidRequestError, match=message):
        kv.generate("a fox", **QUICK | arguments)


def test_references_are_computed_once_for_any_prompt_size_and_schedule(kv):
    assert hit_tokens(kv, references(10, 11)) == 0
    other = {"seed": 5, "width": 96, "num_inference_steps": 2, "max_sequence_length": 40}
    assert hit_tokens(kv, references(10, 11), "a cat", **other) == 32


def test_only_the_same_whole_list_of_references_hits(kv):
    first, second = references(12, 13)
    changed = second.copy()
    changed.putpixel((63, 63), tuple(value ^ 1 for value in second.getpixel((63, 63))))
    for others in ([first, changed], [second, first], [first], [first, second, picture(14)]):
        hit_tokens(kv, [first, second])
        assert hit_tokens(kv, others) == 0


def test_only_the_same_adapter_and_scale_hit(kv, tmp_path):
    a, b = (make_lora(checkpoint(KV), tmp_path / f"{seed}.safetensors", seed) for seed in (1, 2))
    image = picture(15)
    assert hit_tokens(kv, image) == 0
    assert [hit_tokens(kv, image, lora=lora) for lora in (a, b, (a, 0.5), a)] == [0, 0, 0, 16]
    assert hit_tokens(kv, image) == 16


@pytest.mark.parametrize(("intruders", "kept"), [(1, 32), (2, 32), (3, 16), (4, 0)])
def test_eviction_takes_the_tail_first_and_the_rest_still_hits(kv, intruders, kept):
    own = references(20 + intruders, 30 + intruders)
    assert hit_tokens(kv, own) == 0
    kv.generate("a cat", image=references(*range(100 * intruders, 101 * intruders)), **QUICK)
    assert hit_tokens(kv, own) == kept


def test_a_hit_that_ends_inside_a_reference(kv):
    own = [picture(40), picture(41, 80, 80)]
    assert hit_tokens(kv, own) == 0
    kv.generate("a cat", image=picture(42, 128, 64), **QUICK)
    assert hit_tokens(kv, own) == 2 * PAGE
    assert hit_tokens(kv, own) == 16 + 25


def test_a_preempted_edit_refills_its_pages(kv):
    slow = QUICK | {"prompt": "slow", "seed": 0, "image": references(50, 51, 52), "num_inference_steps": 60}
    urgent = QUICK | {"prompt": "urgent", "seed": 1, "image": references(53, 54, 55)}
    before = kv.stats()
    with steering.hold("step", prompt="slow", after=1) as gate:
        job = kv.submit(**slow)
        gate.wait()
        passing = kv.submit(**urgent)
    result = passing.result(300)
    assert_close(media(job.result(300)), oracle(checkpoint(KV), **slow))
    assert_close(media(result), oracle(checkpoint(KV), **urgent))
    after = kv.stats()
    assert after["preemptions"] > before["preemptions"]
    assert after["prefix_hit_tokens"] - before["prefix_hit_tokens"] == 16, "it should come back to its first page"
    assert_idle(kv)


def test_the_plain_variant_stores_nothing_and_survives_preemption(plain, tmp_path):
    call = QUICK | {"prompt": "slow", "seed": 0, "image": references(1, 2), "num_inference_steps": 30}
    before = plain.stats()["preemptions"]
    # Another kind of batch, which cannot share the slow request's forward.
    lora = make_lora(checkpoint(PLAIN), tmp_path / "lora.safetensors")
    with steering.hold("step", prompt="slow", after=1) as gate:
        job = plain.submit(**call)
        gate.wait()
        assert plain.stats()["kv_pages_in_use"] == 0
        urgent = plain.submit("urgent", lora=lora, **QUICK)
    urgent.result(300)
    assert_close(media(job.result(300)), oracle(checkpoint(PLAIN), **call))
    assert_matches(plain, checkpoint(PLAIN), "again", image=references(1, 2), **QUICK)
    assert plain.stats()["preemptions"] > before
    assert plain.stats()["prefix_hit_tokens"] == 0


@pytest.mark.full
def test_the_triton_backend():
    with steering.start(checkpoint(KV), attention_backend="triton") as client:
        assert [hit_tokens(client, references(1, 2), num_inference_steps=2) for _ in range(2)] == [0, 32]


@pytest.mark.full
def test_a_large_reference_shrinks(plain):
    call = QUICK | {"num_inference_steps": 1, "guidance_scale": 1.0}
    assert_matches(plain, checkpoint(PLAIN), "a fox", image=picture(0, 1301, 907), **call)


@pytest.mark.full
def test_a_distilled_checkpoint_in_bf16_shards_with_a_guidance_embedder_and_left_padding(tmp_path):
    model = shutil.copytree(checkpoint(PLAIN, sharded_bf16=True, guidance_embeds=True), tmp_path / "model")
    changes = {"model_index.json": {"is_distilled": True}, "tokenizer/tokenizer_config.json": {"padding_side": "left"}}
    for name, change in changes.items():
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | change))
    call = QUICK | {"prompt": "a fox", "seed": 0, "image": picture(1), "max_sequence_length": 64}
    with steering.start(model) as client:
        assert_matches(client, model, **call)
    stock = load_stock(model).to(torch.bfloat16)
    with steering.start(model, dtype="bfloat16") as client:
        ours, theirs = media(client.generate(**call)), oracle(stock, **call)
    # Rounding differs between kernels, so the measure is how far diffusers' own bf16 is from its float32.
    noise = torch.randn(1, 128, 4, 4, generator=torch.Generator().manual_seed(0), dtype=torch.bfloat16)
    exact = oracle(model, latents=noise, **call)
    assert np.abs(ours - exact).mean() < 2 * np.abs(theirs - exact).mean()


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        (KV, {"tensor_parallel_size": 2}),
        (KV, {"sequence_parallel_size": 3}),
        (PLAIN, {"cfg_parallel_size": 2}),
        (PLAIN, {"tensor_parallel_size": 2, "sequence_parallel_size": 2}),
    ],
    ids=["tensor", "sequence", "guidance", "tensor-sequence"],
)
def test_parallel_layouts(family, layout, tmp_path):
    model = checkpoint(family, num_attention_heads=12, attention_head_dim=16, axes_dims_rope=[4] * 4)
    tensors = lora_tensors(model)
    generator = torch.Generator().manual_seed(0)
    for key in [key for key in tensors if "lora_B" in key]:
        tensors[key.replace(".weight", ".bias")] = 0.1 * torch.randn(len(tensors[key]), generator=generator)
    save_file(tensors, lora := str(tmp_path / "biased.safetensors"))
    edit = QUICK | {"prompt": "a fox", "seed": 1, "image": [picture(1), picture(2, 80, 80)]}
    calls = [
        edit,
        edit | {"prompt": "a cat", "num_images_per_prompt": 2, "width": 48},
        QUICK | {"prompt": "a dog", "seed": 2} | ({"guidance_scale": 1.0} if family == PLAIN else {}),
    ]
    with steering.start(model, **layout) as client:
        assert_all_match(client, model, calls)
        assert client.stats()["prefix_hit_tokens"] == (16 + 25 if family == KV else 0)
        # Two tokens in all, so that ranks are left without a stream, or without anything.
        assert_matches(client, model, "a", **QUICK | {"height": 16, "width": 16, "max_sequence_length": 1})
        assert_close(media(client.generate(lora=lora, **edit)), lora_oracle(model, lora, **edit))
        assert_fast_quality_skips(client, model)
        assert_idle(client)


FLOW = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
FIXED = {"use_dynamic_shifting": False}


@pytest.mark.parametrize(
    ("request_", "changes"),
    [
        ({"flow_shift": 1.5}, FIXED | {"shift": 1.5}),
        ({"scheduler": "UniPCMultistepScheduler"}, FLOW),
        ({"scheduler": "DPMSolverMultistepScheduler"}, FLOW),
        ({"scheduler": "DPMSolverSinglestepScheduler"}, FLOW),
        ({"scheduler": "UniPCMultistepScheduler", "flow_shift": 2}, FLOW | FIXED | {"flow_shift": 2}),
    ],
)
def test_a_requests_own_scheduler(plain, request_, changes):
    assert_scheduler_matches(plain, checkpoint(PLAIN), QUICK | {"prompt": "a fox", "seed": 0}, request_, changes)


def test_a_stochastic_scheduler_repeats_with_its_seed(plain):
    call = QUICK | {"prompt": "a fox", "seed": 0, "scheduler": "FlowMatchLCMScheduler"}
    alone = media(plain.generate(**call))
    for job in steering.submit_together(plain, [call, call]):
        assert_close(media(job.result(300)), alone)
    assert np.abs(alone - media(plain.generate(**call | {"scheduler": None}))).max() > 0.02


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scheduler": "UniPCMultiStepScheduler"}, "did you mean 'UniPCMultistepScheduler'"),
        ({"scheduler": "os.system"}, "the name of a class of diffusers"),
        ({"scheduler": "DDIMScheduler"}, "predicts a flow, which DDIMScheduler cannot follow"),
        ({"scheduler": "DEISMultistepScheduler"}, "cannot follow; these can: FlowMatchEuler"),
        ({"scheduler": "FlowMatchHeunDiscreteScheduler"}, "two forwards a step"),
        ({"scheduler": "DPMSolverMultistepScheduler", "sigmas": [1, 0.5]}, "takes no sigmas"),
        ({"flow_shift": 0}, "flow_shift must be a number"),
    ],
)
def test_a_scheduler_that_cannot_serve(plain, arguments, message):
    with pytest.raises(calotype.InvalidRequestError, match=message):
        plain.generate("a fox", **QUICK | arguments)
