"""Batch keys: two requests may share a forward, or a whole pipeline call, only if their keys are equal."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

from calotype.request import DiffusionRequest


@dataclass(frozen=True, kw_only=True)
class BatchKey:
    """The fields common to both keys. `None` means that the model decides, and equals no explicit value."""

    height: int | None = None
    width: int | None = None
    num_frames: int = 1
    fps: int | None = None
    frame_rate: float | None = None
    boundary_ratio: float | None = None
    do_classifier_free_guidance: bool = False
    guidance_scale: float = 0.0
    guidance_scale_provided: bool = False
    guidance_scale_2: float | None = None
    guidance_rescale: float = 0.0
    true_cfg_scale: float | None = None
    cfg_normalize: bool = False
    num_outputs_per_prompt: int = 1
    quality: str | None = None
    lora_int_id: int | None = None
    lora_scale: float = 1.0
    condition_key: tuple[Any, ...] | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, list | tuple | dict):
                object.__setattr__(self, name, _hashable(value))

    @classmethod
    def from_request(cls, request: DiffusionRequest, per_row_fields: Collection[str] = ()) -> Self:
        """The key of `request`. The fields that its family takes per row stay at their defaults."""
        sampling = request.sampling_params
        values = sampling.extra_args | vars(sampling)
        values |= {
            "lora_int_id": request.lora_int_id,
            "lora_scale": request.loras[0].scale if len(request.loras) == 1 else None,
            "condition_key": request.batch_compatibility_key,
            "use_step_execution": request.use_step_execution,
        }
        names = (field.name for field in dataclasses.fields(cls) if field.name not in per_row_fields)
        return cls(**{name: values[name] for name in names if values.get(name) is not None})


@dataclass(frozen=True, kw_only=True)
class StepBatchSamplingParamsKey(BatchKey):
    """Who may share one denoising forward. Step count and progress are absent, so requests join in mid-flight."""

    resolution: int | str | None = None
    use_step_execution: bool = True


@dataclass(frozen=True, kw_only=True)
class RequestBatchSamplingParamsKey(BatchKey):
    """Who may share a whole pipeline call, from the first step to the decoded output."""

    resolution: int = 640
    num_inference_steps: int | None = None
    sigmas: list[float] | None = None
    eta: float = 0.0
    strength: float | None = None
    guidance_scale_2_provided: bool = False
    max_sequence_length: int | None = None
    decode_timestep: float | list[float] | None = None
    decode_noise_scale: float | list[float] | None = None
    output_type: str | None = None
    layers: int = 4
    use_en_prompt: bool = False
    sample_solver: str | None = None
    flow_shift: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sample_solver is not None:
            object.__setattr__(self, "sample_solver", str(self.sample_solver).strip().lower())
        if self.flow_shift is not None:
            object.__setattr__(self, "flow_shift", float(self.flow_shift))


def _hashable(value: Any) -> Any:
    if isinstance(value, dict):
        return tuple(sorted((str(name), _hashable(item)) for name, item in value.items()))
    if isinstance(value, list | tuple):
        return tuple(_hashable(item) for item in value)
    return value
