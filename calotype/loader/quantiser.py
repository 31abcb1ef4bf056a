"""Which layers are kept in fewer bits, and in which form."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from calotype.config import DiffusionConfig
from calotype.layers.linear import LinearPart
from calotype.layers.packing import FP8, INT8, Format
from calotype.layers.quant import FP8Linear, PackedLinear
from calotype.layers.shards import ShardGroup

_FORMATS = {"fp8": FP8, "int8": INT8}


class Role(enum.Enum):
    """What a linear layer is for."""

    SENSITIVE = enum.auto()
    """An embedder, a shared modulation or an output layer. They are small, and always keep the model's dtype."""
    PRODUCT = enum.auto()
    """Of a denoiser's attention or feed-forward, where nearly all arithmetic is."""
    MODULATION = enum.auto()
    """A block's own. It gets int8, whose steps are four times as fine as FP8's, and an unrounded input."""
    ENCODER = enum.auto()
    """Its input is not rounded either: a language model's has outliers, and an encoder takes little time."""


@dataclass(frozen=True)
class Quantiser:
    """`method` is the option `quantization`. With `keeps_files`, what a file has quantised stays as it is stored."""

    method: str | None = None
    has_fp8_products: bool = False
    keeps_files: bool = True

    @classmethod
    def of(cls, config: DiffusionConfig, has_fp8_products: bool) -> "Quantiser":
        """A LoRA cannot be merged into a file's own codes without a loss that nobody asked for."""
        return cls(config.quantization, has_fp8_products, keeps_files=not config.merged_lora)

    def empty_layer(
        self,
        role: Role,
        parts: Sequence[LinearPart],
        stored: Sequence[Format | None],
        sum_over: ShardGroup | None,
        dtype: torch.dtype,
        device: torch.device,
    ) -> PackedLinear | None:
        """None for a layer that keeps the model's dtype. `stored` has the format in which the file has each part."""
        if role is Role.SENSITIVE:
            return None
        if role is Role.PRODUCT and self.has_fp8_products and FP8Linear.can_hold(parts):
            return FP8Linear([FP8] * len(parts), parts, sum_over, dtype, device)
        formats = [form for form, part in zip(stored, parts, strict=True) if form and self.keeps(form, part)]
        if len(formats) < len(parts):
            if self.method is None:
                return None
            formats = [INT8 if role is Role.MODULATION else _FORMATS[self.method]] * len(parts)
        return PackedLinear(formats, parts, sum_over, dtype, device)

    def keeps(self, stored: Format, part: LinearPart) -> bool:
        """Not if this rank's share of the inputs cuts through a group."""
        bounds = [bound for columns in part.columns for bound in (columns.start, columns.stop)]
        return self.keeps_files and all(bound % stored.group == 0 for bound in bounds)
