"""`merged_lora`: adding LoRAs to the weights for good. Sums are taken in float32, and rounded once."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from calotype.errors import InvalidRequestError
from calotype.inputs.lora_files import find_merged_loras
from calotype.layers.linear import Linear, frozen
from calotype.layers.lora import Update, by_place, merged, updates_of
from calotype.layers.places import Place
from calotype.loader.components import Loader
from calotype.loader.lora.cache import LoRACache
from calotype.loader.weights import Weights

_TOLERABLE_LOSS = 0.1


def merge_loras(loader: Loader, cache: LoRACache) -> None:
    files = find_merged_loras(loader.config)
    if not files:
        return
    loader.announce("merging LoRAs")
    loras = [(cache.read(file), file.scale) for file in files]
    for component in sorted({component for lora, _ in loras for component in lora.changes}):
        updates = []
        for lora, scale in loras:
            shares = lora.changes.get(component, [])
            changes = [(place, change.to(place.held.device, torch.float32)) for place, change in shares]
            updates += updates_of(changes, scale, loader.shard_group)
        loss = _merge(by_place(updates), loader, component)
        if loss > _TOLERABLE_LOSS:
            loader.warn(
                f"rounding to {str(loader.dtype).removeprefix('torch.')} loses {loss:.0%} of what merged_lora adds to "
                f"the {component}; pass it as each request's lora instead, whose factors stay beside the weights"
            )
    cache.clear()


def _merge(updates: dict[Place, list[Update]], loader: Loader, component: str) -> float:
    """Returns the share of the change that is lost, measured along the change itself so that noise does not count."""
    weights = functools.cache(lambda: loader.open_weights(component))
    wanted = kept = 0.0
    for place, own in updates.items():
        if place.is_quantised:
            raise InvalidRequestError(f"merged_lora cannot change the quantised {component}; pass it as lora instead")
        before = _read_again(place, weights()) if isinstance(place.layer, Linear) else place.matrix().clone()
        after = merged(before, own)
        place.held.copy_(after.view(place.held.shape))
        difference = after - before
        wanted += float(difference.square().sum())
        kept += float(((place.matrix() - before) * difference).sum())
        _merge_bias(place, own)
    return 1 - kept / wanted if wanted else 0.0


def _read_again(place: Place, weights: Weights) -> Tensor:
    """A small change survives rounding only where the file's own precision is still in the sum."""
    bands = []
    for rows in place.rows:
        wheres = [(rows, columns) if len(place.shape) == 2 else (rows,) for columns in place.columns]
        blocks = [weights.read(place.name, place.shape, where).flatten(1) for where in wheres]
        bands.append(torch.cat([block.to(place.held.device, torch.float32) for block in blocks], dim=1))
    return torch.cat(bands)


def _merge_bias(place: Place, updates: Sequence[Update]) -> None:
    biases = [update.strength * update.change.bias for update in updates if update.change.bias is not None]
    if not biases:
        return
    layer: Any = place.layer
    if layer.bias is None:
        zeros = layer.weight.new_zeros(len(layer.weight))
        layer.bias = zeros if isinstance(layer, Linear) else frozen(zeros)
    own = layer.bias[place.outputs]
    own.copy_(own.float() + sum(biases))
