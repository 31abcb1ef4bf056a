"""Which family serves which diffusers pipeline."""

from calotype.config import DiffusionConfig
from calotype.inputs.checkpoint import Checkpoint
from calotype.inputs.planner import Planner
from calotype.logs import get_logger
from calotype.plugins import import_class

logger = get_logger(__name__)

PLANNERS = {
    "QwenImage21Pipeline": "calotype.models.qwen_image.plan.QwenImagePlanner",
    "FluxPipeline": "calotype.models.flux.plan.FluxPlanner",
    "FluxKontextPipeline": "calotype.models.flux.plan.KontextPlanner",
    "FluxFillPipeline": "calotype.models.flux.plan.FillPlanner",
    "Flux2KleinPipeline": "calotype.models.flux2_klein.plan.KleinPlanner",
    "Flux2KleinKVPipeline": "calotype.models.flux2_klein.plan.KleinKVPlanner",
    "WanPipeline": "calotype.models.wan.plan.WanPlanner",
    "AnyFlowFARPipeline": "calotype.models.anyflow.plan.AnyFlowPlanner",
}
ADAPTER = "calotype.models.adapter.plan.AdapterPlanner"


def planner_class(pipeline: str, family: str | None = None) -> type[Planner]:
    """The native planner, else the adapter's. `family` overrules: "diffusers", a native pipeline or an import path."""
    path = PLANNERS.get(pipeline, ADAPTER)
    if family == "diffusers":
        path = ADAPTER
    elif family is not None:
        path = PLANNERS.get(family, family)
    return import_class(path, Planner)  # type: ignore[type-abstract]


def choose_planner(checkpoint: Checkpoint, config: DiffusionConfig) -> type[Planner]:
    """As `planner_class`, except that a native family may leave this checkpoint to the adapter."""
    chosen = planner_class(checkpoint.pipeline, config.family)
    if config.family is None and (reason := chosen.why_adapter(checkpoint, config)):
        logger.warning("%s runs through the diffusers adapter, because %s", checkpoint.pipeline, reason)
        return planner_class(checkpoint.pipeline, "diffusers")
    return chosen
