"""The checkpoints that a benchmark can build for itself: `bench:FAMILY` and `random:FAMILY`."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from calotype.config import unknown_name
from calotype.errors import InvalidRequestError
from calotype.inputs.checkpoint import Checkpoint

# Where Qwen-Image 2.1, klein 9B and Wan 1.3B differ from the transformers that the builders make.
_PUBLISHED: dict[str, dict[str, Any]] = {
    "qwen-image-2.1": {"num_layers": 32, "num_attention_heads": 32, "context_in_dim": 4096},
    "flux2-klein-kv": {
        "num_layers": 8,
        "num_single_layers": 24,
        "num_attention_heads": 32,
        "joint_attention_dim": 12288,
    },
    "wan": {"num_layers": 30, "num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960, "text_dim": 4096},
}


BUILT_MODELS = [f"{kind}:{family}" for kind in ("bench", "random") for family in _PUBLISHED]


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
        build = checkpoints.BUILDERS[family]
        if kind == "bench":
            checkpoints.save(build(0, "bench"), Path(folder))
        else:
            checkpoints.save_without_transformer(build(0, "real"), Path(folder), _PUBLISHED[family])
            options = options | {"load_format": "random"}
        yield Checkpoint(folder), options
