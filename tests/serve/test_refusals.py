"""Bad input and the guards: keys, sizes, the queue, stored pictures, and what a caller may name."""

import dataclasses
import io
import socket
from pathlib import Path

import numpy as np
import openai
import pytest
from fastapi import UploadFile
from openai.types import image_edit_params, image_generate_params
from PIL import Image

from calotype.serve.arguments import image_arguments
from calotype.serve.errors import ApiError
from calotype.serve.schema import Edit, Generation
from tests.serve.support import EDITS, GENERATIONS, VIDEOS, noise, png, refusal
from tests.support import assert_idle


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"prompt": None}, "prompt", "required"),
        ({"n": 0}, "n", "greater"),
        ({"n": True}, "n", "integer"),
        ({"n": 17}, "n", "at most 16"),
        ({"size": "large"}, "size", "pattern"),
        ({"size": "70x64"}, None, "multiple of 32"),
        ({"size": "8192x8192"}, None, "max_pixels"),
        ({"seed": 2**70}, None, "seed"),
        ({"style": "vivid"}, "style", "in the prompt"),
        ({"moderation": "strict"}, "moderation", "no content filter"),
        ({"input_fidelity": "high"}, "input_fidelity", "in the same way"),
        ({"background": "transparent", "output_format": "jpeg"}, "output_format", "png or webp"),
        ({"output_format": "gif"}, "output_format", "'webp'"),
        ({"output_compression": 50}, "output_compression", "jpeg or webp"),
        ({"partial_images": 1}, "partial_images", "stream"),
        ({"stream": True, "response_format": "url"}, "response_format", "b64_json"),
        ({"stream": True, "size": "70x64"}, None, "multiple of 32"),
        ({"guidance_scale": 4}, "guidance_scale", "true_cfg_scale"),
        ({"steps": 4}, "steps", "num_inference_steps"),
        ({"lora_scale": 1}, "lora_scale", "needs lora"),
        ({"lora": ["ink", "ink"], "lora_scale": 1}, "lora_scale", "each of the 2"),
        ({"lora": ["ink", "tensors:0"]}, "lora", "unknown LoRA"),
        ({"preview_every": 1}, "preview_every", "stream"),
        ({"stream_progress": True}, "stream_progress", "stream"),
        ({"width": 64}, "width", "size"),
        ({"num_images_per_prompt": 2}, "num_images_per_prompt", "called n"),
        ({"return_trajectory": True}, "return_trajectory", "Python client"),
        ({"output_type": "latent"}, "output_type", "Python client"),
        ({"latents": [0.5]}, "latents", "Python client"),
        ({"flow_shift": "/etc/hostname"}, "flow_shift", "must be a number"),
        ({"flow_shift": -1}, None, "flow_shift must be a number from"),
        ({"scheduler": "os.system"}, None, "a class of diffusers"),
        ({"scheduler": "AutoencoderKL"}, None, "AutoencoderKL"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, fields, param, words):
    error = refusal(server.http.post(GENERATIONS, json={"prompt": "a"} | fields), 400)
    assert (error.type, error.param) == ("invalid_request_error", param)
    assert words in error.message


def test_every_field_of_openais_that_has_no_meaning_here_is_refused(server):
    for name in image_generate_params.ImageGenerateParamsBase.__annotations__.keys() - Generation.model_fields:
        assert refusal(server.http.post(GENERATIONS, json={"prompt": "a", name: "x"}), 400).param == name
    for name in image_edit_params.ImageEditParamsBase.__annotations__.keys() - Edit.model_fields:
        response = server.http.post(EDITS, data={"prompt": "a", name: "x"}, files={"image": png(noise())})
        assert refusal(response, 400).param == name


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "\\ud800": 1}', b"[" * 100_000],
    ids=lambda body: repr(body[:30]),
)
def test_malformed_json(server, body):
    refusal(server.http.post(GENERATIONS, content=body, headers={"Content-Type": "application/json"}), 400)


