"""The checkpoints that a benchmark can build for itself: `bench:FAMILY` and `random:FAMILY`."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from calotype.bench.published import MODELS
from calotype.config import unknown_name
from calotype.errors import InvalidRequestError
from calotype.inputs.checkpoint import Checkpoint


class Family(NamedTuple):
    """Keys of `checkpoints.BUILDERS` and of `published.MODELS`, and the workload that has one request."""

    builder: str
    published: str
    workload: str = "single"


FAMILIES = {
    "qwen-image-2.1": Family("qwen-image-2.1", "qwen-image-2.1"),
    "qwen-image": Family("qwen-image", "qwen-image"),
    "flux1": Family("flux1", "flux1-dev"),
    "flux2": Family("flux2", "flux2-dev"),
    "flux2-klein": Family("flux2-klein", "klein-4b"),
    "flux2-klein-kv": Family("flux2-klein-kv", "klein-9b"),
    "flux3": Family("flux3-distilled", "flux3"),
    "z-image": Family("z-image", "z-image"),
    "krea2": Family("krea2", "krea2"),
    "wan": Family("wan", "wan-1.3b", "video"),
    "wan-i2v": Family("wan-i2v", "wan-i2v-14b", "video"),
    "anyflow-far": Family("anyflow-far", "wan-1.3b", "video"),
}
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
