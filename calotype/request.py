"""A request as it enters the engine, and the plan that intake adds to it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from calotype.handle import TensorHandle
from calotype.kv import DiffusionKVRequest
from calotype.segments import Branch

RESERVED_ID_PREFIX = "calotype-startup-"
"""Of the engine's own requests."""

IN_MEMORY = "tensors:"
"""How the name begins under which a LoRA that was given as tensors travels among a request's inputs."""

Inputs = dict[str, TensorHandle | list[TensorHandle]]


def all_handles(inputs: Inputs) -> list[TensorHandle]:
    handles = []
    for value in inputs.values():
        handles += value if isinstance(value, list) else [value]
    return handles


@dataclass
class DiffusionSamplingParams:
    """A call's arguments. `None` means unset; whatever has no field here goes in `extra_args`."""

    height: int | None = None
    width: int | None = None
    num_frames: int | None = None
    num_inference_steps: int | None = None
    sigmas: list[float] | None = None
    timesteps: list[float] | None = None
    guidance_scale: float | None = None
    guidance_scale_2: float | None = None
    true_cfg_scale: float | None = None
    max_sequence_length: int | None = None
    num_outputs_per_prompt: int | None = None
    seed: int | None = None
    output_type: str | None = None
    output_device: str | None = None
    lora: Any = None
    quality: str | None = None
    vae_tiling: bool | None = None
    preview_every: int | None = None
    extra_args: dict[str, Any] = field(default_factory=dict)

    # Not arguments of a call: where the schedule starts, and what intake concluded.
    step_index: int = 0
    guidance_scale_provided: bool = False
    guidance_scale_2_provided: bool = False
    do_classifier_free_guidance: bool = False

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> DiffusionSamplingParams:
        named = {name: value for name, value in arguments.items() if name in _ARGUMENT_FIELDS}
        return cls(**named, extra_args={name: value for name, value in arguments.items() if name not in named})

    def arguments(self) -> dict[str, Any]:
        """The inverse of `from_arguments`, without the unset fields."""
        named = {name: value for name in _ARGUMENT_FIELDS if (value := getattr(self, name)) is not None}
        return named | self.extra_args

    @property
    def num_steps(self) -> int:
        """The length of the schedule, however it was given."""
        schedule = self.timesteps if self.timesteps is not None else self.sigmas
        return len(schedule) if schedule is not None else self.num_inference_steps or 0

    @property
    def seeds(self) -> list[int]:
        """One per output."""
        assert self.seed is not None, "intake settles the seed"
        return [self.seed + output for output in range(self.num_outputs_per_prompt or 1)]


_FIELDS = [field.name for field in dataclasses.fields(DiffusionSamplingParams)]
_ARGUMENT_FIELDS = tuple(_FIELDS[: _FIELDS.index("extra_args")])


@dataclass(frozen=True)
class LoRAFile:
    """One LoRA. `fingerprint` changes whenever the file does. `target` is the expert that the caller named.

    A file that lies in `memory` has only a name for a `path`.
    """

    path: str
    fingerprint: str
    scale: float = 1.0
    target: str | None = None
    memory: TensorHandle | None = field(default=None, compare=False)

    @property
    def location(self) -> Path:
        """Where to read it."""
        return Path(self.memory.memfd.path if self.memory and self.memory.memfd else self.path)

    def as_entry(self) -> Any:
        """As the argument `lora` takes it."""
        if self.target is None:
            return [self.path, self.scale]
        return {"path": self.path, "scale": self.scale, "target": self.target}


@dataclass(frozen=True)
class Chunk:
    """One stretch of a chunked video: the tokens of history that it reads, and its own."""

    history_len: int
    target_len: int


@dataclass(frozen=True)
class Rollout:
    """What a trainer has asked for. `noisy_steps` counts from the first step that runs, of each chunk."""

    noise_level: float
    noisy_steps: tuple[int, int]
    returns_trajectory: bool
    trajectory_bytes: int


@dataclass(frozen=True)
class Plan:
    """What a request will cost, in tokens of a forward, and what its family worked out for the workers.

    A chunked request runs its whole schedule once per chunk and is decoded chunk by chunk.
    `branches` has its tokens, if its planner states them as segments. `details` holds the planner's own plain values.
    `pauses` estimates after how many steps a pipeline's own loop will pause. With 0 it never does.
    """

    step_tokens: int = 1
    encode_tokens: int = 0
    decode_tokens: int = 0
    chunks: tuple[Chunk, ...] = ()
    details: dict[str, Any] = field(default_factory=dict)
    branches: tuple[Branch, ...] = ()
    num_branches: int = 1
    pauses: int = 0
    rollout: Rollout | None = None

    @property
    def returns_trajectory(self) -> bool:
        return self.rollout is not None and self.rollout.returns_trajectory

    @property
    def trajectory_bytes(self) -> int:
        return 0 if self.rollout is None else self.rollout.trajectory_bytes


@dataclass
class DiffusionRequest:
    """One prompt with its arguments. Pictures and tensors go in `inputs`, by argument name."""

    request_id: str
    prompt: str | None = None
    sampling_params: DiffusionSamplingParams = field(default_factory=DiffusionSamplingParams)
    inputs: Inputs = field(default_factory=dict)
    priority: int = 0
    use_step_execution: bool = True
    emit_request_lifecycle: bool = False
    emit_progress: bool = False

    # Filled in by intake and routing.
    plan: Plan = field(default_factory=Plan)
    loras: tuple[LoRAFile, ...] = ()
    lora_int_id: int | None = None
    batch_compatibility_key: tuple[Any, ...] | None = None
    diffusion_kv_requests: tuple[DiffusionKVRequest, ...] = ()
    kv_sender_info: dict[str, Any] | None = None
    client_id: int | None = None  # whose budget it counts against; None is the program that hosts the engine
    warnings: tuple[str, ...] = ()

    @property
    def total_steps(self) -> int:
        """The denoising steps that it will run, over all chunks."""
        sampling = self.sampling_params
        return sampling.num_steps * max(1, len(self.plan.chunks)) - sampling.step_index

    def handles(self, name: str) -> list[TensorHandle]:
        """The input `name` as a list, empty if it was not given."""
        value = self.inputs.get(name, [])
        return value if isinstance(value, list) else [value]

    def with_handles(self, replace: Callable[[str, int, TensorHandle], TensorHandle]) -> DiffusionRequest:
        """A copy with `replace(name, index, handle)` in place of each input."""
        inputs: Inputs = {}
        for name, value in self.inputs.items():
            handles = [replace(name, index, handle) for index, handle in enumerate(self.handles(name))]
            inputs[name] = handles if isinstance(value, list) else handles[0]
        return dataclasses.replace(self, inputs=inputs)