def test_bad_uploads_routes_and_methods(server):
    def edit(files):
        return refusal(server.http.post(EDITS, data={"prompt": "a"}, files=files), 400).message

    picture = png(noise())
    assert "not a picture" in edit({"image": b"text"})
    assert "cannot read image" in edit({"image": picture[:200]})
    assert "max_references" in edit([("image[]", picture)] * 17)
    assert "image[]" in edit({"image": picture, "image[]": picture})
    assert "takes no mask" in edit({"image": picture, "mask": picture})
    refusal(server.http.post(EDITS, content=b"x", headers={"Content-Type": "multipart/form-data; boundary=b"}), 400)
    refusal(server.http.get("/v1/nothing"), 404)
    refusal(server.http.get(GENERATIONS), 405)


def test_a_model_that_takes_a_mask_gets_white_where_it_was_clear(server):
    info = dataclasses.replace(server.client.info, arguments=(*server.client.info.arguments, "mask_image"))

    def converted(mask):
        body = Edit(prompt="a", image=[UploadFile(io.BytesIO(png(noise())))], mask=UploadFile(io.BytesIO(png(mask))))
        return image_arguments(body, info, {})["mask_image"].load().convert("L")

    mask = Image.fromarray(np.array([[[9, 9, 9, 0], [9, 9, 9, 1], [255, 255, 255, 255]]], dtype=np.uint8))
    assert np.asarray(converted(mask)).tolist() == [[255, 0, 0]]
    deep_grey = Image.fromarray(np.array([[1000, 1001]], dtype=np.uint16))
    deep_grey.info["transparency"] = 1001
    assert np.asarray(converted(deep_grey)).tolist() == [[0, 255]]
    with pytest.raises(ApiError, match="transparency"):
        converted(mask.convert("RGB"))


@pytest.mark.parametrize(("strength", "steps_that_run"), [(None, 17), (0.4, 12), (1, 28)])
def test_an_edit_that_runs_part_of_its_schedule_still_gets_its_partial_images(server, strength, steps_that_run):
    info = dataclasses.replace(server.client.info, arguments=(*server.client.info.arguments, "strength"))
    upload = UploadFile(io.BytesIO(png(noise())))
    body = Edit(prompt="a", image=[upload], stream=True, partial_images=3, num_inference_steps=28, strength=strength)
    assert (steps_that_run - 1) // image_arguments(body, info, {})["preview_every"] == 3


def test_a_callers_text_never_becomes_a_path_or_a_url(server, loras, tmp_path):
    noise().save(path := tmp_path / "picture.png")
    before = server.client.stats()["completed"]
    with socket.create_server(("127.0.0.1", 0)) as own_site:
        url = f"http://127.0.0.1:{own_site.getsockname()[1]}/picture.png"
        for text in (str(path), url):
            as_field = server.http.post(EDITS, files={"prompt": (None, "a"), "image": (None, text)})
            assert "not read" in refusal(as_field, 400).message
            as_file = server.http.post(EDITS, data={"prompt": "a"}, files={"image": (text, text.encode())})
            assert "not a picture" in refusal(as_file, 400).message
            assert refusal(server.http.post(GENERATIONS, json={"prompt": "a", "image": text}), 400).param == "image"
            with pytest.raises(openai.BadRequestError, match="not read"):
                server.openai.images.edit(prompt="a", images=[{"image_url": text}])
        for name in (loras["ink"], url):
            error = refusal(server.http.post(GENERATIONS, json={"prompt": "a", "lora": name}), 400)
            assert error.message == "unknown LoRA; this server offers ink, damaged"
        own_site.setblocking(False)
        with pytest.raises(BlockingIOError):
            own_site.accept()
    assert server.client.stats()["completed"] == before


