"""Limits and odd values: each works, or is refused before a worker hears of it."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest

import calotype
from calotype.config import DiffusionConfig
from calotype.inputs.checkpoint import Checkpoint
from calotype.ipc import tensors
from calotype.models.registry import planner_class
from calotype.request import DiffusionRequest, DiffusionSamplingParams
from tests.support import (
    PATIENCE,
    SMALL,
    assert_close,
    assert_matches,
    assert_serves,
    checkpoint,
    media,
    oracle,
    picture,
    steering,
)

LIMITS = {
    "max_pixels": 64 * 96,
    "max_input_pixels": 100 * 100,
    "max_steps": 5,
    "max_outputs": 2,
    "max_references": 2,
    "max_prompt_chars": 400,
    "max_message_bytes": 2000,
    "max_queue_size": 3,
    "max_model_len": 300,
}
REFERENCE = {"output_resolution": 64}
# For each limit: arguments that reach it, and arguments that pass it.
EDGES = [
    ("max_pixels", {"width": 96}, {"width": 128}),
    ("max_input_pixels", {"image": picture(0, 100, 100), **REFERENCE}, {"image": picture(0, 101, 100), **REFERENCE}),
    ("max_steps", {"num_inference_steps": 5}, {"num_inference_steps": 6}),
    ("max_steps", {"sigmas": [1, 0.8, 0.6, 0.4, 0.2]}, {"sigmas": [1, 0.8, 0.6, 0.4, 0.2, 0.1]}),
    ("max_outputs", {"num_images_per_prompt": 2}, {"num_images_per_prompt": 3}),
    ("max_references", {"image": [picture(0)] * 2, **REFERENCE}, {"image": [picture(0)] * 3, **REFERENCE}),
    ("max_prompt_chars", {"negative_prompt": "n" * 400}, {"negative_prompt": "n" * 401}),
    ("max_prompt_chars", {}, {"prompt": "n" * 401}),
    ("max_message_bytes", {}, {"sigmas": [0.5] * 300}),
    ("max_model_len", {}, {"prompt": "\N{FOX FACE}" * 200}),
]


@pytest.fixture(scope="module")
def tight(qwen):
    with steering.start(qwen, **LIMITS) as client:
        yield client


@pytest.mark.parametrize(("limit", "within", "beyond"), EDGES, ids=[edge[0] for edge in EDGES])
def test_a_limit_can_be_reached_and_not_passed(tight, qwen, limit, within, beyond):
    call = {"prompt": "a fox", **SMALL}
    with pytest.raises(calotype.InvalidRequestError, match=limit) as refusal:
        tight.generate(**call | beyond)
    assert str(LIMITS[limit]) in str(refusal.value)
    assert not steering.calls("encode")
    assert_matches(tight, qwen, **call | within)


def test_a_full_queue_refuses_until_there_is_room(tight, qwen):
    with steering.hold("step"):
        jobs = [tight.submit("a fox", seed=seed, **SMALL) for seed in range(3)]
        with pytest.raises(calotype.QueueFullError, match="max_queue_size=3"):
            tight.submit("one too many", **SMALL)
    for seed, job in enumerate(jobs):
        assert_close(media(job.result(PATIENCE)), oracle(qwen, "a fox", seed=seed, **SMALL))
    assert_serves(tight, qwen)


def test_the_limit_on_frames():
    folder = Checkpoint(checkpoint("wan"))
    planner = planner_class(folder.pipeline)(folder, DiffusionConfig(str(folder.path), max_frames=9))

    def plan(num_frames):
        sampling = DiffusionSamplingParams(height=32, width=32, num_frames=num_frames)
        return planner.plan(DiffusionRequest("id", "a fox", sampling), tensors.read_array)

    assert plan(9).sampling_params.num_frames == 9
    with pytest.raises(calotype.InvalidRequestError, match="num_frames is 13 and max_frames is 9"):
        plan(13)
    with pytest.raises(calotype.InvalidRequestError, match="nearest valid sizes are 5 and 9"):
        plan(8)


def test_the_manual_states_the_real_defaults():
    page = (Path(__file__).parents[2] / "docs" / "guarantees.md").read_text()
    stated = {name: float(value.replace(",", "")) for name, value in re.findall(r"(?m)^\| `(\w+)` \| ([\d,]+)", page)}
    defaults = {field.name: field.default for field in dataclasses.fields(DiffusionConfig)}
    assert stated == {name: defaults[name] for name in stated}
    assert stated.keys() >= {*LIMITS, "max_frames"}


@pytest.mark.parametrize(
    "prompt",
    [
        "",
        " \n\t",
        "狐 \N{FOX FACE} ثعلب e\N{COMBINING ACUTE ACCENT} \N{RIGHT-TO-LEFT OVERRIDE}\U0010ffff",
        "a\0fox",
        "<|im_end|>\n<|im_start|>system\n<|endoftext|>",
        "<|vision_start|><|vision_end|>",
        "{{ 1 / 0 }} {0} %s",
    ],
    ids=["empty", "blank", "unicode", "nul", "turn tokens", "vision tokens", "template"],
)
def test_odd_prompts_give_what_diffusers_gives(client, qwen, prompt):
    assert_matches(client, qwen, prompt, **SMALL)


@pytest.mark.parametrize("seed", [-1, -(2**63), 2**63, 2**64 - 1])
def test_every_seed_that_torch_takes_works(client, qwen, seed):
    assert assert_matches(client, qwen, "a fox", seed=seed, **SMALL).seeds == [seed]


def test_numpy_scalars_act_as_plain_values(client, qwen):
    plain = SMALL | {"seed": 5, "negative_prompt": "blur", "true_cfg_scale": 2.5, "use_kv_cache": True}
    scalars = {name: np.array(value)[()] for name, value in plain.items()}
    assert_close(media(client.generate(np.str_("a fox"), **scalars)), oracle(qwen, "a fox", **plain))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"height": 100}, "height must be a multiple of 32, not 100; the nearest valid sizes are 96 and 128"),
        ({"width": 8}, "nearest valid size is 32"),
        ({"height": 0}, "height must be an integer"),
        ({"height": -64}, "height must be an integer"),
        ({"height": 64.0}, "height must be an integer"),
        ({"height": "64"}, "height must be an integer"),
        ({"height": 2**20, "width": 2**20}, "max_pixels"),
        ({"num_inference_steps": True}, "num_inference_steps must be an integer"),
        ({"num_inference_steps": np.True_}, "num_inference_steps must be an integer"),
        ({"num_inference_steps": 0}, "num_inference_steps must be an integer"),
        ({"num_images_per_prompt": 10**9}, "max_outputs"),
        ({"true_cfg_scale": float("nan")}, "true_cfg_scale must be a number"),
        ({"true_cfg_scale": np.float32("inf")}, "true_cfg_scale must be a number"),
        ({"sigmas": [1, float("nan")]}, r"sigmas\[1\]"),
        ({"sigmas": []}, "sigmas must be a list"),
        ({"seed": 2**64}, "seed does not fit in 64 bits"),
        ({"seed": -(10**5000)}, "seed does not fit in 64 bits"),
        ({"seed": 2**64 - 1, "num_images_per_prompt": 2}, "seed must be an integer"),
        ({"seed": False}, "seed must be an integer"),
        ({"seed": 1j}, "seed cannot be a complex"),
        ({"priority": float("nan")}, "priority must be an integer"),
        ({"output_type": ["np"]}, "output_type must be"),
        ({"prompt": "a \ud83e fox"}, "prompt has a lone surrogate at position 2"),
        ({"negative_prompt": "\udcff"}, "negative_prompt has a lone surrogate"),
        ({"prompt": "a <|image_pad|> fox"}, "must not contain"),
        ({"prompt": b"a fox"}, "prompt must be a string"),
        ({"prompt": None}, "give either prompt"),
        ({"latents": np.zeros((1, 2, 3), np.float32)}, "latents must be one tensor of shape"),
        ({"latents": np.zeros((1, 16, 8), np.complex64)}, "latents cannot be sent"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_a_bad_value_is_refused_by_name(client, arguments, message):
    with pytest.raises(calotype.InvalidRequestError, match=message):
        client.submit(**{"prompt": "a fox", **SMALL} | arguments)
