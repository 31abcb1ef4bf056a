from pathlib import Path

import pytest
import torch

from tests.serve.support import ENDLESS, HTTP, Server, with_small_defaults
from tests.support import steering
from tests.support.files import saved
from tests.support.loras import lora_tensors, make_lora


@pytest.fixture(scope="package")
def model(qwen, tmp_path_factory):
    return with_small_defaults(qwen, tmp_path_factory.mktemp("model") / "tiny")


@pytest.fixture(scope="package")
def loras(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loras") / "private folder"
    folder.mkdir()
    spare = {"text_encoder.absent.diff": torch.ones(1)}
    ink = saved(lora_tensors(model) | spare, folder / "ink.safetensors")
    return {"ink": ink, "damaged": make_lora(model, folder / "damaged.safetensors")}


@pytest.fixture(scope="package")
def server(model, loras):
    """No key and wide limits. Its worker is steered."""
    flags = [f"--lora={name}={path}" for name, path in loras.items()]
    flags += ["--max-steps", ENDLESS]
    flags += ["--diffusion-model-runner-cls", steering.RUNNER, "--profile-dir", steering.folder()]
    with Server(model, *HTTP, *flags) as server:
        server.until_ready()
        Path(loras["damaged"]).write_text("not tensors")  # only now, or the server would not have started
        yield server


@pytest.fixture(scope="package")
def guarded(model):
    """A key and tight limits, which also keep every request that it accepts cheap."""
    flags = "--max-body-mb 0.25 --max-stored-mb 0.04 --max-queue-size 2 --max-steps 4 --max-outputs 4 --log-prompts"
    flags += " --cors-origin https://front.example"
    with Server(model, *HTTP, *flags.split(), "--max-pixels", 96 * 96, "--model-name", "team/a", key="k3y") as server:
        yield server.until_ready()
