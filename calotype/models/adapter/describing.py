"""Learning what a loaded pipeline can do. Pipelines share no interface, so this has to probe."""

import ast
import dataclasses
import inspect
import math
import re
from collections.abc import Mapping
from typing import Any

import diffusers

from calotype.models.adapter import previews
from calotype.models.adapter.contract import OWN, Report
from calotype.models.adapter.loras import needs_own_loader
from calotype.models.adapter.modular import CalledAsPlain, modular_signature
from calotype.models.adapter.source import Signature, read_call
from calotype.models.adapter.tasks import Task
from calotype.outputs import USUAL_FPS

_SAMPLING_RATES = (
    "vocoder.config.output_sampling_rate",
    "vocoder.config.sampling_rate",
    "audio_vae.config.sampling_rate",
    "audio_vae.config.sample_rate",
    "sound_tokenizer.config.sampling_rate",
    "vae.config.sampling_rate",
    "vae.config.sample_rate",
)
_ENLARGES = re.compile("Upscale|SuperResolution")


def describe_tasks(tasks: Mapping[str, Task], ip_adapter_scale: float | None, may_pause: bool) -> Report:
    """`ip_adapter_scale` is the default, if there are IP-Adapters."""
    own = tasks[OWN].pipeline
    stride = _number(own, "vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_scale_factor")
    patch = _find(own, "transformer.config.patch_size")
    patch = patch[-1] if isinstance(patch, list | tuple) else patch
    side = _number(own, "default_sample_size", "unet.config.sample_size", "transformer.config.sample_size")
    lacks_peft = needs_own_loader(own) and not diffusers.utils.is_peft_available()
    why_no_lora = "its loader needs `pip install peft`" if lacks_peft else None
    signatures = {name: _signature_of(task, ip_adapter_scale) for name, task in tasks.items()}
    return Report(
        signatures,
        side_multiple=math.lcm(stride * (patch or 1), _number(own, "image_processor.config.vae_scale_factor")),
        usual_side=side * stride if side > 1 else None,
        audio_tokens=side,
        can_tile=_find(own, "vae.use_tiling") is not None,
        can_preview=signatures[OWN].reports_steps and previews.can_decode(own),
        gives_latents=not isinstance(own, CalledAsPlain),
        why_no_lora=why_no_lora if _find(own, "load_lora_weights") else "it has no LoRA loader",
        why_no_scheduler="its two solvers must keep in step" if "audio_scheduler" in own.components else None,
        may_pause=may_pause,
        frame_rate=frame_rate(own),
        frame_multiple=_number(own, "vae_scale_factor_temporal", "vae_temporal_compression_ratio"),
    )


def frame_rate(pipeline: Any) -> float:
    return getattr(pipeline, "fps", USUAL_FPS)


def sampling_rate(pipeline: Any) -> int | None:
    return next(filter(None, (_find(pipeline, path) for path in _SAMPLING_RATES)), None)


def _signature_of(task: Task, ip_adapter_scale: float | None) -> Signature:
    pipeline = task.pipeline
    signature = modular_signature(pipeline) if isinstance(pipeline, CalledAsPlain) else _plain_signature(pipeline)
    defaults = {name: _as_sent(default) for name, default in signature.defaults.items() if _is_plain(default)}
    signature = dataclasses.replace(signature, defaults=defaults)
    if task.image_controls:
        signature = signature.renaming("image", "control_image")

    if "ControlNetUnion" in signature.pipeline:  # its default of None fails
        signature = dataclasses.replace(signature, required=[*signature.required, "control_mode"])

    types = signature.types
    if "image" in types and "height" not in types and not _ENLARGES.search(signature.pipeline):
        signature = signature.supplying("height", "int").supplying("width", "int")
    if "guidance_scale" not in types and (scale := _find(pipeline, "guider.config.guidance_scale")) is not None:
        signature = signature.supplying("guidance_scale", "float", float(scale))
    if "ip_adapter_image" in types and ip_adapter_scale is not None:
        signature = signature.supplying("ip_adapter_scale", "float | list[Any] | dict", ip_adapter_scale)
    return signature


def _plain_signature(pipeline: Any) -> Signature:
    source = "class Pipeline:\n" + inspect.getsource(pipeline.__call__)
    call = next(node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
    defaults = {name: parameter.default for name, parameter in inspect.signature(pipeline.__call__).parameters.items()}
    return dataclasses.replace(read_call(type(pipeline).__name__, call), defaults=defaults)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else type(value) in (bool, int, float, str)


def _as_sent(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _find(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner


def _number(pipeline: Any, *paths: str) -> int:
    """The first of these attributes that is an integer, else 1."""
    return next((value for path in paths if isinstance(value := _find(pipeline, path), int)), 1)
