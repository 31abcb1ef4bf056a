"""How flags are read, and what a slip is answered with."""

import argparse
import dataclasses
import importlib
import re
import shlex

import pytest

from calotype.cli import COMMANDS
from calotype.cli.engine_help import ENGINE_HELP
from calotype.config import DiffusionConfig


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_a_line_of_help(name, command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"calotype.cli.{name}").add_arguments(parser)
    for action in parser._actions:
        meaning = re.sub(r"\(?default:.*|may be repeated", "", action.help or "")
        assert len(meaning.split()) >= 3, action.option_strings
    assert "the most requests in one forward" in " ".join(command(name, "--help").out.split())


def test_help_describes_only_options_that_exist():
    assert {"model", *ENGINE_HELP} == {field.name for field in dataclasses.fields(DiffusionConfig)}


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("generate", 2, "the model is missing; give a hub id"),
        ("serve --http", 2, "as in: calotype serve demo"),
        ("generate 'a red fox'", 1, "the model comes first, and 'a red fox' is not a folder"),
        ("generate a red fox", 1, "try: calotype generate demo"),
        ("generate demo --promt 'a b'", 2, "unknown flag --promt; did you mean --prompt?"),
        ("generate demo x --neg=y", 2, "did you mean --negative-prompt?"),
        ("generate demo x --num_frames 5", 2, "did you mean --num-frames?"),
        ("generate demo x -fps 12", 2, "did you mean --fps?"),
        ("generate demo x --strength 0.5", 2, "--set strength=VALUE"),
        ("serve demo --cfg 2", 2, "unknown flag --cfg; did you mean --cfg-parallel-size?"),
        ("doctor --gpu 8", 2, "did you mean --gpu-gb or"),
        ("bench demo --work single", 2, "did you mean --workload?"),
        ("generate demo x --cuda-graphs false", 2, "or --no-cuda-graphs to turn it off"),
        ("serve demo --compile=1", 2, "--compile takes no value; write --compile to turn it on"),
        ("generate demo x --vae-tiling True", 2, "--vae-tiling takes no value"),
        ("generate demo x --size 64 --width 64", 1, "--size and --width both set the width"),
        ("generate demo x --size 64x", 2, "expected WIDTHxHEIGHT"),
        ("generate demo x --size 0", 2, "expected WIDTHxHEIGHT"),
        ("generate demo x --cfg 2 --true-cfg-scale 3", 1, "--cfg sets true_cfg_scale for this model"),
        ("generate demo x --mask absent.png", 1, "--mask 'absent.png' does not exist"),
        ("generate demo x --set sigmas=[1,", 1, "--set read it as text, because it is not JSON"),
        ("serve demo --cors-origin *", 1, "--cors-origin needs --http"),
    ],
)
def test_a_slip_is_answered_in_one_line(line, status, message, command):
    done = command(*shlex.split(line))
    assert (done.status, done.started, done.err.count("\n")) == (status, False, 1)
    assert message in done.err


def test_prompts_come_from_flags_and_arguments(command):
    done = command("generate", "--prompt", "a b", "demo", "--not a flag", "--prompt=-c", "--size", 64)
    assert (done.prompts, done.err) == (["a b", "-c", "--not a flag"], "")
    assert done.arguments == {"width": 64, "height": 64}


def test_prompts_of_one_word_run_with_a_warning(command):
    done = command("generate", "demo", "a", "red", "circle")
    assert done.prompts == ["a", "red", "circle"]
    assert 'for one prompt, write "a red circle"' in done.err
    assert not command("generate", "demo", "circle").err
    assert not command("generate", "demo", "circle", "star", "-q").err


@pytest.mark.parametrize(("short", "name"), [("bf16", "bfloat16"), ("fp16", "float16"), ("fp32", "float32")])
def test_short_names_of_dtypes(short, name, command):
    assert command("generate", "demo", "x", "--dtype", short).options == {"dtype": name}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("vae_tiling=True", True),
        ("flow_shift=.7", 0.7),
        ("sigmas=(1,.5)", [1, 0.5]),
        ("sigmas=[1,0.5]", [1, 0.5]),
        ('negative_prompt="1984"', "1984"),
        ("negative_prompt='ugly'", "'ugly'"),
        ("negative_prompt=blurry, dark", "blurry, dark"),
        ("negative_prompt=1 # of many", "1 # of many"),
        ("negative_prompt=...", "..."),
    ],
)
def test_set_reads_json_python_and_text(text, value, command):
    assert command("generate", "demo", "x", "--set", text).arguments == {text.partition("=")[0]: value}


@pytest.mark.parametrize("text", ["None", "True", "1,2"])
def test_a_prompt_is_not_read_as_python(text, command):
    assert command("generate", "demo", "a", "--set", f"negative_prompt={text}").arguments["negative_prompt"] == text
