"""A family that uses the remaining hooks, and a stochastic solver, against a stock pipeline changed to match."""

import functools
import shutil

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import calotype
from tests.models.hooked_family import GUIDED_STEPS, HEADS, three_way_guidance
from tests.support import PATIENCE, assert_close, checkpoint, load_stock, media
from tests.support.checkpoints import update_json
from tests.support.families import TEXT, expected

DEV = "flux1"

CALLS = [
    TEXT | {"true_cfg_scale": 2, "negative_prompt": "blur", "num_inference_steps": 4},
    TEXT | {"prompt": "rain", "seed": 5, "width": 32, "max_sequence_length": 9},
]


def refine(layer, inputs, tokens):
    heads = tokens.unflatten(2, (HEADS, -1)).transpose(1, 2)
    return tokens + scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)


def reference(model, prompt, seed, negative_prompt=None, true_cfg_scale=None, **arguments):
    pipeline = load_stock(model)
    generator = torch.Generator().manual_seed(seed)
    pipeline.scheduler.step = functools.partial(pipeline.scheduler.step, generator=generator)
    pipeline.transformer.x_embedder.register_forward_hook(refine)
    predict = pipeline.transformer.forward

    def predict_for(text, inputs):
        embeds, pooled, _ = pipeline.encode_prompt(text, max_sequence_length=arguments["max_sequence_length"])
        return predict(**inputs | {"encoder_hidden_states": embeds, "pooled_projections": pooled})[0]

    def guided(**inputs):
        if negative_prompt is None or (pipeline.scheduler.step_index or 0) >= GUIDED_STEPS:
            return predict(**inputs)
        return [three_way_guidance(*(predict_for(text, inputs) for text in (prompt, negative_prompt, "")))]

    pipeline.transformer.forward = guided
    return pipeline(prompt, generator=generator, **arguments).images


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"sequence_parallel_size": 2}, marks=pytest.mark.full),
        pytest.param({"cfg_parallel_size": 2}, marks=pytest.mark.full),
        pytest.param({"attention_backend": "triton"}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_own_guidance_a_refiner_and_a_stochastic_solver(options, tmp_path):
    model = shutil.copytree(checkpoint(DEV), tmp_path / "model")
    update_json(model / "scheduler" / "scheduler_config.json", stochastic_sampling=True)
    with calotype.Client(model, device="cpu", family="tests.models.hooked_plan.HookedPlanner", **options) as client:
        assert client.info.defaults["third_prompt"] is None
        assert client.info.defaults["num_inference_steps"] == 28
        for call, job in [(call, client.submit(**call)) for call in CALLS]:
            wanted = reference(model, **call)
            assert np.abs(wanted - expected(DEV, call)).max() > 0.02
            assert_close(media(job.result(PATIENCE)), wanted)
        traced = client.generate(**CALLS[0], return_trajectory=True)  # whose third prompt has no field
        assert traced.trajectory.negative_prompt_embeds.shape == traced.trajectory.prompt_embeds.shape == (1, 16, 32)
        with pytest.raises(calotype.GenerationError, match="a fault in the family's guidance"):
            client.generate(**CALLS[0] | {"prompt": "doomed"})
        assert client.stats()["restarts"] == 0


@pytest.mark.full
def test_a_family_that_cannot_be_described_to_clients_fails_to_start():
    with pytest.raises(calotype.EngineDeadError, match=r"cannot start: .*only plain values"):
        calotype.Client(checkpoint(DEV), device="cpu", family="tests.models.hooked_plan.MuddledPlanner")
