"""The page at `/`. Every visit also checks that no script failed and that nothing was asked of another host."""

import contextlib
import io
import os
import re
import signal

import av
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.serve.browser import Visit, chromium
from tests.serve.support import ENDLESS, HTTP, PATIENCE, Server, assert_same, noise, opened
from tests.support import assert_idle, checkpoint, eventually, steering
from tests.support.loras import make_lora

AWKWARD = '@it\'s "$HOME" `id` \\n \\ 100%; é 🦊\n<second line>!'
MARKUP = '<img src=x onerror="throw 1"><b>../bold</b>'
CLIP = {"Width": 48, "Height": 32, "Frames": 9, "Steps": 4, "Seed": 1}


@pytest.fixture(scope="module")
def browser():
    """For this module only: while Playwright runs, no other test could start an event loop."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    with contextlib.ExitStack() as cleanup:

        def visit(server, **context_options):
            context = cleanup.enter_context(browser.new_context(**context_options))
            tab = Visit(context.new_page(), server)
            cleanup.callback(tab.assert_clean)
            tab.page.goto(server.url)
            return tab

        yield visit


@pytest.fixture(scope="module")
def video_server(browser):
    with Server(checkpoint("wan"), *HTTP, "--max-steps", ENDLESS) as server:
        yield server.until_ready()


def made(server, prompt, **arguments):
    return server.client.generate(prompt, **arguments).images[0]


def assert_alike(actual, expected):
    """The second of two equal requests reads the prefix cache, which may round a pixel the other way."""
    assert_same(actual, expected, levels=1)


def frames(content):
    with av.open(io.BytesIO(content)) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])


def assert_snippets_give(tab, folder, expected):
    url = tab.run_curl(folder)["data"][0]["url"]
    assert_alike(opened(tab.server.http.get(url).content), expected)
    tab.run_python(folder)
    assert_alike(Image.open(folder / "picture.png"), expected)


def assert_snippets_give_video(tab, folder, content):
    tab.run_python(folder)
    assert_same(frames((folder / "video.mp4").read_bytes()), frames(content))
    route = f"/v1/videos/{tab.run_curl(folder)['id']}"
    eventually(lambda: tab.server.http.get(route).json()["status"] == "completed", PATIENCE)
    assert_same(frames(tab.server.http.get(f"{route}/content").content), frames(content))


def test_the_settings_and_both_snippets_give_the_clients_picture(visit, server, tmp_path):
    tab = visit(server)
    settings = {"Width": 96, "Height": 64, "Steps": 3, "Seed": 0, "True CFG": 2.5, "Negative prompt": "blurry"}
    arguments = {"width": 96, "height": 64, "num_inference_steps": 3, "true_cfg_scale": 2.5}
    expected = made(server, AWKWARD, seed=0, negative_prompt="blurry", **arguments)
    assert_alike(tab.generate(AWKWARD, **settings), expected)
    expect(tab.status).to_have_text("96 \N{MULTIPLICATION SIGN} 64, seed 0")
    assert_snippets_give(tab, tmp_path, expected)


def test_only_what_the_model_takes_is_offered(visit, server, video_server):
    pictures, videos = visit(server), visit(video_server)
    for label in ("Reference pictures", "True CFG", "ink"):
        expect(pictures.field(label)).to_be_visible()
    for label in ("Frames", "Guidance"):
        expect(videos.field(label)).to_be_visible()
        expect(pictures.field(label)).to_be_hidden()
    for label in ("Reference pictures", "True CFG", "ink"):
        expect(videos.field(label)).to_be_hidden()
    expect(pictures.field("Steps")).to_have_attribute("placeholder", "4")


def test_an_earlier_result_comes_back_with_the_seed_that_it_drew(visit, server):
    tab = visit(server)
    first = tab.generate("a fox")
    tab.generate("a boat")
    expect(tab.results).to_have_count(2)
    tab.page.get_by_role("radio", name="a fox").check()
    seed = int(re.search(r'"seed": (\d+)', tab.snippet("curl"))[1])
    assert tab.download()[0] == f"a-fox-{seed}.png"
    assert_same(tab.picture(), first)
    assert_alike(first, made(server, "a fox", seed=seed))


def test_progress_and_a_preview_come_before_the_picture(visit, server):
    tab = visit(server)
    with steering.hold("step", prompt="slow", after=3):
        tab.start("slow", Steps=6, Seed=1)
        expect(tab.preview).to_be_visible()
        expect(tab.viewer).to_contain_text(re.compile("Step [1-3] of 6"))
        assert 0 < tab.field("Progress").evaluate("bar => bar.value") < 1
    assert_alike(tab.picture(), made(server, "slow", num_inference_steps=6, seed=1))
    expect(tab.preview).to_be_hidden()


def test_cancel_leaves_the_engine_idle_and_the_page_usable(visit, server):
    tab = visit(server)
    tab.start("endless", Steps=ENDLESS)
    expect(tab.status).to_have_text("Generating…")
    tab.button("Cancel").click()
    expect(tab.status).to_have_text("Cancelled.")
    expect(tab.button("Generate")).to_be_focused()
    assert_idle(server.client)
    assert_alike(tab.generate("next", Steps=2, Seed=1), made(server, "next", num_inference_steps=2, seed=1))


def test_uploads_are_edited_and_both_snippets_send_them(visit, server, tmp_path):
    pictures = {'it\'s; a, "b".png': noise(1), "plain.png": noise(2)}
    for name, picture in pictures.items():
        picture.save(tmp_path / name)
    tab = visit(server)
    tab.upload("Reference pictures", {"unwanted.png": noise(3)})
    tab.upload("Reference pictures", pictures)
    tab.button("Remove unwanted.png").click()
    expected = made(server, AWKWARD, image=list(pictures.values()), seed=2)
    assert_alike(tab.generate(AWKWARD, Seed=2), expected)
    assert_snippets_give(tab, tmp_path, expected)


def test_generating_editing_and_cancelling_by_keyboard_alone(visit, server):
    tab = visit(server)
    keyboard = tab.page.keyboard
    expect(tab.field("Prompt")).to_be_focused()
    keyboard.type("a fox")
    tab.tab_to(tab.field("Seed"))
    keyboard.type("3")
    keyboard.press("Control+Enter")
    first = tab.picture()
    assert_alike(first, made(server, "a fox", seed=3))

    tab.tab_to(tab.button("Edit this"))
    keyboard.press("Enter")
    keyboard.type("make it blue")
    tab.tab_to(tab.button("Generate"))
    keyboard.press("Space")
    assert_alike(tab.picture(), made(server, "make it blue", image=first, seed=3))

    tab.tab_to(tab.results.first)
    keyboard.press("ArrowRight")
    assert_same(tab.picture(), first)

    tab.tab_to(tab.field("Steps"))
    keyboard.type(str(ENDLESS))
    keyboard.press("Enter")
    expect(tab.status).to_have_text("Generating…")
    keyboard.press("Escape")
    expect(tab.status).to_have_text("Cancelled.")
    assert_idle(server.client)


def test_a_lora_is_applied_and_its_warning_is_shown(visit, server, loras):
    tab = visit(server)
    tab.field("ink").check()
    picture = tab.generate("a fox", Seed=4, **{"Scale of ink": 0.5})
    assert_alike(picture, made(server, "a fox", seed=4, lora=(loras["ink"], 0.5)))
    expect(tab.field("Warnings")).to_contain_text("ink")


def test_a_refusal_and_a_failure_are_shown_until_the_next_request(visit, server):
    tab = visit(server)
    tab.start("a fox", Steps=ENDLESS + 1)
    expect(tab.error).to_contain_text(str(ENDLESS))
    steering.arm("decode", "raise", prompt="doomed", times=None)
    tab.start("doomed", Steps=2)
    expect(tab.error).to_contain_text("failed")
    tab.generate("a fox")
    expect(tab.results).to_have_count(1)


def test_the_key_is_asked_for_kept_for_the_tab_and_never_shown(visit, guarded, tmp_path):
    tab = visit(guarded)
    tab.field("API key").fill("wrong")
    tab.page.keyboard.press("Enter")
    expect(tab.page.get_by_role("dialog")).to_contain_text("refused")
    tab.field("API key").fill(guarded.key)
    tab.page.keyboard.press("Enter")
    expect(tab.field("Prompt")).to_be_focused()
    tab.page.reload()
    expected = made(guarded, "a fox", seed=5)
    assert_alike(tab.generate("a fox", Seed=5), expected)
    assert guarded.key not in tab.snippet("curl") + tab.snippet("Python") + "".join(tab.urls)
    assert tab.page.context.storage_state() == {"cookies": [], "origins": []}
    assert_snippets_give(tab, tmp_path, expected)


def test_markup_stays_text_and_nothing_overflows_a_phone(visit, server):
    tab = visit(server, viewport={"width": 375, "height": 667}, color_scheme="dark")
    prompt = MARKUP + "w" * 200
    tab.upload("Reference pictures", {"<b>name.png": noise()})
    tab.field("ink").check()
    tab.start(prompt, Seed=6)
    assert tab.download()[0] == "img-src-x-onerror-throw-1-b-bold-b-wwwww-6.png"
    expect(tab.viewer.get_by_role("img")).to_have_attribute("alt", prompt)
    assert "<b>../bold</b>" in tab.snippet("Python")
    expect(tab.page.locator("b, [onerror]")).to_have_count(0)
    assert tab.page.evaluate("document.documentElement.scrollWidth") <= 375


@pytest.mark.full
def test_it_works_behind_a_path_prefix(visit, server):
    tab = visit(server)
    expect(tab.field("Prompt")).to_be_visible()
    prefix = f"{server.url}/behind/proxy"
    tab.page.route(f"{prefix}/**", lambda route: route.continue_(url=route.request.url.replace(prefix, server.url)))
    tab.urls.clear()
    tab.page.goto(f"{prefix}/")
    tab.generate("a fox")
    assert [url for url in tab.urls if url.startswith("http") and not url.startswith(prefix)] == []
    assert f"{prefix}/v1/images/generations" in tab.snippet("curl")


def test_a_video_plays_and_both_snippets_make_it_again(visit, video_server, tmp_path):
    tab = visit(video_server)
    tab.start("a fox", **CLIP)
    name, content = tab.download()
    assert name == "a-fox-1.mp4"
    assert frames(content).shape == (9, 32, 48, 3)
    eventually(lambda: tab.page.locator("video").evaluate("video => video.currentTime") > 0, PATIENCE)

    assert_snippets_give_video(tab, tmp_path, content)


@pytest.mark.full
def test_two_frames_and_two_loras_reach_a_video_and_its_snippets(visit, tmp_path):
    model = checkpoint("wan-flf2v")
    ink = make_lora(model, tmp_path / "ink.safetensors", seed=1)
    oil = make_lora(model, tmp_path / "oil.safetensors", seed=2)
    with Server(model, *HTTP, f"--lora=ink={ink}", f"--lora=oil={oil}") as server:
        tab = visit(server.until_ready())
        for label, name, picture in (("First frame", "first.png", noise(1)), ("Last frame", "last.png", noise(2))):
            picture.save(tmp_path / name)
            tab.upload(label, {name: picture})
        tab.field("ink").check()
        tab.field("oil").check()
        tab.start("a fox", **CLIP, **{"Scale of oil": 0.5})
        _, content = tab.download()
        arguments = {"width": 48, "height": 32, "num_frames": 9, "num_inference_steps": 4, "seed": 1}
        arguments |= {"image": noise(1), "last_image": noise(2), "lora": [(ink, 1.0), (oil, 0.5)]}
        server.client.generate("a fox", **arguments).save(tmp_path / "expected.mp4")
        assert_same(frames(content), frames((tmp_path / "expected.mp4").read_bytes()))
        assert_snippets_give_video(tab, tmp_path, content)


@pytest.mark.parametrize("by", ["the button", pytest.param("leaving", marks=pytest.mark.full)])
def test_a_video_shows_previews_until_it_is_cancelled(visit, video_server, by):
    tab = visit(video_server)
    tab.start("endless", **CLIP | {"Steps": 10_000})
    expect(tab.preview).to_be_visible()
    aborted = video_server.metric("requests_total", outcome="aborted") or 0
    if by == "the button":
        tab.button("Cancel").click()
        expect(tab.status).to_have_text("Cancelled.")
    else:
        tab.page.reload()
    assert_idle(video_server.client)
    assert video_server.metric("requests_total", outcome="aborted") == aborted + 1


@pytest.mark.full
def test_the_page_waits_for_the_model_and_says_when_the_server_has_gone(visit):
    with Server("demo", *HTTP) as server:
        engine = server.descendants()[0]
        os.kill(engine, signal.SIGSTOP)
        try:
            tab = visit(server)
            expect(tab.page.get_by_role("status")).to_contain_text("The model is loading")
        finally:
            os.kill(engine, signal.SIGCONT)
        expect(tab.field("Prompt")).to_have_accessible_description(re.compile("only these words: .*circle"))
    tab.start("a red circle")
    expect(tab.error).to_have_text("The server cannot be reached.")
