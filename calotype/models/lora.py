"""Per-request LoRA. Adapters are added beside the base weights, which never change."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from calotype.errors import InvalidRequestError
from calotype.lru import LRUCache
from calotype.models.family import NativeFamily
from calotype.models.layers import Linear, LinearPart, LowRankUpdate
from calotype.models.lora_files import fingerprint
from calotype.request import LoRAFile

Adapter = list[tuple[Linear, LowRankUpdate]]

# Looked for before diffusers converts a file, because its converters drop some of these with only a log line.
_UNSUPPORTED_KEYS = {
    r"dora_scale|lora_magnitude_vector": "DoRA",
    r"\.(lokr|hada)_": "LoKr or LoHa",
    r"^(text_encoder|lora_te|te\d?\.)": "text-encoder",
}
# Others, such as PiSSA, train beside altered base weights.
_PLAIN_INITIALISERS = (True, False, "gaussian", "eva", "orthogonal")
_KEY = re.compile(r"(.+)\.(lora_A\.weight|lora_B\.weight|lora_B\.bias)")


class Factors(NamedTuple):
    """What an adapter adds to one of the checkpoint's layers: `scale * (x @ down.T @ up.T + bias)`."""

    down: Tensor
    up: Tensor
    bias: Tensor | None
    scale: float


class LoRACache:
    """The most recently used adapters, sliced for this rank."""

    def __init__(self, family: NativeFamily, capacity: int) -> None:
        self._family = family
        self._adapters: LRUCache[Adapter] = LRUCache(capacity)
        self.active: tuple[LoRAFile, ...] = ()
        self._adapted: list[Linear] = []

    def load(self, lora: LoRAFile) -> Adapter:
        return self._adapters.get(lora.fingerprint, lambda: self._read(lora))

    def activate(self, loras: tuple[LoRAFile, ...]) -> None:
        """Make later forwards use exactly these adapters."""
        if loras == self.active:
            return
        updates: dict[Linear, list[LowRankUpdate]] = {}
        for lora in loras:
            for layer, update in self.load(lora):
                updates.setdefault(layer, []).append(dataclasses.replace(update, scale=update.scale * lora.scale))
        for layer in (*self._adapted, *updates):
            layer.updates = updates.get(layer, ())
        self.active, self._adapted = loras, list(updates)

    def clear(self) -> None:
        self.activate(())
        self._adapters.clear()

    def _read(self, lora: LoRAFile) -> Adapter:
        try:
            factors = read_factors(lora.path, self._family.lora_loader)
            # Pages are keyed by the fingerprint, so other weights must never run under it.
            if fingerprint(Path(lora.path)) != lora.fingerprint:
                raise ValueError("the file changed after the request was accepted")
            places = [place for place in self._places() if place[0] in factors]
            if unknown := factors.keys() - {name for name, *_ in places}:
                raise ValueError(
                    f"{min(unknown)} matches no layer of this model ({len(unknown)} such of {len(factors)})"
                )
            return [(layer, _shard(factors[name], layer, part, offset)) for name, layer, part, offset in places]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # safetensors and diffusers' converters raise whatever they stumble on
            cause = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
            raise InvalidRequestError(f"cannot use the LoRA {lora.path}: {cause[:500]}") from error

    def _places(self) -> Iterator[tuple[str, Linear, LinearPart, int]]:
        """Each checkpoint layer's name in a LoRA file, the layer that computes it, and where its outputs start."""
        for expert, transformer in self._family.transformers.items():
            for layer in transformer.modules():
                if isinstance(layer, Linear):
                    offset = 0
                    for part in layer.parts:
                        yield f"{expert}.{part.name}", layer, part, offset
                        offset += part.width


