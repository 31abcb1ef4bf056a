"""Quantised engines against stock pipelines whose layers are rounded by hand, and engines without an encoder."""

import resource

import numpy as np
import pytest
import torch

import calotype
import calotype.engine
from calotype.config import DiffusionConfig
from calotype.inputs.checkpoint import DEMO_FOLDER, Checkpoint
from calotype.memory.movable import bytes_of
from tests.support import QWEN, assert_close, checkpoint, load_stock, media, oracle, stock
from tests.support.checkpoints import example_call
from tests.support.families import first_call
from tests.support.files import in_makers_layout, quantised, saved, weights_of
from tests.support.loras import make_lora
from tests.support.quantising import psnr, quantise_by_hand, quantised_stock, saved_as_gguf
from tests.support.random_loras import STRENGTH, add_layer
from training.evaluate import drawing_with, score_pictures

full = pytest.mark.full
KLEIN = "flux2-klein"
OTHERS = ("wan-i2v", "z-image", "qwen-image", "flux2", "flux3", "flux3-distilled", "krea2")
DEEP = ("z-image", "krea2")  # so many roundings follow one another that a change in the last bit alters them all


def call_of(family, **changes):
    usual = first_call(family) if family in OTHERS else example_call(family)
    return usual | {"seed": 0, "num_inference_steps": 2, "output_type": "np"} | changes


def assert_rounds_like(actual, reference, exact):
    """A rounded activation turns float32's last bit into a whole code now and then, so pixels cannot be bounded."""
    assert psnr(actual, reference) > psnr(reference, exact) + 6


@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param(KLEIN, {}),
        *(pytest.param(family, {}, marks=full) for family in (QWEN, "flux1", "wan2.2", *OTHERS)),
        *(pytest.param(family, {"family": "diffusers"}, marks=full) for family in ("flux1", "wan")),
        pytest.param("flux1", {"sequence_parallel_size": 2}, marks=full),
        pytest.param(QWEN, {"compile": True}, marks=full),
    ],
    ids=str,
)
def test_int8_is_the_plain_reference_also_with_loras(family, options, tmp_path):
    model = checkpoint(family)
    call = call_of(family)
    reference = quantised_stock(model, "int8")
    with calotype.Client(model, quantization="int8", **options) as client:
        expected = oracle(reference, **call)
        assert np.abs(expected - oracle(model, **call)).max() > 2e-3
        assert_close(media(client.generate(**call)), expected)

        layers = [(name, layer) for name, layer in reference.transformer.named_modules() if name.endswith("to_v")]
        lora = {}
        with torch.no_grad():
            for (name, layer), part in zip(layers, ("DoRA of rows", "DoRA of columns"), strict=False):
                lora |= add_layer([layer.weight], name, part)
        entry = {"path": saved(lora, tmp_path / "lora.safetensors"), "scale": STRENGTH, "target": "transformer"}
        assert_close(media(client.generate(**call, lora=entry)), oracle(reference, **call))


@full
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in (QWEN, KLEIN, "flux1", "wan", *OTHERS) if family not in DEEP),
        (KLEIN, {"attention_backend": "triton"}),
        ("flux1", {"sequence_parallel_size": 2}),
        ("flux1", {"family": "diffusers"}),
        (QWEN, {"compile": True}),
    ],
    ids=str,
)
def test_fp8_is_the_plain_reference_also_with_a_lora(family, options, tmp_path):
    model = checkpoint(family)
    call = call_of(family)
    if family.startswith("flux3"):  # its references pass many roundings, after a VAE whose last bits are not diffusers'
        del call["image"]
    reference = quantised_stock(model, "fp8", activations=True)
    exact = load_stock(model)
    with calotype.Client(model, quantization="fp8", **options) as client:
        assert client.stats()["fp8_products"]
        assert_rounds_like(media(client.generate(**call)), oracle(reference, **call), oracle(exact, **call))
        lora = make_lora(model, tmp_path / "lora.safetensors")
        for pipeline in (reference, exact):
            pipeline.load_lora_weights(lora)
        assert_rounds_like(media(client.generate(**call, lora=lora)), oracle(reference, **call), oracle(exact, **call))


