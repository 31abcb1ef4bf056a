"""Wan from text and from a picture, and AnyFlow."""

import math
from typing import Any

import diffusers
import transformers
from diffusers import DiffusionPipeline
from torch import nn

from calotype.bench.components import (
    WAN_GAINS,
    WAN_TRANSFORMER_SHAPE,
    heads,
    randomize,
    wan_components,
)


def _shape(size: str) -> dict[str, Any]:
    if size == "tiny":
        return WAN_TRANSFORMER_SHAPE
    return WAN_TRANSFORMER_SHAPE | heads(size) | {"num_layers": 3, "ffn_dim": 2048}


def _scheduler() -> Any:
    return diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)


def wan_expert(seed: int, size: str, label: str, **changes: Any) -> nn.Module:
    """A transformer that listens to a picture too."""
    transformer = diffusers.WanTransformer3DModel(**_shape(size) | heads(size) | changes)
    return randomize(transformer, seed, label, WAN_GAINS | {"add_v_proj": 3.0, "pos_embed": 20.0})


def build_wan(seed: int, size: str, *, two_experts: bool) -> DiffusionPipeline:
    def expert(label: str) -> nn.Module:
        return randomize(diffusers.WanTransformer3DModel(**_shape(size)), seed, label, WAN_GAINS)

    return diffusers.WanPipeline(
        **wan_components(seed, size),
        scheduler=_scheduler(),
        transformer=expert("transformer"),
        transformer_2=expert("transformer_2") if two_experts else None,
        boundary_ratio=0.875 if two_experts else None,
    )


def build_wan_with_clip(seed: int, size: str, last_frame: bool = False) -> DiffusionPipeline:
    width, side, patch = (1280, 224, 14) if size == "real" else (16, 32, 4)
    shape = {"hidden_size": width, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    clip = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**shape, image_size=side, patch_size=patch))
    transformer = wan_expert(
        seed,
        size,
        "transformer",
        in_channels=36,
        image_dim=width,
        added_kv_proj_dim=math.prod(heads(size).values()),
        pos_embed_seq_len=2 * (1 + (side // patch) ** 2) if last_frame else None,
    )
    return diffusers.WanImageToVideoPipeline(
        **wan_components(seed, size),
        scheduler=_scheduler(),
        transformer=transformer,
        image_encoder=randomize(clip, seed, "clip"),
        image_processor=transformers.CLIPImageProcessorPil(crop_size=side, size=side),
    )


def build_anyflow_far(seed: int, size: str) -> DiffusionPipeline:
    # Six latent frames (21 video frames) in five chunks: enough for the oldest
    # chunks to move into the compressed part of the cache.
    chunks = {} if size == "real" else {"chunk_partition": (1, 2, 1, 1, 1)}
    transformer = diffusers.AnyFlowFARTransformer3DModel(**_shape(size), **chunks)
    return diffusers.AnyFlowFARPipeline(
        **wan_components(seed, size),
        scheduler=diffusers.FlowMapEulerDiscreteScheduler(shift=5.0),
        transformer=randomize(transformer, seed, "transformer", WAN_GAINS),
    )
