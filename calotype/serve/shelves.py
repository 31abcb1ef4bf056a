"""Where stored files lie: in this process's memory, or in a folder that outlasts it and that servers can share.

An entry is a key with a few named files. Once it is removed, nothing can be written to it. So a server that is still
making a video learns that another has deleted it, and cannot bring it back.
"""

import contextlib
import os
import re
import secrets
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from calotype.atomic import write_file

_KEY = re.compile(r"(picture|video)_[\w-]{32}(\.[a-z]{3,4})?", re.ASCII)
_REMOVED = "calotype-removed-"


class Entry(NamedTuple):
    """`sizes` has the bytes of each file, and `modified` is the time of the last write."""

    key: str
    sizes: dict[str, int]
    modified: float


class Shelf(Protocol):
    """Any method may block, and raises `FileNotFoundError` for an entry or a file that is not there."""

    def create(self, key: str) -> None: ...

    def write(self, key: str, name: str, content: bytes) -> None: ...

    def read(self, key: str, name: str) -> bytes: ...

    def discard(self, key: str, name: str) -> None: ...

    def remove(self, key: str) -> None: ...

    def describe(self, key: str) -> Entry: ...

    def keys(self) -> list[str]: ...


@dataclass
class _Files:
    contents: dict[str, bytes] = field(default_factory=dict)
    modified: float = field(default_factory=time.time)


class MemoryShelf:
    def __init__(self) -> None:
        self._entries: dict[str, _Files] = {}

    def create(self, key: str) -> None:
        self._entries[key] = _Files()

    def write(self, key: str, name: str, content: bytes) -> None:
        files = self._files(key)
        files.contents[name] = content
        files.modified = time.time()

    def read(self, key: str, name: str) -> bytes:
        contents = self._files(key).contents
        if name not in contents:
            raise FileNotFoundError(name)
        return contents[name]

    def discard(self, key: str, name: str) -> None:
        self._files(key).contents.pop(name, None)

    def remove(self, key: str) -> None:
        if self._entries.pop(key, None) is None:
            raise FileNotFoundError(key)

    def describe(self, key: str) -> Entry:
        files = self._files(key)
        return Entry(key, {name: len(content) for name, content in files.contents.items()}, files.modified)

    def keys(self) -> list[str]:
        return list(self._entries)

    def _files(self, key: str) -> _Files:
        if key not in self._entries:
            raise FileNotFoundError(key)
        return self._entries[key]


class FolderShelf:
    """Each entry is a folder. Whatever else lies beside them is left alone."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._make_root()
        for remains in root.glob(f"{_REMOVED}*"):  # of a server that was killed while it removed an entry
            shutil.rmtree(remains, ignore_errors=True)
        trial = root / f"{_REMOVED}{secrets.token_hex(8)}"
        trial.mkdir()  # so that a folder that cannot be written is an error now
        shutil.rmtree(trial, ignore_errors=True)

    def create(self, key: str) -> None:
        self._make_root()
        self._folder(key).mkdir()

    def write(self, key: str, name: str, content: bytes) -> None:
        write_file(self._folder(key) / name, content)

    def read(self, key: str, name: str) -> bytes:
        return (self._folder(key) / name).read_bytes()

    def discard(self, key: str, name: str) -> None:
        (self._folder(key) / name).unlink(missing_ok=True)

    def remove(self, key: str) -> None:
        removed = self._folder(key).rename(self._root / f"{_REMOVED}{secrets.token_hex(8)}")
        shutil.rmtree(removed, ignore_errors=True)

    def describe(self, key: str) -> Entry:
        folder = self._folder(key)
        files = {}
        for name in os.listdir(folder):
            with contextlib.suppress(FileNotFoundError):  # a draft has just taken its final name
                files[name] = (folder / name).stat()
        modified = max((status.st_mtime for status in files.values()), default=folder.stat().st_mtime)
        return Entry(key, {name: status.st_size for name, status in files.items()}, modified)

    def keys(self) -> list[str]:
        self._make_root()
        return list(filter(_KEY.fullmatch, os.listdir(self._root)))

    def _make_root(self) -> None:
        """Also after someone has cleaned it away."""
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _folder(self, key: str) -> Path:
        if not _KEY.fullmatch(key):  # it may be a caller's text
            raise FileNotFoundError("there is no such key")
        return self._root / key
