"""The checkpoints that a benchmark can build for itself: `bench:FAMILY` and `random:FAMILY`."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from calotype.bench.families import FAMILIES
from calotype.bench.published import MODELS
from calotype.config import unknown_name
from calotype.errors import InvalidRequestError
from calotype.inputs.checkpoint import Checkpoint

BUILT_MODELS = [f"{kind}:{family}" for kind in ("bench", "random") for family in FAMILIES]


@contextlib.contextmanager
def open_model(model: str, options: dict[str, Any]) -> Iterator[tuple[Checkpoint, dict[str, Any]]]:
    """The checkpoint, and `options` as an engine needs them to load its folder. One that is built is temporary."""
    if options.get("components") or options.get("merged_lora") or options.get("variant"):
        raise InvalidRequestError(
            "the peers open only plain checkpoints, so leave out variant, components and merged_lora"
        )
    kind, _, family = model.partition(":")
    if kind not in ("bench", "random") or not family:
        yield Checkpoint.find(model, options.get("revision")), options | {"revision": None}
        return
    if model not in BUILT_MODELS:
        raise unknown_name("model", model, BUILT_MODELS)
    if options.get("revision") or (kind == "random" and options.get("load_format") == "safetensors"):
        raise InvalidRequestError(f"{model} is built here: it has no revisions, and a random one has no weight files")
    import transformers

    from calotype.bench import checkpoints

    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="calotype-bench-") as folder:
        build = checkpoints.BUILDERS[FAMILIES[family].builder]
        if kind == "bench":
            checkpoints.save(build(0, "bench"), Path(folder))
        else:
            dimensions = MODELS[FAMILIES[family].published].transformer
            checkpoints.save_without_transformer(build(0, "real"), Path(folder), dimensions)
            options = options | {"load_format": "random"}
        yield Checkpoint(folder), options
