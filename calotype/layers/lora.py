"""Putting LoRAs beside a model's linear layers, whose own weights never change."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from calotype.layers.linear import Linear, LinearPart, LowRankUpdate, Weight


class Factors(NamedTuple):
    """What a LoRA adds to one of the checkpoint's layers: `scale * (x @ down.T @ up.T + bias)`.

    A DoRA then sets the length of each row of the weight to `magnitude`.
    """

    down: Tensor
    up: Tensor
    bias: Tensor | None
    scale: float
    magnitude: Tensor | None = None


@dataclass
class LoRA:
    """One file, as this rank holds it. `replacements` are whole tensors that stand in for the model's."""

    updates: list[tuple[Linear, LowRankUpdate]] = field(default_factory=list)
    replacements: dict[Weight, Tensor] = field(default_factory=dict)

    def add(self, factors: Factors, layer: Linear, part: LinearPart, offset: int) -> None:
        """Keep this rank's share of `factors`, for the `part` of `layer` whose outputs start at `offset`."""
        down, up, bias, scale, magnitude = factors
        vectors = [vector for vector in (bias, magnitude) if vector is not None]
        fits = down.shape[1] == part.inputs and up.shape == (part.outputs, len(down))
        if not fits or any(vector.shape != (part.outputs,) for vector in vectors):
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (down, up, *vectors))
            raise ValueError(
                f"{part.name} maps {part.inputs} to {part.outputs} values here, which the shapes {shapes} do not fit"
            )

        def take(tensor: Tensor, slices: Sequence[slice], dim: int = 0) -> Tensor:
            pieces = [tensor.narrow(dim, piece.start, piece.stop - piece.start) for piece in slices]
            return torch.cat(pieces, dim).to(layer.weight.device, layer.weight.dtype)

        if part.columns[0].start > 0:
            bias = None  # ranks that divide a layer's inputs sum their results, so only the first adds it
        if bias is not None:
            bias = take(bias, part.rows)
        if magnitude is not None:
            magnitude = take(magnitude, part.rows)
        update = LowRankUpdate(take(down, part.columns, dim=1), take(up, part.rows), offset, scale, bias, magnitude)
        self.updates.append((layer, update))


class AppliedLoRAs:
    """Makes a model compute with some LoRAs, each with its scale, until `remove` is called.

    Ranks may differ in what they have applied between forwards, so nothing here may wait for another rank.
    """

    def __init__(self, loras: Sequence[tuple[LoRA, float]]) -> None:
        self._updates: dict[Linear, list[LowRankUpdate]] = {}
        self._originals: dict[Weight, Tensor] = {}
        for lora, scale in loras:
            for layer, update in lora.updates:
                update = dataclasses.replace(update, scale=update.scale * scale)
                if update.magnitude is not None:
                    update = dataclasses.replace(update, squares=_merged_squares(layer, update))
                self._updates.setdefault(layer, []).append(update)
            self._originals |= {weight: weight.value.clone() for weight in lora.replacements}

        # Nothing has changed so far, so running out of memory above leaves the model as it was.
        for layer, updates in self._updates.items():
            layer.updates = updates
        for lora, _ in loras:
            for weight, replacement in lora.replacements.items():
                weight.value.copy_(replacement)

    def remove(self) -> None:
        for layer in self._updates:
            layer.updates = ()
        for weight, original in self._originals.items():
            weight.value.copy_(original)


def _merged_squares(layer: Linear, update: LowRankUpdate) -> Tensor:
    merged = layer.weight[update.outputs].float() + update.scale * update.up.float() @ update.down.float()
    return merged.square().sum(1)
