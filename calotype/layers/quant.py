"""Linear layers whose weights are kept in 8 bits or fewer."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from calotype.attention import fp8_ops, ops
from calotype.attention.fp8_ops import FP8Rows
from calotype.layers.linear import Activations, Linear, LinearPart, SideBySide, WeightSlice, lengths
from calotype.layers.packing import FP8, Format, Packed
from calotype.layers.shards import ShardGroup


class _Band(NamedTuple):
    """Neighbouring outputs of one format, whose codes start at `offset`."""

    format: Format
    start: int
    stop: int
    offset: int


class PackedLinear(Linear):
    """Widens its weight for each product. Each of its parts may have another format, as in a GGUF file.

    It is made empty and without a bias, and filled by `write`.
    """

    matrix_name = "codes"
    hides_weight = False
    codes: Tensor
    scales: Tensor

    def __init__(
        self,
        formats: Sequence[Format],
        parts: Sequence[LinearPart],
        sum_over: ShardGroup | None,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        inputs = sum(lengths(parts[0].columns))
        bands = []
        outputs = size = 0
        for form, neighbours in itertools.groupby(zip(formats, parts, strict=True), lambda pair: pair[0]):
            rows = sum(part.width for _, part in neighbours)
            bands.append(_Band(form, outputs, outputs + rows, size))
            outputs += rows
            size += rows * form.row_bytes(inputs)
        super().__init__(torch.empty(size, dtype=torch.uint8, device=device), None, parts, sum_over)
        self.register_buffer("scales", torch.empty(outputs, 1, dtype=torch.float32, device=device))
        self.formats = tuple(formats)
        self.dtype = dtype
        self._bands = tuple(bands)

    @property
    def weight(self) -> Tensor | None:  # type: ignore[override]
        """A widened copy, for whoever reads a layer's weight, as some stock models do."""
        return None if self.hides_weight else self.matrix_on(self.codes.device)

    def matrix_on(self, device: torch.device) -> Tensor:
        codes = self.codes.to(device, non_blocking=True)
        scales = self.scales.to(device)
        bands = [self._packed(band, codes, scales).widen(self.dtype) for band in self._bands]
        return bands[0] if len(bands) == 1 else torch.cat(bands)

    def format_at(self, output: int) -> Format:
        return self._band_at(output).format

    def write(self, first_output: int, rows: Packed) -> None:
        band = self._band_at(first_output)
        assert band.format == rows.format
        held = self._packed(band, self.codes, self.scales)
        where = slice(first_output - band.start, first_output - band.start + len(rows.codes))
        held.codes[where].copy_(rows.codes)
        held.scales[where].copy_(rows.scales)

    def weight_slices(self) -> Iterator[WeightSlice]:
        """None, because no view of it holds the checkpoint's values."""
        return iter(())

    def _band_at(self, output: int) -> _Band:
        return next(band for band in self._bands if output < band.stop)

    def _packed(self, band: _Band, codes: Tensor, scales: Tensor) -> Packed:
        rows = band.stop - band.start
        own = codes[band.offset : band.offset + rows * band.format.row_bytes(self.in_features)]
        return Packed(band.format, own.view(rows, -1), scales[band.start : band.stop])


class FP8Linear(PackedLinear):
    """Rounds its input to FP8 as well, unless the chain before it has, and multiplies on the FP8 units."""

    @staticmethod
    def can_hold(parts: Sequence[LinearPart]) -> bool:
        """CUDA's FP8 products take only multiples of 16."""
        return sum(part.width for part in parts) % 16 == 0 and sum(lengths(parts[0].columns)) % 16 == 0

    @property
    def takes_fp8(self) -> bool:
        return not self.is_adapted  # a LoRA reads the input unrounded

    def multiply(self, x: Activations) -> Tensor:
        if isinstance(x, FP8Rows):
            codes = self.codes.to(x.codes.device, non_blocking=True).view(FP8.dtype).view(self.out_features, -1)
            return fp8_ops.multiply(x, codes, self.scales, self.bias, self.dtype)
        if isinstance(x, SideBySide):
            return self.multiply(fp8_ops.activate(x.right, before=x.left))
        rows = fp8_ops.activate(x.reshape(-1, self.in_features))
        return self.multiply(rows).view(*x.shape[:-1], self.out_features)

    def gelu(self, x: Activations) -> Tensor:
        return ops.activate(self(x), "gelu")
