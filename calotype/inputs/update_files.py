"""The files of an update that names a path, and whether they are still as they were."""

import contextlib
import os
from pathlib import Path

from msgspec.structs import replace

from calotype.errors import InvalidRequestError
from calotype.inputs.weight_files import choose_entry, only_file
from calotype.weight_update import WeightUpdate


def with_files(update: WeightUpdate, variant: str | None) -> WeightUpdate:
    """The path is a file, a component's folder, or a pipeline's that has one."""
    if update.path is None:
        return update
    path = Path(update.path)
    try:
        if (path / update.component).is_dir():
            path /= update.component
        files = _in_folder(path, variant) if path.is_dir() else [path]
        return replace(update, files={str(file): _fingerprint(file) for file in files})
    except OSError as error:
        raise InvalidRequestError(f"cannot read {error.filename}: {error.strerror}") from error


def _in_folder(folder: Path, variant: str | None) -> list[Path]:
    names = os.listdir(folder)
    entry = choose_entry(names, variant, folder)
    return [folder / name for name in (entry.files(folder) if entry else [only_file(names, folder)])]


def check_unchanged(update: WeightUpdate) -> None:
    for file, known in update.files.items():
        with contextlib.suppress(OSError):
            if _fingerprint(file) == known:
                continue
        raise InvalidRequestError(f"{file} has changed or gone since it was given to update_weights")


def _fingerprint(file: str | Path) -> str:
    """Unlike a LoRA's, it survives a new link or mode, since a false alarm here costs a replica."""
    status = os.stat(file)
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"
