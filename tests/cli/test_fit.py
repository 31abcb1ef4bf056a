"""`calotype doctor MODEL`."""

import os
import re
import subprocess
import sys

import pytest
import torch

from calotype.cli import main
from tests.simgpu.published import write_published
from tests.support import checkpoint
from tests.support.files import in_makers_layout, quantised, saved, weights_of
from tests.support.hub import files_of, serving
from tests.support.quantising import saved_as_gguf

KLEIN = "flux2-klein"
HD = ["--height", 704, "--width", 1280, "--num-frames", 121]


def parsed(text):
    lines = {}
    for name, rest in re.findall(r"(?m)^(\S+(?: \S+)?)  +(.*)$", text):
        lines[name] = f"{lines[name]}\n{rest}" if name in lines else rest
    return lines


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
    assert (status, lines["verdict"]) == (1, "it does not fit")
    assert "with --offload auto it fits" in lines["or"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "arguments", "line", "text"),
    [
        ("wan-1.3b", ["--gpu-gb", 8], "verdict", "it fits only with vae_tiling=True"),
        ("wan-1.3b", ["--gpu-gb", 8], "or", "fp8 it fits only with vae_tiling=True"),
        ("wan-5b", ["--gpu-gb", 24], "request", "832x480, 81 frames"),
        ("wan-5b", ["--gpu-gb", 16, *HD], "offload", "27 of 30 blocks"),
        ("wan-5b", ["--gpu-gb", 12, *HD], "or", "--gpu-memory-utilization 1 it fits only with vae_tiling=True"),
        ("klein-9b", ["--gpu-gb", 16, "--height", 256, "--width", 256], "offload", "13 of 32 blocks"),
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


@pytest.mark.parametrize("family", [[], ["--family", "diffusers"]], ids=["native", "adapter"])
def test_a_file_that_the_engine_would_refuse_is_refused(family, capsys, tmp_path):
    def refusal(component, tensors):
        file = saved(tensors, tmp_path / "given.safetensors")
        arguments = [str(checkpoint(KLEIN)), "--gpu-gb", "8", "--component", f"{component}={file}", *family]
        return main(["doctor", *arguments]) and capsys.readouterr().err

    transformer = weights_of(checkpoint(KLEIN), "transformer")
    encoder = weights_of(checkpoint(KLEIN), "text_encoder")
    assert not refusal("transformer", transformer)
    assert not refusal("text_encoder", encoder)
    assert "the file is for Wan" in refusal("transformer", weights_of(checkpoint("wan"), "transformer"))
    assert "proj_out.weight of shape" in refusal("transformer", transformer | {"proj_out.weight": torch.ones(3, 5)})
    assert "for another text encoder" in refusal("text_encoder", weights_of(checkpoint("wan"), "text_encoder"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpu-gb", "8", "--merged-lora", "absent.safetensors"], "the LoRA absent.safetensors does not exist"),
        (["--gpu-gb", "8", "--height", "64", "--family", "diffusers"], "--height changes the plan only for a native"),
        (["--device", "cpu", "--offload", "blocks"], "offload='blocks' needs a GPU"),
    ],
)
def test_options_that_cannot_hold_are_refused(arguments, message, capsys):
    assert main(["doctor", str(checkpoint(KLEIN)), *arguments]) == 1
    assert message in capsys.readouterr().err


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
