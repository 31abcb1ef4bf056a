"""LoRAs for a pipeline whose own loader does more than add to layers, and so must be the one to load them."""

import inspect
import re
from typing import Any

import safetensors.torch
import torch

from calotype.errors import InvalidRequestError, describe
from calotype.inputs.weight_files import open_safetensors
from calotype.layers.quant import PackedLinear
from calotype.loader.layouts import table_of
from calotype.loader.lora.keys import group_keys
from calotype.loader.names import OwnNames, Section, list_names
from calotype.request import LoRAFile


def needs_own_loader(pipeline: Any) -> bool:
    """FLUX.1's control LoRAs widen the model's input, and a checkpoint's own code may do anything."""
    loader = getattr(type(pipeline), "load_lora_weights", None)
    is_foreign = loader is not None and not loader.__module__.startswith("diffusers.")
    return is_foreign or re.match("FluxControl(?!Net)", type(pipeline).__name__) is not None


class PipelineLoRAs:
    """One set is loaded at a time."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._active: tuple[LoRAFile, ...] = ()
        self._warnings: list[str] = []

    def activate(self, files: tuple[LoRAFile, ...]) -> list[str]:
        if files == self._active:
            return self._warnings
        names = [f"lora{index}" for index in range(len(files))]
        with torch.inference_mode(False), torch.no_grad():  # weights must stay ordinary tensors
            self._unload()
            try:
                for name, file in zip(names, files, strict=True):
                    self._load(name, file)
            except Exception as error:  # the converters raise whatever they stumble on
                self._unload()
                raise InvalidRequestError(f"cannot use the LoRA {file.path} ({describe(error)})") from error
            if files:
                self._pipeline.set_adapters(names, [file.scale for file in files])
        self._active = files
        return self._warnings

    def _load(self, name: str, file: LoRAFile) -> None:
        if file.target is not None:
            raise ValueError("this pipeline's own loader takes no target")
        models = [model for model in self._pipeline.components.values() if isinstance(model, torch.nn.Module)]
        if any(isinstance(module, PackedLinear) for model in models for module in model.modules()):
            raise ValueError("this pipeline's own loader cannot adapt quantised layers")
        path = file.location
        with open_safetensors(path) as opened:
            layers, unknown = group_keys(opened.keys(), self._pipeline.components)
        if file.memory is not None:
            self._pipeline.load_lora_weights(safetensors.torch.load_file(path), adapter_name=name)
        else:  # by its name, so that its metadata is read too
            self._pipeline.load_lora_weights(
                str(path.parent), weight_name=path.name, adapter_name=name, use_safetensors=True
            )

        adapted = set()
        tables = []
        for model in models:
            tables.append(table_of(type(model).__name__))
            adapted |= {key.removesuffix(f".lora_A.{name}") for key, _ in model.named_modules() if key.endswith(name)}
        if not adapted:
            raise ValueError("it matches no layer of this model")
        own_names = OwnNames(adapted)
        for layer in layers:
            sections = next(filter(None, (table.sections(layer.layer) for table in tables)), [Section(layer.layer)])
            is_adapted = all(own_names.find(section.name) for section in sections)
            unknown += [key for part, key in layer.keys.items() if not _is_applied(part, is_adapted)]
        if unknown:
            self._warnings.append(
                f"the LoRA {file.path}: the pipeline's own loader may leave out {list_names(unknown)}"
            )

    def _unload(self) -> None:
        restores = "reset_to_overwritten_params"  # the layers that were widened
        offered = inspect.signature(self._pipeline.unload_lora_weights).parameters
        self._pipeline.unload_lora_weights(**{restores: True} if restores in offered else {})
        self._active = ()
        self._warnings = []


def _is_applied(part: str, is_adapted: bool) -> bool:
    return part == "replacement" or (is_adapted and part in ("down", "up", "up_bias", "alpha", "magnitude"))
