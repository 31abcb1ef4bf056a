"""Finding each layer of a LoRA file among a model's own. Every tensor is applied, or named in a warning or an error."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from calotype.layers.changes import Change, Dense
from calotype.layers.places import Place, places_of
from calotype.loader.component_files import count
from calotype.loader.layouts import resemblance
from calotype.loader.lora.converter import Converter, trace
from calotype.loader.lora.experts import choose_denoiser
from calotype.loader.lora.keys import DENOISER, FileLayer, group_keys, is_encoder, split_prefix
from calotype.loader.lora.parts import MisfitError, count_rows, fitted, read_change
from calotype.loader.lora.strength import Strengths
from calotype.loader.names import Layout, OwnNames, Section, Sections
from calotype.loader.stored import StoredTensors
from calotype.request import LoRAFile


class Adaptable:
    """One component, as this rank holds it."""

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        self.layout = layout
        self.places: dict[str, list[Place]] = {}
        """By the name of the layer, or that of the tensor if it is not a layer's weight."""
        for place in places_of(model):
            self.places.setdefault(place.name.removesuffix(".weight"), []).append(place)
        self.names = OwnNames(self.places)

    def sections(self, layer: str) -> Sections:
        """What a file's layer is in diffusers' names, which this model may still lack."""
        return self.layout.sections(layer) or (Section(layer),)


