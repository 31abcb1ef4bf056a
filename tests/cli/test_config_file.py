"""`--config FILE`, and the same keys as a mapping."""

import os
import re
import subprocess
import sys
import tempfile
import tomllib
import urllib.request
from pathlib import Path

import pytest

from calotype import InvalidRequestError
from calotype.cli import serve
from calotype.cli.config_file import parse_settings
from calotype.cli.parser import Parser
from calotype.serve.options import HttpOptions
from tests.support import eventually

GENERATE = """
model = "demo"
prompt = ["a star", "a square"]
size = "96x64"
steps = 5
dtype = "bf16"
cuda-graphs = false
max_num_seqs = 4
profile_dir = "~/traces"

[set]
sigmas = [1, 0.5]
negative_prompt = "1984"
"""


def serve_parser():
    parser = Parser()
    serve.add_arguments(parser)
    return parser


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_stands_for_the_whole_command_line(encoding, command):
    Path("c.toml").write_text(GENERATE, encoding=encoding, newline="\r\n")
    done = command("generate", "--config", "c.toml")
    assert (done.model, done.prompts) == ("demo", ["a star", "a square"])
    traces = str(Path.home() / "traces")
    assert done.options == {"dtype": "bfloat16", "cuda_graphs": False, "max_num_seqs": 4, "profile_dir": traces}
    size = {"width": 96, "height": 64}
    assert done.arguments == size | {"num_inference_steps": 5, "sigmas": [1, 0.5], "negative_prompt": "1984"}


def test_the_command_line_wins(command):
    Path("c.toml").write_text(GENERATE)
    flags = ["--cuda-graphs", "--max-num-seqs", 32, "--height", 32, "--set", "seed=1"]
    done = command("generate", "a circle", "--config", "c.toml", *flags)
    assert (done.model, done.prompts) == ("demo", ["a circle"])
    assert (done.options["cuda_graphs"], done.options["max_num_seqs"]) == (True, 32)
    assert done.arguments == {"width": 96, "height": 32, "num_inference_steps": 5, "seed": 1}

    Path("c.toml").write_text('model = "other/model"\nheight = 32')
    done = command("generate", "demo", "x", "--config", "c.toml", "--size", 64)
    assert (done.model, done.prompts, done.arguments) == ("demo", ["x"], {"width": 64, "height": 64})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read c.toml: No such file"),
        ("http = true\nport = ", "c.toml is not valid TOML: Invalid value (at"),
        ("http = true\nport = eighty\n", "at line 2"),
        ('model = "C:\\Users\\me"\n', "in 'single quotes'"),
        ("max_num_seq = 4", "c.toml: unknown key 'max_num_seq'; did you mean 'max_num_seqs'?"),
        ("[server]\nport = 1", "c.toml: unknown key 'server'; the file has no sections"),
        ("[lora]\nport = 1", "c.toml: lora.port must be a path; plain keys belong above"),
        ('port = "80"', "c.toml: port must be an integer, not a string"),
        ("port = 80.5", "c.toml: port must be an integer, not a decimal number"),
        ("port = [80]", "c.toml: port must be an integer, not a list"),
        ("api-key = 12345", "c.toml: api-key must be a string, not an integer\n"),
        ('compile = "no"', "c.toml: compile must be true or false, not a string"),
        ('offload = "all"', "c.toml: offload must be one of auto, none"),
        ("url_seconds = -1", "c.toml: url_seconds: '-1' is not a positive number"),
        ("max_num_seqs = 0", "c.toml: max_num_seqs must be a positive integer"),
        ("page-size = 16\npage_size = 32", "c.toml: page-size and page_size are the same key"),
        ('model = "demo"\nport = 80', "c.toml: port needs http = true"),
    ],
)
def test_an_error_names_the_file_and_the_key(content, message, command):
    if content is not None:
        Path("c.toml").write_text(content)
    done = command("serve", "--config", "c.toml")
    assert (done.status, done.err.count("\n")) == (1, 1)
    assert message in done.err


