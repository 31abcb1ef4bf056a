"""Krea 2."""

import diffusers
import torch
import transformers
from diffusers import DiffusionPipeline

from calotype.bench.components import TEXT_WIDTH, causal_vae, qwen3_vl_config, qwen_tokenizer, randomize, text_width
from calotype.bench.published import MODELS

_TINY = {
    "num_attention_heads": 10,
    "num_key_value_heads": 5,
    "attention_head_dim": 16,
    "axes_dims_rope": (4, 6, 6),
    "intermediate_size": 144,
}
_BENCH = {
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "attention_head_dim": 128,
    "axes_dims_rope": (32, 48, 48),
    "intermediate_size": 1408,
}


def build_krea2(seed: int, size: str, distilled: bool = False) -> DiffusionPipeline:
    tokenizer = qwen_tokenizer()
    transformer = diffusers.Krea2Transformer2DModel(
        num_layers=2,
        **_TINY if size == "tiny" else _BENCH,
        text_hidden_dim=TEXT_WIDTH,
        num_text_layers=3,
        text_num_attention_heads=4,
        text_num_key_value_heads=2,
        text_intermediate_size=64,
    )
    randomize(transformer, seed, "transformer", {r"to_v\.": 3.0})
    with torch.no_grad():
        for name, weight in transformer.named_parameters():
            if "norm" in name:
                weight -= 1  # as this model stores them
    selected = MODELS["krea2"].index["text_encoder_select_layers"] if size == "real" else [1, 2, 3]
    encoder_config = qwen3_vl_config(tokenizer, layers=selected[-1] + 1, width=text_width(size, "krea2"))
    return diffusers.Krea2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, max_image_seq_len=6400),
        vae=causal_vae(diffusers.AutoencoderKLQwenImage, seed, size),
        text_encoder=randomize(transformers.Qwen3VLModel(encoder_config), seed, "text"),
        tokenizer=tokenizer,
        transformer=transformer,
        text_encoder_select_layers=selected,
        is_distilled=distilled,
    )
