"""Small pipelines of native families. They have five K/V heads, which no layout divides evenly."""

import diffusers
import torch
import transformers

from calotype.bench.checkpoints import KLEIN_GAINS, KLEIN_TEXT_GAINS, build_flux2_klein, build_wan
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
)
from calotype.bench.stock import ModularAsPlain
from calotype.loader.processors import without_video

HEADS = {"num_attention_heads": 5, "attention_head_dim": 16}
MISTRAL_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ '[' + m.role + ']' }}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '[IMG]' }}{% endfor %}{% endfor %}"
)


def sixteen_channel_vae(seed):
    statistics = {"latent_channels": 16, "scaling_factor": 1.5, "shift_factor": 0.06}
    plain = {"use_quant_conv": False, "use_post_quant_conv": False}
    vae = diffusers.AutoencoderKL(**IMAGE_VAE_SHAPE, **statistics, **plain, sample_size=64)
    return randomize(vae, seed, "vae", VAE_GAINS)


def causal_vae(kind, seed, channels=16, **shape):
    mean, std = latent_statistics(channels)
    vae = kind(base_dim=8, z_dim=channels, num_res_blocks=1, latents_mean=mean, latents_std=std, **shape)
    return randomize(vae, seed, "vae", VAE_GAINS)


def wan_expert(seed, label, **changes):
    transformer = diffusers.WanTransformer3DModel(**WAN_TRANSFORMER_SHAPE | HEADS | changes)
    return randomize(transformer, seed, label, WAN_GAINS | {"add_v_proj": 3.0, "pos_embed": 20.0})


def build_wan_with_clip(seed, size, last_frame=False):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    clip = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**shape, image_size=32, patch_size=4))
    positions = 2 * 65 if last_frame else None
    transformer = wan_expert(
        seed, "transformer", in_channels=36, image_dim=16, added_kv_proj_dim=80, pos_embed_seq_len=positions
    )
    return diffusers.WanImageToVideoPipeline(
        **build_wan(seed, size, two_experts=False).components | {"transformer": transformer},
        image_encoder=randomize(clip, seed, "clip"),
        image_processor=transformers.CLIPImageProcessorPil(crop_size=32, size=32),
    )


def build_wan_experts_from_picture(seed, size):
    experts = {name: wan_expert(seed, name, in_channels=36) for name in ("transformer", "transformer_2")}
    parts = build_wan(seed, size, two_experts=False).components | experts
    return diffusers.WanImageToVideoPipeline(**parts, boundary_ratio=0.9)


def build_wan_5b(seed, size):
    shape = {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16, "is_residual": True}
    own = {
        "vae": causal_vae(diffusers.AutoencoderKLWan, seed, 48, **shape),
        "transformer": wan_expert(seed, "transformer", in_channels=48, out_channels=48),
    }
    return diffusers.WanPipeline(**build_wan(seed, size, two_experts=False).components | own, expand_timesteps=True)


def build_z_image(seed, size):
    tokenizer = qwen_tokenizer()
    encoder = transformers.Qwen3Model(transformers.Qwen3Config(**qwen_text_config(len(tokenizer), 3, TEXT_WIDTH)))
    transformer = diffusers.ZImageTransformer2DModel(
        dim=240, n_layers=2, n_refiner_layers=2, n_heads=5, n_kv_heads=5, cap_feat_dim=TEXT_WIDTH, axes_dims=[16] * 3
    )
    return diffusers.ZImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=sixteen_channel_vae(seed),
        text_encoder=randomize(encoder, seed, "text"),
        tokenizer=tokenizer,
        transformer=randomize(transformer, seed, "transformer", DIT_GAINS | {"pad_token": 15.0}),
    )


def vision_tokens(tokenizer):
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    return {f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for key, name in names.items()}


