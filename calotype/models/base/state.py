"""What a worker holds for one request, and the timing records that go with it."""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from calotype.outputs import DiffusionOutput
from calotype.request import DiffusionSamplingParams, LoRAFile, Plan
from calotype.segments import Branch, SegmentSpec

if TYPE_CHECKING:
    from PIL import Image
    from torch import Generator, Tensor
    from torch.cuda import Event

T = TypeVar("T")


class Past(NamedTuple):
    """A chunked video's finished `latents`, [outputs, tokens, width]. Any context of the caller's comes first.

    The caller has been sent the first `sent` tokens, and decoding those has left the VAE with `caches`.
    """

    latents: Tensor
    sent: int = 0
    caches: Sequence[list[Any]] = ()


class Overlay(NamedTuple):
    """The caller's picture and mask, and the `region` of them into which a result is pasted."""

    picture: Image.Image
    mask: Image.Image
    region: tuple[int, int, int, int]


class BlockEffects(NamedTuple):
    """What the first block of `expert`, and the rest, added to a row's targets at its last full step."""

    expert: str
    first: Tensor
    rest: Tensor
    skips: int = 0


class Transition(NamedTuple):
    """One step of a trajectory: the latents on both sides of it, and each output's log-probability."""

    before: Tensor
    after: Tensor
    log_prob: Tensor


class TimedStage(NamedTuple):
    stage: str
    start: Event
    end: Event


@dataclass(eq=False)
class DiffusionRequestState:
    """Lives on every rank of a replica from a request's first step to its end. `latents` is [outputs, tokens, width].

    A family or runner from outside the package keeps whatever else it needs in `extra`.
    """

    request_id: str
    sampling: DiffusionSamplingParams
    prompt: str | None = None
    kv_sender_info: dict[str, Any] | None = None

    prompt_embeds: Tensor | None = None
    prompt_embeds_mask: Tensor | None = None
    txt_seq_lens: list[int] | None = None
    negative_prompt_embeds: Tensor | None = None
    negative_prompt_embeds_mask: Tensor | None = None
    negative_txt_seq_lens: list[int] | None = None
    img_shapes: list[Any] | None = None
    do_true_cfg: bool = False
    guidance: Tensor | None = None

    latents: Tensor | None = None
    timesteps: Tensor | list[Tensor] | None = None
    scheduler: Any = None
    step_index: int = 0

    chunk_index: int = 0
    step_in_chunk: int = 0
    chunk_num_steps: int | None = None
    total_chunks: int = 1

    extra: dict[str, Any] = field(default_factory=dict)
    stage_durations: dict[str, float] = field(default_factory=dict)
    peak_memory_mb: float = 0.0

    plan: Plan = field(default_factory=Plan)
    loras: tuple[LoRAFile, ...] = ()
    encoded: dict[str, Tensor] = field(default_factory=dict)
    """What the family's `encode` returned."""
    stored: dict[int | str, int] = field(default_factory=dict)
    """Tokens that are already in pages, by sequence id and by context id."""

    generators: list[Generator] = field(default_factory=list)
    """One for each output, on the CPU. They last as long as the request, and are equal on all ranks at every step."""
    past: Past | None = None
    next_caches: Sequence[list[Any]] = ()
    """What the VAE was left with by the current chunk. They join `past` once the chunk is on its way."""
    overlay: Overlay | None = None
    block_effects: dict[tuple[int, int], BlockEffects] = field(default_factory=dict)
    """For `quality="fast"`, by branch and output."""
    unread_timers: list[TimedStage] = field(default_factory=list)
    decode_checked_beside: int = -1
    """The bytes that the K/V pool could have given up when the decode was found to fit."""
    warnings: list[str] = field(default_factory=list)
    """For the caller. Each stands once, however often the request is encoded."""
    vectors_by_time: dict[float, Tensor] = field(default_factory=dict)
    """For a transformer that computes its modulation for a whole schedule."""
    position_tables: dict[Any, MutableMapping[Tensor, Tensor]] = field(default_factory=dict)
    """By transformer and by a segment's positions, for as long as those last."""
    transitions: list[Transition] = field(default_factory=list)
    """On the leader, for a request that returns its trajectory. Chunk follows chunk."""
    embeddings: dict[str, Tensor] = field(default_factory=dict)
    """Likewise, its prompts by the names of their arguments, with a batch axis and before any refining."""

    @property
    def total_steps(self) -> int:
        return len(self._schedule)

    @property
    def current_timestep(self) -> Tensor | None:
        schedule = self._schedule
        return schedule[self.step_index] if self.step_index < len(schedule) else None

    @property
    def _schedule(self) -> Tensor | list[Tensor]:
        if self.timesteps is None:
            return []
        if isinstance(self.timesteps, list) or self.timesteps.ndim:
            return self.timesteps
        return [self.timesteps]

    @property
    def time(self) -> float:
        """`current_timestep` as a number."""
        timestep = self.current_timestep
        assert timestep is not None
        return float(timestep)

    @property
    def new_request(self) -> bool:
        return self.step_index == 0 or self.timesteps is None

    @property
    def denoise_completed(self) -> bool:
        return 0 < self.total_steps <= self.step_index

    @property
    def chunk_denoise_completed(self) -> bool:
        return self.chunk_num_steps is not None and self.step_in_chunk >= self.chunk_num_steps

    @property
    def request_denoise_completed(self) -> bool:
        if self.chunk_num_steps is None:
            return self.denoise_completed
        return self.chunk_index >= self.total_chunks

    def warn(self, *messages: str) -> None:
        self.warnings += [message for message in messages if message not in self.warnings]

    def embeds(self, branch: int) -> Tensor | None:
        """The text embedding of a guidance branch."""
        return self.negative_prompt_embeds if branch else self.prompt_embeds

    def arguments(self, kind: type[T]) -> T:
        """The plan's `details` as a `kind`. For a `SegmentPlanner` that is the class of its `arguments`."""
        return kind(**self.plan.details)

    @property
    def first_branch(self) -> Branch:
        return self.plan.branches[0]

    def segments(self, branch: int) -> tuple[SegmentSpec, ...]:
        """A branch's row, as the planner described it. For a chunked request it is that of the current chunk."""
        described = self.plan.branches[branch]
        return described.chunks[self.chunk_index] if described.chunks else described.segments


def clear_pipeline_stage_durations(pipeline: Any) -> None:
    getattr(pipeline, "stage_durations", {}).clear()


def consume_pipeline_stage_durations(pipeline: Any) -> dict[str, float]:
    """The seconds that `pipeline` has recorded by stage since they were last taken, if it keeps any."""
    durations = dict(getattr(pipeline, "stage_durations", ()))
    if durations:
        clear_pipeline_stage_durations(pipeline)
    return durations


def merge_stage_durations(state: DiffusionRequestState, stage_durations: dict[str, float]) -> None:
    for stage, seconds in stage_durations.items():
        state.stage_durations[stage] = state.stage_durations.get(stage, 0.0) + seconds


def attach_stage_durations(state: DiffusionRequestState, output: DiffusionOutput) -> None:
    if state.stage_durations:
        output.stage_durations = dict(state.stage_durations)
