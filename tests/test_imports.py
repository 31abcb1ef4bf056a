"""Imports point one way, and the control plane loads no torch."""

import ast
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import calotype

PACKAGE = Path(calotype.__file__).parent
MAY_IMPORT = {
    "root": set(),
    "ipc": set(),
    "scheduler": set(),
    "attention": set(),
    "inputs": set(),
    "layers": {"attention"},
    "vae": {"attention", "layers"},
    "memory": {"layers"},
    "loader": {"inputs", "layers", "memory"},
    "models": {"inputs", "layers", "loader", "memory", "attention", "vae"},
    "runner": {"models", "inputs", "layers", "loader", "memory", "attention", "vae", "ipc"},
    "engine": {"scheduler", "ipc", "inputs", "models"},
    "client": {"ipc"},
    "serve": {"client", "ipc"},
    "bench": {"client", "inputs", "loader", "ipc"},
}
ENTRY_POINTS = {"__init__.py", "__main__.py", "worker_main.py", "download_main.py"}
RAY_APPLICATION = PACKAGE / "serve" / "ray.py"  # an entry point too, which takes the command line's keys


def layer_of(module):
    name = [*module.split("."), ""][1]
    return name if (PACKAGE / name).is_dir() and name else "root"


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_direction_of_imports(layer):
    files = [p for p in PACKAGE.glob("*.py") if p.name not in ENTRY_POINTS]
    files = files if layer == "root" else set((PACKAGE / layer).rglob("*.py")) - {RAY_APPLICATION}
    assert files
    for path in files:
        used = {layer_of(module) for module in imported_modules(path) if module.startswith("calotype.")}
        assert used <= MAY_IMPORT[layer] | {layer, "root"}, path


def test_the_client_and_engine_packages_load_no_torch():
    script = "import sys, calotype, calotype.engine, calotype.scheduler; calotype.Client; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_the_engine_process_loads_no_torch(client):
    from tests.support import SMALL, picture

    client.generate("a fox", image=picture(0), output_resolution=64, **SMALL)
    stats = client.stats()

    def has_torch(pid):
        return any("libtorch" in region.path for region in psutil.Process(pid).memory_maps())

    assert (has_torch(stats["engine_pid"]), has_torch(stats["worker_pids"][0])) == (False, True)
