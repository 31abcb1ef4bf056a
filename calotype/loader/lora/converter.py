"""Learning a file's layers from diffusers' converter, for a model that has no table of names here.

Converters rename, split and reorder factors, and drop what they do not know. So they get stand-ins that can be
traced: a down factor filled with its layer's number, and an up factor that counts its rows.
"""

import contextlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from calotype.loader.lora.keys import FileLayer, group_keys

Converter = Callable[[dict[str, Tensor]], Any]
"""A pipeline's `lora_state_dict`."""


class Traced(NamedTuple):
    """These `rows` of a file's layer are diffusers' `layer`."""

    component: str
    layer: str
    rows: Tensor


def trace(
    converter: Converter, shapes: Mapping[FileLayer, tuple[int, int]], components: Collection[str]
) -> dict[FileLayer, list[Traced]]:
    """Only the layers of which every row arrives somewhere."""
    layers = list(shapes)
    stand_ins: dict[str, Tensor] = {}
    for number, layer in enumerate(layers, 1):
        stand_ins |= _stand_ins(layer, number, *shapes[layer])
    traced: dict[FileLayer, list[Traced]] = {}
    with contextlib.suppress(Exception):  # converters raise whatever they stumble on, and the caller names the layers
        result = converter(stand_ins)
        converted = result[0] if isinstance(result, tuple) else result
        for own in group_keys(converted, components)[0]:
            if own.keys.keys() >= {"down", "up"} and (number := int(converted[own.keys["down"]].max())):
                rows = converted[own.keys["up"]].flatten().long() - 1
                traced.setdefault(layers[number - 1], []).append(Traced(own.component, own.layer, rows))
    return {layer: found for layer, found in traced.items() if _covers(found, shapes[layer][0])}


def _stand_ins(layer: FileLayer, number: int, rows: int, columns: int) -> dict[str, Tensor]:
    """Converters tell formats apart by their spelling, so the file's own is kept."""
    down, up = ("lora_down", "lora_up") if "." not in layer.stem else ("lora_A", "lora_B")
    down_key = layer.keys.get("down", f"{layer.stem}.{down}.weight")
    tensors = {
        down_key: torch.full((1, columns), float(number)),
        layer.keys.get("up", f"{layer.stem}.{up}.weight"): torch.arange(1.0, rows + 1)[:, None],
    }
    if ".lora_down." in down_key and "alpha" in layer.keys:
        tensors[layer.keys["alpha"]] = torch.tensor(1.0)
    return tensors


def _covers(found: list[Traced], rows: int) -> bool:
    return torch.equal(torch.cat([own.rows for own in found]).sort().values, torch.arange(rows))
