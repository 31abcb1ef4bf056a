"""The package as pip installs it, used from outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.serve.support import HTTP, ROOT, Server

pytestmark = pytest.mark.full


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def new_environment(folder):
    """It borrows the dependencies. An editable install is a hook in their folder, which is not run."""
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder.parent)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_draws_and_serves_its_page(source, tmp_path, monkeypatch):
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("needs a git checkout")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    programs = new_environment(tmp_path / "environment")
    pip = (programs / "python", "-m", "pip")
    offline = ("--no-deps", "--no-build-isolation", "--no-index")
    package = f"git+file://{ROOT}"
    if source == "wheel":
        assert "Warning" not in run(*pip, "wheel", "--verbose", *offline, package, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    run(*pip, "install", "--ignore-installed", *offline, package, cwd=tmp_path)
    location = run(programs / "python", "-c", "import calotype; print(calotype.__file__)", cwd=tmp_path)
    assert Path(location.strip()).is_relative_to(tmp_path)

    run(programs / "calotype", "generate", "demo", "a red circle on a blue background", "-o", "a.png", cwd=tmp_path)
    red, _, blue = np.median(Image.open(tmp_path / "a.png").convert("RGB"), axis=(0, 1))
    assert blue > red + 100
    with Server("demo", *HTTP, command=[programs / "calotype"]) as server:
        assert "<html" in server.http.get("/").text
        for file in (ROOT / "calotype" / "serve" / "page").iterdir():
            assert server.http.get(f"/page/{file.name}").content == file.read_bytes()
