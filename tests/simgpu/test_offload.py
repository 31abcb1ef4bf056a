"""Offload with real values on the simulated GPU, which fails any kernel that races with a copy."""

import copy
import os
import re
import signal

import pytest
import torch

import calotype
from calotype.config import DiffusionConfig
from calotype.inputs.checkpoint import Checkpoint
from calotype.loader.blank import BlankLoader
from calotype.loader.components import Loader
from calotype.memory.plan import placements
from calotype.models.registry import choose_planner
from calotype.runner.forecast import make_forecast
from calotype.runner.parallel import Group
from tests.simgpu.card import GIB, HOST_VARIABLE, Card, steady_step
from tests.simgpu.support import PACING, small_model, start
from tests.support import (
    QWEN,
    SMALL,
    assert_all_match,
    assert_close,
    assert_matches,
    checkpoint,
    eventually,
    load_stock,
    media,
    oracle,
    picture,
    with_defaults,
)
from tests.support.checkpoints import example_call
from tests.support.families import FAMILIES, assert_mix_matches
from tests.support.loras import lora_oracle, make_lora
from tests.support.quantising import psnr, quantise_by_hand, quantised_stock, saved_as_gguf
from tests.support.random_loras import assembled_klein, assert_encoder_lora_matches, assert_random_loras_match, by_hand
from tests.support.rollouts import nudge

full = pytest.mark.full
PLANTED = "tests.simgpu.planted.PlantedRunner"
PLAIN = {"attention_backend": "torch", "fused_chains": False}  # the interpreter's kernels would only take time
EDIT = SMALL | {"image": picture(1), "output_resolution": 64, "true_cfg_scale": 2, "negative_prompt": "no"}


def utilization_for(model, streamed):
    """The share of an 80 GB card within which the usual request fits if just this many blocks are streamed."""
    folder, config = Checkpoint(model), DiffusionConfig(str(model))
    loader = Loader(folder, config, torch.device("cuda"), torch.float32, Group(), True, print)
    forecast = make_forecast(BlankLoader.like(loader), choose_planner(folder, config))
    (placement,) = (own for own in placements(forecast.footprint, "auto") if own.on_host and own.streamed == streamed)
    budget = placement.on_gpu + forecast.usual.pages * forecast.page_bytes + forecast.work.bytes_for([forecast.usual])
    card = Card()
    card.set_size(80)
    return 1 - (card.free_bytes - budget - 16) / card.total_bytes


def take_report(client):
    reports = client.collective_rpc("take_report")
    assert [report["races"] for report in reports] == [[]] * len(reports)
    return reports[0]


def uploaded(report, stage):
    return sum(own["bytes"].get("upload", 0) for own in report["stages"] if own["stage"] == stage)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    defaults = {name: value for name, value in example_call(QWEN).items() if name != "prompt"}
    return with_defaults(checkpoint(num_layers=8), tmp_path_factory.mktemp("offload") / "qwen", **defaults)


@pytest.fixture(scope="module")
def phases():
    return []


@pytest.fixture(scope="module")
def engine(model, phases):
    share = utilization_for(model, streamed=4)
    with start(model, PLANTED, gpu_memory_utilization=share, on_phase=phases.append, **PLAIN) as client:
        yield client
        assert client.stats()["restarts"] == 0


@pytest.fixture
def client(engine):
    engine.collective_rpc("take_report")
    yield engine
    take_report(engine)


def test_the_plan_is_told_before_any_weight_is_loaded_and_weights_rest_on_the_host_once(client, phases):
    plan = client.stats()["memory_plan"]
    assert (plan["offload"], plan["streamed_blocks"]) == ("blocks", 4)
    told = next(index for index, phase in enumerate(phases) if phase.startswith("offloading the encoders and 4 of 8"))
    assert told < phases.index("loading transformer")
    assert client.collective_rpc("pinned_bytes") == [plan["weights_on_host_bytes"]]


