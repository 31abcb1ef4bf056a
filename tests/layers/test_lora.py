"""Per-request LoRA against diffusers' `load_lora_weights`: combinations, file formats and refusals."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import calotype
from calotype.inputs.lora_files import resolve_loras
from calotype.loader.lora import read_factors
from tests.support import QWEN, SMALL, assert_close, assert_idle, checkpoint, media, oracle, picture, steering
from tests.support.loras import adapted, lora_oracle, lora_tensors, make_lora

KLEIN = "flux2-klein-kv"
EDIT = SMALL | {"prompt": "a fox", "seed": 0, "image": picture(0)}
CALLS = {QWEN: EDIT | {"output_resolution": 64}, KLEIN: EDIT | {"max_sequence_length": 48}}
QUERY = "transformer.transformer_blocks.0.attn.to_q"


@pytest.fixture(scope="module")
def klein():
    with steering.start(checkpoint(KLEIN), max_loras=2) as client:
        yield client


@pytest.fixture
def engine(request, family):
    return request.getfixturevalue("client" if family == QWEN else "klein")


@pytest.fixture
def write(tmp_path):
    def write(tensors, config=None):
        metadata = {"format": "pt"}
        if config is not None:
            metadata["lora_adapter_metadata"] = json.dumps({f"transformer.{k}": v for k, v in config.items()})
        save_file({key: tensor.clone() for key, tensor in tensors.items()}, tmp_path / "lora.safetensors", metadata)
        return str(tmp_path / "lora.safetensors")

    return write


def assert_adapts(client, family, lora):
    expected = lora_oracle(checkpoint(family), lora, **CALLS[family])
    assert np.abs(expected - oracle(checkpoint(family), **CALLS[family])).max() > 0.02, "diffusers ignored the adapter"
    assert_close(media(client.generate(lora=lora, **CALLS[family])), expected)


@pytest.mark.parametrize("family", [QWEN, KLEIN])
def test_base_and_adapters_in_flight_together(engine, family, tmp_path):
    model, call = checkpoint(family), CALLS[family]
    a, b = make_lora(model, tmp_path / "a.safetensors", 1), make_lora(model, tmp_path / "b.safetensors", 2, rank=2)
    engine.generate(**call)
    before = media(engine.generate(**call))
    loras = [None, a, b, [a, b], [(a, 0.5), (b, -1.5)], None]
    results = [media(job.result(300)) for job in [engine.submit(lora=lora, **call) for lora in loras]]
    for lora, result in zip(loras, results, strict=True):
        assert_close(result, lora_oracle(model, lora, **call))
    assert all(np.abs(results[i] - results[j]).max() > 0.02 for i in range(5) for j in range(i))
    assert np.array_equal(media(engine.generate(**call)), before)
    assert_idle(engine)


def test_more_adapters_in_flight_than_the_cache_holds(klein, tmp_path):
    model, call = checkpoint(KLEIN), CALLS[KLEIN]
    loras = [make_lora(model, tmp_path / f"{seed}.safetensors", seed) for seed in range(3)]
    for lora, job in [(lora, klein.submit(lora=lora, **call)) for lora in loras * 2]:
        assert_close(media(job.result(300)), lora_oracle(model, lora, **call))
    with pytest.raises(calotype.InvalidRequestError, match="3 adapters and max_loras is 2"):
        klein.generate(lora=loras, **call)


def test_a_rewritten_file_is_another_adapter(klein, tmp_path):
    for seed in (1, 2):
        make_lora(checkpoint(KLEIN), tmp_path / "same.safetensors", seed)
        assert_adapts(klein, KLEIN, str(tmp_path / "same.safetensors"))


def test_a_file_that_changes_under_a_request_never_runs_in_its_place(klein, tmp_path):
    lora = make_lora(checkpoint(KLEIN), tmp_path / "same.safetensors", 1)
    others = [make_lora(checkpoint(KLEIN), tmp_path / f"{seed}.safetensors", seed) for seed in (2, 3)]
    with steering.hold("step", after=1) as gate:
        job = klein.submit(lora=lora, **CALLS[KLEIN] | {"num_inference_steps": 1000})
        gate.wait()
        make_lora(checkpoint(KLEIN), lora, 4)
        passing = klein.submit(lora=others, **CALLS[KLEIN])  # pushes the first version out of the cache
    passing.result(300)
    with pytest.raises(calotype.InvalidRequestError, match="changed after the request was accepted"):
        job.result(300)


def renamed(tensors, *replacements):
    for old, new in replacements:
        tensors = {key.replace(old, new): tensor for key, tensor in tensors.items()}
    return tensors


def with_alphas(tensors, down):
    layers = [key.removesuffix(down) for key in tensors if key.endswith(down)]
    return tensors | {f"{layer}.alpha": torch.tensor(2.0 + 3 * (n % 3)) for n, layer in enumerate(layers)}


def kohya(tensors):
    """From keys without a prefix."""
    flat = {}
    for key, tensor in tensors.items():
        layer, _, factor = key.partition(".lora_")
        flat[f"lora_unet_{layer.replace('.', '_')}.lora_{'down' if factor[0] == 'A' else 'up'}.weight"] = tensor
    return with_alphas(flat, ".lora_down.weight")


def random_factors(shapes, rank=4):
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, (outputs, inputs) in shapes.items():
        tensors[f"{name}.lora_A.weight"] = torch.randn(rank, inputs, generator=generator) / math.sqrt(inputs)
        tensors[f"{name}.lora_B.weight"] = 0.2 * torch.randn(outputs, rank, generator=generator)
    return tensors


def original_klein():
    """With the layer names of the model's makers, who fuse q, k and v."""
    return random_factors(
        {
            "double_blocks.0.img_attn.qkv": (192, 64),
            "double_blocks.1.txt_attn.qkv": (192, 64),
            "double_blocks.1.img_mlp.0": (384, 64),
            "single_blocks.1.linear1": (576, 64),
            "single_blocks.0.linear2": (64, 256),
            "img_in": (64, 128),
        }
    )


