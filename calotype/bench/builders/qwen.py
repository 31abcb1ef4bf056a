"""Qwen-Image 2.1 and Qwen-Image 1."""

import diffusers
import transformers
from diffusers import DiffusionPipeline

from calotype.bench.components import (
    DIT_GAINS,
    QWEN_CHAT_TEMPLATE,
    TEXT_WIDTH,
    VAE_GAINS,
    causal_vae,
    heads,
    latent_statistics,
    qwen_text_config,
    qwen_tokenizer,
    randomize,
    text_width,
    vision_tokens,
)
from calotype.loader.processors import without_video


def build_qwen_image_21(seed: int, size: str) -> DiffusionPipeline:
    tokenizer = qwen_tokenizer()
    width = text_width(size, "qwen-image-2.1")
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
        text_config=qwen_text_config(len(tokenizer), layers=2, width=width) | {"rope_parameters": rope},
        vision_config={
            "depth": 2,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_heads": 2,
            "out_hidden_size": width,
            "num_position_embeddings": 64,
            "deepstack_visual_indexes": [0],
        },
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
    )
    layers, head_count, head_dim, axes = (3, 2, 32, (8, 12, 12)) if size == "tiny" else (6, 4, 128, (16, 56, 56))
    transformer = diffusers.QwenImage21Transformer2DModel(
        num_layers=layers,
        num_attention_heads=head_count,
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


def build_qwen_image_1(
    seed: int, size: str, pipeline: str = "QwenImagePipeline", zero_cond_t: bool = False
) -> DiffusionPipeline:
    tokenizer = qwen_tokenizer()
    width = text_width(size, "qwen-image")
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 2, 2]}
    text_config = qwen_text_config(len(tokenizer), 2, width)
    text_config["num_attention_heads"] = width // text_config["head_dim"]  # this encoder's heads must fill its width
    config = transformers.Qwen2_5_VLConfig(
        text_config=text_config | {"rope_parameters": rope},
        vision_config={
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": width,
        },
        **vision_tokens(tokenizer),
    )
    config.text_config.bos_token_id = config.text_config.eos_token_id = None
    layers, axes = (2, (4, 6, 6)) if size == "tiny" else (6, (16, 56, 56))
    transformer = diffusers.QwenImageTransformer2DModel(
        **heads(size), num_layers=layers, axes_dims_rope=axes, joint_attention_dim=TEXT_WIDTH, zero_cond_t=zero_cond_t
    )
    parts = {}
    if "Edit" in pipeline:
        images = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 56**2, "longest_edge": 420**2})
        parts["processor"] = without_video(transformers.Qwen2VLProcessor)(images, tokenizer, QWEN_CHAT_TEMPLATE)
    return getattr(diffusers, pipeline)(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.02),
        vae=causal_vae(diffusers.AutoencoderKLQwenImage, seed, size, dim_mult=[1, 1, 1, 2]),
        text_encoder=randomize(transformers.Qwen2_5_VLForConditionalGeneration(config), seed, "text"),
        tokenizer=tokenizer,
        transformer=randomize(transformer, seed, "transformer", DIT_GAINS),
        **parts,
    )
