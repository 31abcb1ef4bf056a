"""What front ends, browsers and proxies send, and the model's own arguments as extra fields."""

import dataclasses
import json

import numpy as np
import pytest
from openai.types import ImageModel

from calotype.serve import fields
from calotype.serve.arguments import image_arguments
from calotype.serve.errors import ApiError
from calotype.serve.schema import Generation
from tests.serve.support import EDITS, GENERATIONS, VIDEOS, assert_same, noise, opened, png, refusal


def test_openais_own_models_and_an_empty_one_stand_for_the_served_one(server):
    assert server.openai.images.generate(prompt="a", model="").model == "tiny"
    assert server.openai.images.edit(prompt="a", model="", image=png(noise())).model == "tiny"
    assert server.openai.images.generate(prompt="a", model="gpt-image-1").model == "tiny"
    assert {server.openai.models.retrieve(name).id for name in ImageModel.__args__} == {"tiny"}


def test_neutral_values_change_nothing_and_transparency_is_kept(server):
    server.client.generate("a")  # so that both sides read the prefix from pages
    neutral = {"moderation": "auto", "style": "natural", "background": "transparent"}
    made = server.openai.images.generate(prompt="a", extra_body={"seed": 0}, **neutral)
    assert (made.background, opened(made.data[0].b64_json).mode) == ("transparent", "RGBA")
    assert_same(opened(made.data[0].b64_json), server.client.generate("a", seed=0).images[0])
    assert server.openai.images.edit(prompt="a", image=png(noise()), input_fidelity="low").data


def test_a_model_without_alpha_refuses_a_transparent_background(server):
    info = dataclasses.replace(server.client.info, has_alpha=False)
    with pytest.raises(ApiError, match="makes no transparency"):
        image_arguments(Generation(prompt="a", background="transparent"), info, {})


@pytest.mark.parametrize("route", [GENERATIONS, EDITS])
def test_several_loras_a_scheduler_and_other_plain_arguments(server, loras, route):
    plain = {"seed": 0, "scheduler": "FlowMatchEulerDiscreteScheduler", "flow_shift": 7.5, "sigmas": [1, 0.6, 0.1]}
    extras = plain | {"lora": ["ink", "ink"], "lora_scale": [0.5, -0.2]}
    call = {"prompt": "f", "lora": [(loras["ink"], 0.5), (loras["ink"], -0.2)]}
    if route == EDITS:
        call["image"] = noise()
        made = server.openai.images.edit(prompt="f", image=png(noise()), extra_body=extras)
    else:
        made = server.openai.images.generate(prompt="f", extra_body=extras)
    expected = server.client.generate(**call, **plain).images[0]
    assert_same(opened(made.data[0].b64_json), expected, levels=1)
    assert np.abs(np.asarray(expected, dtype=int) - server.client.generate(**call, seed=0).images[0]).max() > 4


def test_text_is_taken_only_where_it_cannot_be_a_path(server):
    own = {"prompt_2": None, "resize_mode": "default", "audio": None, "template": "/a/b"}
    info = server.client.info
    info = dataclasses.replace(info, arguments=(*info.arguments, *own), defaults=info.defaults | own)

    def passed(**extras):
        return fields.extra_arguments(Generation(prompt="a", **extras), info)

    assert passed(prompt_2="a/b c", resize_mode="crop") == {"prompt_2": "a/b c", "resize_mode": "crop"}
    for extras in ({"resize_mode": "a.png"}, {"audio": "word"}, {"audio": ["a"]}, {"audio": {}}, {"template": "a"}):
        with pytest.raises(ApiError, match="over HTTP"):
            passed(**extras)


def test_the_model_says_what_it_takes(server):
    (model,) = server.http.get("/v1/models").json()["data"]
    assert (model["output"], model["uploads"]) == ("image", ["image"])
    assert model["defaults"]["num_inference_steps"] == 4
    assert {"seed", "true_cfg_scale", "scheduler", "sigmas"} <= set(model["fields"])
    assert not {"guidance_scale", "latents", "output_type", "return_trajectory", "height"} & set(model["fields"])
    assert "/v1/images" in refusal(server.http.post(VIDEOS, data={"prompt": "a"}), 400).message


def test_a_stream_can_report_every_step_and_any_number_of_previews(server):
    body = {"prompt": "a", "num_inference_steps": 9, "stream": True, "stream_progress": True, "preview_every": 2}
    lines = server.http.post(GENERATIONS, json=body).text.splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    progress = [(event["step"], event["total_steps"]) for event in events if event["type"].endswith(".progress")]
    assert progress == [(step, 9) for step in range(1, 10)]
    assert [event["partial_image_index"] for event in events if "partial_image_index" in event] == [0, 1, 2, 3]
    assert events[-1]["type"] == "image_generation.completed"


def test_a_callers_request_id_is_kept_if_it_is_safe(server):
    def answered(given):
        response = server.http.post(GENERATIONS, json={"prompt": "a"}, headers={"X-Request-Id": given})
        return response.headers["x-request-id"]

    assert answered("trace-7:a") == "trace-7:a"
    server.wait_for(r"request trace-7:a \([0-9a-f]{32}\): POST")
    for unsafe in ("two words", "<b>", "%s", "x" * 129, "é".encode()):
        assert len(answered(unsafe)) == 32


def test_only_listed_origins_may_call_from_a_page(server, guarded):
    def preflight(target, origin):
        asked = {"Access-Control-Request-Method": "DELETE", "Access-Control-Request-Headers": "authorization"}
        with target.new_http() as keyless:
            return keyless.options(f"{VIDEOS}/a", headers={"Origin": origin} | asked)

    allowed = preflight(guarded, "https://front.example")
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, "https://front.example")
    assert "access-control-allow-origin" not in preflight(guarded, "https://other.example").headers
    assert "access-control-allow-origin" not in preflight(server, "https://front.example").headers
    with guarded.new_http() as keyless:
        refused = keyless.get("/v1/models", headers={"Origin": "https://front.example"})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, "https://front.example")
    assert "x-request-id" in refused.headers["access-control-expose-headers"]


def test_a_form_may_have_blank_fields_and_pythons_flags(server):
    blanks = dict.fromkeys(["lora", "lora_scale", "seed", "flow_shift", "size"], "") | {"use_kv_cache": "False"}
    assert server.http.post(EDITS, data={"prompt": "a"} | blanks, files={"image": png(noise())}).status_code == 200


def test_partial_images_are_spread_over_a_callers_sigmas(server):
    extras = {"sigmas": np.linspace(1, 0.1, 12).tolist()}
    info = dataclasses.replace(server.client.info, default_steps=50)
    body = Generation(prompt="a", stream=True, partial_images=3, **extras)
    assert image_arguments(body, info, {})["preview_every"] == 3
