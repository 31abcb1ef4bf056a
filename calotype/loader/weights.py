"""Builds layers straight from a checkpoint's files. Each rank reads only its own slices."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from calotype.errors import InvalidRequestError
from calotype.inputs.checkpoint import Checkpoint
from calotype.layers.linear import Linear, LinearPart, Weight, WeightSlice, lengths, weight_slices
from calotype.layers.packing import Format, Packed, joined, quantise
from calotype.layers.quant import PackedLinear
from calotype.layers.shards import Alone, ShardGroup, Width, length_of, shard_of
from calotype.loader.component_files import ComponentFiles, Warn
from calotype.loader.copying import copy_in_pieces
from calotype.loader.names import list_names
from calotype.loader.quantiser import Quantiser, Role
from calotype.loader.stored import ADVICE, Where
from calotype.memory.host import pinned_copy

Widths = Width | Sequence[Width]
"""One width, or those of the sections that lie side by side in one of the checkpoint's layers."""

_ROWS_WIDENED_AT_ONCE = 4096  # a whole token table would take several times its own size


class Weights:
    """One component's tensors. Every read states the shape it expects, and `finish` refuses any left unread.

    Column and row layers are quantised as the `quantiser` says. The layers named in `offloaded` go to the host.
    Any `files` take the place of the checkpoint's.
    """

    files: ComponentFiles
    is_leader = True

    def __init__(
        self,
        checkpoint: Checkpoint,
        component: str,
        device: torch.device,
        dtype: torch.dtype,
        group: ShardGroup,
        quantiser: Quantiser | None = None,
        offloaded: Collection[str] = (),
        files: ComponentFiles | None = None,
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.group = group
        self.layers: list[Linear] = []
        """Those made so far."""
        self._quantiser = quantiser or Quantiser()
        self._offloaded = offloaded
        self._unread: set[str] = set()
        if files is None:
            self._open(checkpoint, component)
        else:
            self.files = files

    def _open(self, checkpoint: Checkpoint, component: str) -> None:
        quantisation = checkpoint.config(component).get("quantization_config")
        if quantisation and not checkpoint.single_file(component):
            raise InvalidRequestError(
                f"{checkpoint.locate(component)} is quantised with {quantisation.get('quant_method', 'a library')}, "
                f"which a native family cannot read; {ADVICE}, or pass family='diffusers'"
            )
        self.files = ComponentFiles(checkpoint, component)
        self._unread = set(self.files.shapes)

    @contextlib.contextmanager
    def for_leader(self) -> Iterator[None]:
        """For layers that the leader runs alone. It holds them whole, and on other ranks they have no values."""
        usual = (self.group, self.device, self._offloaded)
        self.group = Alone()
        if not self.is_leader:
            self.device = torch.device("meta")
            self._offloaded = ()
        try:
            yield
        finally:
            self.group, self.device, self._offloaded = usual

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """A whole tensor that keeps no name. Prefer `weight`."""
        return self.weight(name, *shape, dtype=dtype).value.detach()

    def sharded_vector(self, name: str, length: Width) -> Tensor:
        """This rank's part of a vector that runs over all heads. It keeps no name."""
        return self.weight(name, length, sharded=True).value.detach()

    def weight(
        self, name: str, *shape: Width, dtype: torch.dtype | None = None, offset: float = 0.0, sharded: bool = False
    ) -> Weight:
        """The tensor `name` plus `offset`. With `sharded`, its first axis is divided among the ranks."""
        sides = tuple(map(length_of, shape))
        rows = shard_of(shape[0], self.group) if sharded else slice(0, sides[0])
        value = torch.empty(rows.stop - rows.start, *sides[1:], dtype=dtype or self.dtype, device=self.device)
        weight = Weight(name, sides, rows, value, offset)
        self.load_into(weight)
        return weight

    def linear(
        self, name: str, inputs: int | Sequence[int], outputs: int, bias: bool = False, dtype: torch.dtype | None = None
    ) -> Linear:
        """A layer that every rank holds whole. A sequence of `inputs` reads a patch convolution as a linear layer."""
        return self.load_linear(
            [LinearPart.whole(name, (outputs, *map(length_of, _listed(inputs))))], bias, dtype or self.dtype
        )

    def column_linear(self, outputs: Mapping[str, Widths], inputs: int, bias: bool = False) -> Linear:
        """Layers with one input, fused, with the outputs of each section divided among the ranks."""
        parts = [self._column_part(name, widths, inputs) for name, widths in outputs.items()]
        return self.load_linear(parts, bias, self.dtype, role=Role.PRODUCT)

    def column_sections(self, name: str, widths: Sequence[Width], wanted: slice, inputs: int) -> Linear:
        """As `column_linear`, for only the `wanted` sections of a layer that the checkpoint has fused."""
        whole = self._column_part(name, widths, inputs)
        part = LinearPart(name, whole.shape, whole.rows[wanted], whole.columns)
        return self.load_linear([part], False, self.dtype, role=Role.PRODUCT)

    def row_linear(self, name: str, inputs: Widths, outputs: int, bias: bool = False) -> Linear:
        """A layer whose input comes divided, as from `column_linear`. The ranks' results are summed."""
        part = LinearPart(name, (outputs, _total(inputs)), (slice(0, outputs),), self._shards(inputs))
        if bias:
            self._unread.discard(f"{name}.bias")  # the first rank adds it for all
        sum_over = self.group if self.group.size > 1 else None
        return self.load_linear([part], bias and self.group.rank == 0, self.dtype, sum_over, Role.PRODUCT)

    def load_linear(
        self,
        parts: Sequence[LinearPart],
        bias: bool,
        dtype: torch.dtype,
        sum_over: ShardGroup | None = None,
        role: Role = Role.SENSITIVE,
    ) -> Linear:
        """Every linear layer is made here."""
        layer: Linear | None = self.load_packed(parts, bias, role, sum_over)
        if layer is None:
            outputs = sum(part.width for part in parts)
            weight = torch.empty(outputs, sum(lengths(parts[0].columns)), dtype=dtype, device=self.device)
            layer = Linear(weight, weight.new_empty(outputs) if bias else None, parts, sum_over)
            self.load_into(layer)
        if parts[0].name in self._offloaded:
            setattr(layer, layer.matrix_name, pinned_copy(getattr(layer, layer.matrix_name)))
        self.layers.append(layer)
        return layer

    def load_packed(
        self, parts: Sequence[LinearPart], bias: bool, role: Role, sum_over: ShardGroup | None = None
    ) -> PackedLinear | None:
        """None if the layer is not to be quantised."""
        stored = [self.stored_format(f"{part.name}.weight") for part in parts]
        layer = self._quantiser.empty_layer(role, parts, stored, sum_over, self.dtype, self.device)
        if layer is not None:
            if bias:
                layer.bias = torch.empty(layer.out_features, dtype=self.dtype, device=self.device)
            self.load_into(layer)
        return layer

    def load_into(self, model: nn.Module) -> None:
        """Set every weight of `model`, which may be one layer or a whole transformer, to this checkpoint's."""
        if self.device.type == "meta":
            self._claim_all(model)
            return
        for piece in weight_slices(model):
            self.load_slice(piece)
        for layer in model.modules():
            if isinstance(layer, PackedLinear):
                for part, rows, outputs in layer.bands():
                    self.load_band(layer, part, rows, outputs.start)

    def load_slice(self, piece: WeightSlice) -> None:
        copy_in_pieces(piece.held, self.read(piece.name, piece.shape, piece.where).reshape(piece.held.shape))
        if piece.offset:
            piece.held.add_(piece.offset)

    def load_band(self, layer: PackedLinear, part: LinearPart, rows: slice, first_output: int) -> None:
        layer.write(first_output, self._pack(part, rows, layer.format_at(first_output)))

    def read(self, name: str, shape: tuple[int, ...], where: Where = ()) -> Tensor:
        """A part of the tensor `name`, with all the precision that the file has."""
        self._claim(name, shape)
        return self._read(name, where)

    def read_into(self, tensor: Tensor, name: str) -> None:
        """For a stock model, whose makers may have written a linear layer as a convolution."""
        shape = self._shape_of(name)
        if [length for length in shape if length != 1] != [length for length in tensor.shape if length != 1]:
            shape = tuple(tensor.shape)  # which is then refused
        if self.stored_format(name) is None:
            copy_in_pieces(tensor, self.read(name, shape).reshape(tensor.shape))
            return
        for start in range(0, shape[0], _ROWS_WIDENED_AT_ONCE):
            rows = slice(start, min(start + _ROWS_WIDENED_AT_ONCE, shape[0]))
            tensor.view(shape)[rows].copy_(self.read(name, shape, (rows,)))

    def read_rows(self, part: LinearPart, rows: slice) -> Tensor:
        """This rank's columns of some rows of a layer's weight, in float32 on the device."""
        blocks = [self.read(f"{part.name}.weight", part.shape, where).flatten(1) for where in part.wheres(rows)]
        return torch.cat([self._on_device(block) for block in blocks], dim=1).float()

    def stored_format(self, name: str) -> Format | None:
        return self.files.format_of(name) if name in self.files.shapes else None

    def has_packed(self, part: LinearPart, form: Format) -> bool:
        """Whether the file's own codes can be taken as they are."""
        return self.stored_format(f"{part.name}.weight") == form and self._quantiser.keeps(form, part)

    def _pack(self, part: LinearPart, rows: slice, form: Format) -> Packed:
        name = f"{part.name}.weight"
        if not self.has_packed(part, form):
            return quantise(self.read_rows(part, rows), form)
        self._claim(name, part.shape)
        packed = joined([self.files.read_packed(name, where) for where in part.wheres(rows)], dim=1)
        return Packed(form, self._on_device(packed.codes), packed.scales)

    def _on_device(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device:
            return tensor
        return copy_in_pieces(torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device), tensor)

    def _claim_all(self, model: nn.Module) -> None:
        """Check names and shapes as a load would, and read no value."""
        for piece in weight_slices(model):
            self._claim(piece.name, piece.shape)
        for layer in model.modules():
            if isinstance(layer, PackedLinear):
                for part in layer.parts:
                    self._claim(f"{part.name}.weight", part.shape)

    def _claim(self, name: str, shape: tuple[int, ...]) -> None:
        if (stored := self._shape_of(name)) != shape:
            raise self.files.misfit(
                f"has {self._stored_name(name)} of shape {stored} where config.json implies {shape}"
            )
        self._unread.discard(name)

    def _shape_of(self, name: str) -> tuple[int, ...]:
        if name not in self.files.shapes:
            raise self.files.lacks(name)
        return self.files.shapes[name]

    def _stored_name(self, name: str) -> str:
        return self.files.stored_name(name)

    def _read(self, name: str, where: Where) -> Tensor:
        return self.files.read(name, where)

    def finish(self) -> None:
        if unknown := [name for name in self._unread if not self.files.table.is_leftover(name)]:
            spare = list_names(set(map(self.files.stored_name, unknown)))
            raise self.files.misfit(f"has tensors that its config.json does not call for ({spare})")

    def warn_of_unused(self, warn: Warn) -> None:
        self.files.warn_of_unused(warn)
        if leftovers := {self.files.stored_name(name) for name in self._unread if self.files.table.is_leftover(name)}:
            warn(f"the model has no use for {list_names(leftovers)} in {self.files.where}")

    def _column_part(self, name: str, widths: Widths, inputs: int) -> LinearPart:
        return LinearPart(name, (_total(widths), inputs), self._shards(widths), (slice(0, inputs),))

    def _shards(self, widths: Widths) -> tuple[slice, ...]:
        """This rank's share of each section."""
        shards = []
        start = 0
        for width in _listed(widths):
            own = shard_of(width, self.group)
            shards.append(slice(start + own.start, start + own.stop))
            start += length_of(width)
        return tuple(shards)


def _listed(widths: Widths) -> Sequence[Width]:
    return widths if isinstance(widths, Sequence) else [widths]


def _total(widths: Widths) -> int:
    return sum(map(length_of, _listed(widths)))
