"""FLUX.1, FLUX.2 dev and klein, and FLUX 3."""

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
    clip_encoder,
    clip_tokenizer,
    heads,
    latent_statistics,
    qwen3_vl_config,
    qwen_text_config,
    qwen_tokenizer,
    randomize,
    sixteen_channel_vae,
    t5_encoder,
    t5_tokenizer,
    text_width,
)
from calotype.bench.published import MODELS
from calotype.bench.stock import ModularAsPlain
from calotype.loader.processors import without_video

# Text is padded to 512 unmasked tokens, which would drown both a short prompt and a
# small reference image. So the encoder's attention outweighs its embeddings, letting
# the padding carry the prompt, and the transformer favours image keys over text keys.
KLEIN_TEXT_GAINS = {r"embed_tokens": 0.3, r"q_norm": 3.0, r"down_proj": 0.3}
KLEIN_GAINS = DIT_GAINS | {r"attn\.norm_k": 1.25, r"norm_added_k": 0.6}
MISTRAL_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ '[' + m.role + ']' }}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '[IMG]' }}{% endfor %}{% endfor %}"
)


def _gains(size: str) -> dict[str, float]:
    # Benchmark images have hundreds of tokens, so there the text needs the help instead.
    return KLEIN_GAINS if size == "tiny" else KLEIN_GAINS | {r"norm_added_k": 1.5, r"add_v_proj": 2.0}


def _flux2_vae(seed: int, size: str) -> nn.Module:
    shape = {} if size == "real" else IMAGE_VAE_SHAPE
    vae = randomize(diffusers.AutoencoderKLFlux2(**shape), seed, "vae", VAE_GAINS)
    mean, std = latent_statistics(128)
    vae.bn.running_mean.copy_(torch.tensor(mean))
    vae.bn.running_var.copy_(torch.tensor(std) ** 2)
    return vae


def _flux2_shape(size: str, double: int, single: int) -> dict[str, Any]:
    """`double` and `single` are the blocks of each kind, unless the model is tiny."""
    if size == "tiny":
        return heads(size) | {"num_layers": 2, "num_single_layers": 2, "axes_dims_rope": (4,) * 4}
    return heads(size) | {"num_layers": double, "num_single_layers": single, "axes_dims_rope": (32,) * 4}


def build_flux1(
    seed: int, size: str, pipeline: str = "FluxPipeline", in_channels: int = 64, distilled: bool = False
) -> DiffusionPipeline:
    """With `distilled` it is like schnell: no embedded guidance, and a schedule that is not shifted."""
    tokenizer = clip_tokenizer()
    tokenizer_2 = t5_tokenizer(512)
    t5_width = MODELS["flux1-dev"].transformer["joint_attention_dim"] if size == "real" else TEXT_WIDTH
    double, single, axes = (2, 2, (4, 6, 6)) if size == "tiny" else (1, 2, (16, 56, 56))
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=in_channels,
        out_channels=64,
        num_layers=double,
        num_single_layers=single,
        num_attention_heads=4,
        attention_head_dim=sum(axes),
        axes_dims_rope=axes,
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
        guidance_embeds=not distilled,
    )
    return getattr(diffusers, pipeline)(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=not distilled),
        vae=sixteen_channel_vae(seed, size),
        text_encoder=clip_encoder(seed, "clip", tokenizer, projection=False, width=text_width(size, "flux1-dev")),
        tokenizer=tokenizer,
        text_encoder_2=t5_encoder(seed, len(tokenizer_2), t5_width),
        tokenizer_2=tokenizer_2,
        transformer=randomize(transformer, seed, "transformer", _gains(size)),
    )


def build_flux2_klein(seed: int, size: str, *, kv: bool) -> DiffusionPipeline:
    tokenizer = qwen_tokenizer()
    # The pipelines read hidden states 9, 18 and 27 by default, hence the depth.
    text_config = qwen_text_config(len(tokenizer), layers=28, width=text_width(size, "klein-9b" if kv else "klein-4b"))
    encoder = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**text_config))
    double, single, head_count, head_dim = (2, 2, 2, 32) if size == "tiny" else (1, 3, 4, 128)
    transformer = diffusers.Flux2Transformer2DModel(
        num_layers=double,
        num_single_layers=single,
        num_attention_heads=head_count,
        attention_head_dim=head_dim,
        axes_dims_rope=(head_dim // 4,) * 4,
        joint_attention_dim=3 * TEXT_WIDTH,
        guidance_embeds=False,
    )
    cls = diffusers.Flux2KleinKVPipeline if kv else diffusers.Flux2KleinPipeline
    return cls(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift=3.0),
        vae=_flux2_vae(seed, size),
        text_encoder=randomize(encoder, seed, "text", KLEIN_TEXT_GAINS),
        tokenizer=tokenizer,
        transformer=randomize(transformer, seed, "transformer", _gains(size)),
        is_distilled=kv or size != "tiny",  # the tiny plain one acts as a base model, so that guidance applies
    )


def build_flux2(seed: int, size: str) -> DiffusionPipeline:
    tokenizer = qwen_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]})
    tokenizer.padding_side = "left"
    tokenizer.chat_template = MISTRAL_TEMPLATE
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Mistral3Config(
        text_config=qwen_text_config(len(tokenizer), 32, text_width(size, "flux2-dev")) | {"model_type": "mistral"},
        vision_config=vision | {"model_type": "pixtral", "patch_size": 14, "image_size": 112},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        tie_word_embeddings=False,
    )
    encoder = randomize(transformers.Mistral3ForConditionalGeneration(config), seed, "text", KLEIN_TEXT_GAINS)
    encoder.generation_config.eos_token_id = list(range(0, 256, 8))  # so that a rewritten prompt is short
    transformer = diffusers.Flux2Transformer2DModel(
        **_flux2_shape(size, double=1, single=2), joint_attention_dim=3 * TEXT_WIDTH
    )
    return diffusers.Flux2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift=3.0),
        vae=_flux2_vae(seed, size),
        text_encoder=encoder,
        tokenizer=tokenizer,
        transformer=randomize(transformer, seed, "transformer", _gains(size)),
    )


def build_flux3(seed: int, size: str, distilled: bool = False) -> ModularAsPlain:
    tokenizer = qwen_tokenizer()
    encoder = transformers.Qwen3VLForConditionalGeneration(
        qwen3_vl_config(tokenizer, layers=33, width=text_width(size, "flux3"))
    )
    transformer = diffusers.Flux3Transformer2DModel(
        **_flux2_shape(size, double=1, single=4),
        joint_attention_dim=8 * TEXT_WIDTH,
        flow_map=distilled,
    )
    processor = without_video(transformers.Qwen3VLProcessor)
    return ModularAsPlain(
        "Flux3DistilledModularPipeline" if distilled else "Flux3ModularPipeline",
        vae=_flux2_vae(seed, size),
        text_encoder=randomize(encoder, seed, "text", KLEIN_TEXT_GAINS),
        tokenizer=processor(transformers.Qwen2VLImageProcessorPil(), tokenizer, QWEN_CHAT_TEMPLATE),
        transformer=randomize(transformer, seed, "transformer", DIT_GAINS),
    )
