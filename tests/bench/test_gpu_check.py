"""`make gpu-check`, as far as it can be tried without a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu_check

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
    for name in ("qwen", "wan"):
        (workload,) = json.loads((tmp_path / f"{name}.json").read_text())["figures"]["workloads"].values()
        assert workload["contenders"]["calotype"]["pixel_error"] <= 1e-3


@pytest.mark.full
def test_a_part_that_runs_out_of_time_fails_the_check_and_is_recorded(tmp_path):
    statuses = dict.fromkeys(gpu_check.PARTS, "out of time")
    assert run_check(tmp_path, "--minutes", "0.01") == (1, statuses)


def test_missed_targets_are_named():
    def request(seconds):
        return {"workloads": {"single": {"contenders": {"diffusers": {"mean_s": 6}, "calotype": {"mean_s": seconds}}}}}

    assert gpu_check.request_misses(request(4)) == []
    assert gpu_check.request_misses(request(5)) == ["the request is 1.20x as fast as diffusers, below 1.5x"]
    assert gpu_check.request_misses(request(3), 2.2) == ["the request is 2.00x as fast as diffusers, below 2.2x"]
    steps = [{"streamed blocks": 8, "of the slower": ratio} for ratio in (1.1, 1.2)]
    assert [miss.partition("x the")[0] for miss in gpu_check.offload_misses(steps)] == [
        "with 8 blocks streamed, a step takes 1.20"
    ]
    rows = [{"queries": 4096, "prefix": prefix, "share of SDPA": 0.95} for prefix in (0, 4096)]
    assert gpu_check.attention_misses(rows) == [
        "4096 queries with a prefix of 0 reach 95.0% of the best SDPA backend, below 97%"
    ]
