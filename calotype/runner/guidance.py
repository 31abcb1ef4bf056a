"""Gathering the predictions of each request's guidance branches, on every rank."""

from collections.abc import Sequence

import torch
from torch import Tensor

from calotype.models.base.family import NativeFamily
from calotype.models.base.state import DiffusionRequestState
from calotype.runner.parallel import Group
from calotype.runner.rows import Predictions


def branches_of(
    family: NativeFamily, states: Sequence[DiffusionRequestState], predictions: Predictions, group: Group
) -> dict[DiffusionRequestState, list[Tensor]]:
    """`predictions` has the branches that this rank computed. The other ranks of `group` have the rest."""
    if group.size > 1:
        predictions = _exchange(family, states, predictions, group)
    return {
        state: [predictions[state.request_id, branch] for branch in range(family.active_branches(state))]
        for state in states
    }


def _exchange(
    family: NativeFamily, states: Sequence[DiffusionRequestState], own: Predictions, group: Group
) -> Predictions:
    """Each branch was computed by exactly one rank of the group, so a sum over zeros hands it on unchanged."""
    shapes = {}
    for state in states:
        assert state.latents is not None
        for branch in range(family.active_branches(state)):
            shapes[state.request_id, branch] = state.latents.shape
    sizes = [shape.numel() for shape in shapes.values()]
    flat = torch.zeros(sum(sizes), dtype=family.dtype, device=family.device)
    everything = {key: part.view(shapes[key]) for key, part in zip(shapes, flat.split(sizes), strict=True)}
    for key in own.keys() & everything.keys():
        everything[key].copy_(own[key])
    group.all_reduce(flat)
    return everything
