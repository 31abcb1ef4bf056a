"""Engines that are put together from other files than their checkpoint's, against stock pipelines changed by hand."""

import json
import logging
import shutil

import diffusers
import numpy as np
import pytest
import torch

import calotype
import calotype.engine
from calotype.config import DiffusionConfig
from calotype.inputs.checkpoint import Checkpoint
from calotype.inputs.lora_files import resolve_loras
from calotype.loader.components import explaining_failure
from calotype.loader.lora.merge import merge_loras
from calotype.models.flux2_klein.family import Klein
from calotype.models.registry import choose_planner
from tests.loader.test_single_files import loader_of
from tests.support import SMALL, assert_close, checkpoint, load_stock, media, oracle, picture
from tests.support.checkpoints import example_call, randomize, update_json
from tests.support.files import saved, weights_of
from tests.support.loras import lora_tensors
from tests.support.random_loras import STRENGTH, add_layer, assembled_klein, by_hand

KLEIN = "flux2-klein"
FOX = SMALL | {"prompt": "a fox", "seed": 0}


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.full),
        pytest.param({"family": "diffusers"}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_single_files_and_a_merged_lora_with_another_lora_on_top(options, tmp_path, capfd):
    call = FOX | {"image": picture(0), "max_sequence_length": 48}
    with by_hand(checkpoint(KLEIN)) as pipeline:
        assembled = assembled_klein(pipeline, tmp_path)
        merged = oracle(pipeline, **call)
        tensors = add_layer(
            [pipeline.transformer.transformer_blocks[0].attn.to_v.weight], "transformer_blocks.0.attn.to_v", "PEFT"
        )
        both = oracle(pipeline, **call)
    assert min(np.abs(merged - other).max() for other in (both, oracle(checkpoint(KLEIN), **call))) > 0.01
    with calotype.Client(checkpoint(KLEIN), device="cpu", **assembled, **options) as client:
        assert_close(
            client.generate(**call, lora=(saved(tensors, tmp_path / "top.safetensors"), STRENGTH)).images, both
        )
        assert_close(client.generate(**call).images, merged)
    log = capfd.readouterr().err
    assert "img_attn.proj.input_scale" in log and "rounding" not in log


@pytest.mark.parametrize(("stored", "loses"), [(torch.bfloat16, True), (torch.float32, False)])
def test_a_small_lora_that_rounding_loses_is_warned_of(stored, loses, tmp_path, caplog):
    model = checkpoint(KLEIN)
    weights = {name: tensor.to(stored) for name, tensor in weights_of(model, "transformer").items()}
    folder = Checkpoint(model, {"transformer": saved(weights, tmp_path / "weights.safetensors")})
    tensors = lora_tensors(model)
    loader = loader_of(folder, torch.bfloat16, merged_lora=(saved(tensors, tmp_path / "small.safetensors"), 0.005))
    family = Klein(loader)
    with caplog.at_level(logging.WARNING, "calotype"), torch.no_grad():
        merge_loras(loader, family.lora_cache)
    assert ("rounding to bfloat16 loses" in caplog.text) == loses
    change = 0.005 * (tensors["transformer.proj_out.lora_B.weight"] @ tensors["transformer.proj_out.lora_A.weight"])
    assert torch.equal(family["transformer"].output.projection.weight, (weights["proj_out.weight"] + change).bfloat16())


@pytest.mark.full
def test_a_merged_pair_outlasts_a_sleep_and_a_scheduler_folder_replaces_the_own(tmp_path):
    model, call = checkpoint("wan2.2"), example_call("wan2.2") | {"seed": 0}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=4.0)
    scheduler.save_pretrained(tmp_path / "euler")
    with by_hand(model) as pipeline:
        files = []
        for name, expert in {"high": pipeline.transformer, "low": pipeline.transformer_2}.items():
            tensors = add_layer([expert.blocks[0].ffn.net[2].weight], "blocks.0.ffn.2", "kohya")
            tensors |= {"blocks.1.diff_m": 0.1 * torch.randn(1, 6, 64), "blocks.1.norm3.diff": 0.1 * torch.randn(64)}
            expert.blocks[1].scale_shift_table += STRENGTH * tensors["blocks.1.diff_m"]
            expert.blocks[1].norm2.weight += STRENGTH * tensors["blocks.1.norm3.diff"]
            files.append((saved(tensors, tmp_path / f"{name}_noise.safetensors"), STRENGTH))
        expected = oracle(
            type(pipeline)(
                **pipeline.components | {"scheduler": scheduler}, boundary_ratio=pipeline.config.boundary_ratio
            ),
            **call,
        )
    with calotype.Client(
        model, device="cpu", merged_lora=files, components={"scheduler": tmp_path / "euler"}
    ) as client:
        client.sleep()
        client.wake_up()
        assert_close(media(client.generate(**call)), expected)


@pytest.mark.full
def test_the_adapter_takes_a_lone_variant_and_a_vae_of_another_class(tmp_path):
    load_stock(checkpoint("sdxl")).to(dtype=torch.float16).save_pretrained(tmp_path / "half", variant="fp16")
    vae = randomize(diffusers.AutoencoderTiny(), 0, "tiny", {r"conv\.4\.weight": 0.1})
    vae.save_pretrained(tmp_path / "tiny")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(
        tmp_path / "half", variant="fp16", vae=vae, dtype=torch.float32
    )
    with calotype.Client(tmp_path / "half", device="cpu", components={"vae": tmp_path / "tiny"}) as client:
        assert_close(client.generate(**FOX).images, oracle(pipeline, **FOX))


