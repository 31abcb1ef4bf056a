"""The `calotype` command, run as users run it."""

import argparse
import codecs
import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import termios

import psutil
import pytest
from PIL import Image

import calotype
from calotype.cli import generate, preflight
from calotype.cli.options import add_engine_options, engine_options
from calotype.cli.paths import read_prompts
from tests.client.clips import clip, noise
from tests.support import eventually, is_gone
from training.checker import check
from training.scenes import Scene, draw

COMMAND = [sys.executable, "-m", "calotype"]
PROMPT = "a red circle on a blue background"


def run(*arguments, cwd, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, **options)


@pytest.mark.parametrize("arguments", [["--version"], ["--help"], ["generate", "--help"], ["doctor", "--help"]])
def test_help_and_version_load_nothing_heavy(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert ("usage:" if "--help" in arguments else calotype.__version__) in done.stdout
    assert not {line.split()[-1] for line in done.stderr.splitlines()} & {"torch", "numpy", "zmq", "PIL"}


def test_a_file_of_prompts_fills_a_folder_and_overwrites_nothing(tmp_path):
    (tmp_path / "prompts.txt").write_bytes(codecs.BOM_UTF8 + f"{PROMPT}\r\n\r\nxyzzy\r\n{PROMPT}".encode())
    done = run("generate", "demo", "-f", "prompts.txt", "-n", 2, "--seed", 7, "-o", "out", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    stem = PROMPT.replace(" ", "-")
    names = {f"{stem}-{seed}{copy}.png" for seed in (7, 8) for copy in ("", "-2")} | {"xyzzy-7.png", "xyzzy-8.png"}
    assert {path.name for path in (tmp_path / "out").iterdir()} == names
    assert sorted(done.stdout.split()) == sorted(f"out/{name}" for name in names)
    assert "loading transformer" in done.stderr and "this model knows only these words: " in done.stderr
    picture = Image.open(tmp_path / "out" / f"{stem}-8.png")
    assert check(picture, "circle", "red", "blue").passed
    assert (picture.text["prompt"], json.loads(picture.text["settings"])["seed"]) == (PROMPT, 8)


def test_a_newcomers_flags_reach_the_picture(tmp_path):
    flags = ["--prompt", PROMPT, "--size", "96x64", "--cfg", 3, "--dtype", "fp32", "--set", "use_kv_cache=False"]
    done = run("generate", "demo", *flags, "--steps", 2, "-o", "out.png", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    picture = Image.open(tmp_path / "out.png")
    settings = json.loads(picture.text["settings"])
    assert (picture.size, picture.text["prompt"]) == ((96, 64), PROMPT)
    assert (settings["true_cfg_scale"], settings["use_kv_cache"]) == (3, False)


def test_an_edit_replaces_a_file_only_when_told_to(tmp_path):
    draw(Scene("square", "red", "white")).save(tmp_path / "in.jpg", quality=95)
    (tmp_path / "out.png").write_text("precious")
    arguments = ("generate", "demo", "make it green", "--image", "in.jpg", "--seed", 0, "-o", "out.png", "-q")
    assert "out.png exists; pass --overwrite" in run(*arguments, cwd=tmp_path).stderr
    assert (tmp_path / "out.png").read_text() == "precious"
    done = run(*arguments, "--overwrite", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "out.png\n", "")
    assert check(Image.open(tmp_path / "out.png"), "square", "green", "white").passed


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["generate", "demo"], 1, "give a prompt"),
        (["generate", "./absent", "x"], 1, "is not a folder"),
        (["generate", "demo", "x", "--image", "absent.png"], 1, "absent.png"),
        (["generate", "demo", "-f", "absent.txt"], 1, "cannot read absent.txt"),
        (["generate", "demo", "x", "-o", "out.xyz"], 1, ".xyz"),
        (["generate", "demo", "x", "--max-num-seqs", "0"], 1, "max_num_seqs must be a positive integer"),
        (["generate", "demo", "x", "--steps", "many"], 2, "'many' is not a positive integer"),
        (["generate", "demo", "x", "-n", "0"], 2, "argument -n: '0' is not a positive integer"),
        (["generate", "demo", "x", "--set", "return_trajectory=true"], 1, "a trajectory cannot be saved"),
        (["paint"], 2, "invalid choice"),
        (["generate", "demo", "x", "--height", "100"], 1, "96 and 128"),
    ],
)
def test_an_error_is_one_line(arguments, status, message, tmp_path):
    done = run(*arguments, cwd=tmp_path)
    last = [line for line in done.stderr.splitlines() if not line.startswith("[")]  # those are phases
    assert (done.returncode, done.stdout, len(last)) == (status, "", 1)
    assert last[0].startswith("calotype: error: ") and message in last[0]


