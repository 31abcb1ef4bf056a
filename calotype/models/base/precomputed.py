"""The parts of a transformer that need not run at every step. The leader runs them, and requests share the results."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import torch
from cachetools import LRUCache
from torch import Tensor

from calotype.layers.positions import positions_of
from calotype.layers.transformer import position_table
from calotype.models.base.family import remembered
from calotype.models.base.state import DiffusionRequestState
from calotype.models.base.uploads import to_device
from calotype.segments import Branch, Picture, Text, argument_prefix

if TYPE_CHECKING:
    from calotype.models.base.segment_family import SegmentFamily

SCHEDULE = "schedule's vectors"


def refine_streams(
    family: SegmentFamily, state: DiffusionRequestState, encoded: dict[str, Tensor]
) -> dict[str, Tensor]:
    """What takes the place of the encodings of the transformer's `refined_streams`."""
    refined: dict[str, Tensor] = {}
    for stream in family.first_expert.refined_streams:
        for number, branch in enumerate(state.plan.branches):
            segments = [own for own in branch.segments if own.stream == stream and isinstance(own, Text | Picture)]
            names = [_name_of(segment, number) for segment in segments]
            if names and names[0] not in refined:  # the branches have the same pictures
                result = _refine(family, state, branch, segments, [encoded[name] for name in names])
                refined |= zip(names, result.split([segment.length for segment in segments]), strict=True)
    return refined


def _name_of(segment: Text | Picture, branch: int) -> str:
    return segment.name if isinstance(segment, Picture) else f"{argument_prefix(branch)}prompt_embeds"


def _refine(
    family: SegmentFamily,
    state: DiffusionRequestState,
    branch: Branch,
    segments: Sequence[Text | Picture],
    features: Sequence[Tensor],
) -> Tensor:
    transformer = family.first_expert

    def refine() -> Tensor:
        rope = position_table(transformer, torch.cat([positions_of(segment) for segment in segments]), family.device)
        return transformer.refine(segments[0].stream, torch.cat(list(features)), rope)

    contents = tuple(map(branch.content_of, segments))
    if not all(contents):
        return refine()
    is_tiled = isinstance(segments[0], Picture) and family.tiles_encoding(state)
    return family.cached((contents, tuple(segments), is_tiled, family.lora_cache.active), refine)


def schedule_times(state: DiffusionRequestState, timesteps: Sequence[Tensor]) -> tuple[float, ...]:
    """Those of the steps that will run, and that of clean segments."""
    return (*map(float, timesteps[state.sampling.step_index :]), 0.0)


def modulate_schedule(family: SegmentFamily, state: DiffusionRequestState, cache: LRUCache[Hashable, Tensor]) -> Tensor:
    """A vector for each of the request's `schedule_times`."""
    solver = family.solver_for(state)
    family.set_timesteps(state, solver)
    times = schedule_times(state, solver.timesteps)

    def modulate() -> Tensor:
        return family.first_expert.modulate_schedule(torch.tensor(times, device=family.device)).cpu()

    return to_device(remembered(cache, (times, family.lora_cache.active), modulate), family.device)
