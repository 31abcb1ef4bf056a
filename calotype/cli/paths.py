"""The files that `calotype generate` reads and writes."""

import dataclasses
import itertools
import os
import re
from pathlib import Path

from calotype.cli.text_files import read_text
from calotype.client import Result
from calotype.client.files import SUFFIXES, check_fps, output_paths
from calotype.errors import InvalidRequestError


def read_prompts(name: str) -> list[str]:
    """The non-blank lines of a text file, as any editor saves it."""
    lines = (line.lstrip("\ufeff").strip() for line in re.split(r"[\r\n]", read_text(name)))
    if not (prompts := [line for line in lines if line]):
        raise InvalidRequestError(f"{name} holds no prompt")
    return prompts


class Destination:
    """A named file is replaced only with `overwrite`. In a folder, a name that is taken gets a number."""

    def __init__(self, output: str, prompts: int, outputs: int, overwrite: bool, fps: float | None = None) -> None:
        self._path = Path(output).expanduser()
        self._prompts = prompts
        self._overwrite = overwrite
        self._fps = fps
        if fps is not None:
            check_fps(fps, "frames")
        self._is_folder = self._path.is_dir() or output.endswith(os.sep) or not self._path.suffix
        folder = self._path if self._is_folder else self._path.parent
        existing = next(parent for parent in (folder, *folder.absolute().parents) if parent.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise InvalidRequestError(f"cannot write to {output}: {existing} is not a writable folder")
        if self._is_folder:
            if overwrite:
                raise InvalidRequestError("--overwrite needs -o to name a file; files in a folder get new names")
            return
        kind = next((kind for kind, suffixes in SUFFIXES.items() if self._path.suffix.lower() in suffixes), "images")
        self.check_kind(kind)
        for index in range(prompts):
            for path in output_paths(self._file(index), kind, min(outputs, 10_000)):
                if path.exists() and not overwrite:
                    raise InvalidRequestError(f"{path} exists; pass --overwrite to replace it")

    def check_kind(self, kind: str) -> None:
        if self._fps is not None:
            check_fps(self._fps, kind)
        if not self._is_folder:
            output_paths(self._path, kind, 1)

    def save(self, result: Result, index: int, kind: str) -> list[Path]:
        if not self._is_folder:
            return result.save(self._file(index), overwrite=self._overwrite, fps=self._fps)
        slug = "-".join(re.findall(r"\w+", (result.prompt or "").lower()))[:48].rstrip("-") or "untitled"
        paths = []
        for output, seed in enumerate(result.seeds):
            one = _one_output(result, output)
            for copy in itertools.count(1):
                number = f"-{copy}" if copy > 1 else ""
                name = f"{slug}-{seed}{number}{SUFFIXES[kind][0]}"
                try:
                    paths += one.save(self._path / name, overwrite=False, fps=self._fps)
                    break
                except FileExistsError:
                    if not self._path.is_dir():
                        raise
        return paths

    def _file(self, index: int) -> Path:
        return self._path if self._prompts == 1 else self._path.with_stem(f"{self._path.stem}-{index}")


def _one_output(result: Result, index: int) -> Result:
    """A video keeps its own sound."""
    lists = {name: getattr(result, name) for name in ("images", "frames", "audios", "seeds")}
    cut = {name: values[index : index + 1] for name, values in lists.items() if values is not None}
    return dataclasses.replace(result, **cut)
