"""Per-request LoRA in native families: combinations, file formats, strengths and refusals."""

import json
import math
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import calotype
from calotype.inputs.checkpoint import Checkpoint
from calotype.inputs.lora_files import resolve_loras
from calotype.loader.lora.cache import LoRACache
from calotype.loader.lora.experts import choose_denoiser
from calotype.request import LoRAFile
from tests.loader.test_single_files import loader_of
from tests.support import (
    QWEN,
    SMALL,
    assert_close,
    assert_idle,
    checkpoint,
    load_stock,
    media,
    oracle,
    picture,
    steering,
)
from tests.support.files import prefixed, saved, weights_of
from tests.support.loras import lora_oracle, lora_tensors, make_lora
from tests.support.random_loras import assert_encoder_lora_matches, assert_random_loras_match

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


def test_the_cache_drops_the_least_recently_used_and_knows_its_size(tmp_path):
    model = checkpoint(KLEIN)
    transformer = load_stock(model).transformer
    cache = LoRACache(loader_of(Checkpoint(model), max_loras=2), lambda: {"transformer": transformer}, lambda: None)
    files = [resolve_loras(make_lora(model, tmp_path / f"{seed}.safetensors", seed), 1) for seed in range(3)]
    sizes = []
    with mock.patch.object(cache, "read", wraps=cache.read) as read:
        for index in (0, 1, 0, 2, 0):
            cache.activate(files[index])
            sizes.append(cache.held_bytes())
    assert read.call_count == 3
    assert sizes == [sizes[0]] + [2 * sizes[0]] * 4 and sizes[0] > 0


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


def mixed_ranks():
    return lora_tensors(checkpoint(KLEIN), layers="attn") | lora_tensors(checkpoint(KLEIN), rank=2, layers="to_v")


def biased():
    tensors = lora_tensors(checkpoint(KLEIN), layers="attn")
    return tensors | {key.replace(".weight", ".bias"): up[:, 0] for key, up in tensors.items() if "lora_B" in key}


