"""Every native family against diffusers. The families, their tasks and their calls are in `support.families`."""

import inspect
import re

import diffusers
import numpy as np
import pytest
import torch

import calotype
from calotype.bench.stock import component_dtypes, load_pipeline
from calotype.inputs.checkpoint import Checkpoint
from tests.support import PATIENCE, assert_close, assert_idle, checkpoint, load_stock, media, picture, steering
from tests.support.complaints import REFUSALS, WARNINGS
from tests.support.families import (
    EXAMPLES,
    FAMILIES,
    assert_mix_matches,
    each_family,
    expected,
    first_call,
    mix,
    references,
    stock_for,
)
from tests.support.files import in_makers_layout, saved, weights_of
from tests.support.loras import make_lora
from tests.support.random_loras import assert_random_loras_match
from tests.support.rollouts import NOISY, assert_trajectory_matches, nudge

full = pytest.mark.full

SAMPLED = ("flux1", "z-image", "qwen-image", "wan-flf2v")
LAYOUTS = {
    "tensor 2": {"tensor_parallel_size": 2},
    "sequence 2": {"sequence_parallel_size": 2},
    "guidance 2": {"cfg_parallel_size": 2},
    "data 2": {"data_parallel_size": 2},
    "tensor 2 x sequence 2": {"tensor_parallel_size": 2, "sequence_parallel_size": 2},
    "request mode": {"step_execution": False},
    "triton": {"attention_backend": "triton"},
    "compiled": {"compile": True},
}
SET_BY_THE_ENGINE = {"self", "generator", "return_dict", "callback_on_step_end", "callback_on_step_end_tensor_inputs"}
NOT_FOR_CALLERS = {"boxes", "max_new_tokens", "image_cond_latents", "reference_crop", None}  # of a modular pipeline


def start(model, **options):
    return steering.start(model, max_num_batched_tokens=100_000, max_num_seqs=8, step_timeout=10 * PATIENCE, **options)


def assert_same_result(result, family, call):
    reference = expected(family, call)
    if call["output_type"] == "pil":
        assert np.abs(media(result).astype(int) - reference).max() <= 1
    else:
        assert_close(media(result), reference)


def parameters_of(pipeline):
    kind = getattr(diffusers, pipeline)
    if "Modular" in pipeline:
        return sorted(set(kind().blocks.input_names) - SET_BY_THE_ENGINE - NOT_FOR_CALLERS)
    return sorted(inspect.signature(kind.__call__).parameters.keys() - SET_BY_THE_ENGINE)


def example(family, pipeline, parameter):
    """What a call of `pipeline` changes to use `parameter`, or None if diffusers cannot use it either."""
    examples = EXAMPLES | FAMILIES[family].examples
    return examples.get(f"{pipeline}.{parameter}", examples[parameter])


