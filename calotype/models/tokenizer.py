"""Tokenising and chat templates without torch."""

from __future__ import annotations

from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from calotype.errors import InvalidRequestError
from calotype.models.checkpoint import Checkpoint


class TextTokenizer:
    """A component's `tokenizer.json`. Safe to use from several threads."""

    def __init__(self, checkpoint: Checkpoint, component: str) -> None:
        self._checkpoint = checkpoint
        self._component = component
        path = checkpoint.file(f"{component}/tokenizer.json")
        try:
            self.tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing more specific
            raise InvalidRequestError(f"{path} is damaged ({error}); download it again") from error
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self._template: Any = None

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text).ids

    def chat(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        """Render the checkpoint's chat template. It is code, so it runs in a sandbox."""
        if self._template is None:
            environment = ImmutableSandboxedEnvironment(
                trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
            )
            self._template = environment.from_string(self._template_source())
        return self._template.render(messages=messages, **variables)

    def _template_source(self) -> str:
        folder = self._checkpoint.path / self._component
        if (folder / "chat_template.jinja").is_file():
            return (folder / "chat_template.jinja").read_text("utf-8")
        for name in ("chat_template.json", "tokenizer_config.json"):
            config = self._checkpoint.read_json(f"{self._component}/{name}") if (folder / name).is_file() else {}
            if "chat_template" in config:
                return config["chat_template"]
        raise InvalidRequestError(f"{folder} has no chat template; download the checkpoint again")
