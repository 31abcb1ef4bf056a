"""Writes and opens the checkpoint as a plain diffusers folder, with or without torchvision."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from training.transformer_stage import LAST_TIME


class StillProcessor(transformers.Qwen3VLProcessor):
    """The stock processor less its video part, which needs torchvision. Parts are read from this signature."""

    def __init__(self, image_processor: Any = None, tokenizer: Any = None, chat_template: str | None = None) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template)


def _amend(path: Path, changes: dict[str, Any]) -> None:
    settings = json.loads(path.read_text("utf-8"))
    path.write_text(json.dumps({**settings, **changes}, indent=2, sort_keys=True) + "\n", "utf-8")


def save(out: Path, tokenizer: Any, text_encoder: Any, vae: Any, transformer: Any) -> None:
    # One vision token must cover two by two latent tokens, so the processor may not resize.
    images = transformers.Qwen2VLImageProcessorPil(
        size={"shortest_edge": 32**2, "longest_edge": 4096**2},
        patch_size=16,
        merge_size=2,
        image_mean=[0.5, 0.5, 0.5],
        image_std=[0.5, 0.5, 0.5],
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, base_shift=0.5, max_shift=0.9, max_image_seq_len=8192, shift_terminal=LAST_TIME
    )
    pipeline: Any = diffusers.QwenImage21Pipeline(
        scheduler=scheduler,
        vae=vae.half(),
        text_encoder=text_encoder.half(),
        processor=StillProcessor(images, tokenizer, tokenizer.chat_template),
        transformer=transformer.half(),
    )
    pipeline.save_pretrained(out)
    # The folder must name only stock classes.
    name = transformers.Qwen3VLProcessor.__name__
    video = {"video_processor_type": "Qwen3VLVideoProcessor"}
    _amend(out / "model_index.json", {"processor": ["transformers", name]})
    _amend(out / "processor/tokenizer_config.json", {"processor_class": name})
    _amend(out / "processor/processor_config.json", {"processor_class": name, "video_processor": video})


def load(folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    processor = StillProcessor.from_pretrained(folder / "processor")
    pipeline = diffusers.QwenImage21Pipeline.from_pretrained(folder, processor=processor, dtype=dtype)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
