"""What clients are told about the model."""

import dataclasses

from calotype.config import DiffusionConfig
from calotype.inputs.planner import Planner
from calotype.ipc.messages import ModelInfo


def model_info(planner: Planner, config: DiffusionConfig) -> ModelInfo:
    return ModelInfo(
        pipeline=planner.checkpoint.pipeline,
        output_kind=planner.output_kind,
        arguments=tuple(planner.argument_names()),
        known_words=tuple(planner.known_words),
        config=dataclasses.replace(config, engine_backend="default"),
        default_steps=planner.default_steps(),
        picture_names=tuple(sorted(planner.picture_names)),
        video_names=tuple(sorted(planner.video_names)),
        defaults=planner.plain_defaults(),
        frame_rate=planner.frame_rate,
        frame_multiple=planner.frame_multiple,
        has_alpha=planner.color_format == "RGBA",
    )
