"""Turns the `lora` argument into files with fingerprints."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from calotype.errors import InvalidRequestError, is_shortage
from calotype.inputs import arguments as checks
from calotype.inputs.checkpoint import HUB_ID, explain_hub_error
from calotype.inputs.hashing import digest
from calotype.request import LoRAFile

_SUFFIX = ".safetensors"
_LONGEST_NAME = 4096
_USUAL_NAME = f"pytorch_lora_weights{_SUFFIX}"


def parse_entries(value: Any, max_loras: int) -> list[tuple[str, float]]:
    """Each name with its scale. `value` is None, a path or hub id, a (path, scale) pair, or a list of those."""
    if value is None:
        return []
    entries = value if isinstance(value, list | tuple) and not _is_pair(value) else [value]
    if len(entries) > max_loras:
        raise InvalidRequestError(f"lora lists {len(entries)} adapters and max_loras is {max_loras}")
    parsed = []
    for entry in entries:
        name, scale = entry if _is_pair(entry) else (entry, 1.0)
        if not isinstance(name, str) or not name or "\0" in name:
            raise checks.refuse("lora", entry, "a path or hub id, a (path, scale) pair, or a list of those")
        parsed.append((name, checks.number()("a LoRA's scale", scale)))
    return parsed


def resolve_loras(value: Any, max_loras: int) -> tuple[LoRAFile, ...]:
    loras = []
    for name, scale in parse_entries(value, max_loras):
        try:
            path = download(name) if is_on_hub(name) else _find(name)
            loras.append(LoRAFile(str(path), fingerprint(path), scale))
        except OSError as error:
            if is_shortage(error):
                raise
            raise InvalidRequestError(f"cannot read the LoRA {name}: {error.strerror}") from error
    return tuple(loras)


def is_on_hub(name: str) -> bool:
    """Whether it is `owner/repository` or `owner/repository/file.safetensors`, and no local path."""
    repo_id, file = _split_hub_name(name)
    is_well_formed = HUB_ID.fullmatch(repo_id) and name.endswith(_SUFFIX) == bool(file)
    return bool(is_well_formed) and len(name) <= _LONGEST_NAME and not os.path.exists(name)


def fingerprint(path: Path) -> str:
    """Changes whenever the file does, and costs no reading."""
    status = path.stat()
    return digest(str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns).hex()


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and not isinstance(value[1], str | list | tuple)


def _find(name: str) -> Path:
    path = Path(name).expanduser().absolute()
    if path.is_file():
        return path
    if path.is_dir():
        return path / _only_adapter(name, (file.name for file in path.iterdir()))
    raise InvalidRequestError(f"the LoRA {name} does not exist")


def _split_hub_name(name: str) -> tuple[str, str]:
    owner, repository, file = (*name.split("/", 2), "", "")[:3]
    return f"{owner}/{repository}", file


def _only_adapter(name: str, files: Iterable[str]) -> str:
    candidates = sorted(file for file in files if file.endswith(_SUFFIX) and "/" not in file)
    if _USUAL_NAME in candidates:
        return _USUAL_NAME
    if len(candidates) != 1:
        found = ", ".join(candidates[:10]) or "none"
        raise InvalidRequestError(f"the LoRA {name} must hold one {_SUFFIX} file, or name the file; found {found}")
    return candidates[0]


def download(name: str) -> Path:
    """One file only: repositories often keep every checkpoint of a training run."""
    import huggingface_hub as hub

    repo_id, file = _split_hub_name(name)
    try:
        return Path(hub.hf_hub_download(repo_id, file or _only_adapter(repo_id, _list_files(repo_id))))
    except InvalidRequestError:
        raise
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        raise explain_hub_error(repo_id, error) from error


def _list_files(repo_id: str) -> list[str]:
    """The repository's files or, if the hub does not answer, those downloaded before."""
    import huggingface_hub as hub

    try:
        return hub.list_repo_files(repo_id)
    except Exception:
        with contextlib.suppress(OSError):
            return [path.name for path in Path(hub.snapshot_download(repo_id, local_files_only=True)).iterdir()]
        raise
