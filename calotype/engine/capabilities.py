"""What a model can do, answered from its family's declarations without loading weights or torch.

A `model_class_name` is a diffusers pipeline's class name, or the import path of a user's own planner.
"""

from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError
from calotype.inputs.checkpoint import Checkpoint
from calotype.inputs.planner import Capabilities
from calotype.models.registry import planner_class


def supports_request_batch(od_config: DiffusionConfig) -> bool:
    """Whether several requests can share one whole pipeline call."""
    return bool(_of_config(od_config).supports_request_batch)


def supports_request_cancellation(od_config: DiffusionConfig) -> bool:
    """Whether an abort can stop a whole pipeline call early."""
    return _of_config(od_config).supports_request_cancellation is True


def supports_multimodal_input(od_config: DiffusionConfig) -> tuple[bool, bool]:
    """Whether the model takes pictures, and whether it takes audio."""
    capabilities = _of_config(od_config)
    return bool(capabilities.support_image_input), bool(capabilities.support_audio_input)


def supports_audio_output(model_class_name: str) -> bool:
    return bool(_of_class(model_class_name).support_audio_output)


def image_color_format(model_class_name: str) -> str:
    """The mode in which the model reads pictures."""
    return _of_class(model_class_name).color_format


def get_dummy_run_num_frames(model_class_name: str, supports_audio_input: bool) -> int:
    """The frames of the warm-up request. Zero means that there is none."""
    capabilities = _of_class(model_class_name)
    if capabilities.dummy_run_num_frames is not None:
        return capabilities.dummy_run_num_frames
    return 2 if supports_audio_input or capabilities.support_audio_output else 1


def _of_class(model_class_name: str) -> Capabilities:
    is_import_path = any(separator in model_class_name for separator in ".:")
    return planner_class(model_class_name, model_class_name if is_import_path else None).capabilities(model_class_name)


def _of_config(od_config: DiffusionConfig) -> Capabilities:
    try:
        pipeline = Checkpoint.find(od_config.model, od_config.revision, index_only=True).pipeline
    except InvalidRequestError:
        pipeline = ""
    return planner_class(pipeline, od_config.family).capabilities(pipeline)
