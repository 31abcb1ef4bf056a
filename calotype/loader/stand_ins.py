"""Weights whose values come from somewhere else than the checkpoint's files, or from nowhere."""

import contextlib
import math
import zlib
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from calotype.errors import InvalidRequestError
from calotype.inputs.checkpoint import Checkpoint
from calotype.layers.packing import Format
from calotype.loader.component_files import ComponentFiles, Warn
from calotype.loader.stored import Where
from calotype.loader.weights import Weights


class BlankWeights(Weights):
    """They take the memory that the real ones would, and have no values. Files are optional, and give the formats."""

    _found: ComponentFiles | None = None

    def _open(self, checkpoint: Checkpoint, component: str) -> None:
        with contextlib.suppress(InvalidRequestError):  # whatever is wrong with them, the real load will say
            self._found = ComponentFiles(checkpoint, component)

    def stored_names(self) -> Collection[str]:
        return self._found.shapes if self._found else ()

    def stored_format(self, name: str) -> Format | None:
        return self._found.format_of(name) if self._found and name in self._found.shapes else None

    def load_into(self, model: nn.Module) -> None:
        pass

    def read_into(self, tensor: Tensor, name: str) -> None:
        pass

    def warn_of_unused(self, warn: Warn) -> None:
        pass


class HeaderWeights(Weights):
    """For the meta device. Names and shapes are checked as in a real load, and no value is read."""

    def _read(self, name: str, where: Where) -> Tensor:
        return torch.empty(self._shape_of(name), device=self.device)[where]


class GivenWeights(Weights):
    """The `tensors` that a library has made of the files."""

    tensors: Mapping[str, Tensor]

    def stored_format(self, name: str) -> Format | None:
        return None

    def _shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(self.tensors[name].shape)

    def _stored_name(self, name: str) -> str:
        return name

    def _read(self, name: str, where: Where) -> Tensor:
        return self.tensors[name][where]


class RandomWeights(Weights):
    """Weights drawn on the device, for measuring a model's speed without its files."""

    def _open(self, checkpoint: Checkpoint, component: str) -> None:
        pass

    def stored_format(self, name: str) -> Format | None:
        return None

    def _claim(self, name: str, shape: tuple[int, ...]) -> None:
        pass

    def read(self, name: str, shape: tuple[int, ...], where: Where = ()) -> Tensor:
        return random_weight(name, shape, self.device)[where]

    def warn_of_unused(self, warn: Warn) -> None:
        pass


def random_weight(name: str, shape: Sequence[int], device: torch.device) -> Tensor:
    """A value that depends only on the name and the kind of device, and keeps signals near unit scale."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    values = torch.randn(tuple(shape), generator=generator, device=device)
    if len(shape) > 1:
        return values / math.sqrt(math.prod(shape[1:]))
    return 0.05 * values if name.endswith("bias") else 1 + 0.1 * values