def test_a_step_uploads_the_streamed_blocks_and_waits_for_none(client, model):
    assert_matches(client, model, "a fox", **SMALL | {"num_inference_steps": 4})
    stages = take_report(client)["stages"]
    assert steady_step(stages)["host_waits"] == PACING
    block = client.collective_rpc("weight_bytes")[0]["blocks"] / 8
    steady = [stage for stage in stages if stage["stage"] == "step"][-2]
    assert steady["bytes"]["upload"] == pytest.approx(4 * block, rel=0.01)


def test_pictures_are_diffusers_alone_and_in_a_mixed_batch(client, model):
    assert_matches(client, model, "a fox", **EDIT)
    calls = [EDIT | {"prompt": "a hen", "seed": 1}, SMALL | {"prompt": "rain", "seed": 2, "width": 96}]
    assert_all_match(client, model, [*calls, SMALL | {"prompt": "snow", "seed": 3, "num_inference_steps": 5}])


def test_a_larger_request_displaces_blocks_for_as_long_as_it_runs(client, model):
    assert_matches(client, model, "a fox", **SMALL | {"height": 96, "width": 128})
    assert take_report(client)["plan"]["streamed_blocks"] > 4
    assert_matches(client, model, "a fox", **SMALL)
    assert take_report(client)["plan"]["streamed_blocks"] == 4


def test_a_burst_shares_the_encoders_visit(client, model):
    def encoder_uploads(prompts):
        blocker = client.submit("in the way", priority=9, **SMALL | {"num_inference_steps": 1000, "width": 512})
        next(iter(blocker))
        calls = [SMALL | {"prompt": prompt, "seed": 0, "num_inference_steps": 2} for prompt in prompts]
        jobs = [client.submit(**call) for call in calls]
        eventually(lambda: client.stats()["waiting"] + client.stats()["running"] == 1 + len(jobs))
        take_report(client)
        blocker.abort()
        for job, call in zip(jobs, calls, strict=True):
            assert_close(job.result().images, oracle(model, **call))
        return uploaded(take_report(client), "encode")

    # Each prompt's token rows are uploaded too, and take a fifth of the layers' bytes.
    assert encoder_uploads(["one", "two", "three", "four"]) < 2 * encoder_uploads(["five"])


def test_loras_previews_and_sleep(client, model, tmp_path):
    call = SMALL | {"prompt": "a fox", "seed": 0, "lora": make_lora(model, tmp_path / "ink.safetensors")}
    assert_close(client.generate(**call).images, lora_oracle(model, **call))
    client.submit("a fox", quality="fast", preview_every=1, **SMALL).result()
    client.sleep()
    assert client.collective_rpc("allocated_bytes")[0] < 2**13
    client.wake_up()
    assert client.collective_rpc("allocated_bytes")[0] < client.stats()["memory_plan"]["predicted_peak_bytes"]
    assert_close(client.generate(**call).images, lora_oracle(model, **call))


def test_an_update_reaches_blocks_wherever_they_are_even_asleep(client, model):
    client.generate("a fox", **SMALL | {"height": 96, "width": 128})  # which gives blocks that stay a copy on the host
    client.generate("a fox", **EDIT)
    pinned = client.collective_rpc("pinned_bytes")
    pipeline = load_stock(model)
    try:
        for component in ("transformer", "text_encoder"):
            client.update_weights(nudge(pipeline.components[component], 1), component)
        assert_matches(client, pipeline, "a fox", **EDIT)
        client.sleep()
        client.update_weights(nudge(pipeline.transformer, 2))
        assert client.collective_rpc("allocated_bytes")[0] < 2**13
        client.wake_up()
        assert_matches(client, pipeline, "a fox", **EDIT)
        assert client.collective_rpc("pinned_bytes") == pinned
    finally:
        for component in ("transformer", "text_encoder"):
            client.update_weights(model, component)


