"""Turns the `lora` argument into files with fingerprints."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from calotype.config import DiffusionConfig, unknown_name
from calotype.errors import InvalidRequestError, is_shortage
from calotype.handle import TensorHandle
from calotype.inputs import arguments as checks
from calotype.inputs.hashing import digest
from calotype.inputs.hub import HUB_ID, Repository, split_name
from calotype.inputs.weight_files import SUFFIX, check_header, only_file
from calotype.request import IN_MEMORY, LoRAFile

_LONGEST_NAME = 4096
PEFT_NAME = f"adapter_model{SUFFIX}"
_USUAL_NAMES = (f"pytorch_lora_weights{SUFFIX}", PEFT_NAME)
PEFT_CONFIG = "adapter_config.json"
_FORMS = "a path, hub id or dict of tensors, a (path, scale) pair, a dict of path, scale and target, or a list of those"


class LoRAEntry(NamedTuple):
    """One LoRA as the caller gave it. `path` may be a folder or on the hub."""

    path: str
    scale: float = 1.0
    target: str | None = None


def parse_entries(value: Any, max_loras: int, argument: str = "lora") -> list[LoRAEntry]:
    if value is None:
        return []
    entries = value if isinstance(value, list | tuple) and not _is_pair(value) else [value]
    if len(entries) > max_loras:
        raise InvalidRequestError(f"{argument} lists {len(entries)} adapters and max_loras is {max_loras}")
    return [_parse_entry(entry, argument) for entry in entries]


def _parse_entry(entry: Any, argument: str) -> LoRAEntry:
    fields = entry if isinstance(entry, dict) else {"path": entry}
    if _is_pair(entry):
        fields = {"path": entry[0], "scale": entry[1]}
    if unknown := fields.keys() - set(LoRAEntry._fields):
        raise unknown_name(f"key of {argument}", min(map(str, unknown)), LoRAEntry._fields)
    path = fields.get("path")
    target = fields.get("target")
    if not isinstance(path, str) or not path or "\0" in path:
        raise checks.refuse(argument, entry, _FORMS)
    if target is not None and not (isinstance(target, str) and target.isidentifier()):
        raise checks.refuse("a LoRA's target", target, "the name of a component, such as 'transformer_2'")
    return LoRAEntry(path, checks.number()("a LoRA's scale", fields.get("scale", 1.0)), target)


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and not isinstance(value[1], str | list | tuple | dict)


def resolve_loras(
    value: Any, max_loras: int, argument: str = "lora", inputs: Mapping[str, Any] | None = None
) -> tuple[LoRAFile, ...]:
    """`inputs` are those of a request, which hold the LoRAs that were given as tensors."""
    loras = []
    for name, scale, target in parse_entries(value, max_loras, argument):
        if name.startswith(IN_MEMORY):
            memory = (inputs or {}).get(name)
            if not isinstance(memory, TensorHandle) or memory.memfd is None:
                raise InvalidRequestError(f"{name} stands for a LoRA that was given as tensors; pass them again")
            loras.append(LoRAFile(name, name, scale, target, memory))
            continue
        try:
            path = download(name) if is_on_hub(name) else _find(name)
            loras.append(LoRAFile(str(path), fingerprint(path), scale, target))
        except OSError as error:
            if is_shortage(error):
                raise
            raise InvalidRequestError(f"cannot read the LoRA {name}: {error.strerror}") from error
    return tuple(loras)


def find_merged_loras(config: DiffusionConfig) -> tuple[LoRAFile, ...]:
    loras = resolve_loras(config.merged_lora, config.max_loras, "merged_lora")
    for lora in loras:
        check_header(Path(lora.path))
    return loras


def is_on_hub(name: str) -> bool:
    """Whether it is `owner/repository` or `owner/repository/file.safetensors`, and no local path."""
    repo_id, file = split_name(name)
    is_well_formed = HUB_ID.fullmatch(repo_id) and name.endswith(SUFFIX) == bool(file)
    return bool(is_well_formed) and len(name) <= _LONGEST_NAME and not os.path.exists(name)


def peft_config(path: Path) -> Path | None:
    """The file that has a LoRA's strength, if the LoRA lies in a folder as PEFT saves it."""
    config = path.with_name(PEFT_CONFIG)
    return config if path.name == PEFT_NAME and config.is_file() else None


def fingerprint(path: Path) -> str:
    """Changes whenever the file or its config does, and costs no reading."""
    statuses = [file.stat() for file in (path, peft_config(path)) if file is not None]
    return digest(str(path), [(own.st_ino, own.st_size, own.st_mtime_ns, own.st_ctime_ns) for own in statuses]).hex()


def is_unchanged(file: LoRAFile) -> bool:
    if file.memory is not None and file.memory.memfd is not None:  # it is sealed, but its descriptor may be reused
        return file.location.stat().st_ino == file.memory.memfd.inode
    return fingerprint(file.location) == file.fingerprint


def _find(name: str) -> Path:
    path = Path(name).expanduser().absolute()
    if path.is_file():
        return path
    if path.is_dir():
        return path / only_file(os.listdir(path), name, _USUAL_NAMES)
    raise InvalidRequestError(f"the LoRA {name} does not exist")


def download(name: str) -> Path:
    """One file only: repositories often keep every checkpoint of a training run."""
    repo_id, named = split_name(name)
    repository = Repository(repo_id)
    file = named or only_file(repository.names_in(""), repo_id, _USUAL_NAMES)
    folder, _, file_name = file.rpartition("/")
    if (file_name == PEFT_NAME or not named) and PEFT_CONFIG in repository.names_in(folder):
        repository.fetch_file(os.path.join(folder, PEFT_CONFIG))
    return repository.fetch_file(file)
