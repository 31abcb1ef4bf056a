"""The bundled model draws what it is asked for, as stock diffusers does, and the manual's code runs on it."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import calotype
from calotype.bench.stock import load_pipeline
from calotype.config import DiffusionConfig
from calotype.inputs.checkpoint import DEMO_FOLDER, Checkpoint
from tests.support import assert_close, oracle
from training.checker import GOOD_IOU, check
from training.evaluate import EDIT_PROMPTS, drawing_with, score_edits, score_pictures
from training.scenes import HELD_OUT, SHAPES, Scene, draw

ROOT = Path(__file__).parent.parent
PROMPT = "a red circle on a blue background"


@pytest.fixture(scope="module")
def demo():
    with calotype.Client("demo", device="cpu") as client:
        yield client


def test_it_is_small():
    assert 2**20 < sum(path.stat().st_size for path in DEMO_FOLDER.rglob("*") if path.is_file()) <= 12 * 10**6


@pytest.mark.parametrize("shape", SHAPES)
def test_the_checker_passes_a_true_drawing_and_nothing_else(shape):
    picture = draw(Scene(shape, "red", "blue", x=55, y=70))
    assert check(picture, shape, "red", "blue").passed
    assert not check(picture, shape, "orange", "blue").colours_right
    assert not check(picture, shape, "red", "purple").colours_right
    assert not any(check(picture, other, "red", "blue").shape_right for other in SHAPES if other != shape)
    assert not check(picture.resize((128, 64)), shape, "red", "blue").passed
    assert not check(Image.new("RGB", picture.size, picture.getpixel((0, 0))), shape, "red", "blue").passed


@pytest.mark.parametrize("count", [40, pytest.param(200, marks=pytest.mark.full)])
def test_it_draws_what_is_asked(demo, count):
    results = score_pictures(drawing_with(demo), range(777_000, 777_000 + count))
    assert sum((result.asked.shape, result.asked.colour) in HELD_OUT for result in results) == count // 5
    assert np.mean([result.verdict.colours_right for result in results]) >= 0.98
    assert np.mean([result.verdict.shape_right for result in results]) >= 0.95
    assert np.mean([result.verdict.iou >= GOOD_IOU for result in results]) >= 0.75


@pytest.mark.parametrize("field", EDIT_PROMPTS)
def test_it_edits(demo, field):
    assert sum(result.verdict.passed for _, result in score_edits(drawing_with(demo), range(4), field)) >= 3


@pytest.mark.parametrize(("prompt", "image"), [(PROMPT, None), ("make it green", draw(Scene("star", "red", "white")))])
def test_stock_diffusers_gives_the_same_picture(demo, prompt, image):
    defaults, _ = Checkpoint(DEMO_FOLDER).generation_defaults()
    result = demo.generate(prompt, image=image, seed=3, output_type="np")
    assert_close(result.images, oracle(load_pipeline(DEMO_FOLDER), prompt, image=image, seed=3, **defaults))


def test_fast_quality_keeps_the_scene_and_leaves_its_neighbour_exact(demo):
    call = {"seed": 1, "num_inference_steps": 24, "output_type": "np"}
    solo, fast_solo = (demo.generate(PROMPT, quality=quality, **call).images for quality in ("exact", "fast"))
    jobs = [demo.submit(PROMPT, quality=quality, **call) for quality in ("exact", "fast")]
    exact, fast = (job.result(120).images for job in jobs)
    assert_close(exact, solo)
    assert_close(fast, fast_solo)
    assert np.abs(fast - exact).max() > 0.01
    assert check(Image.fromarray((fast[0] * 255).round().astype(np.uint8)), "circle", "red", "blue").passed


def test_previews_approach_the_picture(demo):
    job = demo.submit(PROMPT, seed=0, preview_every=3)
    previews = [np.asarray(event.preview, float) for event in job if event.preview is not None]
    errors = [np.abs(preview - np.asarray(job.result().images[0])).mean() for preview in previews]
    assert len(errors) == 3 and errors[-1] < errors[0] < 40


def test_the_demo_script(tmp_path):
    done = subprocess.run([sys.executable, ROOT / "examples/demo.py", tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "generate Qwen/Qwen-Image-2.1" in done.stdout.splitlines()[-1]
    assert len(list(tmp_path.glob("*.png"))) == 7
    assert check(Image.open(tmp_path / "make-it-green.png"), "circle", "green", "white").passed


@pytest.mark.parametrize("page", ["README.md", pytest.param("docs/api.md", marks=pytest.mark.full)])
def test_the_manuals_code_runs(page, tmp_path):
    script = "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / page).read_text()))
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert check(Image.open(tmp_path / "circle.png"), "circle", "red", "blue").passed


@pytest.mark.full
def test_the_trainers_page_runs():
    (script,) = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs/rollouts.md").read_text())
    assert "[1, 13, 64, 16]" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_the_manual_explains_every_option_and_its_links_lead_somewhere():
    pages = {page: page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
    reference = pages[ROOT / "docs/api.md"] + pages[ROOT / "docs/guarantees.md"]
    assert [field.name for field in dataclasses.fields(DiffusionConfig) if f"`{field.name}`" not in reference] == []
    links = [page.parent / link for page, text in pages.items() for link in re.findall(r"\]\(([^):#]+)[#)]", text)]
    assert links and [link for link in links if not link.exists()] == []
