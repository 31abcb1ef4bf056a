"""`--config FILE`: flags as the keys of a TOML file. The parser says which keys exist and what each takes."""

import argparse
import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from calotype.cli.options import PATH_METAVARS, engine_options, lora_entry
from calotype.cli.text_files import read_text
from calotype.config import DiffusionConfig, unknown_name
from calotype.errors import InvalidRequestError

_NOT_KEYS = ("help", "config")
_VARIABLE = re.compile(r"\$\{\w+\}|(^|=)\$[A-Z_]+(/|$)")
_TYPE_NAMES = {bool: "true or false", int: "an integer", str: "a string", list: "a list"}


def read_config(parser: argparse.ArgumentParser, name: str) -> dict[str, Any]:
    """The file's settings, as `parser` would store them."""
    try:
        table = tomllib.loads(read_text(name))
    except tomllib.TOMLDecodeError as error:
        hint = ""
        if "Unescaped" in str(error) or "hex value" in str(error):
            hint = "; write a text with backslashes in 'single quotes'"
        raise InvalidRequestError(f"{name} is not valid TOML: {error}{hint}") from None
    try:
        return parse_settings(parser, table)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{name}: {error}") from None


def parse_settings(parser: argparse.ArgumentParser, table: Mapping[str, Any]) -> dict[str, Any]:
    """The values by their names in the parser's namespace. A key whose value is None counts as absent."""
    actions = _actions_by_key(parser)
    settings: dict[str, Any] = {}
    keys: dict[str, str] = {}
    for key, value in table.items():
        action = actions.get(str(key).replace("-", "_"))
        if action is None and isinstance(value, Mapping) and value.keys() & actions.keys():
            raise InvalidRequestError(f"unknown key {key!r}; the file has no sections, so remove the line [{key}]")
        if action is None and (switch := str(key).replace("-", "_").removeprefix("no_")) in actions:
            raise InvalidRequestError(f"unknown key {key!r}; write {switch} = false")
        if action is None:
            raise unknown_name("key", str(key), actions)
        if action.dest in keys:
            raise InvalidRequestError(f"{keys[action.dest]} and {key} are the same key; give one")
        keys[action.dest] = key
        if value is not None:
            settings[action.dest] = _value(action, key, value)
    # The engine would refuse the same values later, when nothing knows any more that a file gave them.
    DiffusionConfig.from_options("demo", **engine_options(argparse.Namespace(**settings)))
    return settings


def _actions_by_key(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    actions: dict[str, argparse.Action] = {}
    for action in parser._actions:
        if action.dest in _NOT_KEYS:
            continue
        flags = [flag for flag in action.option_strings if not flag.startswith("--no-")]
        names = [name.lstrip("-").replace("-", "_") for name in (action.dest, *flags)]
        actions |= dict.fromkeys(names, action)
    return actions


def _value(action: argparse.Action, key: str, value: Any) -> Any:
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise _wrong_type(key, "true or false", value)
        return value
    if not isinstance(action, argparse._AppendAction) and action.nargs not in ("*", "+"):
        return _one_value(action, key, value)
    if isinstance(value, Mapping) and str(action.metavar).startswith("NAME="):
        value = _pairs(action, key, value)
    if not isinstance(value, list | tuple):
        value = [value]
    return [_one_value(action, key, item) for item in value]


def _pairs(action: argparse.Action, key: str, table: Mapping[str, Any]) -> list[str]:
    """A table as the NAME=... texts of a repeated flag."""
    if action.metavar == "NAME=VALUE":
        return [f"{name}={json.dumps(value, default=str)}" for name, value in table.items()]
    pairs = []
    for name, value in table.items():
        paths = value if isinstance(value, list | tuple) else [value]
        for path in paths:
            if not isinstance(path, str | os.PathLike | None):
                # TOML gives a table every key that follows its heading.
                raise InvalidRequestError(f"{key}.{name} must be a path; plain keys belong above the line [{key}]")
            pairs.append(f"{name}={path}")
    return pairs


def _one_value(action: argparse.Action, key: str, value: Any) -> Any:
    if action.type is lora_entry and isinstance(value, Mapping):
        from calotype.inputs.lora_files import parse_entries

        return parse_entries(dict(value), 1, key)[0]._asdict()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    wanted = "a number" if action.metavar in ("N", "X", "PX") else "a string"
    if action.type is int:
        wanted = "an integer"
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise _wrong_type(key, wanted, value)

    text = str(value)
    if _VARIABLE.search(text) and "prompt" not in action.dest and action.dest != "set":
        raise InvalidRequestError(f"{key} names an environment variable, and those are not expanded here")
    if action.metavar in PATH_METAVARS:  # as a shell would have done
        text = os.path.expanduser(text)
    try:
        parsed = action.type(text) if callable(action.type) else text
    except argparse.ArgumentTypeError as error:
        raise InvalidRequestError(f"{key}: {error}") from None
    except ValueError:
        raise _wrong_type(key, wanted, value) from None
    if action.choices is not None and parsed not in action.choices:
        raise InvalidRequestError(f"{key} must be one of {', '.join(map(str, action.choices))}, not {value!r}")
    if isinstance(parsed, int | float) and isinstance(value, str):
        raise _wrong_type(key, wanted, value)
    if isinstance(parsed, str | Path | dict) and not isinstance(value, str):
        raise _wrong_type(key, "a string", value)
    return parsed


def _wrong_type(key: str, wanted: str, value: Any) -> InvalidRequestError:
    """It names the value's type and not the value, which may be an API key."""
    given = _TYPE_NAMES.get(type(value), f"a {type(value).__name__}")
    if isinstance(value, Mapping):
        given = "a table"
    if isinstance(value, float):
        given = "a decimal number"
    return InvalidRequestError(f"{key} must be {wanted}, not {given}")
