"""Finding a diffusers-format checkpoint and reading its small files."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from safetensors import SafetensorError, safe_open

from calotype.errors import CalotypeError, GenerationError, InvalidRequestError, is_shortage

DEMO_FOLDER = Path(__file__).parent.parent / "demo"
DEFAULTS_FILE = "generation_defaults.json"
DEFAULTS_VERSION = 1
FLOAT_DTYPES = frozenset({"F64", "F32", "F16", "BF16"})
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")

T = TypeVar("T")


class Checkpoint:
    """A folder in diffusers' format. `components` maps the name of a component to a folder that replaces its own."""

    def __init__(self, path: str | Path, components: Mapping[str, Path] | None = None) -> None:
        self.path = Path(path)
        self._components = components or {}
        self.index = self.read_json("model_index.json")
        if not isinstance(self.index.get("_class_name"), str | list):
            raise InvalidRequestError(f"{self.path / 'model_index.json'} names no pipeline in '_class_name'")
        self.pipeline = str(self.index["_class_name"])

    @classmethod
    def find(cls, model: str, revision: str | None = None, *, index_only: bool = False) -> Checkpoint:
        """Open "demo", a folder, or a hub id, which is downloaded if need be."""
        folder = DEMO_FOLDER if model == "demo" else Path(model).expanduser()
        if folder.is_dir():
            if revision is not None:
                raise InvalidRequestError(f"revision applies to hub ids, and {model} is a folder")
            return cls(folder.resolve())
        if folder.exists() or not HUB_ID.fullmatch(model):
            raise InvalidRequestError(
                f"{model} is not a folder; give the folder that holds model_index.json, "
                "a hub id such as 'Qwen/Qwen-Image-2.1', or 'demo'"
            )
        return cls(_download(model, revision, index_only))

    def locate(self, name: str) -> Path:
        """Where a component such as "vae", or a file such as "vae/config.json", would be."""
        component, _, rest = name.partition("/")
        return self._components.get(component, self.path / component) / rest

    def file(self, name: str) -> Path:
        path = self.locate(name)
        if not path.is_file():
            raise InvalidRequestError(f"{path} is missing; the checkpoint must be complete and in diffusers format")
        return path

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads(self.file(name).read_text("utf-8-sig"))
        except (OSError, UnicodeError, json.JSONDecodeError) as error:
            raise InvalidRequestError(f"cannot read {self.locate(name)}: {error}") from error
        if not isinstance(content, dict):
            raise InvalidRequestError(f"{self.locate(name)} must hold a JSON object")
        return content

    def config(self, component: str) -> dict[str, Any]:
        return self.read_json(_config_file(component))

    def settings(self, kind: type[T], component: str | None = None) -> T:
        """The fields that the class `kind` declares, from a component's config or else from the index."""
        name = "model_index.json" if component is None else _config_file(component)
        try:
            return msgspec.convert(self.read_json(name), kind, strict=False)
        except msgspec.ValidationError as error:
            raise InvalidRequestError(f"cannot use {self.locate(name)}: {error}") from error

    def weight_files(self, component: str) -> list[Path]:
        """The safetensors files of one of diffusers' models."""
        single = f"{component}/diffusion_pytorch_model.safetensors"
        index = f"{single}.index.json"
        if not self.locate(index).exists():
            return [self.file(single)]
        shards = self.read_json(index).get("weight_map")
        if not isinstance(shards, dict):
            raise InvalidRequestError(f"{self.locate(index)} has no weight_map; download it again")
        return [self.file(f"{component}/{name}") for name in sorted(set(shards.values()))]

    def is_quantised(self, component: str) -> bool:
        """False if the files cannot be read, which is for loading to report."""
        dtypes = set()
        with contextlib.suppress(InvalidRequestError, SafetensorError):
            for path in self.weight_files(component):
                with safe_open(path, framework="numpy") as file:
                    dtypes |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
        return not dtypes <= FLOAT_DTYPES

    def has(self, component: str) -> bool:
        entry = self.index.get(component)
        return isinstance(entry, list) and len(entry) == 2 and entry[0] is not None

    def generation_defaults(self) -> tuple[dict[str, Any], list[str]]:
        """The default arguments and the known words of the optional defaults file."""
        if not (self.path / DEFAULTS_FILE).exists():
            return {}, []
        content = self.read_json(DEFAULTS_FILE)
        version = content.pop("version", DEFAULTS_VERSION)
        defaults = content.pop("defaults", {})
        words = content.pop("known_words", [])
        if version != DEFAULTS_VERSION:
            raise InvalidRequestError(f"{DEFAULTS_FILE} has version {version!r}; this release reads version 1")
        if content or not isinstance(defaults, dict) or not isinstance(words, list):
            raise InvalidRequestError(
                f'{self.path / DEFAULTS_FILE} must be {{"version": 1, "defaults": {{...}}, "known_words": [...]}}'
            )
        return defaults, [str(word) for word in words]


def _config_file(component: str) -> str:
    if component == "scheduler":
        return "scheduler/scheduler_config.json"
    return f"{component}/config.json"


def explain_hub_error(repo_id: str, error: Exception) -> CalotypeError:
    """What to do about a failed download."""
    from huggingface_hub import errors

    if is_shortage(error):
        return GenerationError(f"cannot keep {repo_id} in the hub cache ({error}); make room, or set HF_HUB_CACHE")
    if isinstance(error, errors.GatedRepoError):
        advice = f"it is gated; accept its terms at https://huggingface.co/{repo_id}, then run `hf auth login`"
    elif isinstance(error, errors.RevisionNotFoundError):
        advice = "it has no such revision"
    elif isinstance(error, errors.RepositoryNotFoundError):
        advice = (
            "no folder or hub repository has that name; check the spelling, or run `hf auth login` if it is private"
        )
    elif isinstance(error, errors.RemoteEntryNotFoundError):
        advice = "the repository lacks a file that the diffusers format needs"
    else:
        advice = (
            "it is not a local folder, is not in the hub cache, and the hub did not serve it; check the network and "
            f"HF_HUB_OFFLINE, or pass a folder downloaded elsewhere ({str(error).strip().splitlines()[0]})"
        )
    return InvalidRequestError(f"cannot get {repo_id}: {advice}")


def _download(repo_id: str, revision: str | None, index_only: bool) -> Path:
    import huggingface_hub

    try:
        index = Path(huggingface_hub.hf_hub_download(repo_id, "model_index.json", revision=revision))
        if index_only:
            return index.parent
        checkpoint = Checkpoint(index.parent)
        # Repositories often repeat their weights as a single file, in other precisions and for other frameworks.
        wanted = [f"{name}/*" for name in checkpoint.index if checkpoint.has(name)] + ["*.py", DEFAULTS_FILE]
        unwanted = ["*.bin", "*.pt", "*.ckpt", "*.msgpack", "*.onnx*", "*openvino*", "*.fp16[.-]*", "*.non_ema.*"]
        return Path(
            huggingface_hub.snapshot_download(
                repo_id, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted
            )
        )
    except InvalidRequestError:
        raise
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        raise explain_hub_error(repo_id, error) from error
