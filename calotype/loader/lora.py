"""Reading LoRA files into factors, by the names of the checkpoint's layers."""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from safetensors import safe_open
from torch import Tensor

from calotype.layers.lora import Factors

Complain = Callable[[str], None]
"""Is told of each kind of tensor that cannot be applied. If it returns, those tensors are left out."""

# Looked for before diffusers converts a file, because its converters drop some of these with only a log line.
_UNSUPPORTED_KEYS = {
    r"dora_scale|lora_magnitude_vector": "DoRA",
    r"\.(lokr|hada)_": "LoKr or LoHa",
    r"^(text_encoder|lora_te|te\d?\.)": "text-encoder",
}
# Others, such as PiSSA, train beside altered base weights.
_PLAIN_INITIALISERS = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR_KEY = re.compile(r"(.+)\.(lora_A\.weight|lora_B\.weight|lora_B\.bias|lora_magnitude_vector)(\.weight)?")


def refuse(complaint: str) -> NoReturn:
    raise ValueError(complaint)


class LoRATensors(NamedTuple):
    """`factors` go by "<component>.<layer>", and `replacements` by "<component>.<tensor>"."""

    factors: dict[str, Factors]
    replacements: Mapping[str, Tensor] = {}
    on_unmatched: Complain = refuse


def read_factors(path: str, mixin: str) -> dict[str, Factors]:
    """A plain LoRA of the transformers. Raises `ValueError` rather than leave any of its weights out."""
    from diffusers import loaders
    from diffusers.utils import convert_unet_state_dict_to_peft

    tensors, metadata = read_file(path)
    for pattern, kind in _UNSUPPORTED_KEYS.items():
        if key := first_match(pattern, tensors):
            refuse(f"it holds {kind} weights, such as {key}; only plain LoRA of the transformer is supported")

    # diffusers knows each trainer's names, and folds their `alpha` tensors into the factors. A converter either takes
    # what it knows out of its input or works on a copy, from which it drops only whole-weight differences.
    unconsumed = dict(tensors)
    converted = getattr(loaders, mixin).lora_state_dict(unconsumed)
    kept = set(map(id, converted.values()))
    differences = [key for key in tensors if key.endswith((".diff", ".diff_b")) and id(tensors[key]) not in kept]
    dropped = [key for key in differences if tensors[key].float().any()]
    if len(unconsumed) < len(tensors) or not converted:
        dropped += unconsumed
    if dropped:
        refuse(f"{min(dropped)} matches no layer of this model that a LoRA can adapt")
    return group_factors(convert_unet_state_dict_to_peft(converted), metadata, {}, refuse)


def read_file(path: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Its tensors, and the peft configuration in its metadata."""
    with safe_open(path, framework="pt") as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        metadata = file.metadata() or {}
    return tensors, json.loads(metadata.get("lora_adapter_metadata") or "{}")


def first_match(pattern: str, tensors: Mapping[str, Tensor]) -> str | None:
    return next((key for key in tensors if re.search(pattern, key)), None)


def group_factors(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, Any], alphas: Mapping[str, Tensor], complain: Complain
) -> dict[str, Factors]:
    """Tensors with peft's keys, by layer."""
    by_layer: dict[str, dict[str, Tensor]] = {}
    others = []
    for key, tensor in tensors.items():
        if match := _FACTOR_KEY.fullmatch(key):
            by_layer.setdefault(match[1], {})[match[2]] = tensor
        else:
            others.append(key)
    if others:
        complain(f"{others[0]} is not a LoRA factor, and matches no layer of this model ({len(others)} such)")
    if not by_layer:
        refuse("it matches no layer of this model")

    factors = {}
    for name, own in by_layer.items():
        if missing := {"lora_A.weight", "lora_B.weight"} - own.keys():
            refuse(f"{name}.{min(missing)} is missing")
        down = own["lora_A.weight"].flatten(1)  # a patch convolution has more axes
        up = own["lora_B.weight"].flatten(1)
        scale = _scale(name, len(down), metadata)
        # As in diffusers, a layer without an alpha takes the first of its component's.
        if alpha := first_match(rf"^{name.partition('.')[0]}\.", alphas):
            scale = float(alphas.get(f"{name}.alpha", alphas[alpha])) / len(down)
        factors[name] = Factors(down, up, own.get("lora_B.bias"), scale, own.get("lora_magnitude_vector"))
    return factors


def _scale(name: str, rank: int, metadata: Mapping[str, Any]) -> float:
    """Alpha over rank, from the peft configuration that a file may carry for each component."""
    component, _, layer = name.partition(".")
    config = {key.partition(".")[2]: value for key, value in metadata.items() if key.startswith(f"{component}.")}
    if "r" not in config and "lora_alpha" not in config:
        return 1.0

    def setting(option: str, exceptions: str) -> float:
        for pattern, value in (config.get(exceptions) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", layer):
                return value
        return config.get(option, 8)  # peft's default for both options

    if (method := config.get("init_lora_weights", True)) not in _PLAIN_INITIALISERS:
        refuse(f"it was trained with init_lora_weights={method!r}; convert it to a plain LoRA first")
    if (stated := setting("r", "rank_pattern")) != rank:
        refuse(f"{name} has rank {rank} where the file's metadata says {stated}")
    if config.get("use_rslora"):
        return setting("lora_alpha", "alpha_pattern") / math.sqrt(rank)
    return setting("lora_alpha", "alpha_pattern") / rank