def qwen_attention():
    return renamed(lora_tensors(checkpoint(QWEN), layers="attn"), ("transformer.transformer_", "transformer_"))


def prefixed(prefix, tensors):
    return {prefix + key: tensor for key, tensor in tensors.items()}


def mixed_ranks():
    return lora_tensors(checkpoint(KLEIN), layers="attn") | lora_tensors(checkpoint(KLEIN), rank=2, layers="to_v")


def biased():
    tensors = lora_tensors(checkpoint(KLEIN), layers="attn")
    return tensors | {key.replace(".weight", ".bias"): up[:, 0] for key, up in tensors.items() if "lora_B" in key}


TARGETS = {"target_modules": ["to_q", "to_k", "to_v"]}
PATTERNS = TARGETS | {"r": 4, "lora_alpha": 6, "rank_pattern": {"to_v": 2}, "alpha_pattern": {r"0\.attn\.to_[qk]": 1}}
FORMATS = {
    "alpha": (KLEIN, lambda: lora_tensors(checkpoint(KLEIN), layers="to_[qkv]$"), TARGETS | {"r": 4, "lora_alpha": 10}),
    "mixed ranks": (KLEIN, mixed_ranks, None),
    "patterns": (KLEIN, mixed_ranks, PATTERNS),
    "rslora": (KLEIN, mixed_ranks, PATTERNS | {"use_rslora": True}),
    "bias": (KLEIN, biased, None),
    "bf16": (KLEIN, lambda: {key: tensor.bfloat16() for key, tensor in mixed_ranks().items()}, None),
    "lora.down": (KLEIN, lambda: renamed(mixed_ranks(), ("lora_A", "lora.down"), ("lora_B", "lora.up")), None),
    "klein kohya": (KLEIN, lambda: kohya(original_klein()), None),
    "klein comfy": (KLEIN, lambda: prefixed("diffusion_model.", original_klein()), None),
    "klein peft": (KLEIN, lambda: prefixed("base_model.model.", original_klein()), None),
    "qwen kohya": (QWEN, lambda: kohya(qwen_attention()), None),
    "qwen comfy": (QWEN, lambda: with_alphas(prefixed("diffusion_model.", qwen_attention()), ".lora_A.weight"), None),
    "qwen default": (QWEN, lambda: renamed(qwen_attention(), (".weight", ".default.weight")), None),
}


@pytest.mark.parametrize(("family", "tensors", "config"), FORMATS.values(), ids=FORMATS)
def test_file_formats(engine, family, write, tensors, config):
    assert_adapts(engine, family, (write(tensors(), config), 0.8))


def plain_and(key, *shape):
    return lambda: mixed_ranks() | {key: torch.ones(shape)}