@full
@pytest.mark.parametrize("method", ["fp8", "int8"])
def test_under_tensor_parallelism_rounding_costs_no_more(method):
    """Each rank scales its own share of a row, so the codes are not those of one device."""
    model = checkpoint(KLEIN)
    call = call_of(KLEIN)
    exact = oracle(model, **call)
    alone = psnr(oracle(quantised_stock(model, method, activations=method == "fp8"), **call), exact)
    with calotype.Client(model, quantization=method, tensor_parallel_size=2) as client:
        assert alone - 3 < psnr(client.generate(**call).images, exact) < alone + 6


@full
@pytest.mark.parametrize("family", [*DEEP, "flux3"])
def test_fp8_costs_a_deep_model_what_it_costs_the_plain_reference(family):
    model = checkpoint(family)
    call = call_of(family)
    exact = oracle(model, **call)
    by_hand = psnr(oracle(quantised_stock(model, "fp8", activations=True), **call), exact)
    with calotype.Client(model, quantization="fp8") as client:
        assert by_hand - 3 < psnr(client.generate(**call).images, exact) < by_hand + 3


@full
@pytest.mark.parametrize("options", [{}, {"family": "diffusers"}], ids=str)
def test_a_merged_lora_is_added_before_the_weights_are_rounded(options, tmp_path):
    model = checkpoint(KLEIN)
    reference = load_stock(model)
    with torch.no_grad():
        layer = reference.transformer.transformer_blocks[0].attn.to_v
        lora = add_layer([layer.weight], "transformer_blocks.0.attn.to_v", "kohya")
        lora |= add_layer(
            [reference.text_encoder.model.layers[0].mlp.up_proj.weight], "lora_te_layers_0_mlp_up_proj", "kohya"
        )
    merged = (saved(lora, tmp_path / "lora.safetensors"), STRENGTH)
    with calotype.Client(model, quantization="int8", merged_lora=merged, **options) as client:
        call = call_of(KLEIN)
        assert_close(client.generate(**call).images, oracle(quantise_by_hand(reference, "int8"), **call))


@full
@pytest.mark.parametrize(
    "options", [{}, {"tensor_parallel_size": 2}, {"family": "diffusers"}, {"compile": True}], ids=str
)
@pytest.mark.parametrize("kind", ["GGUF", "ComfyUI FP8", "ComfyUI int8"])
def test_a_quantised_file_stays_small_and_gives_the_picture_of_its_values(kind, options, tmp_path):
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    model = checkpoint("wan")
    tensors = in_makers_layout("wan", weights_of(model, "transformer"))
    if kind == "GGUF":
        file, values = saved_as_gguf(tensors, tmp_path / "a.gguf", lambda name: "Q8_0" if ".v." in name else "Q5_1")
    else:
        stored, values = quantised(tensors, kind)
        file = saved(stored, tmp_path / "a.safetensors")
    reference = load_stock(model)
    reference.transformer.load_state_dict(convert_wan_transformer_to_diffusers(values))
    blocks = bytes_of(reference.transformer.blocks)
    whole = sum(map(bytes_of, (reference.transformer, reference.text_encoder, reference.vae)))
    with calotype.Client(model, components={"transformer": file}, **options) as client:
        assert_close(client.generate(**call_of("wan")).frames, oracle(reference, **call_of("wan")))
        assert client.collective_rpc("weight_bytes")[0]["total"] < whole - 0.6 * blocks


