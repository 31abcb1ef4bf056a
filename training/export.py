"""Writes the checkpoint as a plain diffusers folder, with its generation defaults."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import diffusers
import transformers

from calotype.bench import checkpoints
from calotype.inputs.checkpoint import DEFAULTS_FILE, DEFAULTS_VERSION
from calotype.loader.processors import without_video
from training.scenes import COLOURS, SHAPES, SIZE
from training.transformer_stage import LAST_TIME

DEFAULTS = {"output_resolution": SIZE, "num_inference_steps": 12, "true_cfg_scale": 2.0, "negative_prompt": " "}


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
        processor=without_video(transformers.Qwen3VLProcessor)(images, tokenizer, tokenizer.chat_template),
        transformer=transformer.half(),
    )
    checkpoints.save(pipeline, out)
    # The files are float16 to be small. transformers would run in that, beside the float32 of the diffusers parts.
    encoder = out / "text_encoder" / "config.json"
    encoder.write_text(encoder.read_text("utf-8").replace('"float16"', '"float32"'), "utf-8")
    content = {"version": DEFAULTS_VERSION, "defaults": DEFAULTS, "known_words": [*SHAPES, *COLOURS]}
    (out / DEFAULTS_FILE).write_text(json.dumps(content, indent=2) + "\n", "utf-8")
