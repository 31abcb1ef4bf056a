"""Tokenising and chat templates without torch."""

import functools
import importlib.util
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from calotype.errors import InvalidRequestError
from calotype.inputs.checkpoint import Checkpoint

_VOCABULARIES = ("tokenizer.json", "vocab.json", "spiece.model", "tokenizer.model")
_CONVERT_SECONDS = 600
_CONVERT = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=False)
sys.stdout.buffer.write(tokenizer.backend_tokenizer.to_str().encode())
"""


class TextTokenizer:
    """A component's tokenizer. Safe to use from several threads."""

    def __init__(self, checkpoint: Checkpoint, component: str) -> None:
        self._checkpoint = checkpoint
        self._component = component
        path = vocabulary_file(checkpoint, component)
        converted = None if path.name == _VOCABULARIES[0] else _convert(path)
        try:
            self.tokenizer = Tokenizer.from_file(str(path)) if converted is None else Tokenizer.from_buffer(converted)
        except Exception as error:  # the library raises nothing more specific
            raise InvalidRequestError(f"{path} is damaged ({error}); download it again") from error
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text).ids

    def encode_cut(self, text: str, length: int, warn: Callable[[str], None], beyond: int = 0) -> list[int]:
        """At most `length` ids, and `beyond` that as many more as a template takes."""
        ids = self.encode(text)
        most = length + beyond
        if len(ids) > most:
            warn(f"a prompt is cut from {len(ids) - beyond} tokens to max_sequence_length={length}")
        return ids[-most:] if self._settings.get("truncation_side") == "left" else ids[:most]

    @functools.cached_property
    def pad_id(self) -> int:
        token = self._settings.get("pad_token") or "<|endoftext|>"
        return self.encode(token["content"] if isinstance(token, dict) else token)[0]

    def encode_padded(
        self, text: str, length: int, warn: Callable[[str], None], beyond: int = 0
    ) -> tuple[tuple[int, ...], tuple[int, int]]:
        """The ids, cut or padded to `length` on the sides that the tokenizer names, and the range of the text's own."""
        ids = self.encode_cut(text, length, warn, beyond)
        length += beyond
        padding = [self.pad_id] * (length - len(ids))
        if self._settings.get("padding_side") == "left":
            return (*padding, *ids), (len(padding), length)
        return (*ids, *padding), (0, len(ids))

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        return self._checkpoint.read_json(f"{self._component}/tokenizer_config.json")

    def chat(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        """Render the checkpoint's chat template. It is code, so it runs in a sandbox."""
        return self._template.render(messages=messages, **variables)

    @functools.cached_property
    def _template(self) -> Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        return environment.from_string(self._template_source())

    def _template_source(self) -> str:
        folder = self._checkpoint.locate(self._component)
        if (folder / "chat_template.jinja").is_file():
            return (folder / "chat_template.jinja").read_text("utf-8")
        for name in ("chat_template.json", "tokenizer_config.json"):
            if not (folder / name).is_file():
                continue
            config = self._checkpoint.read_json(f"{self._component}/{name}")
            if "chat_template" in config:
                return config["chat_template"]
        raise InvalidRequestError(f"{folder} has no chat template; download the checkpoint again")


def vocabulary_file(checkpoint: Checkpoint, component: str) -> Path:
    """A tokenizer is stored whole, as a vocabulary beside its merges, or as SentencePiece's model."""
    name = next((name for name in _VOCABULARIES if checkpoint.locate(f"{component}/{name}").is_file()), None)
    if name == "vocab.json":
        checkpoint.file(f"{component}/merges.txt")
    require_sentencepiece(checkpoint.locate(component))
    return checkpoint.file(f"{component}/{name or _VOCABULARIES[0]}")


def require_sentencepiece(folder: Path) -> None:
    """Without these packages transformers takes the file for another format, and blames the file."""
    if (folder / _VOCABULARIES[0]).is_file() or not any(folder.glob("*.model")):
        return
    for package, modules in {"sentencepiece": ["sentencepiece"], "protobuf": ["google", "google.protobuf"]}.items():
        if not all(map(importlib.util.find_spec, modules)):
            raise InvalidRequestError(f"the tokenizer in {folder} needs a package; run `pip install {package}`")


def _convert(vocabulary: Path) -> bytes:
    """The `tokenizer.json` that transformers makes of it, in a process of its own because that imports torch."""
    command = [sys.executable, "-P", "-c", _CONVERT, str(vocabulary.parent)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_CONVERT_SECONDS)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise InvalidRequestError(f"cannot read the tokenizer in {vocabulary.parent} ({cause})")
    return done.stdout
