"""A LoRA's key is a prefix, a layer and a part. Trainers choose the three independently, so each is read by itself."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from calotype.config import is_encoder
from calotype.loader.names import flat

DENOISER = ""
"""The component of a key that names none, or names the first denoiser."""
ANY_ENCODER = "text_encoder_of_any_number"

_WRAPPER = re.compile(
    r"base_model\.model\.|(model\.)?diffusion_model\.|pipe\.dit\.|transformer\.|unet\."
    r"|lora_unet_+|lora_transformer_(?!2_)|lycoris_"
)
_COMPONENT_PREFIXES = {
    "transformer_2": r"transformer_2\.|lora_transformer_2_",
    "text_encoder": r"text_encoder\.|lora_te1?_|te1?\.|text_encoders\.clip_l\.",
    "text_encoder_2": r"text_encoder_2\.|lora_te2_|te2\.|text_encoders\.clip_g\.",
    "text_encoder_3": r"text_encoder_3\.|lora_te3_|te3\.",
    ANY_ENCODER: r"text_encoders\.\w+\.",
}

_ADAPTER = r"(?:\.(?!weight|bias)[\w-]+)?"  # PEFT's name for the adapter, such as ".default"
_PARTS = {
    "down": rf"lora_A{_ADAPTER}(?:\.weight)?|(?:lora[._]|lora_linear_layer\.)?down\.weight",
    "up": rf"lora_B{_ADAPTER}(?:\.weight)?|(?:lora[._]|lora_linear_layer\.)?up\.weight",
    "up_bias": rf"lora_B{_ADAPTER}\.bias|lora[._]up\.bias",
    "magnitude": rf"lora_magnitude_vector{_ADAPTER}(?:\.weight)?",
    **{name: name for name in ("alpha", "diff", "diff_b", "diff_m", "dora_scale")},
    **{f"lokr_w{side}{half}": f"lokr_w{side}{half}{_ADAPTER}" for side in "12" for half in ("", "_a", "_b")},
    "replacement": "weight|scale",
}
_KEY = re.compile(r"(.+?)\.(?:{})".format("|".join(f"(?P<{part}>{pattern})" for part, pattern in _PARTS.items())))

# Older spellings of diffusers' own layers.
_DENOISER_RESPELLINGS = {
    r"(\.processor)?\.to_([qkv])_lora$": r".to_\2",
    r"(\.processor)?\.to_out_lora$": ".to_out.0",
    r"^sformer_blocks": "transformer_blocks",
    r"\.(weight|scale)$": "",
}
_ENCODER_RESPELLINGS = {r"\.to_(q|k|v|out)_lora$": r".\1_proj", r"\.weight$": ""}


class Key(NamedTuple):
    """`stem` is the key as it is written, up to its part."""

    component: str
    layer: str
    part: str
    stem: str


@dataclass(eq=False)
class FileLayer:
    """The tensors that a file has for one layer: `keys` by part."""

    component: str
    layer: str
    stem: str
    keys: dict[str, str] = field(default_factory=dict)


def split_prefix(key: str, components: Collection[str]) -> tuple[str, str]:
    """The component that a key names, and the rest of the key. `components` are the model's own names for them."""
    prefixes = _COMPONENT_PREFIXES | {name: rf"{name}\." for name in components if name not in _COMPONENT_PREFIXES}
    key = _unwrapped(key)
    for component, prefix in prefixes.items():
        if match := re.match(prefix, key):
            return component, _unwrapped(key[match.end() :])
    return DENOISER, key


def _unwrapped(key: str) -> str:
    while match := _WRAPPER.match(key):
        key = key[match.end() :]
    return key


def parse_key(key: str, components: Collection[str]) -> Key | None:
    """None if it has no known part."""
    match = _KEY.fullmatch(key)
    if match is None:
        return None
    assert match.lastgroup is not None
    component, layer = split_prefix(match[1], components)
    for pattern, replacement in (_ENCODER_RESPELLINGS if is_encoder(component) else _DENOISER_RESPELLINGS).items():
        layer = re.sub(pattern, replacement, layer)
    if match.lastgroup == "diff_m":  # it is named after the block whose table it changes
        return Key(component, f"{layer}.modulation", "diff", f"{match[1]}.modulation")
    return Key(component, layer, match.lastgroup, match[1])


def group_keys(keys: Iterable[str], components: Collection[str]) -> tuple[list[FileLayer], list[str]]:
    """The file's layers, and its keys that have no known part."""
    layers: dict[tuple[str, str], FileLayer] = {}
    unknown = []
    for key in keys:
        parsed = parse_key(key, components)
        if parsed is None:
            unknown.append(key)
            continue
        component, layer, part, stem = parsed
        own = layers.setdefault((component, flat(layer)), FileLayer(component, layer, stem))
        if part in own.keys:
            raise ValueError(f"{own.keys[part]} and {key} are the same part of one layer; keep one of them")
        own.keys[part] = key
    return list(layers.values()), unknown
