"""Finding a LoRA's layers among a model's own: by the model's table of names, or else through diffusers' converter."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from calotype.config import is_encoder
from calotype.layers.changes import Change
from calotype.layers.places import Place, places_of
from calotype.layers.transformer import Transformer
from calotype.loader.lora.converter import Converter, trace
from calotype.loader.lora.keys import DENOISER, FileLayer
from calotype.loader.lora.parts import count_rows
from calotype.loader.names import NameTable, OwnNames, Section, Sections


class Adaptable:
    """One component, as this rank holds it."""

    def __init__(self, model: nn.Module, table: NameTable, device: torch.device) -> None:
        self.table = table
        self.places: dict[str, list[Place]] = {}
        """By the name of the layer, or that of the tensor if it is not a layer's weight."""
        elsewhere = nn.ModuleList(model.on_leader if isinstance(model, Transformer) else [])
        self._elsewhere = set(elsewhere.modules())
        for place in (*places_of(model, device), *places_of(elsewhere, device)):
            self.places.setdefault(place.name.removesuffix(".weight"), []).append(place)
        self.names = OwnNames(self.places)

    def holds(self, place: Place) -> bool:
        """Otherwise only the leader does."""
        return place.module not in self._elsewhere

    def sections(self, layer: str) -> Sections:
        """What a file's layer is in diffusers' names, which this model may still lack."""
        return self.table.sections(layer) or (Section(layer),)


class Match(NamedTuple):
    """These `rows` of a file's layer are the layer `name` of a component."""

    component: str
    name: str
    rows: Tensor


class Matcher:
    """`denoiser` is the component for the keys that name none."""

    def __init__(self, models: Mapping[str, Adaptable], denoiser: str, converter: Converter | None) -> None:
        self._models = models
        self._denoiser = denoiser
        self._converter = converter

    def match(self, changes: Mapping[FileLayer, Change]) -> tuple[dict[FileLayer, list[Match]], list[FileLayer]]:
        """The layers that the model has, and those which show that the file is for another model.

        Any others may be left out: an encoder's, a sibling model's, and those that diffusers' converter leaves out.
        """
        matches = {layer: self._by_name(layer, count_rows(change)) for layer, change in changes.items()}
        foreign = [layer for layer in changes if not matches[layer] and not self._may_be_absent(layer)]
        if foreign and self._converter is not None:
            shapes = {
                layer: change.terms[0].shape
                for layer, change in changes.items()
                if change.terms and not is_encoder(layer.component) and not self._is_in_table(layer)
            }
            traced = trace(self._converter, shapes, foreign, self._models)
            for layer, pieces in traced.items():
                matches[layer] = _all_or_none([self._find(*piece) for piece in pieces])
            if traced:
                foreign = [layer for layer in changes if not matches[layer] and not self._may_be_absent(layer)]
                foreign = [layer for layer in foreign if layer in traced or self._is_in_table(layer)]
        return {layer: own for layer, own in matches.items() if own}, foreign

    def is_of_a_sibling(self, layer: FileLayer) -> bool:
        models = [self._models[component] for component in self._candidates(layer.component)]
        return any(model.table.is_of_a_sibling(model.sections(layer.layer)[0].name) for model in models)

    def _may_be_absent(self, layer: FileLayer) -> bool:
        return is_encoder(layer.component) or self.is_of_a_sibling(layer)

    def _is_in_table(self, layer: FileLayer) -> bool:
        return any(self._models[own].table.sections(layer.layer) for own in self._candidates(layer.component))

    def _by_name(self, layer: FileLayer, rows: int) -> list[Match]:
        for component in self._candidates(layer.component):
            found = []
            for section in self._models[component].sections(layer.layer):
                own_rows = torch.cat([torch.arange(band.start, band.stop) for band in section.bands(rows)])
                found.append(self._find(component, section.name, own_rows))
            if matches := _all_or_none(found):
                return matches
        return []

    def _find(self, component: str, layer: str, rows: Tensor) -> Match | None:
        for candidate in self._candidates(component):
            if name := self._models[candidate].names.find(layer):
                return Match(candidate, name, rows)
        return None

    def _candidates(self, component: str) -> list[str]:
        """Trainers number encoders as Stable Diffusion 3 does, so kohya's third is FLUX.1's second."""
        if component == DENOISER:
            return [self._denoiser]
        if component in self._models:
            return [component]
        return list(filter(is_encoder, self._models)) if is_encoder(component) else []


def _all_or_none(found: list[Match | None]) -> list[Match]:
    """A model has a fused layer only if it has all that the layer fuses."""
    matches = [match for match in found if match is not None]
    return matches if len(matches) == len(found) else []