REFUSALS = {
    "DoRA weights": (plain_and(f"{QUERY}.dora_scale", 64), None),
    "DoRA weights, such as .*magnitude": (plain_and(f"{QUERY}.lora_magnitude_vector", 64), None),
    "LoKr": (plain_and(f"{QUERY}.lokr_w1", 4, 4), None),
    "text-encoder": (plain_and("text_encoder.layers.0.self_attn.q_proj.lora_A.weight", 4, 32), None),
    "norm_q.weight is not a LoRA factor": (plain_and("transformer.transformer_blocks.0.attn.norm_q.weight", 32), None),
    "to_q maps 64 to 64": (plain_and(f"{QUERY}.lora_A.weight", 4, 65), None),
    r"\(64, 3\) do not fit": (plain_and(f"{QUERY}.lora_B.weight", 64, 3), None),
    "x_embedder.lora_B.weight is missing": (plain_and("transformer.x_embedder.lora_A.weight", 4, 128), None),
    "blocks.7.* matches no layer": (lambda: renamed(mixed_ranks(), ("blocks.1", "blocks.7")), None),
    "unet.* matches no layer": (lambda: renamed(mixed_ranks(), ("transformer.", "unet.")), None),
    "it matches no layer": (dict, None),
    "modulation_lin.* matches no layer": (
        lambda: kohya(original_klein() | random_factors({"single_stream_modulation.lin": (192, 64)})),
        None,
    ),
    "rank 2 where the file's metadata says 4": (mixed_ranks, {"r": 4, "lora_alpha": 4}),
    "pissa": (mixed_ranks, PATTERNS | {"init_lora_weights": "pissa"}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_be_applied_is_refused(klein, write, message):
    tensors, config = REFUSALS[message]
    with pytest.raises(calotype.InvalidRequestError, match=message):
        klein.generate(lora=write(tensors(), config), **CALLS[KLEIN])


@pytest.mark.parametrize("family", [QWEN, KLEIN])
def test_a_bad_adapter_fails_its_request_alone(engine, family, tmp_path):
    model, call = checkpoint(family), CALLS[family] | {"num_inference_steps": 10}
    (tmp_path / "damaged.safetensors").write_bytes(b"not a safetensors file")
    foreign = make_lora(checkpoint(KLEIN if family == QWEN else QWEN), tmp_path / "foreign.safetensors")
    good = make_lora(model, tmp_path / "good.safetensors")
    neighbour = engine.submit(lora=good, **call)
    bad = {
        "does not exist": str(tmp_path / "absent.safetensors"),
        "damaged.safetensors": str(tmp_path / "damaged.safetensors"),
        "matches no layer": [good, foreign],
        "must hold one .safetensors file": str(tmp_path),
        "scale must be a number": (good, math.nan),
    }
    for message, lora in bad.items():
        with pytest.raises(calotype.InvalidRequestError, match=message):
            engine.generate(lora=lora, **call)
    assert_close(media(neighbour.result(300)), lora_oracle(model, good, **call))
    assert_idle(engine)


def test_wan_differences_are_kept_or_refused_unless_they_are_zero(write):
    query = random_factors({"diffusion_model.blocks.0.self_attn.q": (64, 64)})
    query["diffusion_model.blocks.0.self_attn.q.diff_b"] = torch.ones(64)
    for key in ("diffusion_model.blocks.0.self_attn.norm_q.diff", "diffusion_model.patch_embedding.diff_b"):
        factors = read_factors(write(query | {key: torch.zeros(64)}), "WanLoraLoaderMixin")
        assert list(factors) == ["transformer.blocks.0.attn1.to_q"]
        assert factors["transformer.blocks.0.attn1.to_q"].bias.sum() == 64
        with pytest.raises(ValueError, match=key):
            read_factors(write(query | {key: torch.ones(64)}), "WanLoraLoaderMixin")


def test_folders_and_hub_ids_name_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--someone--style", "0" * 40
    snapshot = repository / "snapshots" / commit
    for path in (snapshot / "style.safetensors", snapshot / "old" / "early.safetensors", repository / "refs" / "main"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(commit)
    names = [str(snapshot), "someone/style", "someone/style/old/early.safetensors"]
    found = [Path(lora.path).relative_to(snapshot).as_posix() for lora in resolve_loras(names, 8)]
    assert found == ["style.safetensors", "style.safetensors", "old/early.safetensors"]
    with pytest.raises(calotype.InvalidRequestError, match="cannot get someone/else"):
        resolve_loras("someone/else", 8)


@pytest.mark.full
def test_reading_needs_no_peft(write):
    script = (
        "import sys; sys.modules['peft'] = None; from calotype.loader.lora import read_factors;"
        f"print(len(read_factors({write(kohya(original_klein()))!r}, 'Flux2LoraLoaderMixin')))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "10"


@pytest.mark.full
def test_two_experts_and_a_patch_convolution(write, tmp_path):
    model = checkpoint("wan2.2")
    call = {"prompt": "a fox", "seed": 0, "height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 4}
    patch = random_factors({"transformer.patch_embedding": (64, 64)})
    tensors = lora_tensors(model) | {
        key: tensor.view((4, 16, 1, 2, 2) if "lora_A" in key else (64, 4, 1, 1, 1)) for key, tensor in patch.items()
    }
    first, second = write(tensors), str(tmp_path / "second.safetensors")
    save_file(renamed(tensors, ("transformer.", "transformer_2.")), second)
    with calotype.Client(model, device="cpu") as client:
        stock = adapted(model, first)
        only_first = oracle(stock, **call)
        assert_close(media(client.generate(lora=first, **call)), only_first)
        stock.load_lora_weights(str(tmp_path), weight_name=Path(first).name, load_into_transformer_2=True)
        both = oracle(stock, **call)
        assert np.abs(both - only_first).max() > 0.02
        assert_close(media(client.generate(lora=[first, second], **call)), both)
