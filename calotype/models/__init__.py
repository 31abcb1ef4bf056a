"""Model families. Each has a planner, which needs no torch, and its mathematics, which runs on the workers.

These are the names that a family outside this package needs. Each is imported on first use, so that a planner can
take its own from here without loading torch into the engine process.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from calotype.kv import DiffusionKVRequest
    from calotype.models.arguments import Parameter
    from calotype.models.batch import PackedBatch, Segment
    from calotype.models.family import Decoded, NativeFamily, WholeFamily
    from calotype.models.layers import AttentionLayer, Transformer
    from calotype.models.loading import Loader
    from calotype.models.planner import Call, Layout, Planner
    from calotype.models.state import DiffusionRequestState
    from calotype.models.weights import Weights

__all__ = [
    "AttentionLayer",
    "Call",
    "Decoded",
    "DiffusionKVRequest",
    "DiffusionRequestState",
    "Layout",
    "Loader",
    "NativeFamily",
    "PackedBatch",
    "Parameter",
    "Planner",
    "Segment",
    "Transformer",
    "Weights",
    "WholeFamily",
]

_HOMES = {
    "calotype.kv": ("DiffusionKVRequest",),
    "calotype.models.arguments": ("Parameter",),
    "calotype.models.batch": ("PackedBatch", "Segment"),
    "calotype.models.family": ("Decoded", "NativeFamily", "WholeFamily"),
    "calotype.models.layers": ("AttentionLayer", "Transformer"),
    "calotype.models.loading": ("Loader",),
    "calotype.models.planner": ("Call", "Layout", "Planner"),
    "calotype.models.state": ("DiffusionRequestState",),
    "calotype.models.weights": ("Weights",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
