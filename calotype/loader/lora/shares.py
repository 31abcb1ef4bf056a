"""Cutting the change to a file's layer into those to the model's layers, and these into this rank's shares."""

import dataclasses
import math

import torch

from calotype.layers.changes import Change, Dense
from calotype.layers.places import Place
from calotype.loader.lora.matching import Adaptable, Match
from calotype.loader.lora.parts import MisfitError, count_rows, fitted


def divide(change: Change, matches: list[Match], model: Adaptable) -> dict[str, Change]:
    """By the names of the layers that the file has as one. Raises `MisfitError` if their shapes do not fit."""
    shapes = [model.places[match.name][0].shape for match in matches]
    rows = sum(shape[0] for shape in shapes)
    inputs = shapes[0][1:]
    try:
        change = fitted(change, rows, inputs, may_widen=matches[0].name == model.table.input_layer)
    except MisfitError as misfit:
        own = f"maps {math.prod(inputs)} to {rows}" if inputs else f"has {rows} values"
        raise MisfitError(f"{misfit} where this model's {own}") from None
    if len(matches) == 1 and len(matches[0].rows) != rows:  # a table, whose leading axis `fitted` has put right
        return {matches[0].name: change}

    pieces = {match.name: change.take(match.rows, torch.arange(math.prod(inputs))) for match in matches}
    if [count_rows(piece) for piece in pieces.values()] != [shape[0] for shape in shapes]:
        raise MisfitError("does not divide into this model's layers")
    return pieces


def shares_of(change: Change, name: str, model: Adaptable) -> list[tuple[Place, Change]]:
    """The change to the layer `name`, for each place that holds some of it. Its bias is a change of its own."""
    places = model.places[name]
    shares = []
    if change.terms or change.replacement is not None:
        if places[0].is_opaque and (change.magnitude or places[0].layer is None):
            raise ValueError(f"its change to {name} needs the values of a weight that a library has quantised")
        of_weight = dataclasses.replace(change, bias=None)
        shares += [(place, of_weight.take(*place.indices())) for place in places]
    if change.bias is None:
        return shares

    if places[0].layer is None:  # a norm's bias is a tensor like any other
        if f"{name}.bias" not in model.places:
            raise MisfitError("changes a bias that this model lacks")
        return shares + shares_of(Change((Dense(change.bias[:, None]),)), f"{name}.bias", model)
    # Ranks that divide a layer's inputs sum their results, so only the first adds the bias.
    first = [place for place in places if place.columns[0].start == 0]
    return shares + [(place, Change(bias=change.bias).take(*place.indices())) for place in first]