def test_a_terminal_shows_progress_and_ctrl_c_cleans_up(tmp_path):
    arguments = ["generate", "demo", PROMPT, "--steps", "1000", "--height", "512", "--width", "512"]
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits ignoring it
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with subprocess.Popen([*COMMAND, *arguments], cwd=tmp_path, stderr=terminal, preexec_fn=heed) as process:
        os.close(terminal)
        seen = b""
        while b"/1000" not in seen:
            seen += os.read(screen, 4096)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as rest:  # a closed terminal gives EIO
            while more := rest.read(4096):
                seen += more
    assert (process.returncode, len(children)) == (130, 2)
    assert seen.endswith(b"calotype: interrupted\r\n") and b"Traceback" not in seen
    eventually(lambda: all(is_gone(child.pid) for child in children))
    assert not list(tmp_path.iterdir())


def test_flags_for_components_and_merged_loras():
    parser = argparse.ArgumentParser()
    add_engine_options(parser)
    flags = "--component vae=a=b --component unet=c --merged-lora d:0.5:transformer_2 --merged-lora e:f --variant fp16"
    assert engine_options(parser.parse_args(["demo", *flags.split()])) == {
        "variant": "fp16",
        "components": {"vae": "a=b", "unet": "c"},
        "merged_lora": [
            {"path": "d", "scale": 0.5, "target": "transformer_2"},
            {"path": "e:f", "scale": 1, "target": None},
        ],
    }


def parse_generate(*flags):
    parser = argparse.ArgumentParser()
    generate.add_arguments(parser)
    return parser.parse_args(["demo", "x", *flags])


def test_flags_for_pictures_and_video(tmp_path, monkeypatch):
    async def record(parsed, options, prompts, arguments, destination):
        return arguments

    monkeypatch.setattr(generate, "_generate", record)
    monkeypatch.setattr(preflight, "open_preflight", lambda config: contextlib.nullcontext())  # no model takes them all
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (8, 4)).save("a.png")
    (tmp_path / "a.mp4").write_bytes(clip(noise(3)))
    flags = "--video a.mp4 --control-image a.png --control-image a.png --ip-adapter-image a.png --fps 12 --set fps=7"
    arguments = generate.run(parse_generate(*flags.split()))
    assert (arguments["video"].num_frames, len(arguments["control_image"])) == (3, 2)
    assert (arguments["ip_adapter_image"].size, arguments["fps"]) == ((8, 4), 7)
    assert len(generate.run(parse_generate("--video", "a.png", "--video", "a.png"))["video"]) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--video absent.mp4", "--video 'absent.mp4' does not exist"),
        ("--control-image absent.png", "--control-image 'absent.png' does not exist"),
        ("--fps nan", "fps must be a positive number"),
        ("--fps 12 -o out.png", "fps applies only to a video"),
    ],
)
def test_media_flags_are_checked_before_the_model_loads(flags, message, tmp_path, monkeypatch):
    monkeypatch.setattr(generate, "_generate", None)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(calotype.InvalidRequestError, match=message):
        generate.run(parse_generate(*flags.split()))


def test_doctor(tmp_path):
    done = run("doctor", cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    assert all(f"\n{topic} " in done.stdout for topic in ("torch", "devices", "attention backend", "CUDA IPC"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_prompt_files_as_editors_save_them(encoding, line_end, tmp_path):
    (tmp_path / "prompts").write_bytes(line_end.join(["", "un café ", " \t", "狐 # 1"]).encode(encoding))
    assert read_prompts(str(tmp_path / "prompts")) == ["un café", "狐 # 1"]


@pytest.mark.parametrize(("content", "message"), [(b"\n \n", "holds no prompt"), (b"caf\xe9", "is not UTF-8")])
def test_a_prompt_file_that_cannot_be_read(content, message, tmp_path):
    (tmp_path / "prompts").write_bytes(content)
    with pytest.raises(calotype.InvalidRequestError, match=message):
        read_prompts(str(tmp_path / "prompts"))
