"""Classes that a configuration names by import path."""

from __future__ import annotations

import pkgutil
from typing import TypeVar

T = TypeVar("T")


def import_class(path: str, base: type[T]) -> type[T]:
    """The subclass of `base` at "package.module.Class" or "package.module:Class"."""
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import {path!r}: {error}") from error
    if not isinstance(found, type) or not issubclass(found, base):
        raise TypeError(f"{path!r} is not a subclass of {base.__name__}")
    return found
