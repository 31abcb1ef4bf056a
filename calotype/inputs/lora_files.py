"""Turns the `lora` argument into files with fingerprints."""

import contextlib
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from calotype.errors import InvalidRequestError
from calotype.inputs import arguments as checks
from calotype.inputs.checkpoint import HUB_ID, explain_hub_error
from calotype.inputs.hashing import digest
from calotype.request import LoRAFile

_SUFFIX = ".safetensors"
_USUAL_NAME = f"pytorch_lora_weights{_SUFFIX}"


def resolve_loras(value: Any, max_loras: int) -> tuple[LoRAFile, ...]:
    """`value` is None, a path or hub id, a (path, scale) pair, or a list of those."""
    if value is None:
        return ()
    entries = value if isinstance(value, list | tuple) and not _is_pair(value) else [value]
    if len(entries) > max_loras:
        raise InvalidRequestError(f"lora lists {len(entries)} adapters and max_loras is {max_loras}")
    loras = []
    for entry in entries:
        name, scale = entry if _is_pair(entry) else (entry, 1.0)
        if not isinstance(name, str) or not name or "\0" in name:
            raise checks.refuse("lora", entry, "a path or hub id, a (path, scale) pair, or a list of those")
        scale = checks.number()("a LoRA's scale", scale)
        try:
            path = _find(name)
            loras.append(LoRAFile(str(path), fingerprint(path), scale))
        except OSError as error:
            raise InvalidRequestError(f"cannot read the LoRA {name}: {error.strerror}") from error
    return tuple(loras)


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
    owner, repository, file = (*name.split("/", 2), "", "")[:3]
    repo_id = f"{owner}/{repository}"
    if not HUB_ID.fullmatch(repo_id) or name.endswith(_SUFFIX) != bool(file):
        raise InvalidRequestError(f"the LoRA {name} does not exist")
    if not (path := _download(repo_id, file)).exists():  # the hub cache has been cleaned
        _download.cache_clear()
        path = _download(repo_id, file)
    return path


def _only_adapter(name: str, files: Iterable[str]) -> str:
    candidates = sorted(file for file in files if file.endswith(_SUFFIX) and "/" not in file)
    if _USUAL_NAME in candidates:
        return _USUAL_NAME
    if len(candidates) != 1:
        found = ", ".join(candidates[:10]) or "none"
        raise InvalidRequestError(f"the LoRA {name} must hold one {_SUFFIX} file, or name the file; found {found}")
    return candidates[0]


@functools.lru_cache(1024)
def _download(repo_id: str, file: str) -> Path:
    """Once per engine, and one file only: repositories often keep every checkpoint of a training run."""
    import huggingface_hub as hub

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
