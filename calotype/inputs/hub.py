"""Downloading from the Hugging Face hub: only the files that will be read, and from its cache if it is out of reach."""

import contextlib
import functools
import glob
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from calotype.errors import CalotypeError, GenerationError, InvalidRequestError, is_shortage
from calotype.inputs.weight_files import SUFFIX, choose_entry, refuse_other_formats

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")

# Repositories often repeat their weights in other precisions and for other frameworks.
_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|ckpt|gguf|msgpack|h5|onnx)|openvino")


def split_name(name: str) -> tuple[str, str]:
    """`owner/repository/more` as the repository's id and the path inside it."""
    owner, repository, inside = (*name.split("/", 2), "", "")[:3]
    return f"{owner}/{repository}", inside


def folder_name(folder: Path) -> str:
    """What the user calls a folder. For a snapshot in the hub cache, that is its repository's name."""
    if folder.parent.name == "snapshots":
        return folder.parent.parent.name.rpartition("--")[2]
    return folder.name


class Repository:
    def __init__(self, repo_id: str, revision: str | None = None) -> None:
        self.id = repo_id
        self._revision = revision

    @functools.cached_property
    def files(self) -> list[str]:
        """All that it has or, if the hub does not answer, those downloaded before, by whatever program."""
        import huggingface_hub as hub

        with self._explaining_errors():
            try:
                return hub.list_repo_files(self.id, revision=self._revision)
            except Exception:
                with contextlib.suppress(OSError):
                    cached = Path(
                        hub.snapshot_download(
                            self.id, revision=self._revision, local_files_only=True, ignore_patterns="*"
                        )
                    )
                    return [path.relative_to(cached).as_posix() for path in cached.rglob("*") if path.is_file()]
                raise

    def names_in(self, folder: str) -> list[str]:
        """The files that lie directly in `folder`, which is "" for the top."""
        return [name for parent, _, name in (file.rpartition("/") for file in self.files) if parent == folder]

    def fetch_file(self, file: str) -> Path:
        import huggingface_hub as hub

        with self._explaining_errors():
            return Path(hub.hf_hub_download(self.id, file, revision=self._revision))

    def fetch(self, files: Collection[str]) -> Path:
        """Returns the folder that stands for the repository."""
        import huggingface_hub as hub

        patterns = [glob.escape(file) for file in files]
        with self._explaining_errors():
            return Path(hub.snapshot_download(self.id, revision=self._revision, allow_patterns=patterns))

    def small_files(self, folder: str) -> list[str]:
        """All but the weights of the component in `folder`."""
        if not folder:  # beside a model at the top lie its card and samples
            return [name for name in self.names_in("") if name.endswith((".json", ".txt", ".model", ".jinja", ".py"))]
        inside = (file for file in self.files if file.startswith(f"{folder}/"))
        return [file for file in inside if file.endswith(".json") or not _WEIGHTS.search(file)]

    def weight_files(self, folder: str, variant: str | None) -> list[str]:
        """One copy of the weights of the component in `folder`. It downloads an index of shards to learn them."""
        names = self.names_in(folder)
        place = f"{self.id}/{folder}".removesuffix("/")
        refuse_other_formats(names, place)
        start = f"{folder}/" if folder else ""
        entry = choose_entry(names, variant, place)
        if entry is None:
            chosen = [name for name in names if name.endswith(SUFFIX)]
        elif entry.name.endswith(SUFFIX):
            chosen = [entry.name]
        else:
            chosen = entry.files(self.fetch_file(start + entry.name).parent)
        return [start + name for name in chosen]

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
            raise _explain(self.id, error) from error


OpenRepository = Callable[[str, str | None], Repository]
"""From an id and a revision."""


def _explain(repo_id: str, error: Exception) -> CalotypeError:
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
        advice = "the repository has no such file; check its name"
    else:
        advice = (
            "it is not a local folder, is not in the hub cache, and the hub did not serve it; check the network and "
            f"HF_HUB_OFFLINE, or pass a folder downloaded elsewhere ({str(error).strip().splitlines()[0]})"
        )
    return InvalidRequestError(f"cannot get {repo_id}: {advice}")
