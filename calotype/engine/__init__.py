"""The engine: intake, the core's loop and worker supervision. It loads no torch."""

from calotype.config import DiffusionConfig
from calotype.engine.capabilities import (
    get_dummy_run_num_frames,
    image_color_format,
    supports_audio_output,
    supports_multimodal_input,
    supports_request_batch,
    supports_request_cancellation,
)
from calotype.engine.engine import DiffusionEngine, DiffusionExecutionMode, logger
from calotype.outputs import DiffusionOutput, RequestOutput
from calotype.request import DiffusionRequest, DiffusionSamplingParams

__all__ = [
    "DiffusionConfig",
    "DiffusionEngine",
    "DiffusionExecutionMode",
    "DiffusionOutput",
    "DiffusionRequest",
    "DiffusionSamplingParams",
    "RequestOutput",
    "get_dummy_run_num_frames",
    "image_color_format",
    "logger",
    "supports_audio_output",
    "supports_multimodal_input",
    "supports_request_batch",
    "supports_request_cancellation",
]
