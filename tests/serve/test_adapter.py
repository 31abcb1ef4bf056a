"""A pipeline that keeps its own loop, over HTTP."""

import io

import av
import pytest

from tests.serve.support import EDITS, HTTP, Server, assert_same, noise, opened, png, refusal
from tests.support import checkpoint, stock
from tests.support.checkpoints import example_call
from tests.support.pipelines import attachments

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore:The Sora API")]

FIELDS = {"prompt": "a fox", "seed": 0, "num_inference_steps": 4, "strength": 0.5}
WITH_OTHER_NAMES = ("prompt", "height", "width", "num_frames", "output_type")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    net = attachments.save_controlnet(stock(checkpoint("sdxl")), tmp_path_factory.mktemp("net"), 0)
    with Server(checkpoint("sdxl"), *HTTP, "--component", f"controlnet={net}") as server:
        yield server.until_ready()


def test_an_edit_has_the_size_that_was_asked_for(server):
    response = server.http.post(EDITS, data=FIELDS | {"size": "96x64"}, files={"image": png(noise())})
    (expected,) = server.client.generate(**FIELDS, image=noise(), width=96, height=64).images
    assert expected.size == (96, 64)
    assert_same(opened(response.json()["data"][0]["b64_json"]), expected)


@pytest.mark.parametrize(
    ("fields", "pictures", "words"),
    [
        ({}, 2, "takes one image, not 2"),
        ({"strength": 0.1}, 1, "strength"),
        ({"size": "100x64"}, 1, "multiple of 8"),
    ],
)
def test_wrong_arguments_are_the_callers_fault(server, fields, pictures, words):
    response = server.http.post(EDITS, data=FIELDS | fields, files=[("image[]", png(noise()))] * pictures)
    assert words in refusal(response, 400).message


def test_a_control_picture_and_a_second_prompt_are_extra_fields(server):
    fields = {"prompt": "a fox", "prompt_2": "a/b", "seed": 0, "num_inference_steps": 2}
    fields["controlnet_conditioning_scale"] = 0.7
    response = server.http.post(EDITS, data=fields, files={"control_image": png(noise())})
    (expected,) = server.client.generate(**fields, control_image=noise()).images
    assert_same(opened(response.json()["data"][0]["b64_json"]), expected)
    (model,) = server.http.get("/v1/models").json()["data"]
    assert {"image", "mask", "control_image"} <= set(model["uploads"])
    as_text = server.http.post(EDITS, data=fields | {"control_image": "edges.png"})
    assert "not read" in refusal(as_text, 400).message


def test_errors_call_the_mask_by_its_field(server):
    clear = png(noise().convert("RGBA"))
    response = server.http.post(EDITS, data=FIELDS | {"padding_mask_crop": 4}, files={"image": clear})
    assert refusal(response, 400).message.endswith("it applies when mask is given")


def test_a_video_with_sound_has_the_length_that_was_asked_for():
    call = {name: value for name, value in example_call("ltx2").items() if name not in WITH_OTHER_NAMES}
    with Server(checkpoint("ltx2"), *HTTP) as server:
        video = server.until_ready().videos.create_and_poll(
            prompt="a fox", size="96x64", seconds="2", poll_interval_ms=20, extra_body=call | {"frame_rate": 8}
        )
        content = server.videos.download_content(video.id).read()
    with av.open(io.BytesIO(content)) as container:
        assert (container.streams.video[0].frames, container.streams.video[0].average_rate) == (17, 8)
        assert container.streams.audio
    assert video.seconds == "2.125"
