"""`calotype doctor MODEL`."""

import os
import re
import subprocess
import sys

import pytest

from calotype.cli import main
from tests.simgpu.published import write_published
from tests.support import checkpoint
from tests.support.files import in_makers_layout, quantised, saved, weights_of
from tests.support.hub import files_of, serving
from tests.support.quantising import saved_as_gguf

KLEIN = "flux2-klein"


def parsed(text):
    return dict(re.findall(r"(?m)^(\S+(?: \S+)?)  +(.*)$", text))


def doctor(capsys, *arguments):
    status = main(["doctor", *map(str, arguments)])
    return status, parsed(capsys.readouterr().out)


def test_the_plan_for_a_card_that_is_not_here(capsys, tmp_path):
    model = write_published("klein-9b", tmp_path / "klein")
    status, lines = doctor(capsys, model, "--gpu-gb", 16)
    assert (status, lines["offload"]) == (0, "the encoders and 13 of 32 blocks")
    assert lines["weights"].startswith("27.9 GiB in bfloat16")
    assert lines["or"].startswith("with --quantization fp8 it fits, offloading the encoders (")

    status, lines = doctor(capsys, model, "--gpu-gb", 16, "--offload", "none", "--quantization", "int8")
    assert (status, lines["verdict"]) == (1, "a request of the default size does not fit")
    assert lines["or"].startswith("with --offload auto it fits")


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "arguments", "line", "text"),
    [
        ("wan-1.3b", ["--gpu-gb", 8], "verdict", "a request of the default size needs vae_tiling=True"),
        ("wan-a14b", ["--gpu-gb", 80], "offload", "the encoders and the idle expert"),
        ("klein-9b", ["--gpu-gb", 24, "--component", "text_encoder=none"], "offload", "nothing"),
        ("klein-9b", ["--gpu-gb", 24, "--tensor-parallel-size", 2], "weights", "blocks 8.1 GiB"),
        ("klein-4b", ["--gpu-gb", 16, "--family", "diffusers"], "offload", "the encoders"),
        ("klein-4b", [], "plan", "pass --gpu-gb N"),
    ],
)
def test_options_change_the_plan(name, arguments, line, text, capsys, tmp_path):
    assert text in doctor(capsys, write_published(name, tmp_path / name), *arguments)[1][line]


def test_flags_without_a_model_are_refused(capsys):
    assert main(["doctor", "--gpu-gb", "8"]) == 1
    assert "--gpu-gb needs a model" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["ComfyUI int8", pytest.param("GGUF", marks=pytest.mark.full)])
def test_from_the_hub_only_headers_are_read(kind, capsys, tmp_path):
    tensors = in_makers_layout(KLEIN, weights_of(checkpoint(KLEIN), "transformer"))
    if kind == "GGUF":
        file, _ = saved_as_gguf(tensors, tmp_path / "small.gguf", lambda name: "Q4_0")
    else:
        file = saved(quantised(tensors, kind, "blocks")[0], tmp_path / "small.safetensors")
    name = os.path.basename(file)
    repositories = {"some/klein": files_of(checkpoint(KLEIN)), "some/small": {name: (tmp_path / name).read_bytes()}}
    with serving(repositories, cache=tmp_path / "cache") as (hub, environment):
        arguments = ["doctor", "some/klein", "--gpu-gb", "8", "--component", f"transformer=some/small/{name}"]
        command = [sys.executable, "-m", "calotype", *arguments]
        remote = parsed(subprocess.check_output(command, env=environment, text=True))

    _, local = doctor(capsys, checkpoint(KLEIN), "--gpu-gb", 8, "--component", f"transformer={file}")
    _, plain = doctor(capsys, checkpoint(KLEIN), "--gpu-gb", 8)
    assert remote["weights"] == local["weights"] != plain["weights"]
    others = sum(path.stat().st_size for path in checkpoint(KLEIN).glob("[tv][ea]*/*.safetensors"))
    assert remote["download"].startswith(f"{(others + os.path.getsize(file)) / 1e6:.1f} MB still to come")
    assert not any(path.endswith((".safetensors", ".gguf")) for path in hub.sent_whole)
