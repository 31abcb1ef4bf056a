"""Builds layers straight from a checkpoint's safetensors. Each rank reads only its own slices."""

from __future__ import annotations

import contextlib
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from calotype.errors import InvalidRequestError
from calotype.models.checkpoint import Checkpoint
from calotype.models.layers import Linear, LinearPart, ShardGroup

_STEM = "diffusion_pytorch_model"


class Weights:
    """One component's tensors. Every read states the shape it expects, and `finish` refuses any left unread."""

    def __init__(
        self, checkpoint: Checkpoint, component: str, device: torch.device, dtype: torch.dtype, group: ShardGroup
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.group = group
        self._folder = checkpoint.path / component
        self._files = self._list_tensors(checkpoint, component)
        self._unread = set(self._files)

    def _list_tensors(self, checkpoint: Checkpoint, component: str) -> dict[str, Path]:
        index = f"{component}/{_STEM}.safetensors.index.json"
        names = {f"{_STEM}.safetensors"}
        if (checkpoint.path / index).exists():
            if not isinstance(shards := checkpoint.read_json(index).get("weight_map"), dict):
                raise InvalidRequestError(f"{checkpoint.path / index} has no weight_map; download it again")
            names = set(shards.values())
        files: dict[str, Path] = {}
        for path in [checkpoint.file(f"{component}/{name}") for name in sorted(names)]:
            with _open(path) as file:
                files |= dict.fromkeys(file.keys(), path)
        return files

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """A whole tensor, the same on every rank."""
        target = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        with self._source(name, shape) as source:
            return target.copy_(source[:])

    def sharded_vector(self, name: str, length: int) -> Tensor:
        """This rank's part of a vector that runs over all heads."""
        return self.tensor(name, length)[self._shards([length])[0]].clone()

    def linear(
        self, name: str, inputs: int | Sequence[int], outputs: int, bias: bool = False, dtype: torch.dtype | None = None
    ) -> Linear:
        """A layer that every rank holds whole. A sequence of `inputs` reads a patch convolution as a linear layer."""
        shape = (inputs,) if isinstance(inputs, int) else tuple(inputs)
        weight = self.tensor(f"{name}.weight", outputs, *shape, dtype=dtype).flatten(1)
        part = LinearPart(name, (outputs, math.prod(shape)), (slice(0, outputs),), (slice(0, math.prod(shape)),))
        return Linear(weight, self.tensor(f"{name}.bias", outputs, dtype=dtype) if bias else None, [part])

    def column_linear(self, outputs: Mapping[str, int | Sequence[int]], inputs: int, bias: bool = False) -> Linear:
        """Layers with one input, fused, with their outputs divided among the ranks.

        A sequence of widths describes a layer that the checkpoint has already fused; each section is divided.
        """
        parts = []
        for name, widths in outputs.items():
            sections = [widths] if isinstance(widths, int) else widths
            parts.append(LinearPart(name, (sum(sections), inputs), self._shards(sections), (slice(0, inputs),)))
        biases = [self.tensor(f"{p.name}.bias", p.shape[0])[rows] for p in parts for rows in p.rows] if bias else []
        return Linear(self._gather(parts), torch.cat(biases) if bias else None, parts)

    def row_linear(self, name: str, inputs: int | Sequence[int], outputs: int, bias: bool = False) -> Linear:
        """A layer whose input comes divided, as from `column_linear`. The ranks' results are summed."""
        sections = [inputs] if isinstance(inputs, int) else inputs
        part = LinearPart(name, (outputs, sum(sections)), (slice(0, outputs),), self._shards(sections))
        offset = self.tensor(f"{name}.bias", outputs) if bias else None
        summed = self.group if self.group.size > 1 else None
        return Linear(self._gather([part]), offset if self.group.rank == 0 else None, [part], summed)

    def finish(self) -> None:
        if self._unread:
            raise InvalidRequestError(
                f"{self._folder} has {len(self._unread)} tensors that its config.json does not call for, such as "
                f"{min(self._unread)}; the weights and the config do not belong together"
            )

    def _shards(self, sections: Sequence[int]) -> tuple[slice, ...]:
        shards, start = [], 0
        for section in sections:
            share = section // self.group.size
            shards.append(slice(start + self.group.rank * share, start + (self.group.rank + 1) * share))
            start += section
        return tuple(shards)

    def _gather(self, parts: Sequence[LinearPart]) -> Tensor:
        widths = [columns.stop - columns.start for columns in parts[0].columns]
        weight = torch.empty(sum(part.width for part in parts), sum(widths), dtype=self.dtype, device=self.device)
        bands = iter(weight.split([rows.stop - rows.start for part in parts for rows in part.rows]))
        for part in parts:
            with self._source(f"{part.name}.weight", part.shape) as source:
                for rows in part.rows:
                    for block, columns in zip(next(bands).split(widths, dim=1), part.columns, strict=True):
                        block.copy_(source[rows, columns])
        return weight

    @contextlib.contextmanager
    def _source(self, name: str, shape: tuple[int, ...]) -> Iterator[Any]:
        """Something sliceable. The file is mapped anew for each tensor, so that its pages never pile up."""
        if name not in self._files:
            raise InvalidRequestError(f"{self._folder} lacks the tensor {name}; download the checkpoint again")
        with _open(self._files[name]) as file:
            source = file.get_slice(name)
            if tuple(source.get_shape()) != shape:
                raise InvalidRequestError(
                    f"{name} in {self._folder} has shape {tuple(source.get_shape())} where config.json implies "
                    f"{shape}; the weights and the config do not belong together"
                )
            if source.get_dtype() not in ("F64", "F32", "F16", "BF16"):
                raise InvalidRequestError(f"{name} is quantised ({source.get_dtype()}); use a bf16 checkpoint")
            self._unread.discard(name)
            yield source


class RandomWeights(Weights):
    """Weights drawn on the device, for measuring a model's speed without its files."""

    def _list_tensors(self, checkpoint: Checkpoint, component: str) -> dict[str, Path]:
        return {}

    @contextlib.contextmanager
    def _source(self, name: str, shape: tuple[int, ...]) -> Iterator[Any]:
        yield random_weight(name, shape, self.device)


def random_weight(name: str, shape: Sequence[int], device: torch.device) -> Tensor:
    """A value that depends only on the name and the kind of device, and keeps signals near unit scale."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    values = torch.randn(tuple(shape), generator=generator, device=device)
    if len(shape) > 1:
        return values / math.sqrt(math.prod(shape[1:]))
    return 0.05 * values if name.endswith("bias") else 1 + 0.1 * values


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise InvalidRequestError(f"{path} is damaged ({error}); download it again") from error