def read_factors(path: str, mixin: str) -> dict[str, Factors]:
    """A file's factors by "<transformer>.<layer>". Raises `ValueError` rather than leave any of its weights out."""
    with safe_open(path, framework="pt") as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        metadata = json.loads((file.metadata() or {}).get("lora_adapter_metadata") or "{}")
    by_layer: dict[str, dict[str, Tensor]] = {}
    for key, tensor in _with_diffusers_keys(tensors, mixin).items():
        if not (match := _KEY.fullmatch(key)):
            raise ValueError(f"{key} is not a LoRA factor, and matches no layer of this model")
        by_layer.setdefault(match[1], {})[match[2]] = tensor
    if not by_layer:
        raise ValueError("it matches no layer of this model")
    factors = {}
    for name, own in by_layer.items():
        if missing := {"lora_A.weight", "lora_B.weight"} - own.keys():
            raise ValueError(f"{name}.{min(missing)} is missing")
        down, up = own["lora_A.weight"].flatten(1), own["lora_B.weight"].flatten(1)  # a patch convolution has more axes
        factors[name] = Factors(down, up, own.get("lora_B.bias"), _scale(name, len(down), metadata))
    return factors


def _with_diffusers_keys(tensors: Mapping[str, Tensor], mixin: str) -> dict[str, Tensor]:
    """Diffusers knows each trainer's names, and folds their `alpha` tensors into the factors."""
    from diffusers import loaders
    from diffusers.utils import convert_unet_state_dict_to_peft

    for pattern, kind in _UNSUPPORTED_KEYS.items():
        if key := next((key for key in tensors if re.search(pattern, key)), None):
            raise ValueError(f"it holds {kind} weights, such as {key}; only plain LoRA of the transformer is supported")
    unconsumed = dict(tensors)
    converted = getattr(loaders, mixin).lora_state_dict(unconsumed)
    # A converter either takes what it knows out of its input or works on a copy, from which it drops only
    # whole-weight differences. Those that it keeps, it passes on as they are.
    kept = set(map(id, converted.values()))
    dropped = [key for key in tensors if key.endswith((".diff", ".diff_b")) and id(tensors[key]) not in kept]
    dropped = [key for key in dropped if tensors[key].float().any()]
    if len(unconsumed) < len(tensors) or not converted:
        dropped += unconsumed
    if dropped:
        raise ValueError(f"{min(dropped)} matches no layer of this model that a LoRA can adapt")
    return convert_unet_state_dict_to_peft(converted)


def _scale(name: str, rank: int, metadata: Mapping[str, Any]) -> float:
    """Alpha over rank, from the peft configuration that a file may carry for each transformer."""
    expert, _, layer = name.partition(".")
    if f"{expert}.r" not in metadata and f"{expert}.lora_alpha" not in metadata:
        return 1.0

    def setting(option: str, exceptions: str) -> float:
        patterns = metadata.get(f"{expert}.{exceptions}") or {}
        matches = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        return next(matches, metadata.get(f"{expert}.{option}", 8))  # peft's default for both options

    if (method := metadata.get(f"{expert}.init_lora_weights", True)) not in _PLAIN_INITIALISERS:
        raise ValueError(f"it was trained with init_lora_weights={method!r}; convert it to a plain LoRA first")
    if (stated := setting("r", "rank_pattern")) != rank:
        raise ValueError(f"{name} has rank {rank} where the file's metadata says {stated}")
    return setting("lora_alpha", "alpha_pattern") / (math.sqrt(rank) if metadata.get(f"{expert}.use_rslora") else rank)


def _shard(factors: Factors, layer: Linear, part: LinearPart, offset: int) -> LowRankUpdate:
    down, up, bias, scale = factors
    outputs, inputs = part.shape
    if down.shape[1] != inputs or up.shape != (outputs, len(down)) or (bias is not None and bias.shape != (outputs,)):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (down, up, bias) if tensor is not None)
        raise ValueError(f"{part.name} maps {inputs} to {outputs} values here, which the shapes {shapes} do not fit")

    def take(tensor: Tensor, slices: Sequence[slice], dim: int = 0) -> Tensor:
        pieces = [tensor.narrow(dim, piece.start, piece.stop - piece.start) for piece in slices]
        return torch.cat(pieces, dim).to(layer.weight.device, layer.weight.dtype)

    # Ranks that divide a layer's inputs sum their results, so only the first of them may add the bias.
    own_bias = take(bias, part.rows) if bias is not None and part.columns[0].start == 0 else None
    return LowRankUpdate(take(down, part.columns, dim=1), take(up, part.rows), offset, scale, own_bias)
