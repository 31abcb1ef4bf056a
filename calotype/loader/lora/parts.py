"""From the tensors that a file has for one layer to the change that they stand for."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from calotype.layers.changes import Change, Dense, Kronecker, LowRank, Magnitude, Term
from calotype.loader.lora.keys import FileLayer
from calotype.loader.lora.strength import Strengths

_NEEDS = {
    "down": "up",
    "up": "down",
    "up_bias": "up",
    **{f"lokr_w{side}_{half}": f"lokr_w{side}_{other}" for side in "12" for half, other in ("ab", "ba")},
}


class MisfitError(ValueError):
    """A layer's tensors do not have the shapes that the model's layer calls for."""


def read_change(layer: FileLayer, read: Callable[[str], Tensor], strengths: Strengths) -> Change:
    """Over the whole layer as the file has it, which may fuse several of the model's."""
    for part, key in layer.keys.items():
        if part in _NEEDS and _NEEDS[part] not in layer.keys:
            raise ValueError(f"{key} lacks the factor that goes with it")
    parts = {part: read(key) for part, key in layer.keys.items()}
    for part, tensor in parts.items():
        if not tensor.isfinite().all():
            raise ValueError(f"{layer.keys[part]} has NaN or infinite values")

    def scale(rank: int | None) -> float:
        if "alpha" not in parts:
            return strengths.scale(layer, rank)
        return float(parts["alpha"]) / rank if rank else 1.0

    terms: list[Term] = []
    biases = [parts["diff_b"].float()] if "diff_b" in parts else []
    if "down" in parts:
        down = parts["down"].flatten(1)  # a convolution has more axes
        up = parts["up"].flatten(1)
        if up.shape[1] != len(down):
            raise ValueError(
                f"the factors of {layer.stem}, of shapes {tuple(down.shape)} and {tuple(up.shape)}, differ in rank"
            )
        terms.append(LowRank(down, up, scale(len(down))))
        if "up_bias" in parts:
            biases.append(scale(len(down)) * parts["up_bias"].float())
    if any(part.startswith("lokr") for part in parts):
        terms.append(_kronecker(layer, parts, scale))
    if "diff" in parts:
        terms.append(Dense(parts["diff"].reshape(len(parts["diff"]), -1)))
    if not terms and parts.keys() & {"alpha", "magnitude", "dora_scale"}:
        raise ValueError(f"{layer.stem} has an alpha or a DoRA's lengths, and no factors")
    bias = torch.stack(biases).sum(0) if biases else None
    return Change(tuple(terms), bias, _magnitude(layer, parts), parts.get("replacement"))


def _kronecker(layer: FileLayer, parts: dict[str, Tensor], scale: Callable[[int | None], float]) -> Kronecker:
    """Either side may be the product of two factors. As in LyCORIS, an alpha tensor counts only if one is."""
    sides = []
    rank = None
    for name in ("lokr_w1", "lokr_w2"):
        if (name in parts) == (f"{name}_a" in parts):
            raise ValueError(f"{layer.stem} must have either {name} or its two factors")
        if name in parts:
            sides.append(parts[name].flatten(1))
        else:
            rank = len(parts[f"{name}_b"])
            sides.append(parts[f"{name}_a"].float() @ parts[f"{name}_b"].flatten(1).float())
    return Kronecker.whole(sides[0], sides[1], scale(rank))


def _magnitude(layer: FileLayer, parts: dict[str, Tensor]) -> Magnitude | None:
    lengths = parts.get("magnitude", parts.get("dora_scale"))
    if lengths is None:
        return None
    if parts.keys() >= {"magnitude", "dora_scale"}:
        raise ValueError(f"{layer.stem} has a DoRA's lengths in two forms")
    as_peft = "magnitude" in parts
    of_rows = as_peft or len(lengths) > 1
    return Magnitude(lengths.flatten(), of_rows, as_peft, f"{layer.component}.{layer.layer}")


def count_rows(change: Change) -> int:
    vectors = [len(vector) for vector in (change.bias, change.replacement) if vector is not None]
    return [*(term.shape[0] for term in change.terms), *vectors][0]


def fitted(change: Change, rows: int, inputs: tuple[int, ...], *, may_widen: bool) -> Change:
    """`change` for a tensor of shape `(rows, *inputs)`. With `may_widen` it may know only the first inputs."""
    columns = math.prod(inputs)
    terms = tuple(_fitted_term(term, rows, columns, may_widen) for term in change.terms)
    for vector in (change.bias, change.replacement):
        if vector is not None and vector.shape != (rows,):
            raise MisfitError(f"has a vector of shape {tuple(vector.shape)}")
    if change.replacement is not None and inputs:
        raise MisfitError("is a norm's gain")
    magnitude = change.magnitude
    if magnitude and (not inputs or len(magnitude.lengths) != (rows if magnitude.of_rows else inputs[0])):
        raise MisfitError(f"has {len(magnitude.lengths)} lengths of a DoRA")
    return dataclasses.replace(change, terms=terms)


def _fitted_term(term: Term, rows: int, columns: int, may_widen: bool) -> Term:
    if term.shape == (rows, columns):
        return term
    if isinstance(term, Dense) and 1 in (rows, term.shape[0]) and term.values.numel() == rows * columns:
        return Dense(term.values.view(rows, columns))  # a table, with or without its leading axis of 1
    missing = columns - term.shape[1]
    if may_widen and term.shape[0] == rows and missing > 0:
        if isinstance(term, LowRank):
            return LowRank(F.pad(term.down, (0, missing)), term.up, term.scale)
        return Dense(F.pad(term.matrix(), (0, missing)))
    raise MisfitError(f"maps {term.shape[1]} to {term.shape[0]} values")
