"""`make gpu-check`, as far as it can be tried without a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu_check
from calotype.bench import noise
from calotype.bench.families import FAMILIES

NOT_IN_THE_BASE_INSTALL = (
    *("fastapi", "gguf", "hypothesis", "matplotlib", "openai", "peft", "prometheus_client"),
    *("pytest_timeout", "schemathesis", "uvicorn", "xdist"),
)


def run_check(folder, *arguments):
    """With nothing but the base dependencies and pytest importable, in any process."""
    blocker = f"import sys; sys.modules.update(dict.fromkeys({NOT_IN_THE_BASE_INSTALL}))"
    (folder / "sitecustomize.py").write_text(blocker)
    environment = {"PYTHONPATH": str(folder), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--output", folder, *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | environment, check=False)
    parts = json.loads((folder / "summary.json").read_text())["parts"]
    return done.returncode, {name: part["status"] for name, part in parts.items()}


def test_the_gpu_tests_are_collected_with_pytest_alone(tmp_path):
    assert run_check(tmp_path, "--only", "tests") == (0, {"tests": "rehearsed"})
    assert "test_cuda_ipc_between_processes SKIPPED" in (tmp_path / "tests.log").read_text()


@pytest.mark.full
def test_the_whole_script_is_rehearsed(tmp_path):
    assert run_check(tmp_path) == (0, dict.fromkeys(gpu_check.PARTS, "rehearsed"))
    for name in ("qwen", "klein", "wan"):
        (workload,) = json.loads((tmp_path / f"{name}.json").read_text())["figures"]["workloads"].values()
        assert workload["contenders"]["calotype"]["pixel_error"] <= 1e-3


@pytest.mark.full
def test_a_part_that_runs_out_of_time_fails_the_check_and_is_recorded(tmp_path):
    statuses = dict.fromkeys(gpu_check.PARTS, "out of time")
    assert run_check(tmp_path, "--minutes", "0.01") == (1, statuses)


@pytest.mark.full
def test_a_family_is_rehearsed_beside_compiled_diffusers(tmp_path):
    assert run_check(tmp_path, "--only", "family-flux3", "--minutes", "30") == (0, {"family-flux3": "rehearsed"})
    figures = json.loads((tmp_path / "family-flux3.json").read_text())["figures"]
    assert figures["processes"]["compiled"]["compiled_graphs"] > 0
    assert figures["workloads"]["single-64"]["limit"]["product_flops"] > 1e9  # the compiled blocks are counted too


def request(*seconds, gpu="NVIDIA H100 PCIe"):
    gain = {"latency": noise.compare([6] * len(seconds), seconds)}
    own = {"mean_s": seconds[0], "gains": {"diffusers": gain, "compiled": gain}}
    return {"machine": {"gpu": gpu}, "workloads": {"single": {"contenders": {"calotype": own}}}}


def test_every_family_must_be_faster_than_compiled_diffusers():
    assert gpu_check.expanded(["qwen", "families", "qwen"]) == ["qwen", *(f"family-{name}" for name in FAMILIES)]
    assert gpu_check.family_misses(request(5, 5.1, 5.05)) == []
    assert gpu_check.family_misses(request(5, 6.2, 5.5)) == [
        "the gain over compiled diffusers is 1.09 (0.97 to 1.20): level"
    ]


def test_kleins_aim_is_for_an_h100():
    assert gpu_check.klein_misses(request(0.29)) == []
    assert gpu_check.klein_misses(request(0.31)) == ["the picture takes 0.310 s, above 0.30 s"]
    assert gpu_check.klein_misses(request(0.9, gpu="NVIDIA L4")) == []


def test_missed_targets_are_named():
    assert gpu_check.request_misses(request(3.7)) == []
    assert gpu_check.request_misses(request(4)) == ["the request is 1.50x as fast as diffusers, below 1.6x"]
    assert gpu_check.request_misses(request(3), 2.2) == ["the request is 2.00x as fast as diffusers, below 2.2x"]
    steps = [{"streamed blocks": 8, "of the slower": ratio} for ratio in (1.1, 1.2)]
    assert [miss.partition("x the")[0] for miss in gpu_check.offload_misses(steps)] == [
        "with 8 blocks streamed, a step takes 1.20"
    ]
    rows = [{"queries": 4096, "prefix": prefix, "share of SDPA": 0.95} for prefix in (0, 4096)]
    assert gpu_check.attention_misses(rows) == [
        "4096 queries with a prefix of 0 reach 95.0% of the best SDPA backend, below 97%"
    ]
