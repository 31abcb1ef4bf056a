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
from calotype.loader.names import flat

Converter = Callable[[dict[str, Tensor]], Any]
"""A pipeline's `lora_state_dict`."""


class Traced(NamedTuple):
    """These `rows` of a file's layer are diffusers' `layer`."""

    component: str
    layer: str
    rows: Tensor


def trace(
    converter: Converter,
    shapes: Mapping[FileLayer, tuple[int, int]],
    wanted: Collection[FileLayer],
    components: Collection[str],
) -> dict[FileLayer, list[Traced]]:
    """The layers of which every row arrives somewhere. It tries until one of the `wanted` gets another name.

    Some converters need a whole file, some fail on one layer that they do not know, and some know only kohya's names.
    """
    only_wanted = {layer: shape for layer, shape in shapes.items() if layer in wanted}
    best: dict[FileLayer, list[Traced]] = {}
    for chosen, as_kohya in ((shapes, False), (only_wanted, False), (only_wanted, True)):
        with contextlib.suppress(Exception):  # converters raise whatever they stumble on
            traced = _trace_once(converter, chosen, components, as_kohya)
            if any(flat(traced[layer][0].layer) != flat(layer.layer) for layer in wanted if layer in traced):
                return traced
            best = best or traced
    return best


def _trace_once(
    converter: Converter, shapes: Mapping[FileLayer, tuple[int, int]], components: Collection[str], as_kohya: bool
) -> dict[FileLayer, list[Traced]]:
    layers = list(shapes)
    stand_ins = {}
    for number, layer in enumerate(layers, 1):
        down, up, alpha = _keys(layer, as_kohya)
        rows, columns = shapes[layer]
        stand_ins[down] = torch.full((1, columns), float(number))
        stand_ins[up] = torch.arange(1.0, rows + 1)[:, None]
        if alpha is not None:
            stand_ins[alpha] = torch.tensor(1.0)
    result = converter(stand_ins)
    converted = result[0] if isinstance(result, tuple) else result

    traced: dict[FileLayer, list[Traced]] = {}
    for own in group_keys(converted, components)[0]:
        if own.keys.keys() >= {"down", "up"} and (number := int(converted[own.keys["down"]].max())):
            own_rows = converted[own.keys["up"]].flatten().long() - 1
            traced.setdefault(layers[number - 1], []).append(Traced(own.component, own.layer, own_rows))
    return {layer: found for layer, found in traced.items() if _covers(found, shapes[layer][0])}


def _keys(layer: FileLayer, as_kohya: bool) -> tuple[str, str, str | None]:
    """Those of the two factors and of the alpha. Converters tell formats apart by their spelling."""
    if "down" in layer.keys and not as_kohya:
        return layer.keys["down"], layer.keys["up"], layer.keys.get("alpha")
    if "." in layer.stem and not as_kohya:
        return f"{layer.stem}.lora_A.weight", f"{layer.stem}.lora_B.weight", None
    stem = f"lora_unet_{flat(layer.layer)}" if as_kohya else layer.stem
    return f"{stem}.lora_down.weight", f"{stem}.lora_up.weight", f"{stem}.alpha"


def _covers(found: list[Traced], rows: int) -> bool:
    return torch.equal(torch.cat([own.rows for own in found]).sort().values, torch.arange(rows))
