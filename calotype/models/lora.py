"""Per-request LoRA. Adapters are added beside the base weights, which never change."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from calotype.errors import InvalidRequestError
from calotype.lru import LRUCache
from calotype.models.family import NativeFamily
from calotype.models.layers import Linear, LinearPart, LowRankUpdate
from calotype.request import LoRAFile

Adapter = list[tuple[Linear, LowRankUpdate]]


class LoRACache:
    """The most recently used adapters, sliced for this rank."""

    def __init__(self, family: NativeFamily, capacity: int) -> None:
        self._family = family
        self._adapters: LRUCache[Adapter] = LRUCache(capacity)
        self._active: tuple[LoRAFile, ...] = ()
        self._layers = [layer for layer in family.transformers.modules() if isinstance(layer, Linear)]

    def load(self, lora: LoRAFile) -> Adapter:
        return self._adapters.get(lora.fingerprint, lambda: self._read(lora.path))

    def activate(self, loras: tuple[LoRAFile, ...]) -> None:
        """Make later forwards use exactly these adapters."""
        if loras == self._active:
            return
        updates: dict[Linear, list[LowRankUpdate]] = {}
        for lora in loras:
            for layer, update in self.load(lora):
                updates.setdefault(layer, []).append(dataclasses.replace(update, scale=update.scale * lora.scale))
        for layer in self._layers:
            layer.updates = updates.get(layer, ())
        self._active = loras

    def clear(self) -> None:
        self.activate(())
        self._adapters.clear()

    def _read(self, path: str) -> Adapter:
        from diffusers import loaders

        try:
            tensors = getattr(loaders, self._family.lora_loader).lora_state_dict(path, use_safetensors=True)
        except Exception as error:  # the converters raise whatever they stumble on
            raise InvalidRequestError(f"cannot read the LoRA {path}: {error}") from error
        adapter = []
        for transformer in self._family.transformers.values():
            for layer in transformer.modules():
                offset = 0
                for part in layer.parts if isinstance(layer, Linear) else ():
                    down, up = (tensors.get(f"transformer.{part.name}.lora_{side}.weight") for side in "AB")
                    if down is not None and up is not None:
                        adapter.append((layer, _shard(layer, part, down, up, offset)))
                    offset += part.width
        if not adapter:
            raise InvalidRequestError(f"the LoRA {path} matches no layer of this model")
        return adapter


def _shard(layer: Linear, part: LinearPart, down: Tensor, up: Tensor, offset: int) -> LowRankUpdate:
    def take(tensor: Tensor, slices: Sequence[slice]) -> Tensor:
        return torch.cat([tensor[piece] for piece in slices]).to(layer.weight.device, layer.weight.dtype)

    return LowRankUpdate(take(down.T, part.columns).T, take(up, part.rows), offset, 1.0)
