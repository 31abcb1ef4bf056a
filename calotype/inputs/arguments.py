"""Declaring and checking the arguments of a call."""

import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from calotype.errors import InvalidRequestError
from calotype.scalars import is_integer, is_number

Check = Callable[[str, Any], Any]
"""Takes an argument's name and value. Returns the value as a plain type, or raises `InvalidRequestError`."""


@dataclass(frozen=True)
class Parameter:
    check: Check
    default: Any = None


def refuse(name: str, value: Any, allowed: str) -> InvalidRequestError:
    return InvalidRequestError(f"{name} must be {allowed}, not {reprlib.repr(value)}")


def integer(low: int, high: int, limit: str | None = None) -> Check:
    """`limit` names the option that sets `high`."""

    def check(name: str, value: Any) -> int:
        if not is_integer(value) or not low <= int(value) <= high:
            raise refuse(name, value, f"an integer from {low} to {high}{_mention(limit)}")
        return int(value)

    return check


def number(low: float = -1e6, high: float = 1e6) -> Check:
    def check(name: str, value: Any) -> float:
        if not is_number(value) or not low <= value <= high:
            raise refuse(name, value, f"a number from {low:g} to {high:g}")
        return float(value)

    return check


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise refuse(name, value, "True or False")
    return bool(value)


def choice(*options: Any) -> Check:
    def check(name: str, value: Any) -> Any:
        if not any(type(value) is type(option) and value == option for option in options):
            raise refuse(name, value, " or ".join(map(repr, options)))
        return value

    return check


def text(max_chars: int) -> Check:
    def check(name: str, value: Any) -> str:
        if not isinstance(value, str):
            raise refuse(name, value, "a string")
        if len(value) > max_chars:
            raise InvalidRequestError(f"{name} has {len(value)} characters and max_prompt_chars is {max_chars}")
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"{name} has a lone surrogate at position {error.start}") from None
        return value

    return check


def list_of(item: Check, max_length: int, limit: str | None = None) -> Check:
    def check(name: str, value: Any) -> list[Any]:
        if not isinstance(value, list | tuple | np.ndarray) or not 0 < len(value) <= max_length:
            raise refuse(name, value, f"a list of 1 to {max_length} values{_mention(limit)}")
        return [item(f"{name}[{position}]", entry) for position, entry in enumerate(value)]

    return check


def size(multiple: int, offset: int = 0) -> Check:
    """A side or frame count of the form `multiple` * k + `offset`. Others are refused, never rounded."""

    def check(name: str, value: Any) -> int:
        value = integer(1, 2**20)(name, value)
        below = value - (value - offset) % multiple
        if below == value:
            return value
        form = f"a multiple of {multiple}"
        if offset:
            form += f" plus {offset}"
        nearest = f"size is {below + multiple}"
        if below > 0:
            nearest = f"sizes are {below} and {below + multiple}"
        raise InvalidRequestError(f"{name} must be {form}, not {value}; the nearest valid {nearest}")

    return check


def scheduler_name(name: str, value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Z][A-Za-z0-9]{0,80}", value):
        raise refuse(name, value, "the name of a class of diffusers, such as 'UniPCMultistepScheduler'")
    return value


def dictionary(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise refuse(name, value, "a dict")
    return value


def anything(name: str, value: Any) -> Any:
    return value


def _mention(limit: str | None) -> str:
    return f" (the limit {limit})" if limit else ""
