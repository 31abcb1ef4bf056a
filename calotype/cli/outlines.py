"""A model's planner, made from its small files alone."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from calotype.config import DiffusionConfig
from calotype.inputs.checkpoint import Checkpoint
from calotype.inputs.hub_outline import Outline
from calotype.inputs.planner import Planner
from calotype.models.registry import choose_planner


@contextlib.contextmanager
def planner_without_weights(config: DiffusionConfig) -> Iterator[tuple[Planner, list[Outline]]]:
    """Yields it with an outline of each hub repository that it reads. No weights are downloaded."""
    outlines: list[Outline] = []
    with tempfile.TemporaryDirectory() as scratch:

        def open_outline(repo_id: str, revision: str | None) -> Outline:
            outlines.append(Outline(repo_id, revision, Path(scratch, str(len(outlines)))))
            return outlines[-1]

        checkpoint = Checkpoint.find(
            config.model, config.revision, components=config.components, variant=config.variant, hub=open_outline
        )
        yield choose_planner(checkpoint, config)(checkpoint, config), outlines
