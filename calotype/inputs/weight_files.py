"""Which of a folder's files hold a model's weights, and what to say of a file that cannot be read."""

import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from calotype.errors import InvalidRequestError, is_shortage

SUFFIX = ".safetensors"
GGUF_SUFFIX = ".gguf"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")

# Releases of the libraries have put the variant in each of these three places.
_ENTRY = re.compile(r"(?:diffusion_pytorch_model|model)(\.\w+)?\.safetensors(?:(\.\w+)?\.index(\.\w+)?\.json)?")


class WeightsEntry(NamedTuple):
    """The file by which a model is opened: its weights, or the index of its shards."""

    name: str
    variant: str | None

    def files(self, folder: Path) -> list[str]:
        """The names of the files that hold the weights."""
        if self.name.endswith(SUFFIX):
            return [self.name]
        shards = read_json(folder / self.name).get("weight_map")
        if not isinstance(shards, dict):
            raise InvalidRequestError(f"{folder / self.name} has no weight_map; download it again")
        return sorted(set(shards.values()))


def entries_by_variant(names: Collection[str]) -> dict[str | None, WeightsEntry]:
    entries = {}
    # The last one stands. Where a folder has both, diffusers reads the index and transformers the single file.
    for name in sorted(names, key=lambda name: name.endswith(SUFFIX) == name.startswith("model")):
        if match := _ENTRY.fullmatch(name):
            variant = "".join(filter(None, match.groups())).removeprefix(".") or None
            entries[variant] = WeightsEntry(name, variant)
    return entries


def choose_entry(names: Collection[str], variant: str | None, folder: object) -> WeightsEntry | None:
    """That of `variant`, else the plain one, else the only one. None if no file has a usual name."""
    entries = entries_by_variant(names)
    if chosen := entries.get(variant) or entries.get(None):
        return chosen
    if len(entries) > 1:
        offered = " and ".join(sorted(map(repr, entries)))
        raise InvalidRequestError(f"{folder} has weights of the variants {offered}; choose one with the option variant")
    return next(iter(entries.values()), None)


def only_file(names: Collection[str], folder: object, usual: Sequence[str] = ()) -> str:
    """The one safetensors file among a folder's `names`, or of several the one with a `usual` name."""
    refuse_other_formats(names, folder)
    candidates = [name for name in usual if name in names][:1] or sorted(
        name for name in names if name.endswith(SUFFIX)
    )
    if len(candidates) != 1:
        found = ", ".join(candidates[:10]) or "none"
        raise InvalidRequestError(f"{folder} must hold one {SUFFIX} file, or name the file; found {found}")
    return candidates[0]


def refuse_other_formats(names: Collection[str], folder: object) -> None:
    """Raise if a folder has weights, but none as safetensors."""
    if not any(name.endswith(SUFFIX) for name in names):
        for name in sorted(names):
            refuse_other_format(f"{folder}/{name}")


def refuse_other_format(path: str) -> None:
    if path.lower().endswith(PICKLE_SUFFIXES):
        raise InvalidRequestError(
            f"{path} holds pickled weights, which can run code when read; if you trust them, load them yourself and "
            "write them as safetensors, with save_pretrained() or safetensors.torch.save_file()"
        )
    if is_gguf(path):
        raise InvalidRequestError(
            f"{path} is a GGUF file, which is read only where it is named as a component, "
            "as in components={'transformer': FILE}"
        )


def is_gguf(path: str | Path) -> bool:
    return str(path).lower().endswith(GGUF_SUFFIX)


def open_gguf(path: Path) -> Any:
    try:
        import gguf
    except ImportError as error:
        raise InvalidRequestError(f"{path} needs the gguf package: pip install 'calotype[gguf]'") from error
    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError, OSError) as error:
        if is_shortage(error):
            raise
        message = f"{path} is damaged, cut short or no GGUF file ({error}); download it again"
        raise InvalidRequestError(message) from error
    if reader.byte_order != "I":
        raise InvalidRequestError(f"{path} is for machines of the other byte order; get the usual file")
    return reader


def open_safetensors(path: Path, framework: str = "numpy") -> Any:
    try:
        return safe_open(path, framework=framework)
    except (SafetensorError, OSError) as error:
        if is_shortage(error):
            raise
        refuse_other_format(str(path))
        raise InvalidRequestError(f"{path} is damaged or no safetensors file ({error}); download it again") from error


def check_header(path: Path) -> None:
    """Raise if the file is empty, cut short or of another format. It reads no tensor."""
    with open_safetensors(path):
        pass


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text("utf-8-sig"))
    except (OSError, UnicodeError, json.JSONDecodeError) as error:
        raise InvalidRequestError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise InvalidRequestError(f"{path} must hold a JSON object")
    return content
