"""The client's options as command-line flags."""

import argparse
import contextlib
import dataclasses
import math
import re
import sys
import time
from collections.abc import Callable
from typing import Any

from calotype.cli.engine_help import ENGINE_HELP
from calotype.config import CHOICES, MAY_BE_SEVERAL, DiffusionConfig
from calotype.errors import InvalidRequestError

_TYPES = {"int": int, "float": float}
_REPEATED = ("components", "merged_lora")
_METAVARS = {"socket_path": "PATH", "profile_dir": "FOLDER"}
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
LORA_FORM = "PATH[:SCALE][:TARGET]"
PATH_METAVARS = ("PATH", "FILE", "FOLDER", "DIR")


def add_engine_options(parser: argparse.ArgumentParser, *, needs_model: bool = True) -> None:
    """`model`, `--config`, and a flag for each field of `DiffusionConfig`.

    In the namespace, `from_config` names the values that came from the file.
    """
    parser.set_defaults(needs_model=needs_model, from_config=frozenset())
    parser.add_argument("model", nargs="?", help="a hub id, a checkpoint's folder, or 'demo'")
    parser.add_argument("--config", metavar="FILE", help="a TOML file with the model and any flags; flags here win")
    group = parser.add_argument_group("engine options", "The options of calotype.Client; docs/api.md explains them.")
    for field in dataclasses.fields(DiffusionConfig)[1:]:
        if field.name not in _REPEATED:
            group.add_argument(flag_of(field.name), default=argparse.SUPPRESS, help=_help(field), **_reading(field))
    group.add_argument(
        "--component",
        dest="components",
        action="append",
        type=_component,
        default=argparse.SUPPRESS,
        metavar="NAME=PATH",
        help=f"{ENGINE_HELP['components']}; may be repeated",
    )
    group.add_argument(
        "--merged-lora",
        action="append",
        type=lora_entry,
        default=argparse.SUPPRESS,
        metavar=LORA_FORM,
        help=f"{ENGINE_HELP['merged_lora']}; may be repeated",
    )


def _help(field: dataclasses.Field[Any]) -> str:
    meaning = ENGINE_HELP.get(field.name, "")
    default = field.default
    if default is None:
        return meaning
    if isinstance(default, bool):
        default = "on" if default else "off"
    return f"{meaning} (default: {default})"


def _reading(field: dataclasses.Field[Any]) -> dict[str, Any]:
    """The arguments of `add_argument` that say how this field's flag is read."""
    kind = str(field.type).removesuffix(" | None")
    if kind == "bool":
        return {"action": argparse.BooleanOptionalAction}
    if field.name == "dtype":
        return {"type": _dtype, "choices": (*CHOICES["dtype"], *_SHORT_DTYPES)}
    if field.name in CHOICES:
        return {"choices": CHOICES[field.name]}
    if kind in _TYPES:
        return {"type": _TYPES[kind], "metavar": "N"}
    return {"metavar": _METAVARS.get(field.name, "TEXT")}


def _dtype(text: str) -> str:
    return _SHORT_DTYPES.get(text, text)


def lora_entry(text: str) -> dict[str, Any]:
    match = re.fullmatch(r"(?s)(.*?)(?::(-?\d*\.?\d+))?(?::(transformer(?:_2)?))?", text)
    assert match is not None
    return {"path": match[1], "scale": float(match[2] or 1), "target": match[3]}


def _component(text: str) -> tuple[str, str | None]:
    name, _, source = text.partition("=")
    if not name or not source:
        raise argparse.ArgumentTypeError(f"expected NAME=PATH, not {text!r}")
    return name, None if source.lower() == "none" else source


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def engine_options(parsed: argparse.Namespace) -> dict[str, Any]:
    """The options that were given, without `model`."""
    names = {field.name for field in dataclasses.fields(DiffusionConfig)} - {"model"}
    options = {name: value for name, value in vars(parsed).items() if name in names}
    if pairs := options.get("components"):
        options["components"] = _gathered(pairs)
    return options


def _gathered(pairs: list[tuple[str, str | None]]) -> dict[str, Any]:
    components: dict[str, Any] = {}
    for name, source in pairs:
        if name in MAY_BE_SEVERAL:
            components.setdefault(name, []).append(source)
        elif name in components:
            raise InvalidRequestError("--component names a component twice")
        else:
            components[name] = source
    return components


def phase_printer() -> Callable[[str], None]:
    """An `on_phase` that shows each phase of loading with the time so far."""
    started = time.monotonic()
    return lambda phase: print(f"[{time.monotonic() - started:5.1f} s] {phase}", file=sys.stderr)


def positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def positive_number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