def test_a_new_flag_is_a_key():
    parser = serve_parser()
    parser.add_argument("--shiny-sizes", action="append", type=int)
    assert parse_settings(parser, {"shiny-sizes": [1, 2]}) == {"shiny_sizes": [1, 2]}


def test_the_example_in_the_docs():
    text = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    settings = parse_settings(serve_parser(), tomllib.loads(re.search(r"(?s)```toml(.*?)```", text)[1]))
    assert settings["lora"] == ["watercolour=loras/watercolour.safetensors"]
    assert settings["components"] == [("vae", "~/models/my-vae")]


def test_settings_from_a_mapping(monkeypatch):
    monkeypatch.setenv(serve.KEY_VARIABLE, "secret")
    components = {"controlnet": ["a", "b"], "text_encoder": None}
    mapping = {"model": "demo", "cors-origin": "*", "open_metrics": True, "revision": None, "components": components}
    model, options, http, _, _ = serve.settings_from(mapping | {"merged_lora": ["a:0.5", {"path": "b"}]})
    loras = [{"path": "a", "scale": 0.5, "target": None}, {"path": "b", "scale": 1, "target": None}]
    assert (model, options) == ("demo", {"components": components, "merged_lora": loras})
    assert http == HttpOptions("demo", api_key="secret", cors_origins=["*"], open_metrics=True)


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({}, "the key model is missing"),
        ({"model": "demo", "http": False}, "http cannot be false"),
        ({"model": "demo", "prot": 1}, "did you mean 'port'"),
        ({"model": "demo", "lora": {"a": "absent.safetensors"}}, "absent.safetensors does not exist"),
    ],
)
def test_a_wrong_mapping_is_refused(mapping, message):
    with pytest.raises(InvalidRequestError, match=message):
        serve.settings_from(mapping)


def test_a_server_starts_from_a_file_alone(tmp_path):
    def listed_models():
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{page}v1/models") as reply:
                return reply.read()
        except OSError:
            return b""

    (tmp_path / "c.toml").write_text('model = "demo"\ndevice = "cpu"\nhttp = true\nport = 0\nmodel-name = "shapes"')
    command = [sys.executable, "-m", "calotype", "serve", "--config", "c.toml"]
    with tempfile.TemporaryDirectory() as sockets:  # a socket's path must be short
        environment = os.environ | {"XDG_RUNTIME_DIR": sockets}
        environment.pop(serve.KEY_VARIABLE, None)
        with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as server:
            try:
                lines = [server.stdout.readline() for _ in range(3)]
                page = re.fullmatch(r"Page: (http://127\.0\.0\.1:\d+/)\n", lines[2])[1]
                assert lines[1] == f"HTTP: {page}v1\n"
                eventually(lambda: b'"shapes"' in listed_models(), seconds=120)
            finally:
                server.terminate()


def test_typed_flags_win_over_the_files_set_table(command):
    Path("c.toml").write_text(GENERATE + "seed = 1\n")
    assert command("generate", "--config", "c.toml", "--seed", 5).arguments["seed"] == 5


def test_an_origin_is_read_as_browsers_send_it():
    keys = {"model": "demo", "cors_origin": ["https://Example.com:443/", "*"]}
    assert serve.settings_from(keys).http.cors_origins == ["https://example.com", "*"]
    with pytest.raises(InvalidRequestError, match="such as https://example"):
        serve.settings_from(keys | {"cors_origin": "example.com"})


@pytest.mark.parametrize("keys", [{"api-key": "${CALOTYPE_API_KEY}"}, {"api-key": "$KEY"}, {"store-dir": "$HOME/a"}])
def test_a_variable_is_not_taken_for_a_value(keys):
    with pytest.raises(InvalidRequestError, match="not expanded"):
        serve.settings_from({"model": "demo"} | keys)