def processors():
    tensors = lora_tensors(checkpoint(KLEIN), layers="to_[qv]$")
    return renamed(tensors, (".lora_A", "_lora.down"), (".lora_B", "_lora.up"))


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
    "attention processors": (KLEIN, processors, None),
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
    "LoHa, a kind of adapter that is not read: .*hada_w1_a": (plain_and(f"{QUERY}.hada_w1_a", 64, 4), None),
    "OFT, .*oft_blocks": (plain_and(f"{QUERY}.oft_blocks", 4, 16, 16), None),
    "must have either lokr_w2 or its two factors": (plain_and(f"{QUERY}.lokr_w1", 4, 4), None),
    "has 63 lengths of a DoRA": (plain_and(f"{QUERY}.dora_scale", 63), None),
    "the same part of one layer": (plain_and(f"{QUERY}.lora_down.weight", 4, 64), None),
    "to_q maps 65 to 64 values where this model's maps 64 to 64": (plain_and(f"{QUERY}.lora_A.weight", 4, 65), None),
    "differ in rank": (plain_and(f"{QUERY}.lora_B.weight", 64, 3), None),
    "x_embedder.lora_A.weight lacks the factor": (plain_and("transformer.x_embedder.lora_A.weight", 4, 128), None),
    "x_embedder has an alpha .* and no factors": (plain_and("transformer.x_embedder.alpha"), None),
    "no layer of this model matches .*blocks.7": (lambda: renamed(mixed_ranks(), ("blocks.1", "blocks.7")), None),
    "the file is for Wan": (lambda: random_factors({"diffusion_model.blocks.0.self_attn.q": (64, 64)}), None),
    "the file is for FLUX.1$": (lambda: kohya(random_factors({"double_blocks.0.img_mod.lin": (384, 64)})), None),
    "no layer of this model matches lora_te": (lambda: random_factors({"lora_te_layers_99_mlp_up_proj": (4, 4)}), None),
    "a model's own weights and no LoRA": (lambda: weights_of(checkpoint(KLEIN), "transformer"), None),
    "to_q.diff_b has NaN": (lambda: mixed_ranks() | {f"{QUERY}.diff_b": torch.full((64,), math.nan)}, None),
    "it holds no tensors": (dict, None),
    "rank 2 where its PEFT config says 4": (mixed_ranks, {"r": 4, "lora_alpha": 4}),
    "pissa": (mixed_ranks, PATTERNS | {"init_lora_weights": "pissa"}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_be_applied_is_refused(klein, write, message):
    tensors, config = REFUSALS[message]
    with pytest.raises(calotype.InvalidRequestError, match=message) as refusal:
        klein.generate(lora=write(tensors(), config), **CALLS[KLEIN])
    assert "lora.safetensors" in str(refusal.value)


@pytest.mark.parametrize("family", [QWEN, KLEIN])
def test_a_bad_adapter_fails_its_request_alone(engine, family, tmp_path):
    model, call = checkpoint(family), CALLS[family] | {"num_inference_steps": 10}
    foreign = make_lora(checkpoint(KLEIN if family == QWEN else QWEN), tmp_path / "foreign.safetensors")
    good = make_lora(model, tmp_path / "good.safetensors")
    whole = Path(good).read_bytes()
    for name, content in {"short.safetensors": whole[:-9], "empty.safetensors": b"", "old.pt": b"PK\3\4"}.items():
        (tmp_path / name).write_bytes(content)
    neighbour = engine.submit(lora=good, **call)
    bad = {
        "does not exist": str(tmp_path / "absent.safetensors"),
        "short.safetensors is damaged": tmp_path / "short.safetensors",
        "empty.safetensors is damaged": tmp_path / "empty.safetensors",
        "old.pt holds pickled weights": tmp_path / "old.pt",
        "foreign.safetensors: .* the file is for (FLUX.2|Qwen-Image 2.1)": [good, foreign],
        "its target is 'transformer_2', and this model has only transformer": {"path": good, "target": "transformer_2"},
        "did you mean 'scale'": {"path": good, "scales": 2},
        "must hold one .safetensors file": str(tmp_path),
        "scale must be a number": (good, math.nan),
    }
    for message, lora in bad.items():
        with pytest.raises(calotype.InvalidRequestError, match=message):
            engine.generate(lora=lora, **call)
    assert_close(media(neighbour.result(300)), lora_oracle(model, good, **call))
    assert_idle(engine)


@pytest.mark.parametrize("family", [QWEN, KLEIN])
def test_random_loras_equal_those_merged_by_hand(engine, family, tmp_path):
    assert_random_loras_match(engine, family, tmp_path, files=2)


@pytest.mark.full
@pytest.mark.parametrize("options", [{}, {"tensor_parallel_size": 2}, {"family": "diffusers"}], ids=str)
@pytest.mark.parametrize("family", [QWEN, "flux1", "flux2-klein", KLEIN, "wan", "wan2.2", "anyflow-far"])
def test_every_combination_of_prefix_layer_and_part(family, options, tmp_path):
    with calotype.Client(checkpoint(family), device="cpu", **options) as client:
        assert_random_loras_match(client, family, tmp_path)


@pytest.mark.parametrize(
    ("family", "layer", "stem"),
    [
        (QWEN, "model.language_model.layers.0.mlp.down_proj", "text_encoder.model.layers.0.mlp.down_proj"),
        (KLEIN, "model.layers.1.self_attn.v_proj", "lora_te_model_layers_1_self_attn_v_proj"),
    ],
)
def test_an_encoders_lora_is_in_the_keys_of_its_encodings(engine, family, layer, stem, tmp_path):
    stems = {("text_encoder", layer): stem}
    assert_encoder_lora_matches(engine, checkpoint(family), CALLS[family], tmp_path / "te.safetensors", stems)


def test_layers_that_the_model_has_no_use_for_are_named_to_every_caller(klein, write, tmp_path):
    useful = saved(mixed_ranks(), tmp_path / "useful.safetensors")
    spare = random_factors({"diffusion_model.guidance_in.in_layer": (64, 256), "text_encoder.lm_head": (9, 32)})
    file = write(mixed_ranks() | spare | {"emb_params": torch.ones(2, 2), "proj_out.weight": torch.ones(128, 64)})
    for result in [klein.generate(lora=file, **CALLS[KLEIN]) for _ in range(2)]:
        assert_close(media(result), lora_oracle(checkpoint(KLEIN), useful, **CALLS[KLEIN]))
        (warning,) = result.warnings
        assert all(word in warning for word in (file, "guidance_in.in_layer", "lm_head", "3 more"))


def test_a_layer_under_two_names_is_applied_once(klein, write, tmp_path):
    split = lora_tensors(checkpoint(KLEIN), layers=r"^transformer_blocks\.0\.attn\.to_[qkv]")
    result = klein.generate(
        lora=write(split | random_factors({"double_blocks.0.img_attn.qkv": (192, 64)})), **CALLS[KLEIN]
    )
    assert_close(
        media(result), lora_oracle(checkpoint(KLEIN), saved(split, tmp_path / "a.safetensors"), **CALLS[KLEIN])
    )
    assert "img_attn.qkv.lora_B.weight repeat layers" in result.warnings[0]


@pytest.mark.parametrize(
    ("metadata", "down", "scale"),
    [
        ({"lora_alpha": "2"}, "lora_A", 0.5),
        ({"ss_network_alpha": "2.0"}, "lora_down", 0.5),
        ({"ss_network_alpha": "2.0"}, "lora_A", 1),
        ({"lora_adapter_metadata": json.dumps({"r": 4, "lora_alpha": 12})}, "lora_A", 3),
    ],
)
def test_an_alpha_in_the_metadata(klein, write, tmp_path, metadata, down, scale):
    tensors = lora_tensors(checkpoint(KLEIN), layers="to_v")
    spelt = renamed(tensors, ("lora_A", down), ("lora_B", down.replace("_A", "_B").replace("down", "up")))
    result = klein.generate(lora=saved(spelt, tmp_path / "own.safetensors", metadata), **CALLS[KLEIN])
    assert_close(media(result), lora_oracle(checkpoint(KLEIN), (write(tensors), scale), **CALLS[KLEIN]))
    assert ["ss_network_alpha" in warning for warning in result.warnings] == ([True] if scale == 1 else [])


def test_a_peft_folder_has_its_alpha_in_its_config(klein, write, tmp_path):
    tensors = lora_tensors(checkpoint(KLEIN), layers="to_v")
    saved(renamed(tensors, ("transformer.", "base_model.model.")), tmp_path / "peft" / "adapter_model.safetensors")
    for config, scale in [({"lora_alpha": 8}, 2), ({"lora_alpha": 3, "use_rslora": True}, 1.5)]:
        (tmp_path / "peft" / "adapter_config.json").write_text(json.dumps({"r": 4} | config))
        result = klein.generate(lora=tmp_path / "peft", **CALLS[KLEIN])
        assert_close(media(result), lora_oracle(checkpoint(KLEIN), (write(tensors), scale), **CALLS[KLEIN]))
    neighbour = saved(tensors, tmp_path / "peft" / "other.safetensors")
    result = klein.generate(lora=neighbour, **CALLS[KLEIN])
    assert_close(media(result), lora_oracle(checkpoint(KLEIN), neighbour, **CALLS[KLEIN]))
    assert "adapter_config.json beside it is not read" in result.warnings[0]


@pytest.mark.parametrize(
    ("path", "expert", "warns"),
    [
        ("/a/high_noise_model.safetensors", "transformer", False),
        ("/a/Wan2.2-T2V-LOW-fp16.safetensors", "transformer_2", False),
        ("/a/DetailLowNoise.safetensors", "transformer_2", False),
        ("/a/high_heels_lownoise2.safetensors", "transformer_2", False),
        ("/low_noise/adapter_model.safetensors", "transformer_2", False),
        ("/hub/models--highly--ink-low/snapshots/0a/lora.safetensors", "transformer_2", False),
        ("/high_noise/low_poly.safetensors", "transformer_2", True),
        ("/slow/yellow_highway.safetensors", "transformer", True),
        ("/a/high_and_low.safetensors", "transformer", True),
    ],
)
def test_a_files_name_chooses_its_expert(path, expert, warns):
    warnings = []
    chosen = choose_denoiser(LoRAFile(path, ""), ["transformer", "transformer_2"], {""}, warnings.append)
    assert (chosen, len(warnings)) == (expert, warns)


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
