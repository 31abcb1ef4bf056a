"""The parser of every subcommand. It guesses nothing, and its errors are one line that says what to type."""

import argparse
import difflib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from calotype.cli.config_file import read_config

_TRUE_WORDS = ("true", "yes", "on", "1")
_FALSE_WORDS = ("false", "no", "off", "0")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"calotype: error: {message} (see `{self.prog} --help`)\n")

    def parse_command(self, arguments: Sequence[str]) -> argparse.Namespace:
        """The flags, over the settings of any `--config` file, over the defaults."""
        self._check_flags(arguments)
        parsed = self.parse_intermixed_args(arguments)
        if parsed.config is not None:
            self._apply_config(parsed, arguments)
        if parsed.model is None and parsed.needs_model:
            example = f"{self.prog} demo"
            if "prompts" in parsed:
                example += ' "a red circle on a blue background"'
            self.error(f"the model is missing; give a hub id, a checkpoint's folder or 'demo', as in: {example}")
        return parsed

    def _check_flags(self, arguments: Sequence[str]) -> None:
        flags = self._option_string_actions
        arguments = list(itertools.takewhile(lambda argument: argument != "--", arguments))
        for argument, following in itertools.pairwise([*arguments, ""]):
            flag, equals, value = argument.partition("=")
            if flag in flags:
                if flags[flag].nargs == 0:
                    self._check_switch(flag, value if equals else following)
            elif f"-{flag}" in flags and flag.startswith("-"):  # or `-fps 12` would be read as `-f ps`
                self.error(f"unknown flag {flag}; did you mean -{flag}?")
            elif flag.startswith("--") and " " not in argument:  # argparse takes a text with a space for a value
                self.error(f"unknown flag {flag}{self._near_flags(flag)}")

    def _check_switch(self, flag: str, word: str) -> None:
        """Refuse `--compile false`, which would turn the switch on and make a prompt of the word."""
        action = self._option_string_actions[flag]
        word = word.lower()
        if isinstance(action, argparse.BooleanOptionalAction):
            if word in _TRUE_WORDS + _FALSE_WORDS:
                on, off = action.option_strings
                self.error(f"{flag} takes no value; write {on} to turn it on, or {off} to turn it off")
        elif word in ("true", "false"):
            self.error(f"{flag} takes no value; write it alone to turn it on, or leave it out")

    def _near_flags(self, flag: str) -> str:
        known = [other for other in self._option_string_actions if other.startswith("--")]
        name = flag.removeprefix("--").replace("_", "-").lower()
        near = [other for other in known if other == f"--{name}"]
        near = near or [other for other in known if other.startswith(f"--{name}")]
        near = near or [other for other in known if other.endswith(f"-{name}") and not other.startswith("--no-")]
        near = near or difflib.get_close_matches(f"--{name}", known, n=1, cutoff=0.7)
        if near:
            return f"; did you mean {' or '.join(near[:3])}?"
        if "--set" in known:
            return f"; an argument of the pipeline is given as --set {name.replace('-', '_')}=VALUE"
        return ""

    def _apply_config(self, parsed: argparse.Namespace, arguments: Sequence[str]) -> None:
        settings = read_config(self, parsed.config)
        # argparse sets no default where the namespace has a value, so whatever is not None afterwards was typed.
        typed = self.parse_intermixed_args(arguments, argparse.Namespace(**dict.fromkeys(settings)))
        if "prompts" in parsed:
            if "model" in settings and parsed.model is not None and not looks_like_model(parsed.model):
                parsed.prompts = [parsed.model, *parsed.prompts]
                typed.model = None
            typed.prompts = parsed.prompts or None
        unset = {name: value for name, value in settings.items() if getattr(typed, name) is None}
        vars(parsed).update(unset)
        parsed.from_config = frozenset(unset)


def looks_like_model(text: str) -> bool:
    """Whether an argument is meant as a model, even a misspelt one, and not as a prompt."""
    if text == "demo" or ("/" in text and " " not in text):
        return True
    folder = Path(os.path.expanduser(text))
    return os.path.isdir(folder) and any(folder.glob("*model_index.json"))
