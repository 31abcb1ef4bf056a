"""FLUX.1's LoRA files, read as its diffusers pipelines read them. What those leave out is left out with a warning."""

import re

from diffusers import utils
from diffusers.loaders import FluxLoraLoaderMixin
from torch.nn import functional as F

from calotype.loader.lora import Complain, LoRATensors, first_match, group_factors, read_file

_DROPPED_BY_CONVERTERS = r"dora_scale|position_embedding|text_projection|t5xxl|^lora_te[23]|\.diff(_b)?$"
_HEAD_NORM = re.compile(r"transformer\..+\.norm(_added)?_[qk]\.weight")
_INPUT_LAYER = "transformer.x_embedder"


def read_flux_lora(path: str, in_channels: int, warn: Complain) -> LoRATensors:
    """Besides the transformer's factors, a file may hold CLIP's, DoRA in peft's form, and whole head norms."""
    tensors, metadata = read_file(path)
    converted, alphas = FluxLoraLoaderMixin.lora_state_dict(dict(tensors), return_alphas=True)
    if key := first_match(_DROPPED_BY_CONVERTERS, tensors):
        warn(f"diffusers reads no tensors like {key}")

    head_norms = {key: converted.pop(key) for key in list(converted) if _HEAD_NORM.fullmatch(key)}
    of_clip = {key: converted.pop(key) for key in list(converted) if key.startswith("text_encoder.")}
    if of_clip:
        of_clip = utils.convert_state_dict_to_peft(utils.convert_state_dict_to_diffusers(of_clip))
    elif key := first_match(r"^(text_encoder\.|lora_te)", tensors):
        warn(f"diffusers reads none of its text-encoder weights, such as {key}")
    grouped = group_factors(utils.convert_unet_state_dict_to_peft(converted) | of_clip, metadata, alphas or {}, warn)
    factors = {name.replace(".text_model.", "."): own for name, own in grouped.items()}

    if own := factors.get(_INPUT_LAYER):  # one that was trained on dev says nothing of Fill's further channels
        factors[_INPUT_LAYER] = own._replace(down=F.pad(own.down, (0, max(0, in_channels - own.down.shape[1]))))
    return LoRATensors(factors, head_norms, warn)