@full
@pytest.mark.parametrize("method", ["fp8", "int8"])
def test_the_demo_draws_as_well(method):
    reference = load_stock(DEMO_FOLDER)
    defaults, _ = Checkpoint.find("demo").generation_defaults()

    def draw_exactly(prompt, seed, image):
        return (
            reference(prompt=prompt, generator=torch.Generator().manual_seed(seed), **defaults).images[0].convert("RGB")
        )

    seeds = range(10_000, 10_200)
    with calotype.Client("demo", quantization=method) as client:
        ours = score_pictures(drawing_with(client), seeds)
    exact = score_pictures(draw_exactly, seeds)
    passed = [sum(result.verdict.passed for result in results) for results in (ours, exact)]
    pairs = zip(ours, exact, strict=True)
    median = np.median(
        [psnr(np.asarray(a.picture.convert("RGB")) / 255, np.asarray(b.picture) / 255) for a, b in pairs]
    )
    print(f"{method}: {passed[0]} of {len(seeds)} pass against {passed[1]}, with a median PSNR of {median:.1f} dB")
    assert passed[0] >= passed[1] - 0.02 * len(seeds)
    assert 28 <= median < 70


@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param("wan", {}),
        *(pytest.param(family, {}, marks=full) for family in (QWEN, KLEIN, "flux1", "qwen-image", "wan-i2v", "flux2")),
        pytest.param("wan", {"family": "diffusers"}, marks=full),
    ],
    ids=str,
)
def test_callers_who_bring_embeddings_need_no_encoder(family, options, tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    for path in checkpoint(family).iterdir():
        if path.name.startswith("text_encoder"):
            (model / path.name).mkdir()
            (model / path.name / "config.json").symlink_to(path / "config.json")
        else:
            (model / path.name).symlink_to(path)
    config = stock(checkpoint(family)).transformer.config
    width = config.get("text_dim") or config.get("context_in_dim") or config.joint_attention_dim
    embeddings = {"prompt_embeds": torch.randn(1, 512 if family == "wan-i2v" else 9, width)}
    if family == "flux1":
        embeddings["pooled_prompt_embeds"] = torch.randn(1, config.pooled_projection_dim)
    if family in ("wan", "wan-i2v", KLEIN):
        embeddings["negative_prompt_embeds"] = torch.randn_like(embeddings["prompt_embeds"])
    encoders = dict.fromkeys(path.name for path in model.glob("text_encoder*"))
    with calotype.Client(model, components=encoders, **options) as client:
        with pytest.raises(
            calotype.InvalidRequestError, match="started without its text_encoder, so the request needs"
        ):
            client.generate(**call_of(family))
        call = call_of(family, prompt=None, **embeddings)
        assert_close(media(client.generate(**call)), oracle(checkpoint(family), **call))


@full
def test_a_pipeline_that_cannot_do_with_one_of_its_encoders_refuses_a_prompt():
    client = calotype.Client(checkpoint("sdxl"), components={"text_encoder": None})
    with client, pytest.raises(calotype.InvalidRequestError, match="so the request needs prompt_embeds"):
        client.generate("a fox", height=64, width=64, num_inference_steps=2)


@full
def test_running_out_of_memory_is_not_blamed_on_a_missing_encoder():
    side = 2**20  # its latents take 1 TiB
    limits = {"device": "cpu", "max_pixels": side**2}
    with calotype.Client(checkpoint("sd3"), components={"text_encoder_3": None}, **limits) as client:
        (worker,) = client.stats()["worker_pids"]
        resource.prlimit(worker, resource.RLIMIT_AS, (2**39, 2**39))  # a host that overcommits would grant them
        with pytest.raises(calotype.GenerationError, match="the pipeline ran out of memory"):
            client.generate("a fox", height=side, width=side, num_inference_steps=2)
        assert client.generate("a fox", height=64, width=64, num_inference_steps=2).images[0].size == (64, 64)


def test_flux_takes_both_encoders_or_neither():
    with pytest.raises(calotype.InvalidRequestError, match="leave out both or neither"):
        calotype.engine.DiffusionEngine(DiffusionConfig(str(checkpoint("flux1")), components={"text_encoder_2": None}))


@full
def test_offload_is_refused_on_a_cpu():
    with pytest.raises(calotype.InvalidRequestError, match="offload='blocks' needs a GPU"):
        calotype.Client("demo", device="cpu", offload="blocks")
