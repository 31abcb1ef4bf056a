"""The soak script, short in every test run and whole in the full one."""

import subprocess
import sys
from pathlib import Path

import pytest

SHORT = ["--requests", "160", "--rounds", "4", "--kills", "1", "--kinds", "16"]


@pytest.mark.parametrize("arguments", [SHORT, pytest.param([], marks=pytest.mark.full)], ids=["short", "whole"])
def test_soak(arguments):
    command = [sys.executable, "-m", "benchmarks.soak", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(word in done.stdout for word in ("'completed'", "'aborted'", "'refused'", "Nothing was lost"))
