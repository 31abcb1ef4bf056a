"""Reading one LoRA file for a model. Every tensor is applied, or named in a warning or an error."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from calotype.layers.changes import Change
from calotype.layers.places import Place
from calotype.loader.layouts import resemblance
from calotype.loader.lora.converter import Converter
from calotype.loader.lora.experts import choose_denoiser
from calotype.loader.lora.keys import FileLayer, group_keys
from calotype.loader.lora.matching import Adaptable, Matcher
from calotype.loader.lora.parts import MisfitError, read_change
from calotype.loader.lora.shares import divide, shares_of
from calotype.loader.lora.strength import Strengths
from calotype.loader.names import list_names
from calotype.loader.stored import StoredTensors
from calotype.request import LoRAFile

_OTHER_METHODS = {
    "LoHa": r"\.hada_",
    "OFT": r"\.(b?oft_|rescale$)",
    "GLoRA": r"\.[ab][12]\.weight$",
    "Tucker factors": r"\.(lora_mid\.weight|lokr_t2)$",
}


@dataclass
class LoRA:
    """One file, as this rank needs it. `changes` go by component, and are still in host memory."""

    changes: dict[str, list[tuple[Place, Change]]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def read_lora(file: LoRAFile, models: Mapping[str, Adaptable], converter: Converter | None, *, is_leader: bool) -> LoRA:
    """Raises `ValueError` for a file that cannot be used. Only a leader has the encoders, and so the true warnings."""
    path = file.location
    stored = StoredTensors([path], keep_open=True)
    lora = LoRA()
    layers = _list_layers(stored, models)
    denoiser = choose_denoiser(file, models, {layer.component for layer in layers}, lora.warnings.append)
    strengths = Strengths(path, stored.metadata, layers, models, lora.warnings.append)
    changes = {layer: read_change(layer, stored.read, strengths) for layer in layers}

    matcher = Matcher(models, denoiser, converter)
    matches, foreign = matcher.match(changes)
    if foreign:
        keys = [key for layer in foreign for key in layer.keys.values()]
        raise ValueError(f"no layer of this model matches {list_names(keys)}{resemblance(stored.headers)}")

    left_out = {*stored.headers, *stored.input_scales}
    repeated: set[str] = set()
    adapted: set[tuple[str, str]] = set()
    for layer in sorted(matches, key=lambda layer: len(matches[layer])):  # so that a fused layer yields to its parts
        component = matches[layer][0].component
        try:
            for name, change in divide(changes[layer], matches[layer], models[component]).items():
                if change.terms and (component, name) in adapted:
                    repeated.update(layer.keys.values())
                    continue
                if change.terms:
                    adapted.add((component, name))
                shares = shares_of(change, name, models[component])
                lora.changes.setdefault(component, []).extend(own for own in shares if models[component].holds(own[0]))
            left_out.difference_update(layer.keys.values())
        except MisfitError as misfit:
            if not matcher.is_of_a_sibling(layer):
                complaint = f"{layer.stem} {misfit}, so it is for a model of another size"
                raise ValueError(complaint + resemblance(stored.headers)) from None

    if is_leader and not lora.changes:
        raise ValueError(f"no layer of this model matches {list_names(left_out)}{resemblance(stored.headers)}")
    if left_out:
        lora.warnings.append(f"this model has no use for {list_names(left_out)}; the rest is applied")
    if repeated:
        lora.warnings.append(f"{list_names(repeated)} repeat layers under other names; each is applied once")
    return lora


def _list_layers(stored: StoredTensors, components: Collection[str]) -> list[FileLayer]:
    """From the header alone, so that a whole model is refused unread."""
    if not stored.headers:
        raise ValueError("it holds no tensors")
    for method, pattern in _OTHER_METHODS.items():
        if keys := list(filter(re.compile(pattern).search, stored.headers)):
            raise ValueError(f"it holds {method}, a kind of adapter that is not read: {list_names(keys)}")
    layers, _ = group_keys(stored.headers, components)
    whole = {layer: layer.keys["replacement"] for layer in layers if "replacement" in layer.keys}
    if whole and all(layer.keys.keys() == {"replacement"} for layer in layers):
        complaint = "it holds a model's own weights and no LoRA; pass it in the option components, or to update_weights"
        raise ValueError(complaint + resemblance(stored.headers))
    for layer, key in whole.items():
        if len(stored.headers[key].shape) != 1:  # only a norm can be replaced
            del layer.keys["replacement"]
    return [layer for layer in layers if layer.keys]
