"""Finding a component that does not lie in its checkpoint's folder."""

import os
from collections.abc import Collection
from pathlib import Path

from calotype.errors import InvalidRequestError
from calotype.inputs.hub import HUB_ID, OpenRepository, Repository, split_name
from calotype.inputs.weight_files import SUFFIX, check_header, is_gguf, only_file, open_gguf, refuse_other_format

_CONFIGS = {"config.json", "scheduler_config.json", "tokenizer_config.json", "preprocessor_config.json"}


def find_component(
    name: str, source: str, variant: str | None, revision: str | None = None, hub: OpenRepository = Repository
) -> Path:
    """The folder or single file of the component `name`. `source` may also be a pipeline that has one of that name."""
    path = Path(source).expanduser().absolute()
    if not os.path.exists(path):
        path = _download(name, source, variant, revision, hub)
    elif (path / name).is_dir():
        path /= name
    if path.is_dir():
        names = os.listdir(path)
        if not _CONFIGS.isdisjoint(names):
            return path
        path /= _only_weights(names, path)
    if path.name in _CONFIGS:
        raise InvalidRequestError(f"{path} is a config; give the folder that holds it as the {name}")
    if is_gguf(path):
        open_gguf(path)
    else:
        check_header(path)
    return path


def _download(name: str, source: str, variant: str | None, revision: str | None, hub: OpenRepository) -> Path:
    repo_id, inside = split_name(source.removesuffix("/"))
    if not HUB_ID.fullmatch(repo_id):
        hint = "; to leave an encoder out, pass None and not a string" if source.lower() == "none" else ""
        raise InvalidRequestError(f"{source}, which is given as the {name}, does not exist{hint}")
    if not is_gguf(source):
        refuse_other_format(source)
    repository = hub(repo_id, revision)
    try:
        if inside.endswith(SUFFIX) or is_gguf(inside):
            return repository.fetch_file(inside)
        folder = os.path.join(inside, name) if repository.names_in(os.path.join(inside, name)) else inside
        names = repository.names_in(folder)
        if _CONFIGS.isdisjoint(names):
            return repository.fetch_file(os.path.join(folder, _only_weights(names, source)))
        files = repository.small_files(folder)
        if not name.startswith(("tokenizer", "processor")):  # theirs often lie beside a language model
            files += repository.weight_files(folder, variant)
        return repository.fetch(files) / folder
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{source}, which is given as the {name}, is no local path, and {error}") from error


def _only_weights(names: Collection[str], folder: object) -> str:
    """A repository of GGUF files has one for each size, among which the user must choose."""
    sizes = sorted(filter(is_gguf, names))
    if not sizes or any(name.endswith(SUFFIX) for name in names):
        return only_file(names, folder)
    if len(sizes) > 1:
        raise InvalidRequestError(f"{folder} has several GGUF files; add the name of one: {', '.join(sizes[:20])}")
    return sizes[0]
