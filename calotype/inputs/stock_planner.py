"""The planner of a pipeline that the adapter can run too, and whose callers may have relied on that."""

from collections.abc import Collection, Mapping
from typing import ClassVar

from msgspec import Struct

from calotype.config import DiffusionConfig
from calotype.inputs import arguments as checks
from calotype.inputs.arguments import Parameter
from calotype.inputs.checkpoint import Checkpoint
from calotype.inputs.segment_planner import A, SegmentPlanner

EULER = ["FlowMatchEulerDiscreteScheduler"]

_PREPROCESSORS = ("tokenizer", "processor", "image_processor")


class StockPlanner(SegmentPlanner[A]):
    """It takes the arguments that the adapter takes, and leaves to the adapter any checkpoint that is not as usual."""

    components: ClassVar[Mapping[str, Collection[str | None]]]
    """The classes that each model and the scheduler may have. None allows a checkpoint without it."""
    usual_settings: ClassVar[Mapping[str, object]] = {}
    """The only values that these keys of the transformer's config may have."""
    usual_latents: ClassVar[tuple[int, int] | None] = None
    """The only channels and stride that the VAE may have."""

    @classmethod
    def why_adapter(cls, checkpoint: Checkpoint, config: DiffusionConfig) -> str | None:
        if config.request_batching:
            return "request_batching is an option of the adapter"
        for name in sorted({*cls.components, *checkpoint.component_names()}):
            library, class_name = checkpoint.index[name] if checkpoint.has(name) else ("diffusers", None)
            is_known = class_name in cls.components.get(name, ()) or name.startswith(_PREPROCESSORS)
            if library not in ("diffusers", "transformers") or not is_known:
                return f"its {name} is not the usual one"
        if checkpoint.config("scheduler").get("stochastic_sampling"):
            return "its scheduler is stochastic"
        for name in filter(checkpoint.has, ["transformer", "transformer_2"]):
            settings = checkpoint.config(name)
            if settings.get("quantization_config"):
                return f"its {name} is quantised by a library"
            for key, usual in cls.usual_settings.items():
                if settings.get(key, usual) != usual:
                    return f"its {name} has {key}={settings[key]}"
        if cls.usual_latents not in (None, checkpoint.settings(_VaeConfig, "vae").latents):
            return "its VAE's latents have another shape than the usual one's"
        return None

    def parameters(self) -> dict[str, Parameter]:
        parameters = super().parameters()
        if "sigmas" in parameters:
            parameters["sigmas"] = Parameter(checks.list_of(checks.number(), self.config.max_steps, "max_steps"))
        return parameters


class _VaeConfig(Struct):
    """The keys of a picture VAE and those of a causal one."""

    latent_channels: int = 4
    block_out_channels: tuple[int, ...] = (64,)
    z_dim: int | None = None
    dim_mult: tuple[int, ...] = ()

    @property
    def latents(self) -> tuple[int, int]:
        levels = len(self.dim_mult or self.block_out_channels)
        return self.z_dim or self.latent_channels, 2 ** (levels - 1)
