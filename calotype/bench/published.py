"""The dimensions of published models."""

from dataclasses import dataclass, replace
from typing import Any

Config = dict[str, Any]


@dataclass(frozen=True)
class Published:
    """How a published model's configs differ from those of the tiny checkpoint of its `family`."""

    family: str
    transformer: Config
    text_encoder: Config
    vae: Config
    index: Config
    others: dict[str, Config] | None = None
    """By their paths, the changes to any other configs."""

    @property
    def text_width(self) -> int:
        text = self.text_encoder.get("text_config", self.text_encoder)
        return text.get("hidden_size") or text["d_model"]


PICTURE_VAE = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "norm_num_groups": 32}
_QWEN_VAE = {"base_dim": 96, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 2}


def _qwen3(width: int, inner: int) -> Config:
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151_936,
    }


def _qwen_image() -> Published:
    transformer = {
        "num_layers": 32,
        "num_attention_heads": 32,
        "attention_head_dim": 128,
        "axes_dims_rope": [16, 56, 56],
        "context_in_dim": 4096,
    }
    vision = {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "out_hidden_size": 4096,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [8, 16, 24],
    }
    text = _qwen3(4096, 12_288) | {"rope_parameters": {"mrope_section": [24, 20, 20]}}
    vae = {"base_dim": 96, "decoder_base_dim": 144, "num_res_blocks": 2}
    return Published("qwen-image-2.1", transformer, {"text_config": text, "vision_config": vision}, vae, {})


def _klein(
    double_blocks: int, single_blocks: int, heads: int, text_width: int, text_inner: int, *, tied: bool
) -> Published:
    transformer = {
        "num_layers": double_blocks,
        "num_single_layers": single_blocks,
        "num_attention_heads": heads,
        "attention_head_dim": 128,
        "axes_dims_rope": [32] * 4,
        "joint_attention_dim": 3 * text_width,
    }
    text = _qwen3(text_width, text_inner) | {"tie_word_embeddings": tied, "layer_types": ["full_attention"] * 36}
    return Published("flux2-klein", transformer, text, PICTURE_VAE, {"is_distilled": True})


def _flux(family: str) -> Published:
    transformer = {
        "num_layers": 19,
        "num_single_layers": 38,
        "num_attention_heads": 24,
        "attention_head_dim": 128,
        "axes_dims_rope": [16, 56, 56],
        "joint_attention_dim": 4096,
        "pooled_projection_dim": 768,
    }
    clip = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    t5 = {"d_model": 4096, "d_kv": 64, "d_ff": 10_240, "num_layers": 24, "num_heads": 64, "vocab_size": 32_128}
    return Published(
        family, transformer, clip | {"vocab_size": 49_408}, PICTURE_VAE, {}, {"text_encoder_2/config.json": t5}
    )


def _wan(family: str, blocks: int, heads: int, inner: int) -> Published:
    transformer = {
        "num_layers": blocks,
        "num_attention_heads": heads,
        "attention_head_dim": 128,
        "ffn_dim": inner,
        "text_dim": 4096,
    }
    text = {"d_model": 4096, "d_kv": 64, "d_ff": 10_240, "num_layers": 24, "num_heads": 64, "vocab_size": 256_384}
    return Published(family, transformer, text, {"base_dim": 96, "decoder_base_dim": 96, "num_res_blocks": 2}, {})


def _wan_5b() -> Published:
    wan = _wan("wan", blocks=30, heads=24, inner=14_336)
    vae = {
        "base_dim": 160,
        "decoder_base_dim": 256,
        "is_residual": True,
        "z_dim": 48,
        "in_channels": 12,
        "out_channels": 12,
        "patch_size": 2,
        "scale_factor_spatial": 16,
        "latents_mean": [0.0] * 48,
        "latents_std": [1.0] * 48,
    }
    transformer = wan.transformer | {"in_channels": 48, "out_channels": 48}
    return replace(wan, transformer=transformer, vae=wan.vae | vae, index={"expand_timesteps": True})


def _wan_with_clip(family: str, **changes: int) -> Published:
    wan = _wan(family, blocks=40, heads=40, inner=13_824)
    clip = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 16}
    sizes = {"crop_size": {"height": 224, "width": 224}, "size": {"shortest_edge": 224}}
    others: dict[str, Config] = {
        "image_encoder/config.json": clip | {"image_size": 224, "patch_size": 14},
        "image_processor/preprocessor_config.json": sizes,
    }
    transformer = wan.transformer | {"image_dim": 1280, "added_kv_proj_dim": 5120} | changes
    return replace(wan, transformer=transformer, others=others)