def test_errors_about_a_lora_do_not_show_its_path(server, loras):
    def complaint():
        response = server.http.post(GENERATIONS, json={"prompt": "a", "lora": "damaged"})
        assert response.is_error
        assert not any(part in response.text for part in ("private", "folder", "/", ".safetensors")), response.text
        return response.text

    complaint()
    path = Path(loras["damaged"])
    moved = path.rename(path.with_name("moved"))
    try:
        assert "the LoRA damaged does not exist" in complaint()
    finally:
        moved.rename(path)


def test_the_key_guards_all_but_health_the_page_and_stored_pictures(guarded):
    url = guarded.openai.images.generate(prompt="a", response_format="url").data[0].url
    for key in (None, "k3", "k3y2"):
        with guarded.new_http(key) as http:
            for route in ("/v1/models", "/metrics", "/openapi.json", VIDEOS, f"{VIDEOS}/a/content"):
                assert refusal(http.get(route), 401).code == "invalid_api_key"
            for route in (GENERATIONS, EDITS, VIDEOS):
                refusal(http.post(route, json={"prompt": "a"}), 401)
            assert [http.get(route).status_code for route in ("/health", "/health/live", "/", url)] == [200] * 4
    with guarded.new_openai("wrong") as client, pytest.raises(openai.AuthenticationError):
        client.models.list()
    assert guarded.key not in guarded.log


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("route", [GENERATIONS, EDITS])
def test_bodies_are_bounded(guarded, route, chunked):
    fields = {"prompt": "a", "user": "x" * 300_000}
    parts = {"json": fields} if route == GENERATIONS else {"data": fields, "files": {"image": png(noise())}}
    request = guarded.http.build_request("POST", route, **parts)
    body, headers = request.read(), {"Content-Type": request.headers["content-type"]}
    chunks = (body[start : start + 10_000] for start in range(0, len(body), 10_000))
    response = guarded.http.post(route, content=chunks if chunked else body, headers=headers)
    assert ("content-length" in response.request.headers) != chunked
    assert "262144 bytes" in refusal(response, 413).message


def test_a_full_queue_is_a_429(guarded):
    with guarded.worker_paused():
        jobs = [guarded.client.submit("a") for _ in range(2)]
        for stream in (False, True):
            with pytest.raises(openai.RateLimitError) as refused:
                guarded.openai.images.generate(prompt="a", stream=stream)
            assert (refused.value.code, refused.value.response.headers["retry-after"]) == ("queue_full", "1")
    assert all(job.result().images for job in jobs)
    assert guarded.openai.images.generate(prompt="a").data


def test_stored_pictures_are_bounded_in_bytes_oldest_first(guarded):
    urls = [guarded.openai.images.generate(prompt="a", response_format="url").data[0].url for _ in range(6)]
    kept = [response for response in map(guarded.http.get, urls) if response.status_code == 200]
    assert 0 < len(kept) < len(urls)
    assert [str(response.url) for response in kept] == urls[-len(kept) :]
    assert guarded.metric("stored_bytes") == sum(len(response.content) for response in kept) <= 0.04 * 2**20
    assert not any(url.rpartition("/")[2] in guarded.log for url in urls)
    refusal(guarded.http.get(urls[0]), 404)
    with pytest.raises(openai.BadRequestError, match="ask for b64_json"):
        guarded.openai.images.generate(prompt="a", n=4, size="96x96", response_format="url")


@pytest.mark.parametrize(
    ("phases", "examples"), [("examples,fuzzing", 25), pytest.param("coverage,fuzzing", 100, marks=pytest.mark.full)]
)
def test_schemathesis_finds_no_server_error(guarded, tmp_path, phases, examples):
    before = guarded.client.stats()["completed"]
    guarded.fuzz(tmp_path, phases, examples, "--exclude-path-regex", VIDEOS)
    assert guarded.client.stats()["completed"] > before, "no request got as far as the engine"
    assert_idle(guarded.client)
