"""Finding a component that does not lie in its checkpoint's folder."""

import os
from pathlib import Path

from calotype.errors import InvalidRequestError
from calotype.inputs.hub import HUB_ID, Repository, split_name
from calotype.inputs.weight_files import SUFFIX, check_header, only_file, refuse_other_format

_CONFIGS = {"config.json", "scheduler_config.json", "tokenizer_config.json", "preprocessor_config.json"}


def find_component(name: str, source: str, variant: str | None, revision: str | None = None) -> Path:
    """The folder or single file of the component `name`. `source` may also be a pipeline that has one of that name."""
    path = Path(source).expanduser().absolute()
    if not os.path.exists(path):
        path = _download(name, source, variant, revision)
    elif (path / name).is_dir():
        path /= name
    if path.is_dir():
        names = os.listdir(path)
        if not _CONFIGS.isdisjoint(names):
            return path
        path /= only_file(names, path)
    if path.name in _CONFIGS:
        raise InvalidRequestError(f"{path} is a config; give the folder that holds it as the {name}")
    check_header(path)
    return path


def _download(name: str, source: str, variant: str | None, revision: str | None) -> Path:
    repo_id, inside = split_name(source.removesuffix("/"))
    if not HUB_ID.fullmatch(repo_id):
        raise InvalidRequestError(f"{source}, which is given as the {name}, does not exist")
    refuse_other_format(source)
    repository = Repository(repo_id, revision)
    try:
        if inside.endswith(SUFFIX):
            return repository.fetch_file(inside)
        folder = os.path.join(inside, name) if repository.names_in(os.path.join(inside, name)) else inside
        names = repository.names_in(folder)
        if _CONFIGS.isdisjoint(names):
            return repository.fetch_file(os.path.join(folder, only_file(names, source)))
        files = repository.small_files(folder)
        if not name.startswith(("tokenizer", "processor")):  # theirs often lie beside a language model
            files += repository.weight_files(folder, variant)
        return repository.fetch(files) / folder
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{source}, which is given as the {name}, is no local path, and {error}") from error
