"""The LoRAs that a worker has loaded, and which of them are in effect."""

from collections.abc import Iterator
from pathlib import Path

import torch
from cachetools import LRUCache

from calotype.errors import InvalidRequestError, describe
from calotype.inputs.lora_files import fingerprint
from calotype.layers.linear import Linear, LinearPart, Weight
from calotype.layers.lora import AppliedLoRAs, LoRA
from calotype.loader.lora import LoRATensors, refuse
from calotype.logs import get_logger
from calotype.models.base.family import NativeFamily
from calotype.request import LoRAFile

logger = get_logger(__name__)


class LoRACache:
    """Keeps the `capacity` most recently used files, sliced for this rank."""

    def __init__(self, family: NativeFamily, capacity: int, *, is_leader: bool) -> None:
        self._family = family
        self._is_leader = is_leader
        self._loaded: LRUCache[str, LoRA] = LRUCache(capacity)
        self._applied = AppliedLoRAs([])
        self.active: tuple[LoRAFile, ...] = ()

    def load(self, file: LoRAFile) -> LoRA:
        if file.fingerprint not in self._loaded:
            try:
                self._loaded[file.fingerprint] = self._read(file)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # safetensors and diffusers' converters raise whatever they stumble on
                cause = str(error) if isinstance(error, ValueError) else describe(error)
                raise InvalidRequestError(f"cannot use the LoRA {file.path}: {cause[:500]}") from error
        return self._loaded[file.fingerprint]

    def activate(self, files: tuple[LoRAFile, ...]) -> None:
        """Make the model compute with exactly these."""
        if files == self.active:
            return
        loras = [(self.load(file), file.scale) for file in files]
        self._applied.remove()
        self.active = ()  # in case the next line runs out of memory
        self._applied = AppliedLoRAs(loras)
        self.active = files

    def clear(self) -> None:
        self.activate(())
        self._loaded.clear()

    def _read(self, file: LoRAFile) -> LoRA:
        def warn(complaint: str) -> None:
            if self._is_leader:
                logger.warning("part of the LoRA %r is left out: %s", file.path, complaint)

        tensors = self._family.read_lora(file.path, warn)
        # Pages are keyed by the fingerprint, so other weights must never run under it.
        if fingerprint(Path(file.path)) != file.fingerprint:
            refuse("the file changed after the request was accepted")
        return self._fit(tensors)

    def _fit(self, tensors: LoRATensors) -> LoRA:
        factors = tensors.factors
        places = [place for place in self._linear_layers() if place[0] in factors]
        weights = {name: weight for name, weight in self._other_weights() if name in tensors.replacements}
        in_file = factors.keys() | tensors.replacements.keys()
        if unknown := in_file - {name for name, *_ in places} - weights.keys():
            tensors.on_unmatched(
                f"{min(unknown)} matches no layer of this model ({len(unknown)} such of {len(in_file)})"
            )
        if self._is_leader and not places:  # the others hold no encoder, which may be all that the file adapts
            refuse("it matches no layer of this model")

        lora = LoRA()
        for name, layer, part, offset in places:
            lora.add(factors[name], layer, part, offset)
        for name, weight in weights.items():
            lora.replacements[weight] = tensors.replacements[name].view_as(weight.value).to(weight.value)
        return lora

    def _linear_layers(self) -> Iterator[tuple[str, Linear, LinearPart, int]]:
        """Each checkpoint layer's name in a LoRA file, the layer that computes it, and where its outputs start."""
        for component, model in self._family.lora_components().items():
            for layer in model.modules():
                if isinstance(layer, Linear):
                    offset = 0
                    for part in layer.parts:
                        yield f"{component}.{part.name}", layer, part, offset
                        offset += part.width

    def _other_weights(self) -> Iterator[tuple[str, Weight]]:
        for component, model in self._family.lora_components().items():
            for weight in model.modules():
                if isinstance(weight, Weight):
                    yield f"{component}.{weight.name}", weight
