"""Building a family without its weights, to learn what they will take."""

from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn

from calotype.loader.components import Loader, explaining_failure
from calotype.loader.stand_ins import BlankWeights, HeaderWeights
from calotype.loader.weights import Weights


@dataclass(frozen=True)
class BlankLoader(Loader):
    """For the meta device. It reads configs and headers, and remembers what it has made."""

    _weights: dict[str, Weights] = field(default_factory=dict)
    _stock_modules: dict[nn.Module, tuple[str, str]] = field(default_factory=dict)

    @classmethod
    def like(cls, loader: Loader) -> Self:
        return cls(
            loader.checkpoint,
            loader.config,
            torch.device("meta"),
            loader.dtype,
            loader.shard_group,
            loader.is_leader,
            announce=lambda phase: None,
            quantiser=loader.quantiser,
        )

    def origins(self) -> dict[nn.Module, tuple[str, str]]:
        """The component of each layer, and the name by which `offloaded` knows it. The family may have dropped some."""
        own: dict[nn.Module, tuple[str, str]] = {}
        for component, weights in self._weights.items():
            own |= {layer: (component, layer.parts[0].name) for layer in weights.layers}
        return own | self._stock_modules

    def open_weights(self, component: str) -> Weights:
        self._weights[component] = self._open(self._source_of(component), component)
        return self._weights[component]

    def _source_of(self, component: str) -> type[Weights]:
        return BlankWeights

    def model(self, component: str, dtype: torch.dtype | None = None) -> Any:
        with explaining_failure(self.checkpoint.locate(component)):
            model = self.stock_loader(component, dtype).blank()
        self._stock_modules.update({module: (component, path) for path, module in model.named_modules()})
        return model

    def tokenizer(self, component: str) -> Any:
        return None

    def warn(self, message: str) -> None:
        """The real load says it."""


class CheckingLoader(BlankLoader):
    """For when no real load follows. It also refuses a single file that is not its component's."""

    def _source_of(self, component: str) -> type[Weights]:
        return HeaderWeights if self.checkpoint.single_file(component) else BlankWeights

    def model(self, component: str, dtype: torch.dtype | None = None) -> Any:
        if file := self.checkpoint.single_file(component):
            with explaining_failure(file):
                self.stock_loader(component, dtype).check_header()
        return super().model(component, dtype)
