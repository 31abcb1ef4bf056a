"""What `calotype generate` refuses before it starts an engine, and what it must let through."""

import subprocess
import sys

import msgspec
import pytest

from calotype.cli.preflight import open_preflight
from calotype.cli.request_flags import guidance_name
from calotype.config import DiffusionConfig
from calotype.inputs.checkpoint import DEMO_FOLDER, Checkpoint
from calotype.models.adapter.describing import describe_tasks
from calotype.models.adapter.plan import AdapterPlanner
from calotype.models.adapter.tasks import find_tasks
from tests.support import checkpoint, load_stock, picture
from tests.support.checkpoints import FAMILIES, example_call
from tests.support.hub import files_of, serving
from tests.support.pipelines.attachments import publish_ip_adapter, save_controlnet


@pytest.fixture(autouse=True)
def _a_picture(tmp_path):
    picture(0).save(tmp_path / "a.png")


def model(family):
    return family if family == "demo" else checkpoint(family)


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("demo", "--set sigma=1", "unknown argument 'sigma'; did you mean 'sigmas'?"),
        ("demo", "--size 128x100", "height must be a multiple of 32, not 100"),
        ("demo", "--size 128 --max-pixels 4096", "max_pixels is 4096"),
        ("demo", "--image a.png --mask a.png", "this model does not inpaint"),
        ("demo", "--lora ./absent.safetensors", "does not exist"),
        ("demo", "-o out.mp4", "cannot save images as 'out.mp4'"),
        ("wan", "-o out.png", "cannot save frames as 'out.png'"),
        ("wan", "--num-frames 6", "the nearest valid sizes are 5 and 9"),
        ("flux1", "--mask a.png", "mask_image needs image too"),
        ("sdxl", "--set strenght=0.5", "did you mean 'strength'?"),
        ("sdxl", "--control-image a.png", "control_image needs an engine that was started with"),
        ("sdxl", "-o out.wav", "cannot save images as 'out.wav'"),
    ],
)
def test_refused_before_the_engine_starts(family, flags, message, command):
    done = command("generate", model(family), "x", *flags.split())
    assert (done.status, done.started) == (1, False)
    assert message in done.err


@pytest.mark.parametrize("family", ["flux1", "sdxl"])
def test_a_mask_reaches_a_model_that_inpaints(family, command):
    done = command("generate", model(family), "x", "--image", "a.png", "--mask", "a.png", "--set", "strength=.5")
    assert done.arguments["mask_image"].tobytes() == picture(0).tobytes()


def test_a_controlnet_and_an_ip_adapter_bring_their_arguments(command, tmp_path):
    sdxl = checkpoint("sdxl")
    controlnet = save_controlnet(load_stock(sdxl), tmp_path / "net", 0)
    ip_adapter = publish_ip_adapter(sdxl, tmp_path)
    line = f"generate {sdxl} x --component controlnet={controlnet} --component ip_adapter={ip_adapter}"
    line += " --control-image a.png --ip-adapter-image a.png --set ip_adapter_scale=.5"
    assert command(*line.split(), "--set", "controlnet_conditioning_scale=.5").started
    assert "did you mean 'guess_mode'" in command(*line.split(), "--set", "guess=true").err


def test_what_only_the_engine_can_judge_is_let_through(command):
    assert command("generate", "demo", "too long", "short", "--max-prompt-chars", 5).started
    assert not command("generate", "demo", "too long", "--max-prompt-chars", 5).started
    assert command("generate", "demo", "x", "--family", "my.Planner", "--set", "own=1").started
    assert command("generate", "demo", "x", "--lora", "some/lora").started


@pytest.mark.parametrize(
    ("family", "options", "name"),
    [
        ("demo", {}, "true_cfg_scale"),
        ("qwen-image", {}, "true_cfg_scale"),
        ("qwen-image", {"family": "diffusers"}, "true_cfg_scale"),
        ("flux1", {}, "guidance_scale"),
        ("wan", {}, "guidance_scale"),
        ("sdxl", {}, "guidance_scale"),
    ],
)
def test_cfg_is_the_guidance_that_the_model_uses(family, options, name):
    with open_preflight(DiffusionConfig.from_options(model(family), **options)) as preflight:
        assert guidance_name(preflight.info) == name


def test_cfg_brings_the_negative_prompt_that_it_needs(command):
    qwen = ("generate", checkpoint("qwen-image"), "x", "--cfg")
    assert command(*qwen, 3).arguments == {"negative_prompt": " "}
    assert command(*qwen, 3, "--negative-prompt", "dark").arguments == {"negative_prompt": "dark"}
    assert command(*qwen, 1).arguments == {}
    assert command("generate", "demo", "x", "--cfg", 3).arguments == {}  # its defaults have one
    assert command("generate", checkpoint("flux1"), "x", "--cfg", 3).arguments == {}


@pytest.mark.full
@pytest.mark.parametrize("family", [name for name in FAMILIES if not name.startswith("flux3")])  # those are modular
def test_the_source_shows_every_argument_of_the_loaded_pipeline(family):
    config = DiffusionConfig.from_options(checkpoint(family), family="diffusers")
    planner = AdapterPlanner(Checkpoint(config.model), config)
    report = describe_tasks(find_tasks(load_stock(config.model), None), None, may_pause=True)
    planner.adopt_report(msgspec.to_builtins(report))
    with open_preflight(config) as preflight:
        assert set(planner.argument_names()) <= set(preflight.info.arguments)
        assert planner.output_kind == preflight.info.output_kind


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_a_request_that_runs_is_let_through(family):
    arguments = example_call(family)
    prompt = arguments.pop("prompt", None)
    with open_preflight(DiffusionConfig.from_options(checkpoint(family))) as preflight:
        pictures = dict.fromkeys(preflight._planner.required_pictures, picture(0))
        preflight.check([prompt], pictures | arguments)


def test_a_hub_model_is_refused_without_its_weights_or_torch(tmp_path):
    with serving({"some/shapes": files_of(DEMO_FOLDER)}, cache=tmp_path / "cache") as (hub, environment):
        command = [sys.executable, "-X", "importtime", "-m", "calotype", "generate", "some/shapes", "x", "--size=100"]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "96 and 128" in done.stderr
    assert "torch" not in done.stderr.split()
    assert any(path.endswith("model_index.json") for path in hub.sent_whole)
    assert not any(path.endswith(".safetensors") for path in hub.sent_whole)