@pytest.mark.full
def test_a_component_for_another_model_is_named():
    vae = checkpoint("sdxl") / "vae"
    with pytest.raises(calotype.EngineDeadError, match=f"check that the vae {vae} suit"):
        calotype.Client(checkpoint("flux1"), device="cpu", components={"vae": vae})


@pytest.mark.full
def test_klein_takes_its_stride_from_the_vae(tmp_path):
    pipeline = load_stock(checkpoint(KLEIN))
    levels = {
        name: pipeline.vae.config[name][1:] for name in ("block_out_channels", "down_block_types", "up_block_types")
    }
    vae = randomize(type(pipeline.vae).from_config(pipeline.vae.config, **levels), 0, "vae")
    vae.save_pretrained(tmp_path / "vae")
    call = FOX | {"height": 40, "image": picture(0)}
    with calotype.Client(checkpoint(KLEIN), device="cpu", components={"vae": tmp_path}) as client:
        assert_close(
            client.generate(**call).images, oracle(type(pipeline)(**pipeline.components | {"vae": vae}), **call)
        )


@pytest.mark.full
def test_kv_weights_with_the_plain_index_give_the_kv_picture(tmp_path):
    model = shutil.copytree(checkpoint("flux2-klein-kv"), tmp_path / "FLUX.2-klein-9b-kv")
    update_json(model / "model_index.json", _class_name="Flux2KleinPipeline")
    call = {"prompt": "a fox", "seed": 0, "image": picture(0), "output_type": "np"}
    with calotype.Client(model, device="cpu") as client:
        assert_close(client.generate(**call, guidance_scale=1).images, oracle(checkpoint("flux2-klein-kv"), **call))


@pytest.mark.parametrize(
    ("folder", "file", "family", "planner"),
    [
        ("klein-9B-KV", None, None, "NamedKVPlanner"),
        ("klein", "flux-2-klein-9b-kv-fp8.safetensors", None, "NamedKVPlanner"),
        ("klein-9b-kv", None, "Flux2KleinPipeline", "KleinPlanner"),
        ("klein-kvetch", "a.safetensors", None, "KleinPlanner"),
    ],
)
def test_klein_kv_is_also_known_by_its_name(folder, file, family, planner, tmp_path, caplog):
    model = shutil.copytree(checkpoint(KLEIN), tmp_path / folder)
    components = {"transformer": saved({}, tmp_path / file)} if file else {}
    with caplog.at_level(logging.WARNING, "calotype"):
        chosen = choose_planner(Checkpoint(model, components), DiffusionConfig(str(model), family=family))
    assert (chosen.__name__, "runs as klein KV" in caplog.text) == (planner, planner == "NamedKVPlanner")


def test_a_replacement_of_another_class_needs_the_adapter(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"_class_name": "AutoencoderTiny"}))
    folder = Checkpoint(checkpoint(KLEIN), {"vae": tmp_path})
    assert choose_planner(folder, DiffusionConfig("a")).__name__ == "AdapterPlanner"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"components": {"transfomer": "."}}, "unknown component 'transfomer'; did you mean 'transformer'"),
        ({"components": {"vae": 3}}, r"components\['vae'\] must be a non-empty string"),
        ({"components": {"vae": None}}, "only a text encoder can be left out"),
        ({"components": {"text_encoder": "none"}}, "to leave an encoder out, pass None"),
        ({"quantization": "nf4"}, "quantization must be one of fp8, int8, not 'nf4'"),
        ({"components": ["vae"]}, "components must be a dict"),
        ({"merged_lora": "/absent.safetensors"}, "the LoRA /absent.safetensors does not exist"),
        ({"variant": "fp16"}, "has weights of the variant 'fp16'"),
    ],
)
def test_bad_options_are_refused_before_any_worker_starts(options, message):
    with pytest.raises(calotype.InvalidRequestError, match=message):
        calotype.engine.DiffusionEngine(DiffusionConfig.from_options(checkpoint(KLEIN), **options))


@pytest.mark.parametrize("dora", ["DoRA of rows", "DoRA of columns"])
def test_stacked_loras_merge_into_what_they_compute_unmerged(dora, tmp_path):
    weight = weights_of(checkpoint(KLEIN), "transformer")["proj_out.weight"]
    files = [
        saved(
            add_layer([weight.clone()], "proj_out", "PEFT") | {"proj_out.diff_b": torch.ones(128)},
            tmp_path / "a.safetensors",
        ),
        saved(add_layer([weight.clone()], "proj_out", dora), tmp_path / "b.safetensors"),
    ]
    loader = loader_of(Checkpoint(checkpoint(KLEIN)), merged_lora=files)
    family = Klein(loader)
    layer = family["transformer"].output.projection
    x = torch.randn(5, 64)
    family.use_loras(resolve_loras(files, 2))
    unmerged = layer(x)
    family.use_loras(())
    assert (layer(x) - unmerged).abs().max() > 1
    merge_loras(loader, family.lora_cache)
    torch.testing.assert_close(layer(x), unmerged)


def test_running_out_of_memory_is_not_blamed_on_the_file(tmp_path):
    with pytest.raises(RuntimeError, match="allocate memory") as raised, explaining_failure(tmp_path):
        torch.empty(2**60, dtype=torch.uint8)
    assert not isinstance(raised.value, calotype.CalotypeError)
