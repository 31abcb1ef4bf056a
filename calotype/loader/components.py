"""What a family loads with: its own transformer from `Weights`, everything else from diffusers and transformers."""

import contextlib
import importlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError
from calotype.inputs.checkpoint import Checkpoint
from calotype.layers.linear import ShardGroup
from calotype.loader.weights import RandomWeights, Weights

T = TypeVar("T")


def pipeline_class(name: str) -> Any:
    """Open pipelines through this. The base class reads an optional component from disk even when it is given one."""
    diffusers = importlib.import_module("diffusers")
    return getattr(diffusers, name, diffusers.DiffusionPipeline)


def require_vocabulary(tokenizer: Any, folder: Path) -> None:
    """Without its files, a tokenizer loads with an empty vocabulary and every prompt reads alike."""
    files = tokenizer.vocab_files_names.values()
    if files and not any((folder / file).exists() for file in (*files, "tokenizer.json")):
        raise InvalidRequestError(f"{folder} has no vocabulary; download the checkpoint again")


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
    asleep: bool = False

    @property
    def weights_device(self) -> torch.device:
        """While the engine sleeps the GPU is someone else's, and weights wait in host memory until it wakes."""
        return torch.device("cpu") if self.asleep else self.device

    def transformer(self, build: Callable[[Weights, dict[str, Any]], T], component: str = "transformer") -> T:
        """Call `build` with a component's weights and its config, completed by the stock class's defaults."""
        signature = inspect.signature(self.stock_class(component).__init__)
        defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
        with self.weights(component) as weights:
            return build(weights, defaults | self.checkpoint.config(component))

    @contextlib.contextmanager
    def weights(self, component: str = "transformer") -> Iterator[Weights]:
        """A component's tensors, all of which must have been read when the block ends."""
        self.announce(f"loading {component}")
        self.stock_class(component)  # refuses a component that needs the checkpoint's own code
        source = RandomWeights if self.config.load_format == "random" else Weights
        weights = source(self.checkpoint, component, self.weights_device, self.dtype, self.shard_group)
        yield weights
        weights.finish()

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
                device_map=None if self.weights_device.type == "cpu" else {"": self.device},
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

    def tokenizer(self, component: str) -> Any:
        """The stock class, which may rebuild parts of its files in its own way."""
        stock = self.stock_class(component)
        folder = self.checkpoint.locate(component)
        try:
            tokenizer = stock.from_pretrained(folder)
        except Exception as error:  # the libraries raise nothing more specific
            raise InvalidRequestError(f"{folder} is damaged ({error}); download it again") from error
        require_vocabulary(tokenizer, folder)
        return tokenizer

    def solver(self) -> Any:
        """The checkpoint's scheduler, as a template to copy for each request."""
        from calotype.loader.host_solvers import WITHOUT_WAITS  # it imports diffusers, which takes seconds

        stock = self.stock_class("scheduler")
        return WITHOUT_WAITS.get(stock, stock).from_config(self.checkpoint.config("scheduler"))
