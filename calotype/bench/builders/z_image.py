"""Z-Image."""

import diffusers
import transformers
from diffusers import DiffusionPipeline

from calotype.bench.components import (
    DIT_GAINS,
    TEXT_WIDTH,
    qwen_text_config,
    qwen_tokenizer,
    randomize,
    sixteen_channel_vae,
    text_width,
)


def build_z_image(seed: int, size: str) -> DiffusionPipeline:
    tokenizer = qwen_tokenizer()
    text_config = qwen_text_config(len(tokenizer), layers=3, width=text_width(size, "z-image"))
    encoder = transformers.Qwen3Model(transformers.Qwen3Config(**text_config))
    layers, heads, axes = (2, 5, [16, 16, 16]) if size == "tiny" else (3, 4, [32, 48, 48])
    transformer = diffusers.ZImageTransformer2DModel(
        dim=heads * sum(axes),
        n_layers=layers,
        n_refiner_layers=2,
        n_heads=heads,
        n_kv_heads=heads,
        cap_feat_dim=TEXT_WIDTH,
        axes_dims=axes,
    )
    return diffusers.ZImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=sixteen_channel_vae(seed, size),
        text_encoder=randomize(encoder, seed, "text"),
        tokenizer=tokenizer,
        transformer=randomize(transformer, seed, "transformer", DIT_GAINS | {"pad_token": 15.0}),
    )
