"""Which family serves which diffusers pipeline."""

from __future__ import annotations

from calotype.models.planner import Planner
from calotype.plugins import import_class

PLANNERS = {
    "QwenImage21Pipeline": "calotype.models.qwen_image.plan.QwenImagePlanner",
    "Flux2KleinPipeline": "calotype.models.flux2_klein.plan.KleinPlanner",
    "Flux2KleinKVPipeline": "calotype.models.flux2_klein.plan.KleinKVPlanner",
    "WanPipeline": "calotype.models.wan.plan.WanPlanner",
    "AnyFlowFARPipeline": "calotype.models.anyflow.plan.AnyFlowPlanner",
}
ADAPTER = "calotype.models.adapter.plan.AdapterPlanner"


def planner_class(pipeline: str, family: str | None = None) -> type[Planner]:
    """The native planner, else the adapter's. `family` overrules: "diffusers", a native pipeline or an import path."""
    path = ADAPTER if family == "diffusers" else PLANNERS.get(family or pipeline, family or ADAPTER)
    return import_class(path, Planner)  # type: ignore[type-abstract]
