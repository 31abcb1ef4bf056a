"""The client's options as command-line flags."""

import argparse
import contextlib
import dataclasses
import math
import sys
import time
from collections.abc import Callable
from typing import Any

from calotype.config import CHOICES, DiffusionConfig

_TYPES = {"int": int, "float": float}


def add_engine_options(parser: argparse.ArgumentParser) -> None:
    """`model`, and a flag for each field of `DiffusionConfig`."""
    parser.add_argument("model", help="a hub id, a checkpoint's folder, or 'demo'")
    group = parser.add_argument_group("engine options", "The options of calotype.Client; docs/api.md explains them.")
    for field in dataclasses.fields(DiffusionConfig)[1:]:
        flag = flag_of(field.name)
        kind = str(field.type).removesuffix(" | None")
        common: dict[str, Any] = {"default": argparse.SUPPRESS}
        if field.default is not None:
            common["help"] = f"default: {field.default}"
        if kind == "bool":
            group.add_argument(flag, action=argparse.BooleanOptionalAction, **common)
        elif field.name in CHOICES:
            group.add_argument(flag, choices=CHOICES[field.name], **common)
        else:
            group.add_argument(flag, type=_TYPES.get(kind, str), metavar="N" if kind in _TYPES else "TEXT", **common)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def engine_options(parsed: argparse.Namespace) -> dict[str, Any]:
    """The options that were given, without `model`."""
    names = {field.name for field in dataclasses.fields(DiffusionConfig)} - {"model"}
    return {name: value for name, value in vars(parsed).items() if name in names}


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
