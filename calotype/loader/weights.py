"""Builds layers straight from a checkpoint's safetensors. Each rank reads only its own slices."""

import math
import zlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from calotype.errors import InvalidRequestError
from calotype.inputs.checkpoint import Checkpoint
from calotype.layers.linear import Linear, LinearPart, ShardGroup, Weight, lengths, weight_slices
from calotype.loader.component_files import ComponentFiles, Warn
from calotype.loader.names import list_names
from calotype.loader.stored import ADVICE, Where

Widths = int | Sequence[int]
"""One width, or those of the sections that lie side by side in one of the checkpoint's layers."""


class Weights:
    """One component's tensors. Every read states the shape it expects, and `finish` refuses any left unread."""

    def __init__(
        self, checkpoint: Checkpoint, component: str, device: torch.device, dtype: torch.dtype, group: ShardGroup
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.group = group
        self._unread: set[str] = set()
        self._open(checkpoint, component)

    def _open(self, checkpoint: Checkpoint, component: str) -> None:
        quantisation = checkpoint.config(component).get("quantization_config")
        if quantisation and not checkpoint.single_file(component):
            raise InvalidRequestError(
                f"{checkpoint.locate(component)} is quantised with {quantisation.get('quant_method', 'a library')}, "
                f"which a native family cannot read; {ADVICE}, or pass family='diffusers'"
            )
        self._files = ComponentFiles(checkpoint, component)
        self._unread = set(self._files.shapes)

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """A whole tensor that keeps no name. Prefer `weight`."""
        return self.weight(name, *shape, dtype=dtype).value.detach()

    def sharded_vector(self, name: str, length: int) -> Tensor:
        """This rank's part of a vector that runs over all heads. It keeps no name."""
        return self.weight(name, length, sharded=True).value.detach()

    def weight(
        self, name: str, *shape: int, dtype: torch.dtype | None = None, offset: float = 0.0, sharded: bool = False
    ) -> Weight:
        """The tensor `name` plus `offset`. With `sharded`, its first axis is divided among the ranks."""
        rows = self._shards(shape[0])[0] if sharded else slice(0, shape[0])
        value = torch.empty(rows.stop - rows.start, *shape[1:], dtype=dtype or self.dtype, device=self.device)
        weight = Weight(name, shape, rows, value, offset)
        self.load_into(weight)
        return weight

    def linear(
        self, name: str, inputs: int | Sequence[int], outputs: int, bias: bool = False, dtype: torch.dtype | None = None
    ) -> Linear:
        """A layer that every rank holds whole. A sequence of `inputs` reads a patch convolution as a linear layer."""
        return self.load_linear([LinearPart.whole(name, (outputs, *_listed(inputs)))], bias, dtype or self.dtype)

    def column_linear(self, outputs: Mapping[str, Widths], inputs: int, bias: bool = False) -> Linear:
        """Layers with one input, fused, with the outputs of each section divided among the ranks."""
        parts = [self._column_part(name, widths, inputs) for name, widths in outputs.items()]
        return self.load_linear(parts, bias, self.dtype)

    def column_sections(self, name: str, widths: Sequence[int], wanted: slice, inputs: int) -> Linear:
        """As `column_linear`, for only the `wanted` sections of a layer that the checkpoint has fused."""
        whole = self._column_part(name, widths, inputs)
        return self.load_linear([LinearPart(name, whole.shape, whole.rows[wanted], whole.columns)], False, self.dtype)

    def row_linear(self, name: str, inputs: Widths, outputs: int, bias: bool = False) -> Linear:
        """A layer whose input comes divided, as from `column_linear`. The ranks' results are summed."""
        part = LinearPart(name, (outputs, sum(_listed(inputs))), (slice(0, outputs),), self._shards(inputs))
        if bias:
            self._unread.discard(f"{name}.bias")  # the first rank adds it for all
        sum_over = self.group if self.group.size > 1 else None
        return self.load_linear([part], bias and self.group.rank == 0, self.dtype, sum_over)

    def load_linear(
        self, parts: Sequence[LinearPart], bias: bool, dtype: torch.dtype, sum_over: ShardGroup | None = None
    ) -> Linear:
        """Every linear layer is made here, so a subclass can return a quantised one in its place."""
        outputs = sum(part.width for part in parts)
        weight = torch.empty(outputs, sum(lengths(parts[0].columns)), dtype=dtype, device=self.device)
        layer = Linear(weight, weight.new_empty(outputs) if bias else None, parts, sum_over)
        self.load_into(layer)
        return layer

    def load_into(self, model: nn.Module) -> None:
        """Set every weight of `model`, which may be one layer or a whole transformer, to this checkpoint's."""
        for name, shape, where, held, offset in weight_slices(model):
            held.copy_(self.read(name, shape, where).reshape(held.shape))
            if offset:
                held.add_(offset)

    def read(self, name: str, shape: tuple[int, ...], where: Where = ()) -> Tensor:
        """A part of the tensor `name`, with all the precision that the file has."""
        if name not in self._files.shapes:
            raise self._files.lacks(name)
        if self._files.shapes[name] != shape:
            stored = self._files.stored_name(name)
            raise self._files.misfit(
                f"has {stored} of shape {self._files.shapes[name]} where config.json implies {shape}"
            )
        self._unread.discard(name)
        return self._files.read(name, where)

    def finish(self) -> None:
        if self._unread:
            spare = list_names(set(map(self._files.stored_name, self._unread)))
            raise self._files.misfit(f"has tensors that its config.json does not call for ({spare})")

    def warn_of_unused(self, warn: Warn) -> None:
        self._files.warn_of_unused(warn)

    def _column_part(self, name: str, widths: Widths, inputs: int) -> LinearPart:
        return LinearPart(name, (sum(_listed(widths)), inputs), self._shards(widths), (slice(0, inputs),))

    def _shards(self, widths: Widths) -> tuple[slice, ...]:
        """This rank's share of each section."""
        shards = []
        start = 0
        for width in _listed(widths):
            share = width // self.group.size
            shards.append(slice(start + self.group.rank * share, start + (self.group.rank + 1) * share))
            start += width
        return tuple(shards)


class RandomWeights(Weights):
    """Weights drawn on the device, for measuring a model's speed without its files."""

    def _open(self, checkpoint: Checkpoint, component: str) -> None:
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


def _listed(widths: Widths) -> Sequence[int]:
    return [widths] if isinstance(widths, int) else widths