@pytest.mark.parametrize("family", each_family(*SAMPLED), scope="class")
class TestOnOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, family):
        with start(checkpoint(family)) as client:
            assert client.stats()["attention_backend"] == "torch", "it runs through the adapter"
            yield client

    def test_each_task_alone_and_in_one_batch(self, client, family):
        calls = mix(family)
        for call, reference in zip(calls, references(family), strict=True):
            assert_close(media(client.generate(**call)), reference)
        with steering.hold("step", prompt="doorstop") as gate:
            doorstop = client.submit(**calls[0] | {"prompt": "doorstop"})
            gate.wait()
            # The one with two outputs leads, because nobody may more than double a batch.
            jobs = [client.submit(**call, priority=int(call["prompt"] == "rain")) for call in calls]
            steering.abort(client, doorstop)
        for job, reference in zip(jobs, references(family), strict=True):
            assert_close(media(job.result(PATIENCE)), reference)
        assert max(map(len, steering.batches())) > 1
        assert_idle(client)

    def test_an_urgent_request_overtakes_one_that_has_begun(self, client, family):
        with steering.hold("step", prompt="a fox") as gate:
            begun = client.submit(**mix(family)[-1])
            gate.wait()
            urgent = client.submit(**first_call(family, prompt="urgent", num_inference_steps=1), priority=1)
        urgent.result(PATIENCE)
        assert_close(media(begun.result(PATIENCE)), references(family)[-1])
        batches = steering.batches()
        assert batches[0] == batches[-1] == ["a fox"] and any("urgent" in batch for batch in batches)

    def test_previews_and_fast_quality_leave_a_neighbour_exact(self, client, family):
        """Random weights change much with time, so only steps that are close to the last are skipped."""
        close = {"sigmas": [1.0, 0.99997, 0.99994, 0.2], "num_inference_steps": None}
        if "num_frames" in first_call(family) and family != "anyflow-far":
            close = {"flow_shift": 1000.0}
        call = first_call(family, **close)
        alone = media(client.generate(**call))
        fast = client.submit(**call, quality="fast")
        exact = client.submit(**call, preview_every=1)
        previews = [np.asarray(event.preview) for event in exact if event.preview is not None]
        assert previews and all(preview.shape[:2] == alone.shape[-3:-1] and preview.std() > 1 for preview in previews)
        assert_close(media(exact.result(PATIENCE)), alone)
        assert 0 < np.abs(media(fast.result(PATIENCE)) - alone).mean() < 0.05

    def test_a_lora_in_every_spelling_applies_to_its_request_alone(self, client, family, tmp_path):
        assert_random_loras_match(client, family, tmp_path, files=1, **first_call(family))

    def test_what_is_constant_is_computed_once(self, client, family):
        call = first_call(family, prompt="never seen before")
        (before,) = client.collective_rpc("count_constant_work")
        client.generate(**call)
        (first,) = client.collective_rpc("count_constant_work")
        client.generate(**call | {"seed": 5})
        assert before < first
        if family != "flux1-fill":  # which encodes the masked picture anew
            assert client.collective_rpc("count_constant_work") == [first]

    def test_refusals_and_warnings(self, client, family):
        for message, changes in REFUSALS.get(family, {}).items():
            with pytest.raises(calotype.InvalidRequestError, match=message):
                client.generate(**first_call(family, **changes))
        assert client.generate(**first_call(family)).warnings == []
        for message, changes in WARNINGS.get(family, {}).items():
            assert message in " ".join(client.generate(**first_call(family, **changes)).warnings)

    def test_a_results_settings_give_it_again(self, client, family):
        for call in (first_call(family), *FAMILIES[family].others[:1]):
            first = client.generate(**call)
            again = client.generate(**call | first.settings)
            assert_close(media(again), media(first))
            assert len(again.warnings) <= len(first.warnings)

    def test_other_forms_of_a_call(self, client, family):
        for call in FAMILIES[family].others:
            assert_same_result(client.generate(**call), family, call)

    def test_a_rollouts_log_probabilities_are_those_of_diffusers(self, client, family):
        call = first_call(family, **NOISY, noisy_steps=(0, 2))
        if "true_cfg_scale" in FAMILIES[family].guided:  # the others are guided as they are
            call |= FAMILIES[family].guided
        result = client.generate(**call)
        assert_trajectory_matches(result, stock_for(family, call), call)
        assert result.warnings == []
        embeds = {name: value for name, value in vars(result.trajectory).items() if "embeds" in name}
        if "image" not in call or family.startswith(("flux", "wan")):  # the Qwens embed their pictures too
            texts = dict.fromkeys(call.keys() & {"prompt", "negative_prompt"})
            embeds = {name: value for name, value in embeds.items() if name in client.info.arguments}
            if embeds:
                assert_close(media(client.generate(**call | texts | embeds)), media(result))

    def test_an_update_reaches_every_weight(self, client, family):
        pipeline = load_stock(checkpoint(family))
        names = [name for name in pipeline.components if name.startswith(("transformer", "text_encoder"))]
        models = {name: model for name in names if (model := pipeline.components[name]) is not None}
        call = first_call(family)
        before = media(client.generate(**call))
        try:
            for name, model in models.items():
                nudge(model, seed=1)
                client.update_weights(model.state_dict(), name)
            assert_close(media(client.generate(**call)), expected(family, call, pipeline))
            assert np.abs(media(client.generate(**call)) - before).max() > 0.01
        finally:
            for name in models:
                client.update_weights(checkpoint(family), name)
        assert_close(media(client.generate(**call)), before)

    @full
    def test_every_parameter_of_the_stock_pipelines(self, client, family):
        row = FAMILIES[family]
        for pipeline, usual in row.tasks.items() if row.examples else ():
            parameters = set(parameters_of(pipeline))
            if pipeline == "QwenImageEditInpaintPipeline":  # always of a megapixel, so only what it adds is tried
                parameters -= set(parameters_of("QwenImageEditPipeline"))
            for parameter in sorted(parameters):
                changes = example(family, pipeline, parameter)
                if changes is None:
                    with pytest.raises(calotype.InvalidRequestError, match=parameter):
                        client.generate(**usual | {parameter: 2.0 if "scale" in parameter else picture(0)})
                else:
                    assert_same_result(client.generate(**usual | changes), family, usual | changes)
            assert_same_result(client.generate(**dict.fromkeys(parameters_of(pipeline)) | usual), family, usual)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param(family, layout, marks=[] if (family, layout) == ("krea2", "sequence 2") else full)
        for family in FAMILIES
        for layout in LAYOUTS
    ],
)
def test_each_task_under_each_layout_from_the_makers_file(family, layout, tmp_path):
    heads = FAMILIES[family].heads
    model = checkpoint(family, **heads)
    file = saved(in_makers_layout(family, weights_of(model, "transformer")), tmp_path / "model.safetensors")
    with start(model, components={"transformer": file}, **LAYOUTS[layout]) as client:
        graphs = client.collective_rpc("compiled_graphs")
        assert_mix_matches(client, family, **heads)
        assert client.collective_rpc("compiled_graphs") == graphs


