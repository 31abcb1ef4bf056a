"""What a worker holds for one request, and the timing records that go with it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from calotype.outputs import DiffusionOutput
from calotype.request import DiffusionSamplingParams, LoRAFile, Plan

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(eq=False)
class DiffusionRequestState:
    """Lives on every rank of a replica from a request's first cycle to its end. `latents` is [outputs, tokens, width].

    A family keeps whatever else it needs in `extra`.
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

    @property
    def total_steps(self) -> int:
        if self.timesteps is None:
            return 0
        return len(self.timesteps) if isinstance(self.timesteps, list) or self.timesteps.ndim else 1

    @property
    def current_timestep(self) -> Tensor | None:
        timesteps = self.timesteps
        if timesteps is None or self.step_index >= self.total_steps:
            return None
        return timesteps[self.step_index] if isinstance(timesteps, list) or timesteps.ndim else timesteps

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
        return self.denoise_completed if self.chunk_num_steps is None else self.chunk_index >= self.total_chunks

    def embeds(self, branch: int) -> Tensor | None:
        """The text embedding of a guidance branch."""
        return self.negative_prompt_embeds if branch else self.prompt_embeds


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
