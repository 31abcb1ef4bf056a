"""The soak script, short in every test run and longer in the full one."""

import subprocess
import sys
from pathlib import Path

import pytest

SHORT = ["--requests", "240", "--rounds", "3", "--kills", "1", "--kinds", "16"]


@pytest.mark.parametrize(
    "arguments",
    [SHORT, pytest.param(["--requests", "2000", "--rounds", "5"], marks=pytest.mark.full)],
    ids=["short", "longer"],
)
def test_soak(arguments):
    command = [sys.executable, "-m", "benchmarks.soak", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(
        word in done.stdout for word in ("'completed'", "'aborted'", "'refused'", "'told to wait'", "Nothing was lost")
    )
