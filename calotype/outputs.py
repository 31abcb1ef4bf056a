"""What comes back: from a worker to the engine, and from the engine to a caller."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from calotype.errors import describe, error_name
from calotype.handle import TensorHandle
from calotype.scalars import is_number

MediaKind = Literal["images", "frames", "audios"]
USUAL_FPS = 16
FRAME_RATE_ARGUMENTS = ("fps", "frame_rate")


def frame_rate_of(arguments: Mapping[str, Any]) -> float | None:
    """For a pipeline that takes its frame rate as an argument. The planner refuses one that is no number."""
    rates = (arguments.get(name) for name in FRAME_RATE_ARGUMENTS)
    return next((rate for rate in rates if rate and is_number(rate)), None)


@dataclass(frozen=True)
class Media:
    """Decoded outputs, stacked on the first axis. `rate` is frames or samples per second.

    A video may have `sound`: [outputs, channels, samples] at `sound_rate` samples per second, or its latents.
    `extras` has, by the pipeline's own names, whatever else it gives for each output. `trajectory` has the fields
    of a rollout's `Trajectory`.
    """

    kind: MediaKind
    output_type: str
    data: TensorHandle
    rate: float | None = None
    sound: TensorHandle | None = None
    sound_rate: float | None = None
    extras: dict[str, TensorHandle | list[str]] = field(default_factory=dict)
    trajectory: dict[str, TensorHandle] = field(default_factory=dict)

    def with_handles(self, replace: Callable[[TensorHandle], TensorHandle]) -> Media:
        extras = {name: value if isinstance(value, list) else replace(value) for name, value in self.extras.items()}
        sound = self.sound and replace(self.sound)
        trajectory = {name: replace(handle) for name, handle in self.trajectory.items()}
        return dataclasses.replace(self, data=replace(self.data), sound=sound, extras=extras, trajectory=trajectory)

    @property
    def handles(self) -> list[TensorHandle]:
        values = (self.data, self.sound, *self.extras.values(), *self.trajectory.values())
        return [value for value in values if isinstance(value, TensorHandle)]


@dataclass
class DiffusionOutput:
    """One item of a request's stream: a start, progress, a chunk, or the single one that is `finished`."""

    finished: bool = True
    started: bool = False
    aborted: bool = False
    error: str | None = None
    error_type: str | None = None
    media: Media | None = None
    preview: TensorHandle | None = None
    chunk_index: int | None = None
    step: int = 0
    total_steps: int = 0
    seeds: list[int] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    stage_durations: dict[str, float] = field(default_factory=dict)
    peak_memory_mb: float = 0.0
    out_of_memory: bool = False
    warnings: list[str] = field(default_factory=list)
    weights_version: int = 0

    @classmethod
    def from_error(cls, error: BaseException) -> DiffusionOutput:
        return cls(error=describe(error), error_type=error_name(error))

    def replace_handles(self, replace: Callable[[TensorHandle], TensorHandle]) -> None:
        if self.media is not None:
            self.media = self.media.with_handles(replace)
        if self.preview is not None:
            self.preview = replace(self.preview)


@dataclass
class RequestOutput:
    """A successful `DiffusionOutput` as a caller gets it. `metrics` holds seconds by stage."""

    request_id: str
    finished: bool
    step: int = 0
    total_steps: int = 0
    media: Media | None = None
    preview: TensorHandle | None = None
    chunk_index: int | None = None
    seeds: list[int] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    peak_memory_mb: float = 0.0
    warnings: list[str] = field(default_factory=list)
    weights_version: int = 0


def handles_of(output: DiffusionOutput | RequestOutput | None) -> list[TensorHandle]:
    handles = []
    if output and output.media:
        handles += output.media.handles
    if output and output.preview:
        handles.append(output.preview)
    return handles


class BaseRunnerOutput(ABC):
    """A worker's answer to one scheduler output."""

    @abstractmethod
    def get_request_output(self, request_id: str) -> RunnerOutput | None:
        """The entry for `request_id`, if there is one."""


@dataclass
class RunnerOutput(BaseRunnerOutput):
    """One request after a scheduler step. Its latents stay on the worker.

    `result` is a chunk, a preview that was asked for, the final output, an error or an abort.
    `steps_left` is set for a pipeline call that has paused.
    """

    request_id: str
    step_index: int | None = None
    finished: bool = False
    result: DiffusionOutput | None = None
    steps_left: int | None = None

    def get_request_output(self, request_id: str) -> RunnerOutput | None:
        return self if request_id == self.request_id else None


@dataclass
class BatchRunnerOutput(BaseRunnerOutput):
    """The entries of all requests of a scheduler step, in order."""

    runner_outputs: list[RunnerOutput]

    def __post_init__(self) -> None:
        self._by_id = {output.request_id: output for output in self.runner_outputs}

    @classmethod
    def from_list(cls, runner_output_list: list[RunnerOutput]) -> BatchRunnerOutput:
        return cls(list(runner_output_list))

    @property
    def request_ids(self) -> list[str]:
        return list(self._by_id)

    def get_request_output(self, request_id: str) -> RunnerOutput | None:
        return self._by_id.get(request_id)
