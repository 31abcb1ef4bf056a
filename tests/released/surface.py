"""What the package offers to programs: names with their signatures, command-line flags and HTTP routes.

To pin a release, run this at its commit:

    python -m tests.released.surface > tests/released/v0_2_0/surface.json
"""

import argparse
import dataclasses
import importlib
import inspect
import json
from unittest import mock

PACKAGES = (
    "calotype",
    "calotype.attention",
    "calotype.attention.ops",
    "calotype.client",
    "calotype.engine",
    "calotype.ipc",
    "calotype.models",
    "calotype.runner",
    "calotype.scheduler",
)
# No `__all__` lists these, but the docs or the examples use them.
WHOLE_MODULES = ("calotype.models.arguments", "calotype.models.hashing")
SINGLE_NAMES = (
    "calotype.attention.tiles:Tiles",
    "calotype.attention.triton_backend:TritonBackend",
    "calotype.config:DiffusionConfig",
    "calotype.models.checkpoint:Checkpoint",
)


def public_names():
    names = list(SINGLE_NAMES)
    for path in PACKAGES:
        names += [f"{path}:{name}" for name in importlib.import_module(path).__all__]
    for path in WHOLE_MODULES:
        for name, value in vars(importlib.import_module(path)).items():
            if not name.startswith("_") and getattr(value, "__module__", None) == path:
                names.append(f"{path}:{name}")
    return sorted(names)


def signature_of(function):
    """Such as "self model * on_phase= **": optional names end in =, and keyword-only ones follow the *."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL) and "*" not in words:
            words.append("*")
        if parameter.kind is parameter.VAR_KEYWORD:
            words.append("**")
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            words.append(parameter.name if parameter.default is parameter.empty else f"{parameter.name}=")
    return " ".join(words)


def members_of(name):
    """Each public member's signature, or None if it is no function. A function's own is under "()"."""
    path, attribute = name.split(":")
    value = getattr(importlib.import_module(path), attribute)
    if inspect.isfunction(value):
        return {"()": signature_of(value)}
    if not inspect.isclass(value):
        return {}
    members = {}
    if dataclasses.is_dataclass(value):
        members = {field.name: None for field in dataclasses.fields(value)}
    for base in reversed(value.__mro__):
        if not base.__module__.startswith("calotype"):
            continue
        for key, member in vars(base).items():
            if key == "__init__" or not key.startswith("_"):
                function = getattr(member, "__func__", member)
                members[key] = signature_of(function) if inspect.isfunction(function) else None
    return members


def flags_of(command):
    """Every spelling of every flag, and each allowed value of those that list them."""
    parser = argparse.ArgumentParser()
    importlib.import_module(f"calotype.cli.{command}").add_arguments(parser)
    flags = []
    for action in parser._actions:
        for flag in action.option_strings:
            flags.append(flag)
            flags += [f"{flag}={choice}" for choice in action.choices or ()]
    return sorted(flags)


def routes():
    """The fields of each route's request body, by "METHOD path"."""
    from calotype.serve.app import make_app

    options = mock.Mock(model_name="model", loras={})
    document = make_app(mock.Mock(), options, mock.Mock(), mock.Mock()).openapi()
    found = {}
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            fields = []
            for body in operation.get("requestBody", {}).get("content", {}).values():
                schema = body["schema"]["$ref"].rpartition("/")[2]
                fields += document["components"]["schemas"][schema]["properties"]
            found[f"{method.upper()} {path}"] = sorted(fields)
    return found


def still_callable(old, new):
    """Whether every call that the signature `old` took fits `new`."""
    old_words, new_words = old.split(), new.split()
    kept = all(word in new_words or f"{word}=" in new_words for word in old_words if word != "*")
    added = [word for word in new_words if word not in old_words and not word.startswith("*")]
    old_positional, new_positional = (text.partition("*")[0].replace("=", "").split() for text in (old, new))
    in_order = new_positional[: len(old_positional)] == old_positional
    return kept and in_order and all(word.endswith("=") for word in added)


def breaks(released):
    """A sentence for everything in `released` that the package no longer offers."""
    for name, old_members in released["names"].items():
        try:
            members = members_of(name)
        except (ImportError, AttributeError):
            yield f"{name} is gone"
            continue
        for key, old in old_members.items():
            if key not in members:
                yield f"{name}.{key} is gone"
            elif old is not None and not still_callable(old, members[key] or "unknown"):
                yield f"{name}.{key} took ({old}) and now takes ({members[key]})"
    for command, flags in released["flags"].items():
        for flag in sorted(set(flags) - set(flags_of(command))):
            yield f"calotype {command} {flag} is gone"
    served = routes()
    for route, fields in released["routes"].items():
        if route not in served:
            yield f"{route} is gone"
            continue
        for field in sorted(set(fields) - set(served[route])):
            yield f"{route} no longer takes {field}"


def main():
    from calotype.cli import COMMANDS

    surface = {
        "names": {name: members_of(name) for name in public_names()},
        "flags": {command: flags_of(command) for command in COMMANDS},
        "routes": routes(),
    }
    sections = []
    for section, entries in surface.items():
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        sections.append(f' "{section}": {{\n{lines}\n }}')
    print("{\n" + ",\n".join(sections) + "\n}")


if __name__ == "__main__":
    main()