def build_qwen_image_1(seed, size, pipeline="QwenImagePipeline", zero_cond_t=False):
    tokenizer = qwen_tokenizer()
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 2, 2]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=qwen_text_config(len(tokenizer), 2, TEXT_WIDTH) | {"rope_parameters": rope},
        vision_config={
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": TEXT_WIDTH,
        },
        **vision_tokens(tokenizer),
    )
    config.text_config.bos_token_id = config.text_config.eos_token_id = None
    transformer = diffusers.QwenImageTransformer2DModel(
        **HEADS, num_layers=2, axes_dims_rope=(4, 6, 6), joint_attention_dim=TEXT_WIDTH, zero_cond_t=zero_cond_t
    )
    parts = {}
    if "Edit" in pipeline:
        images = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 56**2, "longest_edge": 420**2})
        parts["processor"] = without_video(transformers.Qwen2VLProcessor)(images, tokenizer, QWEN_CHAT_TEMPLATE)
    return getattr(diffusers, pipeline)(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.02),
        vae=causal_vae(diffusers.AutoencoderKLQwenImage, seed, dim_mult=[1, 1, 1, 2]),
        text_encoder=randomize(transformers.Qwen2_5_VLForConditionalGeneration(config), seed, "text"),
        tokenizer=tokenizer,
        transformer=randomize(transformer, seed, "transformer", DIT_GAINS),
        **parts,
    )


def qwen3_vl_config(tokenizer, layers):
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "deepstack_visual_indexes": [0]}
    return transformers.Qwen3VLConfig(
        text_config=qwen_text_config(len(tokenizer), layers, TEXT_WIDTH) | {"rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": TEXT_WIDTH},
        **vision_tokens(tokenizer),
    )


def build_flux2(seed, size):
    tokenizer = qwen_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]})
    tokenizer.padding_side = "left"
    tokenizer.chat_template = MISTRAL_TEMPLATE
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Mistral3Config(
        text_config=qwen_text_config(len(tokenizer), 32, TEXT_WIDTH) | {"model_type": "mistral"},
        vision_config=vision | {"model_type": "pixtral", "patch_size": 14, "image_size": 112},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        tie_word_embeddings=False,
    )
    encoder = randomize(transformers.Mistral3ForConditionalGeneration(config), seed, "text", KLEIN_TEXT_GAINS)
    encoder.generation_config.eos_token_id = list(range(0, 256, 8))  # so that a rewritten prompt is short
    transformer = diffusers.Flux2Transformer2DModel(
        **HEADS, num_layers=2, num_single_layers=2, axes_dims_rope=(4,) * 4, joint_attention_dim=3 * TEXT_WIDTH
    )
    klein = build_flux2_klein(seed, size, kv=False)
    return diffusers.Flux2Pipeline(
        scheduler=klein.scheduler,
        vae=klein.vae,
        text_encoder=encoder,
        tokenizer=tokenizer,
        transformer=randomize(transformer, seed, "transformer", KLEIN_GAINS),
    )


def build_flux3(seed, size, distilled=False):
    tokenizer = qwen_tokenizer()
    encoder = transformers.Qwen3VLForConditionalGeneration(qwen3_vl_config(tokenizer, layers=33))
    transformer = diffusers.Flux3Transformer2DModel(
        **HEADS,
        num_layers=2,
        num_single_layers=2,
        axes_dims_rope=(4,) * 4,
        joint_attention_dim=8 * TEXT_WIDTH,
        flow_map=distilled,
    )
    processor = without_video(transformers.Qwen3VLProcessor)
    return ModularAsPlain(
        "Flux3DistilledModularPipeline" if distilled else "Flux3ModularPipeline",
        vae=build_flux2_klein(seed, size, kv=False).vae,
        text_encoder=randomize(encoder, seed, "text", KLEIN_TEXT_GAINS),
        tokenizer=processor(transformers.Qwen2VLImageProcessorPil(), tokenizer, QWEN_CHAT_TEMPLATE),
        transformer=randomize(transformer, seed, "transformer", DIT_GAINS),
    )


def build_krea2(seed, size, distilled=False):
    tokenizer = qwen_tokenizer()
    transformer = diffusers.Krea2Transformer2DModel(
        num_layers=2,
        num_attention_heads=10,
        num_key_value_heads=5,
        attention_head_dim=16,
        axes_dims_rope=(4, 6, 6),
        intermediate_size=144,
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
    return diffusers.Krea2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, max_image_seq_len=6400),
        vae=causal_vae(diffusers.AutoencoderKLQwenImage, seed),
        text_encoder=randomize(transformers.Qwen3VLModel(qwen3_vl_config(tokenizer, layers=4)), seed, "text"),
        tokenizer=tokenizer,
        transformer=transformer,
        text_encoder_select_layers=[1, 2, 3],
        is_distilled=distilled,
    )
