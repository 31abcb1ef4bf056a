"""Triton settles on interpreting or compiling when it is imported, so each of these runs in a new process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def run(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    print(result.stdout)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    "check",
    [
        *("attention 0 7", "sdpa_then_pages 0 7", "tma 0 4", "chains 0 21", "edge_cases"),
        *map(full, ("attention 7 84", "sdpa_then_pages 7 84", "tma 4 40", "chains 21 84")),
    ],
)
def test_interpreted(check):
    run("-m", "tests.attention.interpreted", *check.split(), TRITON_INTERPRET="1")


@pytest.mark.parametrize(
    "check",
    [
        "sample",
        *(full(f"common_case {sm}") for sm in (80, 100)),
        *(full(f"fp8_chains {sm}") for sm in (89, 100, 120)),
        *(full(f"every_tile {sm}") for sm in (80, 86, 89, 90, 100, 120)),
    ],
)
def test_compiled(check, tmp_path):
    run("-m", "tests.attention.compiled", *check.split(), TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))


def test_the_torch_backend_does_not_import_triton():
    script = """
import sys, torch
from calotype.attention import ops, select_backend
select_backend("auto", "cpu", torch.float32, 64)
ops.use_triton(False)
assert "triton" not in sys.modules
"""
    run("-c", script)
