"""The official `openai` package against a server, with the Python client as the reference."""

import subprocess
import sys

import numpy as np
import openai
import pytest
from PIL import Image

from tests.serve.support import ROOT, assert_same, environment, noise, opened, png
from tests.support import assert_idle, steering


def cache(server, *prompts):
    """A prefix that is read from pages rounds unlike one that is computed. After this both sides read it."""
    server.client.generate(list(prompts))


def test_generation_equals_the_python_client(server):
    cache(server, "a fox", "blur")
    extras = {"seed": 7, "num_inference_steps": 3, "true_cfg_scale": 3.0, "negative_prompt": "blur", "priority": 2}
    made = server.openai.images.generate(model="tiny", prompt="a fox", n=2, size="96x64", user="u", extra_body=extras)
    expected = server.client.generate("a fox", width=96, height=64, num_images_per_prompt=2, **extras)
    assert (made.size, made.output_format, made.quality, made.model) == ("96x64", "png", "high", "tiny")
    assert [entry.seed for entry in made.data] == [7, 8]
    for entry, picture in zip(made.data, expected.images, strict=True):
        assert_same(opened(entry.b64_json), picture)
        assert not opened(entry.b64_json).info


def test_a_caller_can_tile_the_decode(server):
    cache(server, "a fox")
    extras = {"seed": 7, "num_inference_steps": 1, "vae_tiling": True}
    made = server.openai.images.generate(prompt="a fox", size="320x64", extra_body=extras)
    tiled = server.client.generate("a fox", width=320, height=64, **extras).images[0]
    whole = server.client.generate("a fox", width=320, height=64, **extras | {"vae_tiling": False}).images[0]
    assert_same(opened(made.data[0].b64_json), tiled)
    assert tiled.tobytes() != whole.tobytes()


def test_auto_size_and_the_reported_seed_make_the_picture_again(server):
    cache(server, "a fox")
    made = server.openai.images.generate(prompt="a fox", size="auto", style=None, n=None)
    assert made.size == "64x64"
    assert_same(opened(made.data[0].b64_json), server.client.generate("a fox", seed=made.data[0].seed).images[0])


@pytest.mark.parametrize("count", [1, 2])
def test_edit_equals_the_python_client(server, count):
    references = [noise(seed) for seed in range(count)]
    files = [(f"{index}.png", png(reference)) for index, reference in enumerate(references)]
    made = server.openai.images.edit(image=files if count > 1 else files[0], prompt="snow", extra_body={"seed": 1})
    expected = server.client.generate("snow", image=references, seed=1)
    assert_same(opened(made.data[0].b64_json), expected.images[0], levels=1)  # the second reads cached pages


@pytest.mark.parametrize(("steps", "partials", "every"), [(None, 3, 1), (9, 2, 3), (9, 3, 2), (4, 0, None)])
def test_streamed_generation_has_the_clients_previews_and_pictures(server, steps, partials, every):
    cache(server, "a")
    extras = {"seed": 3, "num_inference_steps": steps}
    stream = server.openai.images.generate(prompt="a", n=2, stream=True, partial_images=partials, extra_body=extras)
    events = list(stream)
    job = server.client.submit("a", num_images_per_prompt=2, preview_every=every, **extras)
    previews = [event.preview for event in job if event.preview is not None][:partials]
    kinds = ["image_generation.partial_image"] * partials + ["image_generation.completed"] * 2
    assert [event.type for event in events] == kinds
    assert [event.partial_image_index for event in events[:partials]] == list(range(partials))
    for event, picture in zip(events, previews + job.result().images, strict=True):
        assert_same(opened(event.b64_json), picture)


def test_streamed_edit(server):
    files = [("a.png", png(noise()))]
    stream = server.openai.images.edit(image=files, prompt="b", stream=True, partial_images=1, extra_body={"seed": 2})
    events = list(stream)
    assert [event.type for event in events] == ["image_edit.partial_image", "image_edit.completed"]
    assert_same(opened(events[-1].b64_json), server.client.generate("b", image=noise(), seed=2).images[0], levels=1)


