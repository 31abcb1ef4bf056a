"""What clients are told about the model."""

import dataclasses

import msgspec

from calotype.config import DiffusionConfig
from calotype.inputs.planner import Planner
from calotype.ipc.messages import ModelInfo


def model_info(planner: Planner, config: DiffusionConfig) -> ModelInfo:
    # A family's default may be any object, such as a sentinel that it settles for each request.
    defaults = msgspec.to_builtins(planner.plain_defaults(), enc_hook=lambda _: None)
    return ModelInfo(
        pipeline=planner.checkpoint.pipeline,
        output_kind=planner.output_kind,
        arguments=tuple(planner.argument_names()),
        known_words=tuple(planner.known_words),
        config=dataclasses.replace(config, engine_backend="default"),
        default_steps=planner.default_steps(),
        picture_names=tuple(sorted(planner.picture_names)),
        video_names=tuple(sorted(planner.video_names)),
        defaults=defaults,
        frame_rate=planner.frame_rate,
        frame_multiple=planner.frame_multiple,
        has_alpha=planner.color_format == "RGBA",
    )
