"""`merged_lora`: adding LoRAs to the weights for good. Sums are taken in float32, and rounded once."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from calotype.errors import InvalidRequestError
from calotype.inputs.lora_files import find_merged_loras
from calotype.layers.linear import Linear, LinearPart, frozen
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
    loras = [(cache.read(file, loader.weights_device), file.scale) for file in files]
    for component in sorted({component for lora, _ in loras for component in lora.changes}):
        updates = []
        for lora, scale in loras:
            shares = lora.changes.get(component, [])
            changes = [(place, change.to(place.device, torch.float32)) for place, change in shares]
            updates += updates_of(changes, scale, loader.shard_group)
        loss = _merge(by_place(updates), loader, component)
        if loss > _TOLERABLE_LOSS:
            precision = loader.config.quantization or str(loader.dtype).removeprefix("torch.")
            loader.warn(
                f"rounding to {precision} loses {loss:.0%} of what merged_lora adds to the {component}; "
                "pass it as each request's lora instead, whose factors stay beside the weights"
            )
    cache.clear()


def _merge(updates: dict[Place, list[Update]], loader: Loader, component: str) -> float:
    """Returns the share of the change that is lost, measured along the change itself so that noise does not count."""
    weights = functools.cache(lambda: loader.open_weights(component))
    wanted = kept = 0.0
    for place, own in updates.items():
        if place.is_opaque:
            raise InvalidRequestError(f"merged_lora cannot change the quantised {component}; pass it as lora instead")
        before = _read_again(place, weights()) if isinstance(place.layer, Linear) else place.matrix().clone()
        after = merged(before, own)
        place.write(after)
        difference = after - before
        wanted += float(difference.square().sum())
        kept += float(((place.matrix() - before) * difference).sum())
        _merge_bias(place, own)
    return 1 - kept / wanted if wanted else 0.0


def _read_again(place: Place, weights: Weights) -> Tensor:
    """A small change survives rounding only where the file's own precision is still in the sum."""
    part = LinearPart(place.name.removesuffix(".weight"), place.shape, tuple(place.rows), tuple(place.columns))
    try:
        return torch.cat([weights.read_rows(part, rows) for rows in part.rows])
    except InvalidRequestError:  # only a library's converter knows the layer's name in the file
        return place.matrix()


def _merge_bias(place: Place, updates: Sequence[Update]) -> None:
    biases = [update.strength * update.change.bias for update in updates if update.change.bias is not None]
    if not biases:
        return
    layer: Any = place.layer
    if layer.bias is None:
        outputs = layer.out_features if isinstance(layer, Linear) else len(layer.weight)
        zeros = torch.zeros(outputs, dtype=place.dtype, device=place.device)
        layer.bias = zeros if isinstance(layer, Linear) else frozen(zeros)
    own = layer.bias[place.outputs]
    own.copy_(own.to(place.device).float() + sum(biases))