def test_formats_backgrounds_and_urls(server):
    def made(**fields):
        answer = server.openai.images.generate(prompt="c", response_format="url", extra_body={"seed": 0}, **fields)
        assert answer.data[0].b64_json is None
        response = server.http.get(answer.data[0].url)
        assert response.headers["content-type"] == f"image/{answer.output_format}"
        assert opened(response.content).format.lower() == answer.output_format == fields.get("output_format", "png")
        return answer.background, response.content

    cache(server, "c")
    expected = server.client.generate("c", seed=0).images[0]
    pixels = np.asarray(expected, dtype=float)
    over_white = pixels[..., :3] * pixels[..., 3:] / 255 + 255 - pixels[..., 3:]
    background, lossless = made(output_format="webp")
    assert background == "transparent"
    assert_same(opened(lossless), expected)
    background, flat = made(background="opaque")
    assert background == "opaque"
    assert_same(opened(flat), over_white.round(), levels=1)
    background, jpeg = made(output_format="jpeg")
    assert background == "opaque"
    assert_same(opened(jpeg).convert("L"), opened(flat).convert("L"), levels=4)  # JPEG halves the colour's resolution
    assert len(made(output_format="jpeg", output_compression=20)[1]) < len(jpeg)
    assert len(made(output_format="webp", output_compression=20)[1]) < len(lossless)


@pytest.mark.parametrize(("asked", "reported", "used"), [("low", "low", "fast"), ("medium", "high", "exact")])
def test_low_quality_is_the_clients_fast(server, asked, reported, used):
    assert server.openai.images.generate(prompt="d", quality=asked).quality == reported
    assert steering.calls("encode")[-1].qualities == [used]


def test_a_listed_lora_by_its_name(server, loras):
    assert server.openai.models.retrieve("tiny").loras == ["ink", "damaged"]
    server.client.generate("e", lora=(loras["ink"], 0.5))  # as `cache` does
    made = server.openai.images.generate(prompt="e", extra_body={"seed": 0, "lora": "ink", "lora_scale": 0.5})
    assert made.warnings == ["the LoRA ink: this model has no use for text_encoder.absent.diff; the rest is applied"]
    expected = server.client.generate("e", seed=0, lora=(loras["ink"], 0.5)).images[0]
    assert_same(opened(made.data[0].b64_json), expected, levels=1)
    assert np.abs(np.asarray(expected, dtype=int) - server.client.generate("e", seed=0).images[0]).max() > 4


def test_models(server, guarded):
    assert [model.id for model in server.openai.models.list()] == ["tiny"]
    assert guarded.openai.models.retrieve("team/a").id == "team/a"
    with pytest.raises(openai.NotFoundError, match="'tiny'") as refusal:
        server.openai.images.generate(model="another", prompt="a")
    assert refusal.value.code == "model_not_found"


def test_a_failed_request_is_a_500_or_an_error_event_and_its_cause_is_only_logged(server):
    steering.arm("decode", "raise", prompt="doomed", times=None)
    with pytest.raises(openai.InternalServerError) as whole:
        server.openai.images.generate(prompt="doomed")
    with pytest.raises(openai.APIError, match="the server's log has the cause") as streamed:
        list(server.openai.images.generate(prompt="doomed", stream=True))
    assert whole.value.type == streamed.value.type == "server_error"
    assert "injected fault" not in whole.value.message + streamed.value.message
    server.wait_for(f"server: request {whole.value.request_id}: .*injected fault in decode")
    assert_idle(server.client)


def test_the_example(guarded, tmp_path):
    cache(guarded, "a red circle")
    command = [sys.executable, ROOT / "examples/openai_client.py", tmp_path, "--base-url", f"{guarded.url}/v1"]
    subprocess.run(command, env=environment(guarded.folder, guarded.key), check=True)
    pictures = {path.stem: Image.open(path) for path in tmp_path.iterdir()}
    assert pictures.keys() == {"generated", "edited", "partial-0", "partial-1", "streamed"}
    assert_same(pictures["streamed"], pictures["generated"])