@dataclass
class LoRA:
    """One file, as this rank needs it. `changes` go by component, and are still in host memory."""

    changes: dict[str, list[tuple[Place, Change]]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class _Match(NamedTuple):
    """These `rows` of a file's layer are the layer `name` of a component."""

    component: str
    name: str
    rows: Tensor


class LoRAReader:
    """Reads one file. A rank without `has_encoders` leaves their layers, and the verdict on it, to its leader."""

    def __init__(
        self, file: LoRAFile, models: Mapping[str, Adaptable], converter: Converter | None, *, has_encoders: bool
    ) -> None:
        self._file = file
        self._models = models
        self._converter = converter
        self._has_encoders = has_encoders
        self._stored = StoredTensors([Path(file.path)], keep_open=True)
        self._lora = LoRA()

    def read(self) -> LoRA:
        """Raises `ValueError` for a file that cannot be used."""
        layers, left_out = self._list_layers()
        names_second = any(layer.component == "transformer_2" for layer in layers)
        self._denoiser = choose_denoiser(self._file, self._models, names_second, self._lora.warnings.append)
        strengths = Strengths(Path(self._file.path), self._stored.metadata, any("alpha" in own.keys for own in layers))
        changes = {layer: read_change(layer, self._stored.read, strengths) for layer in layers}

        foreign: list[str] = []
        for layer, matches in self._match_all(changes).items():
            if matches:
                left_out += self._add(layer, changes[layer], matches)
            elif is_encoder(layer.component) or self._is_of_a_sibling(layer):
                left_out += layer.keys.values()
            else:
                foreign += layer.keys.values()
        if foreign:
            raise self._foreign(f"no layer of this model matches {count(foreign)}")
        if self._has_encoders and not self._lora.changes:
            raise self._foreign(f"no layer of this model matches {count(left_out)}")
        if left_out := left_out + self._stored.input_scales:
            self._lora.warnings.append(f"this model has no use for {count(left_out)}; the rest is applied")
        return self._lora

    def _list_layers(self) -> tuple[list[FileLayer], list[str]]:
        """From the header alone, so that a whole model is refused unread. Also gives an encoder's unreadable keys."""
        headers = self._stored.headers
        if not headers:
            raise ValueError("it holds no tensors")
        layers, unknown = group_keys(headers, self._models)
        whole = [layer.keys["replacement"] for layer in layers if "replacement" in layer.keys]
        if all(layer.keys.keys() == {"replacement"} for layer in layers) and whole:
            raise self._foreign("it holds a model's own weights and no LoRA; pass it in the option components")
        unknown += [key for key in whole if len(headers[key].shape) != 1]
        if of_denoiser := [key for key in unknown if not is_encoder(split_prefix(key, self._models)[0])]:
            kind = "LoHa, which is not read" if ".hada_" in of_denoiser[0] else "no LoRA, LoKr, DoRA or difference"
            raise ValueError(f"it holds {kind}: {count(of_denoiser)}")
        layers = [layer for layer in layers if layer.keys.get("replacement") not in unknown]
        return [layer for layer in layers if self._has_encoders or not is_encoder(layer.component)], unknown

    def _match_all(self, changes: Mapping[FileLayer, Change]) -> dict[FileLayer, list[_Match]]:
        matches = {layer: self._match(layer, count_rows(change)) for layer, change in changes.items()}
        is_settled = (
            own or is_encoder(layer.component) or self._is_of_a_sibling(layer) for layer, own in matches.items()
        )
        if self._converter is None or all(is_settled):
            return matches
        shapes = {layer: change.terms[0].shape for layer, change in changes.items() if change.terms}
        traced = trace(self._converter, shapes, self._models)
        if not traced:  # one layer that the converter does not know may have spoilt it for the others
            traced = trace(self._converter, {own: shapes[own] for own in shapes if not matches[own]}, self._models)
        for layer, pieces in traced.items():
            found = [self._find(*piece) for piece in pieces]
            if all(found) and not self._is_in_table(layer):
                matches[layer] = list(filter(None, found))
        return matches

    def _match(self, layer: FileLayer, rows: int) -> list[_Match]:
        """Empty unless the model has all that the file's layer fuses."""
        for component in self._candidates(layer.component):
            found = []
            for section in self._models[component].sections(layer.layer):
                own_rows = torch.cat([torch.arange(band.start, band.stop) for band in section.bands(rows)])
                found.append(self._find(component, section.name, own_rows))
            if all(found):
                return list(filter(None, found))
        return []

    def _find(self, component: str, layer: str, rows: Tensor) -> _Match | None:
        for candidate in self._candidates(component):
            if name := self._models[candidate].names.find(layer):
                return _Match(candidate, name, rows)
        return None

    def _candidates(self, component: str) -> list[str]:
        """Trainers number encoders as Stable Diffusion 3 does, so kohya's third is FLUX.1's second."""
        if component == DENOISER:
            return [self._denoiser]
        if component in self._models:
            return [component]
        return list(filter(is_encoder, self._models)) if is_encoder(component) else []

    def _is_in_table(self, layer: FileLayer) -> bool:
        return any(self._models[own].layout.sections(layer.layer) for own in self._candidates(layer.component))

    def _is_of_a_sibling(self, layer: FileLayer) -> bool:
        models = [self._models[component] for component in self._candidates(layer.component)]
        return any(model.layout.is_of_a_sibling(model.sections(layer.layer)[0].name) for model in models)

    def _add(self, layer: FileLayer, change: Change, matches: list[_Match]) -> list[str]:
        """Keep this rank's share of a layer's change. Returns the keys that are left out instead."""
        model = self._models[matches[0].component]
        shapes = [model.places[match.name][0].shape for match in matches]
        rows = sum(shape[0] for shape in shapes)
        inputs = shapes[0][1:]
        try:
            change = fitted(change, rows, inputs, may_widen=matches[0].name == model.layout.input_layer)
        except MisfitError as misfit:
            if self._is_of_a_sibling(layer):
                return list(layer.keys.values())
            here = f"this model's maps {math.prod(inputs)} to {rows}" if inputs else f"this model's has {rows} values"
            raise self._foreign(f"{layer.stem} {misfit} where {here}, so it is for a model of another size") from None

        for match, shape in zip(matches, shapes, strict=True):
            is_reshaped = len(matches) == 1 and len(match.rows) != rows  # a table that `fitted` gave its leading axis
            own = change if is_reshaped else change.take(match.rows, torch.arange(math.prod(inputs)))
            if count_rows(own) != shape[0]:
                raise self._foreign(f"{layer.stem} does not divide into this model's layers")
            self._place(match, own, layer)
        return []

    def _place(self, match: _Match, change: Change, layer: FileLayer) -> None:
        model = self._models[match.component]
        places = model.places[match.name]
        placed = self._lora.changes.setdefault(match.component, [])
        if change.bias is not None and places[0].layer is None:  # a norm's bias is a tensor like any other
            if f"{match.name}.bias" not in model.places:
                raise self._foreign(f"{layer.stem} changes a bias that this model lacks")
            self._place(match._replace(name=f"{match.name}.bias"), Change((Dense(change.bias[:, None]),)), layer)
            change = dataclasses.replace(change, bias=None)
        for place in places:
            if place.is_quantised and (change.magnitude or place.layer is None):
                raise ValueError(f"{layer.stem} needs the values of a weight that a library has quantised")
            share = change.take(*place.indices())
            if place.columns[0].start > 0:  # ranks that divide a layer's inputs sum their results, so one adds the bias
                share = dataclasses.replace(share, bias=None)
            placed.append((place, share))

    def _foreign(self, complaint: str) -> ValueError:
        return ValueError(complaint + resemblance(self._stored.headers))