@full
@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("options", [{"offload": "blocks", "family": "diffusers"}, {"offload": "blocks"}, {}], ids=str)
def test_an_update_after_an_abort_with_graphs_offload_and_quantisation(options, quantization, tmp_path_factory):
    model = small_model("flux2-klein", tmp_path_factory)
    call = example_call("flux2-klein") | {"seed": 0, "num_inference_steps": 5}
    pipeline = load_stock(model)
    updates = {name: nudge(pipeline.components[name], 1) for name in ("transformer", "text_encoder")}
    updates = copy.deepcopy(updates)
    if quantization:
        quantise_by_hand(pipeline, quantization)
    with start(model, quantization=quantization, **options, **{} if "family" in options else PLAIN) as client:
        for _ in range(3):
            client.generate(**call)
        aborted = client.submit(**call | {"num_inference_steps": 100})
        next(iter(aborted))
        aborted.abort()
        for component, tensors in updates.items():
            client.update_weights(tensors, component)
        for _ in range(3):
            assert_matches(client, pipeline, **call)
        take_report(client)


@pytest.mark.parametrize(
    ("fault", "race"),
    [
        ("no wait for the copy", "reads memory that another stream may still be writing"),
        ("no wait for the last reader", "copy_ overwrites memory that another stream may still be using"),
    ],
)
def test_a_planted_race_is_caught(engine, model, fault, race):
    with pytest.raises(calotype.GenerationError, match=race):
        engine.generate(fault, **SMALL)
    assert engine.collective_rpc("take_report")[0]["races"]
    engine.sleep()  # which drops the copies that nothing has waited for
    engine.wake_up()
    assert_matches(engine, model, "a fox", **SMALL)


