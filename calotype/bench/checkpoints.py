"""Random-weight checkpoints in the published on-disk layout."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from diffusers import DiffusionPipeline

from calotype.bench.builders import flux, krea2, qwen, wan, z_image

BUILDERS: dict[str, Callable[[int, str], DiffusionPipeline]] = {
    "qwen-image-2.1": qwen.build_qwen_image_21,
    "qwen-image": qwen.build_qwen_image_1,
    "flux1": flux.build_flux1,
    "flux2": flux.build_flux2,
    "flux2-klein": partial(flux.build_flux2_klein, kv=False),
    "flux2-klein-kv": partial(flux.build_flux2_klein, kv=True),
    "flux3": flux.build_flux3,
    "flux3-distilled": partial(flux.build_flux3, distilled=True),
    "z-image": z_image.build_z_image,
    "krea2": krea2.build_krea2,
    "wan": partial(wan.build_wan, two_experts=False),
    "wan2.2": partial(wan.build_wan, two_experts=True),
    "wan-i2v": wan.build_wan_with_clip,
    "anyflow-far": wan.build_anyflow_far,
}


def save(pipeline: DiffusionPipeline, out: Path, **options: Any) -> None:
    pipeline.save_pretrained(str(out), **options)
    for config in out.glob("*/processor_config.json"):
        kind = json.loads(config.read_text("utf-8"))["processor_class"]
        if kind.startswith("Qwen"):  # on disk it has its video part, as in the published checkpoints
            update_json(config, video_processor={"video_processor_type": kind.replace("Processor", "VideoProcessor")})


def save_without_transformer(pipeline: DiffusionPipeline, out: Path, dimensions: dict[str, Any]) -> None:
    """A checkpoint for `load_format="random"`, whose transformer is only a config with these `dimensions`."""
    save(pipeline, out)
    (out / "transformer" / "diffusion_pytorch_model.safetensors").unlink()
    update_json(out / "transformer" / "config.json", **dimensions)


def update_json(path: Path, **changes: Any) -> None:
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | changes, indent=2) + "\n", "utf-8")
