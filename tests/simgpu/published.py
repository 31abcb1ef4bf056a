"""Checkpoints that have published dimensions and no weights."""

import json
import shutil
from pathlib import Path

from calotype.bench.published import MODELS


def write_published(name, folder):
    """Write the configs of the model `name`, with the test checkpoints' small tokenizer."""
    import transformers

    from tests.support import checkpoint

    transformers.logging.disable_progress_bar()
    model = MODELS[name]
    copy_without_weights(checkpoint(model.family), folder)
    for transformer in Path(folder).glob("transformer*"):
        _update(transformer / "config.json", model.transformer)
    _update(folder / "text_encoder" / "config.json", model.text_encoder)
    for path, changes in (model.others or {}).items():
        _update(folder / path, changes)
    _update(folder / "vae" / "config.json", model.vae)
    if model.index:
        _update(folder / "model_index.json", model.index)
    return folder


def copy_without_weights(source, folder):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), copy_function=shutil.copyfile)
    for path in (folder, *folder.glob("*/")):
        path.chmod(0o755)  # the source may be read-only


def _update(path, changes):
    path.write_text(json.dumps(_merged(json.loads(path.read_text()), changes), indent=2))


def _merged(config, changes):
    nested = {key: _merged(config[key], value) for key, value in changes.items() if isinstance(value, dict)}
    return config | changes | nested
