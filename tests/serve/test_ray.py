"""Runs `ray_cluster.py` where it can reach nothing. Ray listens on all interfaces, and probes outside addresses."""

import importlib.util
import os
import shutil
import subprocess
import sys

import pytest

from tests.serve.support import ROOT

# With its own processes too, so that nothing of Ray's outlives the test.
NAMESPACE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_on_ray_serve_in_a_network_namespace():
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs calotype[ray]")
    namespace = NAMESPACE if os.geteuid() == 0 else [*NAMESPACE, "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*namespace, "true"], capture_output=True).returncode:
        pytest.skip("no network namespace can be made here, and Ray must not run without one")
    tests = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "tests/serve/ray_cluster.py"]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment["RAY_USAGE_STATS_ENABLED"] = "0"
    run = subprocess.run([*namespace, *tests], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "skipped" not in run.stdout
