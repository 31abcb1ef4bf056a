"""Random-weight checkpoints in the real pipeline classes and on-disk layout, built offline.

A builder's `size` is "tiny" (for tests), "bench" (for a CPU) or "real": the stock class's full VAE, and a thin
text encoder of the published width.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers import DiffusionPipeline
from torch import nn

from calotype.bench.components import (
    DIT_GAINS,
    IMAGE_VAE_SHAPE,
    QWEN_CHAT_TEMPLATE,
    TEXT_WIDTH,
    VAE_GAINS,
    WAN_GAINS,
    WAN_TRANSFORMER_SHAPE,
    latent_statistics,
    qwen_text_config,
    qwen_tokenizer,
    randomize,
    text_width,
    wan_components,
)
from calotype.loader.processors import without_video


def build_qwen_image_21(seed: int, size: str) -> DiffusionPipeline:
    tokenizer = qwen_tokenizer()
    token_id = tokenizer.convert_tokens_to_ids
    # A vision token covers 32x32 pixels, which must equal 2x2 latent tokens. The
    # wide size limits stop the processor from resizing and breaking that match.
    image_processor = transformers.Qwen2VLImageProcessorPil(
        patch_size=16,
        merge_size=2,
        temporal_patch_size=2,
        size={"shortest_edge": 32 * 32, "longest_edge": 4096 * 4096},
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    )
    processor = without_video(transformers.Qwen3VLProcessor)(image_processor, tokenizer, QWEN_CHAT_TEMPLATE)
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    encoder_config = transformers.Qwen3VLConfig(
        text_config=qwen_text_config(len(tokenizer), layers=2, width=text_width(size)) | {"rope_parameters": rope},
        vision_config={
            "depth": 2,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_heads": 2,
            "out_hidden_size": text_width(size),
            "num_position_embeddings": 64,
            "deepstack_visual_indexes": [0],
        },
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
    )
    layers, heads, head_dim, axes = (3, 2, 32, (8, 12, 12)) if size == "tiny" else (6, 4, 128, (16, 56, 56))
    transformer = diffusers.QwenImage21Transformer2DModel(
        num_layers=layers,
        num_attention_heads=heads,
        attention_head_dim=head_dim,
        axes_dims_rope=axes,
        context_in_dim=TEXT_WIDTH,
    )
    mean, std = latent_statistics(64)
    shape = {} if size == "real" else {"base_dim": 8, "decoder_base_dim": 8, "num_res_blocks": 1}
    vae = diffusers.AutoencoderKLQwenImage21(**shape, latents_mean=mean, latents_std=std)
    return diffusers.QwenImage21Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02
        ),
        vae=randomize(vae, seed, "vae", VAE_GAINS),
        text_encoder=randomize(transformers.Qwen3VLForConditionalGeneration(encoder_config), seed, "text"),
        processor=processor,
        transformer=randomize(transformer, seed, "transformer", DIT_GAINS),
    )


# Text is padded to 512 unmasked tokens, which would drown both a short prompt and a
# small reference image. So the encoder's attention outweighs its embeddings, letting
# the padding carry the prompt, and the transformer favours image keys over text keys.
KLEIN_TEXT_GAINS = {r"embed_tokens": 0.3, r"q_norm": 3.0, r"down_proj": 0.3}
KLEIN_GAINS = DIT_GAINS | {r"attn\.norm_k": 1.25, r"norm_added_k": 0.6}


def build_flux2_klein(seed: int, size: str, *, kv: bool) -> DiffusionPipeline:
    tokenizer = qwen_tokenizer()
    # The pipelines read hidden states 9, 18 and 27 by default, hence the depth.
    text_config = qwen_text_config(len(tokenizer), layers=28, width=text_width(size))
    encoder = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**text_config))
    double, single, heads, head_dim = (2, 2, 2, 32) if size == "tiny" else (1, 3, 4, 128)
    transformer = diffusers.Flux2Transformer2DModel(
        num_layers=double,
        num_single_layers=single,
        num_attention_heads=heads,
        attention_head_dim=head_dim,
        axes_dims_rope=(head_dim // 4,) * 4,
        joint_attention_dim=3 * TEXT_WIDTH,
        guidance_embeds=False,
    )
    shape = {} if size == "real" else IMAGE_VAE_SHAPE
    vae = randomize(diffusers.AutoencoderKLFlux2(**shape), seed, "vae", VAE_GAINS)
    mean, std = latent_statistics(128)
    vae.bn.running_mean.copy_(torch.tensor(mean))
    vae.bn.running_var.copy_(torch.tensor(std) ** 2)
    # Benchmark images have hundreds of tokens, so there the text needs the help instead.
    gains = KLEIN_GAINS if size == "tiny" else KLEIN_GAINS | {r"norm_added_k": 1.5, r"add_v_proj": 2.0}
    cls = diffusers.Flux2KleinKVPipeline if kv else diffusers.Flux2KleinPipeline
    return cls(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift=3.0),
        vae=vae,
        text_encoder=randomize(encoder, seed, "text", KLEIN_TEXT_GAINS),
        tokenizer=tokenizer,
        transformer=randomize(transformer, seed, "transformer", gains),
        is_distilled=kv,  # the plain family acts as a base model, so that guidance applies
    )


def build_wan(seed: int, size: str, *, two_experts: bool) -> DiffusionPipeline:
    def expert(label: str) -> nn.Module:
        return randomize(diffusers.WanTransformer3DModel(**WAN_TRANSFORMER_SHAPE), seed, label, WAN_GAINS)

    return diffusers.WanPipeline(
        **wan_components(seed, size),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        transformer=expert("transformer"),
        transformer_2=expert("transformer_2") if two_experts else None,
        boundary_ratio=0.875 if two_experts else None,
    )


BUILDERS: dict[str, Callable[[int, str], DiffusionPipeline]] = {
    "qwen-image-2.1": build_qwen_image_21,
    "flux2-klein": partial(build_flux2_klein, kv=False),
    "flux2-klein-kv": partial(build_flux2_klein, kv=True),
    "wan": partial(build_wan, two_experts=False),
    "wan2.2": partial(build_wan, two_experts=True),
}


def save(pipeline: DiffusionPipeline, out: Path, **options: Any) -> None:
    pipeline.save_pretrained(str(out), **options)
    for config in out.glob("*/processor_config.json"):
        kind = json.loads(config.read_text("utf-8"))["processor_class"]
        if kind.startswith("Qwen"):  # on disk it has its video part, as in the published checkpoints
            update_json(config, video_processor={"video_processor_type": kind.replace("Processor", "VideoProcessor")})


def save_without_transformer(pipeline: DiffusionPipeline, out: Path, dimensions: dict[str, Any]) -> None:
    """A checkpoint for `load_format="random"`, whose transformer is only a config with these `dimensions`."""
    save(pipeline, out)
    (out / "transformer" / "diffusion_pytorch_model.safetensors").unlink()
    update_json(out / "transformer" / "config.json", **dimensions)


def update_json(path: Path, **changes: Any) -> None:
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | changes, indent=2) + "\n", "utf-8")
