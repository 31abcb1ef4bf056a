"""Published dimensions with default options on a simulated card: what fits, and what a steady step may cost.

The ceilings are today's counts. Lower one when a change does better, and never raise one without a reason.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import calotype
from benchmarks.simulated import count_request, simulated_engine
from tests.simgpu.published import write_published
from tests.simgpu.support import PACING
from tests.support import picture

full = pytest.mark.full
HD = {"height": 720, "width": 1280}


class Ceilings(NamedTuple):
    kernels: int
    memory_bound_gb: float
    peak_gib: float


def square(side):
    return {"height": side, "width": side}


def assert_within(counts, ceilings):
    assert counts["error"] is None
    assert (counts["attention_backend"], counts["races"]) == ("cudnn", [])
    assert counts["host_waits"] == PACING
    assert counts["unfused_in_blocks"].keys() <= {"copy_", "index_select"}  # which join and part several rows
    assert counts["launches_per_step"] <= counts["kernels_per_step"] <= ceilings.kernels
    assert 0.8 * ceilings.memory_bound_gb < counts["memory_bound_gb_per_step"] <= ceilings.memory_bound_gb
    assert counts["peak_gib"] <= ceilings.peak_gib


@pytest.fixture(scope="module")
def qwen_engine(tmp_path_factory):
    with simulated_engine(write_published("qwen-image-2.1", tmp_path_factory.mktemp("published") / "qwen")) as client:
        yield client


@pytest.mark.parametrize(
    ("arguments", "ceilings"),
    [
        pytest.param(square(1024), Ceilings(350, 23, 47), id="1024"),
        pytest.param(square(3072), Ceilings(350, 205, 59), id="3072"),
        pytest.param(square(2048) | {"num_images_per_prompt": 8}, Ceilings(351, 728, 60), id="eight of 2048"),
        pytest.param({"image": [picture(seed) for seed in range(4)]}, Ceilings(350, 23, 49), id="four references"),
    ],
)
def test_qwen(qwen_engine, arguments, ceilings):
    counts = count_request(qwen_engine, **arguments)
    assert_within(counts, ceilings)
    assert counts["unfused_in_blocks"] == {}


@full
def test_the_pool_grows_for_ten_references_and_shrinks_for_sixteen_outputs(qwen_engine):
    usual = count_request(qwen_engine)["pool_gib"]
    grown = count_request(qwen_engine, image=[picture(seed) for seed in range(10)])
    shrunk = count_request(qwen_engine, num_images_per_prompt=16, **square(2304))
    assert grown["ok"] and shrunk["ok"]
    assert shrunk["pool_gib"] < 0.1 < usual < grown["pool_gib"]
    assert count_request(qwen_engine)["pool_gib"] == usual


@pytest.mark.parametrize(
    ("name", "arguments", "ceilings", "pool_gib"),
    [
        pytest.param("flux1-dev", square(1024), Ceilings(679, 17, 32), 0.1, marks=full),
        pytest.param("klein-4b", square(2048), Ceilings(280, 49, 19), 0.1, marks=full),
        pytest.param("klein-4b", square(1024), Ceilings(280, 14, 15), 0.1, marks=full),
        pytest.param("klein-9b", square(2048), Ceilings(363, 84, 34), 0.1, marks=full),
        pytest.param("wan-1.3b", {}, Ceilings(429, 111, 23), 1.5, marks=full),
        pytest.param(
            "wan-5b", {"height": 704, "width": 1280, "num_frames": 121}, Ceilings(429, 184, 45), 3, marks=full
        ),
        pytest.param("wan-14b", HD, Ceilings(559, 1124, 62), 6.5, marks=full),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_families(name, arguments, ceilings, pool_gib, tmp_path):
    with simulated_engine(write_published(name, tmp_path / name)) as client:
        counts = count_request(client, **arguments)
    assert_within(counts, ceilings)
    assert (counts["pool_gib"] <= pool_gib, counts["unfused_in_blocks"]) == (True, {})


@full
def test_a_pool_that_is_set_too_large_is_named(tmp_path):
    model = write_published("wan-1.3b", tmp_path / "wan")
    refusal = pytest.raises(calotype.InvalidRequestError, match=r"\(109\.86 GiB\) do not fit.*smaller kv_cache_pages")
    with refusal, simulated_engine(model, kv_cache_pages=10_000):
        pass


@full
def test_an_engine_whose_default_size_does_not_fit_serves_what_does(tmp_path):
    with simulated_engine(write_published("wan-1.3b", tmp_path / "wan"), gpu_gb=20, offload="none") as client:
        refused = count_request(client)
        assert (refused["steps_begun"], "vae_tiling=True, with which" in refused["error"]) == (0, True)
        assert "with offload='auto' the engine makes room" in refused["error"]
        assert count_request(client, height=240, width=416)["ok"]


@full
def test_the_command_counts_diffusers_too_from_a_folder_without_a_vocabulary(tmp_path):
    folder = write_published("klein-4b", tmp_path / "klein")
    (folder / "tokenizer" / "tokenizer.json").unlink()
    command = [sys.executable, "-m", "benchmarks.simulated", folder, "--peer", "--request", json.dumps(square(512))]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], check=True)
    counts = json.loads(done.stdout.splitlines()[-1])
    assert_within(counts, Ceilings(291, 4.4, 14))
    assert counts["launches_per_step"] <= 20
    assert counts["gemm_tflop_per_step"] == pytest.approx(counts["peer"]["gemm_tflop_per_step"], rel=0.03)
    assert counts["memory_bound_gb_per_step"] < counts["peer"]["memory_bound_gb_per_step"] / 3

    done = subprocess.run(
        [*command[:4], "--gpu-gb", "8", "--options", '{"offload": "none"}'],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
    )
    counts = json.loads(done.stdout.splitlines()[-1])
    assert (done.returncode, counts["ok"]) == (1, False)
    assert "the weights take 13.2 GiB of the GPU, which has 7.2 GiB free; pass offload='auto'" in counts["error"]


@full
def test_qwen_image_1_gives_up_its_modulation_before_any_block(tmp_path):
    with simulated_engine(write_published("qwen-image", tmp_path / "qwen"), gpu_gb=40) as client:
        counts = count_request(client, num_inference_steps=50, **square(256))
    assert (counts["error"], counts["offload"], counts["uploaded_gb_per_step"]) == (None, "encoders", 0)
    assert counts["host_gib"] > 25  # the encoder has 13 of them


@full
def test_a_video_whose_pictures_cannot_be_encoded_is_refused_with_advice_that_works(tmp_path):
    with simulated_engine(write_published("wan-i2v-14b", tmp_path / "wan"), gpu_gb=8) as client:
        call = {"image": picture(0), "num_frames": 17, "num_inference_steps": 1}
        assert "encode ran out of memory" in (error := count_request(client, **call)["error"])
        assert "pass vae_tiling=True, or use a smaller size" in error
        assert count_request(client, **call, vae_tiling=True)["ok"]


def count(name, *flags):
    command = [sys.executable, "-m", "benchmarks.simulated", name, *flags]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], check=True)
    print(done.stdout)
    return json.loads(done.stdout.splitlines()[-1])


GUIDED = ("--request", '{"negative_prompt": " "}')
PAST_THE_SWITCH = ("--request", '{"num_inference_steps": 7}')  # of experts, whose copy is no steady work
PICTURE = ("--references", "1")


@full
@pytest.mark.parametrize(
    ("name", "flags", "ceilings"),
    [
        ("qwen-image", GUIDED, Ceilings(1235, 58, 53)),
        ("qwen-image-edit-2511", GUIDED + PICTURE, Ceilings(1235, 118, 54)),
        ("z-image", (), Ceilings(464, 46, 21)),
        ("krea2", (), Ceilings(432, 70, 33)),
        ("flux2-dev", (), Ceilings(570, 58, 65)),
        ("flux3", (), Ceilings(382, 16, 19)),
        ("flux3-base", (), Ceilings(315, 32, 19)),
        ("wan-i2v-14b", PICTURE, Ceilings(641, 568, 61)),
        ("wan-i2v-a14b", PICTURE + PAST_THE_SWITCH, Ceilings(561, 487, 48)),
        ("wan-5b", PICTURE, Ceilings(431, 56, 34)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_step_moves_a_quarter_of_diffusers_bytes_at_most_and_fits_24_gb_too(name, flags, ceilings):
    counts = count(name, *flags, "--peer", "--peer-gb", "200")
    assert_within(counts, ceilings)
    assert counts["memory_bound_gb_per_step"] <= 0.25 * counts["peer"]["memory_bound_gb_per_step"]
    small = count(name, *flags, "--gpu-gb", "24")
    assert (small["error"], small["races"], small["host_waits"]) == (None, [], PACING)
    assert small["predicted_peak_gib"] == pytest.approx(small["peak_gib"], rel=0.1)