@full
@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_gives_the_picture_of_diffusers_in_bfloat16(family):
    """Rounding differs, but a seed must give the same noise, which depends on the dtype in which it is drawn."""
    model = checkpoint(family)
    pipeline = load_pipeline(model, dtype=component_dtypes(Checkpoint(model), torch.bfloat16))
    with start(model, dtype="bfloat16") as client:
        for call in FAMILIES[family].tasks.values():
            reference = expected(family, call, pipeline)
            error, other_seed = (
                np.abs(media(client.generate(**call | {"seed": n})) - reference).mean() for n in (0, 1)
            )
            assert error < other_seed / 3


@full
@pytest.mark.parametrize("family", ["z-image", "qwen-image", "flux3", "krea2"])
def test_only_the_leader_holds_what_is_computed_once_and_loras_still_reach_it(family, tmp_path):
    call = first_call(family)
    merged = make_lora(checkpoint(family), tmp_path / "merged.safetensors")
    with start(checkpoint(family), tensor_parallel_size=2) as client:
        assert_random_loras_match(client, family, tmp_path, files=1, **call)
        with_lora = media(client.generate(**call, lora=merged))
        leader, other = client.collective_rpc("precomputing_bytes")
        assert leader > other == 0
    with start(checkpoint(family), tensor_parallel_size=2, merged_lora=merged) as client:
        assert_close(media(client.generate(**call)), with_lora)


@full
@pytest.mark.parametrize("family", ["krea2-turbo", "wan-i2v", "flux2"])
def test_only_a_callers_requests_are_warned_of_in_the_log(family, capfd):
    with calotype.Client(checkpoint(family), device="cpu") as client:
        client.generate(**first_call(family, attention_kwargs={"spare": 1}))
    (warning,) = [line for line in capfd.readouterr().err.splitlines() if "WARNING" in line]
    assert "'spare' in attention_kwargs has no effect" in warning


@full
def test_flux3_keeps_tiled_and_whole_references_apart():
    call = first_call("flux3", image=picture(1, 1104, 64), output_type="latent")
    with start(checkpoint("flux3")) as client:
        tiled = media(client.generate(**call, vae_tiling=True))
        assert np.abs(tiled - expected("flux3", call)).max() > 0.01
        assert_close(media(client.generate(**call)), expected("flux3", call))


@full
def test_flux2_from_an_encoder_cut_to_thirty_layers_and_a_large_cut_out(tmp_path):
    tensors = {}
    for name, tensor in weights_of(checkpoint("flux2"), "text_encoder").items():
        if re.search(r"language_model.*(embed_tokens|layers\.[12]?\d\.)", name):
            tensors["model." + re.sub(r".*language_model\.(model\.)?", "", name)] = tensor
    cut_out = picture(1, 1100, 1000, "RGBA")
    cut_out.putalpha(0)
    call = first_call("flux2", image=cut_out, num_inference_steps=1)
    with start(checkpoint("flux2"), components={"text_encoder": saved(tensors, tmp_path / "a.safetensors")}) as client:
        assert_close(media(client.generate(**call)), expected("flux2", call | {"image": cut_out.convert("RGB")}))
        with pytest.raises(calotype.InvalidRequestError, match="only 30 layers are read"):
            client.generate("a fox", caption_upsample_temperature=0.5)
