"""The workers: request state, K/V pages, the denoising loop and parallel groups."""

from calotype.models.base.state import (
    DiffusionRequestState,
    attach_stage_durations,
    clear_pipeline_stage_durations,
    consume_pipeline_stage_durations,
    merge_stage_durations,
)
from calotype.outputs import BaseRunnerOutput, BatchRunnerOutput, RunnerOutput
from calotype.runner.kv_backend import DiffusionKVIdentity, DiffusionKVModelRunnerBackend, DiffusionKVSnapshot
from calotype.runner.model_runner import DiffusionModelRunner, collective

__all__ = [
    "BaseRunnerOutput",
    "BatchRunnerOutput",
    "DiffusionKVIdentity",
    "DiffusionKVModelRunnerBackend",
    "DiffusionKVSnapshot",
    "DiffusionModelRunner",
    "DiffusionRequestState",
    "RunnerOutput",
    "attach_stage_durations",
    "clear_pipeline_stage_durations",
    "collective",
    "consume_pipeline_stage_durations",
    "merge_stage_durations",
]
