"""What a family loads with: its own transformer from `Weights`, everything else from diffusers and transformers."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError
from calotype.models.checkpoint import Checkpoint
from calotype.models.layers import ShardGroup
from calotype.models.weights import RandomWeights, Weights

T = TypeVar("T")


def pipeline_class(name: str) -> Any:
    """Open pipelines through this. The base class reads an optional component from disk even when it is given one."""
    diffusers = importlib.import_module("diffusers")
    return getattr(diffusers, name, diffusers.DiffusionPipeline)


@dataclass(frozen=True)
class Loader:
    """Only a replica's leader loads encoders and the VAE. `announce` tells the user what is being loaded."""

    checkpoint: Checkpoint
    config: DiffusionConfig
    device: torch.device
    dtype: torch.dtype
    shard_group: ShardGroup
    is_leader: bool
    announce: Callable[[str], None]

    def transformer(self, build: Callable[[Weights, dict[str, Any]], T], component: str = "transformer") -> T:
        """Call `build` with a component's weights and its config, completed by the stock class's defaults."""
        self.announce(f"loading {component}")
        source = RandomWeights if self.config.load_format == "random" else Weights
        weights = source(self.checkpoint, component, self.device, self.dtype, self.shard_group)
        signature = inspect.signature(self.stock_class(component).__init__)
        defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
        model = build(weights, defaults | self.checkpoint.config(component))
        weights.finish()
        return model

    def stock_class(self, component: str) -> Any:
        if not self.checkpoint.has(component):
            raise InvalidRequestError(f"{self.checkpoint.path / 'model_index.json'} lists no {component}")
        library, name = self.checkpoint.index[component]
        if library not in ("diffusers", "transformers"):
            raise InvalidRequestError(
                f"the {component} needs the checkpoint's own code ({library}.{name}); if you trust it, pass "
                "family='diffusers' and trust_remote_code=True"
            )
        return getattr(importlib.import_module(library), name)

    def model(self, component: str, dtype: torch.dtype | None = None) -> Any:
        """An encoder or VAE, loaded strictly and straight onto the device."""
        self.announce(f"loading {component}")
        folder = self.checkpoint.file(f"{component}/config.json").parent
        stock = self.stock_class(component)
        try:
            model, report = stock.from_pretrained(
                folder,
                dtype=dtype or self.dtype,
                device_map=None if self.device.type == "cpu" else {"": self.device},
                use_safetensors=True,
                output_loading_info=True,
            )
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # each library, and safetensors, has its own types for a bad file
            raise InvalidRequestError(f"cannot load {folder}; check that it is complete ({error})") from error
        if report["missing_keys"]:
            raise InvalidRequestError(
                f"{folder} lacks the tensor {min(report['missing_keys'])}; download the checkpoint again"
            )
        return model.eval().requires_grad_(False)

    def solver(self) -> Any:
        """The checkpoint's scheduler, as a template to copy for each request."""
        from calotype.models.solvers import WITHOUT_WAITS  # it imports diffusers, which takes seconds

        stock = self.stock_class("scheduler")
        return WITHOUT_WAITS.get(stock, stock).from_config(self.checkpoint.config("scheduler"))
