"""What the adapter's two halves tell each other: the workers once, and the planner for each request."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from calotype.models.adapter.source import Signature

OWN = ""
"""The task of a request that selects no other. Each of those is named after the inputs that select it, joined by +."""


def selectors_of(task: str) -> set[str]:
    return set(task.split("+")) - {OWN}


@dataclass(frozen=True)
class Report:
    """What only the loaded pipeline can tell. A multiple of 1 and a `usual_side` of None mean unknown."""

    tasks: dict[str, Signature]
    side_multiple: int
    usual_side: int | None
    audio_tokens: int
    can_tile: bool
    can_preview: bool
    gives_latents: bool
    why_no_lora: str | None
    why_no_scheduler: str | None
    may_pause: bool
    frame_rate: float
    frame_multiple: int

    def task_for(self, inputs: Collection[str]) -> str:
        return next(task for task in self.tasks if selectors_of(task) <= set(inputs))


@dataclass(frozen=True)
class PipelineCall:
    """How to call the pipeline of `task`. `arguments` are those that differ from its defaults, but for the `texts`."""

    task: str
    arguments: dict[str, Any]
    texts: dict[str, str]
    tokens: int
    may_batch: bool
    scheduler: str | None = None
    flow_shift: float | None = None
