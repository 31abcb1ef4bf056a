"""Turns the `lora` argument into files with fingerprints."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from calotype.errors import InvalidRequestError
from calotype.models import arguments as checks
from calotype.models.checkpoint import HUB_ID, explain_hub_error
from calotype.models.hashing import digest
from calotype.request import LoRAFile

MAX_ADAPTERS = 16
_USUAL_NAME = "pytorch_lora_weights.safetensors"


def resolve_loras(value: Any) -> tuple[LoRAFile, ...]:
    """`value` is None, a path or hub id, a (path, scale) pair, or a list of those."""
    if value is None:
        return ()
    entries = value if isinstance(value, list | tuple) and not _is_pair(value) else [value]
    if len(entries) > MAX_ADAPTERS:
        raise InvalidRequestError(f"lora lists {len(entries)} adapters; at most {MAX_ADAPTERS} can be combined")
    loras = []
    for entry in entries:
        name, scale = entry if _is_pair(entry) else (entry, 1.0)
        if not isinstance(name, str) or not name or "\0" in name:
            raise checks.refuse("lora", entry, "a path or hub id, a (path, scale) pair, or a list of those")
        try:
            path = _find(name)
            status = path.stat()
        except OSError as error:
            raise InvalidRequestError(f"cannot read the LoRA {name}: {error.strerror}") from error
        fingerprint = digest(str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns).hex()
        loras.append(LoRAFile(str(path), fingerprint, checks.number()("a LoRA's scale", scale)))
    return tuple(loras)


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and not isinstance(value[1], str | list | tuple)


def _find(name: str) -> Path:
    path = Path(name).expanduser().absolute()
    if path.is_file():
        return path
    if not path.is_dir():
        if name.endswith(".safetensors") or not HUB_ID.fullmatch(name):
            raise InvalidRequestError(f"the LoRA {name} does not exist")
        path = _download(name)
    files = sorted(path.glob("*.safetensors"))
    if len(files) != 1 and not (path / _USUAL_NAME).is_file():
        found = ", ".join(file.name for file in files) or "none"
        raise InvalidRequestError(f"the LoRA {name} must hold one .safetensors file, or name the file; found {found}")
    return files[0] if len(files) == 1 else path / _USUAL_NAME


def _download(repo_id: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(repo_id, allow_patterns="*.safetensors"))
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        raise explain_hub_error(repo_id, error) from error
