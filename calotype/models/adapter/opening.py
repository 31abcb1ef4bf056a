"""Opening a diffusers pipeline and learning what it can do. Pipelines share no interface, so this has to probe."""

import ast
import contextlib
import dataclasses
import inspect
import json
import math
import re
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import diffusers
import transformers
from torch import nn

from calotype.errors import InvalidRequestError, describe
from calotype.inputs.checkpoint import INDEX_FILE, Checkpoint
from calotype.inputs.tokenizer import require_sentencepiece
from calotype.loader.components import Loader, pipeline_class, require_vocabulary
from calotype.loader.processors import takes_video, without_video
from calotype.memory.shortage import is_out_of_memory
from calotype.models.adapter.loras import needs_own_loader
from calotype.models.adapter.plan import OWN, Report
from calotype.models.adapter.source import Signature, read_call

_SIBLINGS = {"mask_image": "Inpaint", "image": "Img2Img"}  # the first whose input is given serves the request


def open_pipelines(loader: Loader) -> dict[str, Any]:
    """The checkpoint's pipeline, and its inpainting and image-to-image siblings on the same weights, by task."""
    own = _open(loader)
    pipelines = {}
    stem = re.sub("(Img2Img|Inpaint)?Pipeline$", "", type(own).__name__)
    for task, infix in _SIBLINGS.items():
        if type(own).__module__.startswith("diffusers.") and task not in inspect.signature(own.__call__).parameters:
            sibling = getattr(diffusers, f"{stem}{infix}Pipeline", None)
            wanted = inspect.signature(sibling).parameters if sibling else {}
            parts = {name: part for name, part in (dict(own.config) | own.components).items() if name in wanted}
            if sibling and all(name in parts or p.default is not p.empty for name, p in wanted.items()):
                pipelines[task] = sibling(**parts)
    return pipelines | {OWN: own}


def _open(loader: Loader) -> Any:
    checkpoint = loader.checkpoint
    try:
        parts = load_models(loader)
        parts |= _load_processors(loader, parts)
        loader.announce("loading the pipeline")
        others = [checkpoint.entry(name) for name in checkpoint.component_names() if name not in parts]
        with _as_one_folder(checkpoint) as folder:
            pipeline = pipeline_class(checkpoint.pipeline).from_pretrained(
                folder,
                dtype=loader.dtype,
                variant=next((entry.variant for entry in others if entry and entry.variant), None),
                use_safetensors=True,
                local_files_only=True,
                trust_remote_code=loader.config.trust_remote_code,
                **parts,
            )
    except Exception as error:  # each library has its own types for a bad file
        if isinstance(error, InvalidRequestError) or is_out_of_memory(error):
            raise
        raise InvalidRequestError(
            f"diffusers {diffusers.__version__} cannot open {checkpoint.path}; check that the checkpoint is complete "
            f"and that this release knows {checkpoint.pipeline} ({describe(error)})"
        ) from error
    for name, part in pipeline.components.items():
        if isinstance(part, transformers.PreTrainedTokenizerBase):
            require_vocabulary(part, checkpoint.locate(name))
    if not loader.components_on_host:
        return pipeline.to(loader.weights_device)
    for name, part in pipeline.components.items():
        if isinstance(part, nn.Module) and name not in loader.components_on_host:
            part.to(loader.weights_device)
    return pipeline


def load_models(loader: Loader) -> dict[str, Any]:
    """diffusers would leave missing tensors random. An encoder that is left out is None."""
    loader = dataclasses.replace(loader, generates_text=True)
    models = dict.fromkeys(loader.checkpoint.left_out)
    for name in loader.checkpoint.component_names():
        if name not in models and (stock := _stock_class(loader, name)) and issubclass(stock, nn.Module):
            models[name] = loader.model(name)
    return models


def _load_processors(loader: Loader, models: Collection[str]) -> dict[str, Any]:
    """Those that diffusers could not load. It also checks the other components that are no models."""
    checkpoint = loader.checkpoint
    processors = {}
    for name in checkpoint.component_names():
        if name in models:
            continue
        require_sentencepiece(checkpoint.locate(name))
        if checkpoint.single_file(name):
            raise InvalidRequestError(f"the {name}, a {checkpoint.index[name][1]}, can be replaced only by a folder")
        stock = _stock_class(loader, name)
        if stock and takes_video(stock) and not transformers.utils.is_torchvision_available():
            processors[name] = without_video(stock).from_pretrained(checkpoint.locate(name))
    return processors


def _stock_class(loader: Loader, name: str) -> Any:
    """None for the checkpoint's own code, and for feature extractors, which diffusers renames."""
    library, class_name = loader.checkpoint.index[name]
    is_stock = library in ("diffusers", "transformers") and "Extractor" not in class_name
    return loader.stock_class(name) if is_stock else None


@contextlib.contextmanager
def _as_one_folder(checkpoint: Checkpoint) -> Iterator[Path]:
    """diffusers opens only a folder that has a plain index and all components. So one is made of links, if need be."""
    if not checkpoint.components and not checkpoint.is_modular:
        yield checkpoint.path
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / INDEX_FILE).write_text(json.dumps(checkpoint.index))
        for component in checkpoint.component_names():
            (folder / component).symlink_to(checkpoint.locate(component))
        for code in checkpoint.path.glob("*.py"):
            (folder / code.name).symlink_to(code)
        yield folder


def describe_pipelines(pipelines: dict[str, Any]) -> Report:
    own = pipelines[OWN]
    stride = _number(own, "vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_scale_factor")
    patch = _find(own, "transformer.config.patch_size")
    patch = patch[-1] if isinstance(patch, list | tuple) else patch
    side = _number(own, "default_sample_size", "unet.config.sample_size", "transformer.config.sample_size")
    lacks_peft = needs_own_loader(own) and not diffusers.utils.is_peft_available()
    why_no_lora = "its loader needs `pip install peft`" if lacks_peft else None
    return Report(
        {task: _signature(pipeline) for task, pipeline in pipelines.items()},
        side_multiple=math.lcm(stride * (patch or 1), _number(own, "image_processor.config.vae_scale_factor")),
        frame_multiple=_number(own, "vae_scale_factor_temporal", "vae_temporal_compression_ratio"),
        usual_side=side * stride if side > 1 else None,
        audio_tokens=side,
        can_tile=_find(own, "vae.use_tiling") is not None,
        why_no_lora=why_no_lora if _find(own, "load_lora_weights") else "it has no LoRA loader",
    )


def sampling_rate(pipeline: Any) -> int | None:
    return _find(pipeline, "vocoder.config.sampling_rate") or _find(pipeline, "vae.config.sampling_rate")


def _signature(pipeline: Any) -> Signature:
    source = "if True:\n" + inspect.getsource(pipeline.__call__)  # which makes the indentation legal
    call = next(node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
    defaults = {
        name: list(default) if isinstance(default, tuple) else default
        for name, parameter in inspect.signature(pipeline.__call__).parameters.items()
        if _is_plain(default := parameter.default)
    }
    return dataclasses.replace(read_call(type(pipeline).__name__, call), defaults=defaults)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else type(value) in (bool, int, float, str)


def _find(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner


def _number(pipeline: Any, *paths: str) -> int:
    """The first of these attributes that is an integer, else 1."""
    return next((value for path in paths if isinstance(value := _find(pipeline, path), int)), 1)