def _z_image() -> Published:
    transformer = {"dim": 3840, "n_layers": 30, "n_heads": 30, "n_kv_heads": 30, "cap_feat_dim": 2560}
    text = _qwen3(2560, 9728) | {"layer_types": ["full_attention"] * 36}
    return Published("z-image", transformer | {"axes_dims": [32, 48, 48]}, text, PICTURE_VAE, {})


def _qwen_image_1(family: str) -> Published:
    transformer = {
        "num_layers": 60,
        "num_attention_heads": 24,
        "attention_head_dim": 128,
        "axes_dims_rope": [16, 56, 56],
        "joint_attention_dim": 3584,
    }
    text = _qwen3(3584, 18_944) | {"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}
    text |= {"vocab_size": 152_064, "layer_types": ["full_attention"] * 28}
    text |= {"rope_parameters": {"mrope_section": [16, 24, 24]}}
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 3584}
    others: dict[str, Config] = {}
    if "edit" in family:
        others["processor/processor_config.json"] = {"image_processor": {"size": {"longest_edge": 12_845_056}}}
    return Published(family, transformer, {"text_config": text, "vision_config": vision}, _QWEN_VAE, {}, others)


def _flux2_dev() -> Published:
    transformer = _klein(8, 48, heads=48, text_width=5120, text_inner=0, tied=False).transformer
    text = _qwen3(5120, 32_768) | {"num_hidden_layers": 40, "vocab_size": 131_072}
    vision = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
    encoder = {"text_config": text, "vision_config": vision | {"head_dim": 64, "image_size": 1540}}
    return Published("flux2", transformer, encoder, PICTURE_VAE, {})


def _qwen3_vl_4b() -> Config:
    text = _qwen3(2560, 9728) | {"rope_parameters": {"mrope_section": [24, 20, 20]}}
    vision = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2560}
    return {"text_config": text, "vision_config": vision}


def _flux3(family: str) -> Published:
    transformer = _klein(5, 28, heads=24, text_width=0, text_inner=0, tied=False).transformer
    return Published(family, transformer | {"joint_attention_dim": 20_480}, _qwen3_vl_4b(), PICTURE_VAE, {})


def _krea2() -> Published:
    transformer = {
        "num_layers": 28,
        "num_attention_heads": 48,
        "num_key_value_heads": 12,
        "attention_head_dim": 128,
        "axes_dims_rope": [32, 48, 48],
        "intermediate_size": 16_384,
        "text_hidden_dim": 2560,
        "num_text_layers": 12,
        "text_num_attention_heads": 20,
        "text_num_key_value_heads": 20,
        "text_intermediate_size": 6912,
    }
    index = {"text_encoder_select_layers": list(range(2, 36, 3))}
    return Published("krea2", transformer, _qwen3_vl_4b(), _QWEN_VAE, index)


MODELS = {
    "qwen-image-2.1": _qwen_image(),
    "qwen-image": _qwen_image_1("qwen-image"),
    "qwen-image-edit": _qwen_image_1("qwen-image-edit"),
    "qwen-image-edit-2511": _qwen_image_1("qwen-image-edit-2511"),
    "z-image": _z_image(),
    "krea2": _krea2(),
    "flux2-dev": _flux2_dev(),
    "flux3": _flux3("flux3-distilled"),
    "flux3-base": _flux3("flux3"),
    "flux1-dev": _flux("flux1"),
    "flux1-schnell": _flux("flux1-schnell"),
    "flux1-fill": _flux("flux1-fill"),
    "klein-4b": _klein(5, 20, heads=24, text_width=2560, text_inner=9728, tied=True),
    "klein-9b": _klein(8, 24, heads=32, text_width=4096, text_inner=12_288, tied=False),
    "wan-1.3b": _wan("wan", blocks=30, heads=12, inner=8960),
    "wan-5b": _wan_5b(),
    "wan-14b": _wan("wan", blocks=40, heads=40, inner=13_824),
    "wan-a14b": _wan("wan2.2", blocks=40, heads=40, inner=13_824),
    "wan-i2v-14b": _wan_with_clip("wan-i2v"),
    "wan-flf2v-14b": _wan_with_clip("wan-flf2v", pos_embed_seq_len=514),
    "wan-i2v-a14b": _wan("wan2.2-i2v", blocks=40, heads=40, inner=13_824),
}
