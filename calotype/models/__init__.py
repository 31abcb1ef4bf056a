"""Model families. Each has a planner, which needs no torch, and its mathematics, which runs on the workers.

These are the names that a family outside this package needs. Those that need torch are imported on first use, so
that a planner can take its own from here without loading torch into the engine process.
"""

# ruff: noqa: F403, F405

import importlib
from typing import TYPE_CHECKING, Any

from calotype.inputs.arguments import Parameter
from calotype.inputs.call import Call
from calotype.inputs.planner import Layout, Planner, Reading
from calotype.inputs.segment_planner import SegmentPlanner
from calotype.kv import DiffusionKVRequest
from calotype.models.base.state import DiffusionRequestState
from calotype.segments import Branch, Context, Picture, Prompt, Target, Text

if TYPE_CHECKING:
    from calotype.models.base.exports import *

__all__ = [
    "AttentionLayer",
    "Autoencoder",
    "Branch",
    "Call",
    "Context",
    "Decoded",
    "DiffusionKVRequest",
    "DiffusionRequestState",
    "ForwardBatch",
    "Layout",
    "Loader",
    "NativeFamily",
    "PackedBatch",
    "Parameter",
    "Picture",
    "Planner",
    "Prompt",
    "Reading",
    "Segment",
    "SegmentFamily",
    "SegmentPlanner",
    "Target",
    "Text",
    "Transformer",
    "Weights",
    "WholeFamily",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("calotype.models.base.exports"), name)
