"""`calotype bench` and the scripts of `benchmarks/`, at sizes that say nothing about speed."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from calotype.bench import harness
from calotype.bench.contenders import Run, SharedDevice
from calotype.bench.families import FAMILIES
from calotype.bench.models import open_model
from calotype.bench.workloads import Overrides, Request, Workloads
from calotype.config import DiffusionConfig
from tests.support import TOLERANCE, checkpoint

TINY = ("--scale", 0.1, "--steps", 2, "--repeats", 2, "--device", "cpu", "--num-threads", 1)


def run(module, *arguments, status=0):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == status, done.stderr
    return done


def rows(text):
    """The rows of all tables in `text`, by column name."""
    tables = [[line for line in block.splitlines() if line.startswith("|")] for block in text.split("\n\n")]
    cells = [[[cell.strip() for cell in line.split("|")[1:-1]] for line in table] for table in tables]
    return [dict(zip(table[0], row, strict=True)) for table in cells for row in table[2:]]


def column(text, name):
    return [float(row[name]) for row in rows(text) if name in row]


def test_every_picture_workload_is_reported_and_matches_diffusers(qwen, tmp_path):
    printed = run("calotype", "bench", qwen, *TINY, "--requests", 3, "--output", tmp_path).stdout
    report = json.loads((tmp_path / "report.json").read_text())

    counts = {name: len(result["arrivals_s"]) for name, result in report["workloads"].items()}
    assert counts == {"single-64": 1, "small": 3, "overtake": 2, "edits": 3, "poisson": 3}
    for name, result in report["workloads"].items():
        assert (result["prefix_hit_tokens"] > 0) == (name == "edits")
        assert result["contenders"]["calotype"]["pixel_error"] <= TOLERANCE
        for own in result["contenders"].values():
            assert len(own["repeats"]) == 2
            assert 0 < own["p50_s"] <= own["p99_s"]
            assert own["spread"]["mean_s"] == sorted(repeat["mean_s"] for repeat in own["repeats"])
            assert (0 < own.get("share_of_limit", 0) < 1) == (name == "single-64")
    assert list(report["processes"]) == ["calotype", "diffusers"]
    assert all(own["startup_s"] > 0 and own["peak_host_mb"] > 100 for own in report["processes"].values())
    shown = [(row["workload"], row["contender"]) for row in rows(printed) if "mean s" in row]
    assert shown == [(name, contender) for name in counts for contender in report["processes"]]
    verdicts = [row["latency verdict"] for row in rows(printed) if "over" in row]
    assert len(verdicts) == len(counts) and set(verdicts) <= {"faster", "slower", "level"}
    assert np.asarray(Image.open(tmp_path / "report.png")).std() > 0


def test_contenders_take_turns_and_a_wrong_pixel_is_reported():
    order = []

    class Constant:
        def __init__(self, name, pixel):
            self.name, self.pixel = name, pixel

        def serve(self, requests):
            order.append(self.name)
            return Run([1.0] * len(requests), [np.array([0.0, self.pixel])] * len(requests))

        def stats(self):
            return {"prefix_hit_tokens": 0}

    contenders = {"calotype": Constant("c", 0.5), "diffusers": Constant("d", 0.75)}
    [workload] = Workloads(Overrides(), (), {}).build("small", None)
    result = harness.measure(workload, contenders, contenders["calotype"])
    assert result["contenders"]["calotype"]["pixel_error"] == 0.25
    assert "".join(order) == "cd" + "cd" + "dc" + "cd"


def test_on_a_shared_device_one_contender_is_awake_at_a_time():
    events = []

    class Sleeper:
        def __init__(self, name):
            self.sleep = lambda: events.append(f"{name} sleeps")
            self.wake_up = lambda: events.append(f"{name} wakes")
            self.serve = lambda requests: events.append(name) or Run([1.0] * len(requests), [])

        def stats(self):
            return {"prefix_hit_tokens": 0}

    contenders = {"a": Sleeper("a"), "b": Sleeper("b")}
    [workload] = Workloads(Overrides(repeats=2), (), {}).build("small", None)
    harness.measure(workload, contenders, contenders["a"], SharedDevice(contenders["b"]))
    assert events == ["b sleeps", "a wakes", "a", "a", "a", "a sleeps", "b wakes", "b", "b", "b"]


def test_diffusers_gets_wans_vae_in_float32_as_the_engine_does():
    import torch

    from calotype.bench import peer

    pipeline = peer.load(DiffusionConfig(checkpoint("wan"), device="cpu", dtype="bfloat16"), compiled=False)
    assert (pipeline.vae.dtype, pipeline.text_encoder.dtype) == (torch.float32, torch.bfloat16)


def test_latency_runs_from_arrival_and_only_for_timed_requests():
    requests = [Request(0, {}, is_timed=False), Request(1, {}, arrival=1.0), Request(2, {}, arrival=2.0)]
    figures = harness.figures(requests, Run([10.0, 2.0, 5.0], []))
    assert figures == pytest.approx({"requests_per_s": 0.3, "mean_s": 2.0, "p50_s": 2.0, "p99_s": 2.98})


def test_poisson_traffic_has_the_stated_mix_and_load():
    seconds = {128: 0.1, 384: 2.0}
    workloads = Workloads(Overrides(requests=1000), (), {})
    [workload] = workloads.build("poisson", lambda draw: seconds[draw().arguments["width"]])
    requests = workload.draw()
    widths = [request.arguments["width"] for request in requests]
    gaps = np.diff([request.arrival for request in requests])
    assert (widths.count(128), widths.count(384)) == (800, 200)
    assert sum(map(seconds.get, widths)) / requests[-1].arrival == pytest.approx(0.8, abs=0.01)
    assert gaps.min() >= 0
    assert gaps.std() == pytest.approx(gaps.mean(), rel=0.1)


def test_no_repeat_shares_a_prompt_or_a_reference_with_another():
    [workload] = Workloads(Overrides(), ("negative_prompt",), {"negative_prompt": " "}).build("edits", None)
    first, second = workload.draw(), workload.draw()
    for name in ("prompt", "negative_prompt"):
        assert len({request.arguments[name] for request in first + second}) == 16
    assert len({picture.tobytes() for request in first for picture in request.call()["image"]}) == 3
    assert len({picture.tobytes() for request in first + second for picture in request.call()["image"]}) == 6


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["random:qwen-2.1"], 1, "random:qwen-image-2.1"),
        (["demo", "--fp8", "--quantization", "int8"], 1, "omit --quantization"),
        (["demo", "--repeats", 0], 2, "positive integer"),
    ],
)
def test_bad_input_is_named(arguments, status, cause):
    assert cause in run("calotype", "bench", *arguments, status=status).stderr


def test_help_loads_nothing_heavy():
    code = "import sys, calotype.cli.bench; print(*{'numpy', 'torch', 'matplotlib', 'zmq'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.full
def test_video_with_random_weights_matches_diffusers():
    printed = run("calotype", "bench", "bench:wan", *TINY, "--frames", 5, "--load-format", "random").stdout
    ours = rows(printed)[0]
    assert (ours["workload"], ours["contender"]) == ("video-64", "calotype")
    assert float(ours["pixel error"]) <= TOLERANCE


@pytest.mark.full
def test_a_random_model_has_published_dimensions_and_no_transformer_weights():
    import diffusers
    import torch

    with open_model("random:wan", {}) as (checkpoint, options), torch.device("meta"):
        transformer = diffusers.WanTransformer3DModel.from_config(checkpoint.config("transformer"))
        assert transformer.num_parameters() == pytest.approx(1.42e9, rel=0.01)
        assert checkpoint.config("text_encoder")["d_model"] == transformer.config.text_dim
        assert [path.name for path in (checkpoint.path / "transformer").iterdir()] == ["config.json"]
        assert options == {"load_format": "random"}
    assert not checkpoint.path.exists()


@pytest.mark.full
def test_fp8_is_a_contender_of_its_own(qwen):
    options = {"device": "cpu", "num_threads": 1}
    overrides = Overrides(scale=0.1, steps=2, repeats=2)
    result = harness.benchmark(
        str(qwen), options, ["single"], ["diffusers"], overrides, print, one_at_a_time=True, fp8=True
    )
    (workload,) = result["workloads"].values()
    plain, fp8, _ = workload["contenders"].values()
    assert list(workload["contenders"]) == ["calotype", "calotype-fp8", "diffusers"]
    assert plain["pixel_error"] <= TOLERANCE < fp8["pixel_error"]
    assert list(fp8["gains"]) == ["diffusers", "calotype"]
    assert sorted(workload["limit"]["flops_per_s"]) == ["float32", "fp8"]


@pytest.mark.full
def test_a_compiled_peer_that_compiles_nothing_is_refused(qwen, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    arguments = (qwen, *TINY, "--workload", "single", "--peer", "compiled")
    assert "without compiling anything" in run("calotype", "bench", *arguments, status=1).stderr


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_runs_beside_diffusers(family):
    arguments = ("--only", family, "--size", 64, "--steps", 2, "--repeats", 1, "--threads", 1)
    [row] = rows(run("benchmarks.families", *arguments).stdout)
    assert (row["family"], row["verdict"]) == (family, "-")
    assert float(row["pixel error"]) <= TOLERANCE
    assert float(row["Calotype's share of limit"]) > 0


@pytest.mark.full
def test_overhead_script():
    printed = run("benchmarks.overhead", "--steps", 200, "--queue", 3, "--repeats", 1).stdout
    assert column(printed, "queued") == [3, 30]
    assert column(printed, "batch") == [1, 8]
    assert column(printed, "forwards")[0] == 200


@pytest.mark.full
def test_scheduling_script():
    printed = run("benchmarks.scheduling", "--waiting", 300, "--cycles", 5).stdout
    assert (column(printed, "running"), column(printed, "waiting")) == ([64, 64], [0, 300])


@pytest.mark.full
def test_attention_script():
    printed = run("benchmarks.attention", "--queries", 48, "--prefix", 70, "--heads", 1, "--repeats", 1).stdout
    assert column(printed, "prefix") == [0, 70]
    assert len(column(printed, "keys")) > 1
    assert max(column(printed, "error")) <= (1e-5 if "float32" in printed else 3e-2)


@pytest.mark.full
def test_matmul_script_counts_the_arithmetic_of_the_blocks(qwen):
    arguments = ("--model", qwen, "--sizes", 256, "--steps", 8, "--repeats", 1, "--threads", 1)
    products, attention, _ = column(run("benchmarks.matmul", *arguments).stdout, "GFLOP a step")
    layers, width, tokens = 3, 64, 256  # the prompt and the layers outside the blocks add a little
    assert 1 < products * 1e9 / (layers * 26 * width**2 * tokens) < 1.3
    assert 1 < attention * 1e9 / (layers * 4 * width * tokens**2) < 1.3


@pytest.mark.full
def test_rollouts_script():
    printed = run("benchmarks.rollouts", "--models", "demo", "--group", 2, "--layers", 4, "--repeats", 1).stdout
    assert len(column(printed, "sooner by")) == 1 and column(printed, "plain copies")[0] == 1
    assert 0.9 < float(re.search(r"an update holds (\S+) copies", printed)[1]) < 1.5


@pytest.mark.full
def test_quality_script():
    printed = run("benchmarks.quality", "--pictures", 3).stdout
    assert [row["quality"] for row in rows(printed)] == ["exact", "fast"]
    assert column(printed, "colours %")[0] == 100


@pytest.mark.full
def test_parallel_script(qwen):
    arguments = ("--model", qwen, "--size", 128, "--steps", 2, "--requests", 2, "--repeats", 1)
    printed = run("benchmarks.parallel", *arguments).stdout
    assert len(column(printed, "gain")) == 5
    assert column(printed, "share of block weights") == pytest.approx([0.5, 0.5], abs=0.01)


@pytest.mark.full
def test_a_pipeline_of_the_adapter_can_be_timed():
    printed = run("calotype", "bench", checkpoint("sd3"), *TINY, "--workload", "single").stdout
    assert float(rows(printed)[0]["pixel error"]) <= TOLERANCE