@full
@pytest.mark.parametrize("offload", ["encoders", "blocks"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_in_every_mode(family, offload, tmp_path_factory):
    with start(small_model(family, tmp_path_factory), offload=offload, **PLAIN) as client:
        assert client.stats()["memory_plan"]["offload"] == offload
        assert_mix_matches(client, family)
        take_report(client)


@full
def test_flux2_rewrites_no_prompt_while_its_encoder_is_offloaded(tmp_path_factory):
    client = start(small_model("flux2", tmp_path_factory), offload="encoders", **PLAIN)
    with client, pytest.raises(calotype.InvalidRequestError, match="needs the encoder on the GPU"):
        client.generate("a fox", caption_upsample_temperature=0.5)


@full
@pytest.mark.parametrize("size", ["tensor", "sequence", "cfg", "data"])
def test_under_every_layout(size, model):
    with start(model, offload="blocks", **PLAIN, **{f"{size}_parallel_size": 2}) as client:
        assert_all_match(client, model, [EDIT | {"prompt": "a hen", "seed": 1}, SMALL | {"prompt": "rain", "seed": 2}])
        assert all(client.collective_rpc("pinned_bytes"))
        take_report(client)


@full
@pytest.mark.parametrize("options", [PLAIN, {"family": "diffusers"}], ids=["native", "adapter"])
def test_every_kind_of_lora_and_a_restart_during_a_sleep(options, tmp_path_factory, tmp_path):
    family = "flux2-klein"
    model = small_model(family, tmp_path_factory)
    call = example_call(family) | {"seed": 0}
    with start(model, offload="blocks", **options) as client:
        assert_random_loras_match(client, family, tmp_path, files=2)
        stems = {("text_encoder", "model.layers.0.mlp.up_proj"): "lora_te_layers_0_mlp_up_proj"}
        assert_encoder_lora_matches(client, checkpoint(family), call, tmp_path / "encoder.safetensors", stems)
        client.sleep()
        (worker,) = client.stats()["worker_pids"]
        os.kill(worker, signal.SIGKILL)
        eventually(lambda: worker not in client.stats()["worker_pids"])
        assert client.collective_rpc("peak_bytes") == [0]
        client.wake_up()
        assert_matches(client, model, **call)
        take_report(client)


@full
@pytest.mark.parametrize("options", [PLAIN, {"family": "diffusers"}], ids=["native", "adapter"])
def test_single_files_and_a_merged_lora(options, tmp_path_factory, tmp_path):
    call = example_call("flux2-klein") | {"seed": 0, "output_type": "np"}
    with by_hand(checkpoint("flux2-klein")) as pipeline:
        assembled = assembled_klein(pipeline, tmp_path)
        expected = oracle(pipeline, **call)
    with start(small_model("flux2-klein", tmp_path_factory), offload="blocks", **assembled, **options) as client:
        assert_close(client.generate(**call).images, expected)


@full
@pytest.mark.parametrize("options", [PLAIN, {"family": "diffusers"}], ids=["native", "adapter"])
def test_int8_and_gguf(options, tmp_path_factory, tmp_path):
    model, call = small_model("wan", tmp_path_factory), example_call("wan") | {"seed": 0}
    reference = quantised_stock(model, "int8")
    tensors = quantised_stock(model, "int8").transformer.state_dict()
    file, values = saved_as_gguf(tensors, tmp_path / "a.gguf", lambda name: "Q5_0")
    reference.transformer.load_state_dict(values)
    with start(model, offload="blocks", quantization="int8", components={"transformer": file}, **options) as client:
        assert_close(client.generate(**call).frames, oracle(reference, **call))
        take_report(client)
        client.sleep()
        assert client.collective_rpc("allocated_bytes")[0] < 2**14  # the last batch's indices stay


@full
def test_fp8_through_the_fused_chains_and_on_a_gpu_without_fp8_units(tmp_path_factory):
    model = small_model("flux2-klein", tmp_path_factory)
    call = example_call("flux2-klein") | {"seed": 0, "num_inference_steps": 1, "output_type": "np"}
    with start(model, offload="blocks", quantization="fp8", attention_backend="torch") as client:
        (at_start,) = client.collective_rpc("triton_forms")  # its checks launch every chain, used or not
        expected = oracle(quantised_stock(model, "fp8", activations=True), **call)
        assert psnr(client.generate(**call).images, expected) > psnr(expected, oracle(model, **call)) + 6
        forms = set(client.collective_rpc("triton_forms")[0]) - set(at_start)  # the interpreter's follow the size
        assert {form.partition("(")[0] for form in forms if "float8" in form} == {"residual_norm", "activate"}
    with start(model, "tests.simgpu.planted.Ampere", quantization="fp8", **PLAIN) as client:
        assert not client.stats()["fp8_products"]
        assert_close(client.generate(**call).images, oracle(quantised_stock(model, "fp8"), **call))


@full
@pytest.mark.parametrize("offload", ["encoders", "blocks"])
@pytest.mark.parametrize("family", ["sd3", "sdxl"])
def test_the_adapter(family, offload, tmp_path_factory):
    model = small_model(family, tmp_path_factory)
    with start(model, offload=offload) as client:
        for seed in range(2):  # diffusers learns the order of the layers in the first call
            assert_matches(client, model, seed=seed, **example_call(family))
            assert client.collective_rpc("allocated_bytes")[0] < client.collective_rpc("weight_bytes")[0]["total"]
        take_report(client)


@full
def test_without_the_means_to_pin_it_is_only_slower(model, capfd):
    with start(model, "tests.simgpu.planted.Unpinnable", offload="blocks", **PLAIN) as client:
        assert_matches(client, model, "a fox", **EDIT)
    assert capfd.readouterr().err.count("refuses to pin") == 1


@full
def test_a_host_that_is_short_too(model, monkeypatch, capfd):
    monkeypatch.setenv(HOST_VARIABLE, str(2**19 / GIB))
    with pytest.raises(calotype.InvalidRequestError) as refusal:
        start(model, offload="blocks", **PLAIN)
    assert re.search(r"needs 1\.0 GiB of host memory, where there is 0\.5 MiB; pass quantization=", str(refusal.value))
    with start(model, gpu_memory_utilization=utilization_for(model, streamed=4), **PLAIN) as client:
        assert client.stats()["memory_plan"]["offload"] == "none"
        assert_close(media(client.generate("a fox", seed=0, **SMALL)), oracle(model, "a fox", seed=0, **SMALL))
    assert "nothing is offloaded, though the GPU is short of room" in capfd.readouterr().err


@full
def test_offload_that_only_a_low_utilization_causes_is_warned_of(model, capfd):
    start(model, gpu_memory_utilization=utilization_for(model, streamed=4), **PLAIN).close()
    assert "only gpu_memory_utilization makes this model offload" in capfd.readouterr().err
