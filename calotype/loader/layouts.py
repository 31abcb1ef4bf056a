"""For each model, the names of its makers and of ComfyUI beside diffusers'. Checkpoints and LoRAs both use them."""

import re
from collections.abc import Iterable, Mapping

from calotype.loader.names import NameTable, Section, Sections, flat, fused, swapped

Entries = dict[str, str | Sections]


def _inside(theirs: str, ours: str, table: Mapping[str, str | Sections]) -> Entries:
    """`table` for the layers of a module, such as a block."""
    outer: Entries = {}
    for name, entry in table.items():
        sections = (Section(entry),) if isinstance(entry, str) else entry
        outer[f"{theirs}.{name}"] = tuple(section._replace(name=f"{ours}.{section.name}") for section in sections)
    return outer


def _embedder(theirs: str, ours: str) -> Entries:
    return _inside(theirs, ours, {"in_layer": "linear_1", "out_layer": "linear_2"})


# FLUX.1 and FLUX.2.

_QKV = fused({"attn.to_q": 1, "attn.to_k": 1, "attn.to_v": 1})
_TEXT_QKV = fused({"attn.add_q_proj": 1, "attn.add_k_proj": 1, "attn.add_v_proj": 1})
_DOUBLE = ("double_blocks.{}", "transformer_blocks.{}")
_SINGLE = ("single_blocks.{}", "single_transformer_blocks.{}")

_BOTH_FLUXES: Entries = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": swapped("norm_out.linear"),  # theirs is (shift, scale)
    **_inside(
        *_DOUBLE,
        {
            "img_attn.qkv": _QKV,
            "img_attn.proj": "attn.to_out.0",
            "img_attn.norm.query_norm": "attn.norm_q",
            "img_attn.norm.key_norm": "attn.norm_k",
            "txt_attn.qkv": _TEXT_QKV,
            "txt_attn.proj": "attn.to_add_out",
            "txt_attn.norm.query_norm": "attn.norm_added_q",
            "txt_attn.norm.key_norm": "attn.norm_added_k",
        },
    ),
    **_inside(*_SINGLE, {"norm.query_norm": "attn.norm_q", "norm.key_norm": "attn.norm_k"}),
    # As diffusers saves a model after `fuse_qkv_projections`.
    **_inside(_DOUBLE[1], _DOUBLE[1], {"attn.to_qkv": _QKV, "attn.to_added_qkv": _TEXT_QKV}),
}

_FLUX1 = NameTable(
    {
        **_BOTH_FLUXES,
        **_embedder("time_in", "time_text_embed.timestep_embedder"),
        **_embedder("guidance_in", "time_text_embed.guidance_embedder"),
        **_embedder("vector_in", "time_text_embed.text_embedder"),
        **_inside(
            *_DOUBLE,
            {
                "img_mod.lin": "norm1.linear",
                "img_mlp.0": "ff.net.0.proj",
                "img_mlp.2": "ff.net.2",
                "txt_mod.lin": "norm1_context.linear",
                "txt_mlp.0": "ff_context.net.0.proj",
                "txt_mlp.2": "ff_context.net.2",
                # XLabs' names.
                "processor.qkv_lora1": _QKV,
                "processor.proj_lora1": "attn.to_out.0",
                "processor.qkv_lora2": _TEXT_QKV,
                "processor.proj_lora2": "attn.to_add_out",
            },
        ),
        **_inside(
            *_SINGLE,
            {
                "modulation.lin": "norm.linear",
                "linear1": fused({"attn.to_q": 1, "attn.to_k": 1, "attn.to_v": 1, "proj_mlp": 4}),
                "linear2": "proj_out",
                "processor.qkv_lora": _QKV,
                "processor.proj_lora": "proj_out",
            },
        ),
        **_inside(_SINGLE[1], _SINGLE[1], {"attn.to_qkv": _QKV}),
    },
    siblings="guidance_embedder",
    input_layer="x_embedder",
)

_FLUX2 = NameTable(
    {
        **_BOTH_FLUXES,
        **_embedder("time_in", "time_guidance_embed.timestep_embedder"),
        **_embedder("guidance_in", "time_guidance_embed.guidance_embedder"),
        "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
        "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
        "single_stream_modulation.lin": "single_stream_modulation.linear",
        **_inside(
            *_DOUBLE,
            {
                "img_mlp.0": "ff.linear_in",
                "img_mlp.2": "ff.linear_out",
                "txt_mlp.0": "ff_context.linear_in",
                "txt_mlp.2": "ff_context.linear_out",
            },
        ),
        **_inside(*_SINGLE, {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}),
    },
    siblings="guidance_embedder",
)

# FLUX 3.

_FLUX3_BLOCK: Entries = {
    **{f"{part}_proj": f"attn.to_{part}" for part in "qkv"},
    "attn_out": "attn.to_out.0",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
    "mlp_in": "ff.linear_in",
    "mlp_out": "ff.linear_out",
}
_FLUX3_MODULATIONS = {f"{stream}.lin": f"{stream}.linear" for stream in ("txt", "image", "image_cond")}

_FLUX3 = NameTable(
    {
        **_embedder("time_in", "timestep_embedder"),
        **_embedder("ref_time_in", "target_timestep_embedder"),
        **_inside("emb_in", "x_embedders", {"image": "image", "image_cond": "image_cond"}),
        "txt_in": "context_embedder",
        "final_layer.image.linear": "proj_out",
        "final_layer.image.adaLN_modulation.1": swapped("norm_out.linear"),
        **_inside("early_stream_modulations", "early_stream_modulations", _FLUX3_MODULATIONS),
        **_inside("single_stream_modulations", "single_stream_modulations", _FLUX3_MODULATIONS),
        **_inside("txt_mode_blocks.{}", "txt_mode_blocks.{}", _FLUX3_BLOCK),
        **_inside("content_mode_blocks.image.{}", "mode_blocks.image.{}", _FLUX3_BLOCK),
        **_inside("content_mode_blocks.image_cond.{}", "mode_blocks.image_cond.{}", _FLUX3_BLOCK),
        **_inside(*_SINGLE, _FLUX3_BLOCK),
    },
    siblings="target_timestep_embedder",
    leftovers="^repa_projectors",
)

# Z-Image.

_Z_ATTENTION: Entries = {
    "qkv": fused({"to_q": 1, "to_k": 1, "to_v": 1}),
    "out": "to_out.0",
    "q_norm": "norm_q",
    "k_norm": "norm_k",
}

_Z_IMAGE = NameTable(
    {
        "x_embedder": "all_x_embedder.2-1",
        **_inside("final_layer", "all_final_layer.2-1", {name: name for name in ("linear", "adaLN_modulation.1")}),
        **_inside("noise_refiner.{}.attention", "noise_refiner.{}.attention", _Z_ATTENTION),
        **_inside("context_refiner.{}.attention", "context_refiner.{}.attention", _Z_ATTENTION),
        **_inside("layers.{}.attention", "layers.{}.attention", _Z_ATTENTION),
    },
    leftovers="^norm_final",
)

# Krea 2.

_KREA_BLOCK: Entries = {
    **_inside("attn", "attn", {"wq": "to_q", "wk": "to_k", "wv": "to_v", "wo": "to_out.0", "gate": "to_gate"}),
    **_inside("attn.qknorm", "attn", {"qnorm": "norm_q", "knorm": "norm_k"}),
    **_inside("mlp", "ff", {name: name for name in ("gate", "up", "down")}),
    "prenorm": "norm1",
    "postnorm": "norm2",
}

_KREA2 = NameTable(
    {
        "first": "img_in",
        **_inside("tmlp", "time_embed", {"0": "linear_1", "2": "linear_2"}),
        "tproj.1": "time_mod_proj",
        **_inside("txtmlp", "txt_in", {"0": "norm", "1": "linear_1", "3": "linear_2"}),
        "txtfusion.projector": "text_fusion.projector",
        **_inside("txtfusion.layerwise_blocks.{}", "text_fusion.layerwise_blocks.{}", _KREA_BLOCK),
        **_inside("txtfusion.refiner_blocks.{}", "text_fusion.refiner_blocks.{}", _KREA_BLOCK),
        **_inside(
            "blocks.{}", "transformer_blocks.{}", _KREA_BLOCK | {"mod.lin": (Section("scale_shift_table", folds=6),)}
        ),
        **_inside("last", "final_layer", {"linear": "linear", "norm": "norm", "modulation.lin": "scale_shift_table"}),
    }
)

# Qwen-Image. The makers' names for the first are diffusers'.

_QWEN_IMAGE_1 = NameTable(
    _inside(_DOUBLE[1], _DOUBLE[1], {"attn.to_qkv": _QKV, "attn.to_added_qkv": _TEXT_QKV}),
    leftovers="^__index_timestep_zero__$",  # ComfyUI's mark on Edit 2511
)

_QWEN_IMAGE_21 = NameTable(
    _inside(
        "transformer_blocks.{}",
        "transformer_blocks.{}",
        {"img_mlp.gate_up": fused({"img_mlp.gate_layer": 1, "img_mlp.proj": 1}), "attn.to_qkv": _QKV},
    )
)

# Wan and its text encoder.

_WAN_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", "norm_q": "norm_q", "norm_k": "norm_k"}
_WAN_PICTURE_ATTENTION = {"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"}
_WAN_BLOCK: Entries = {
    **_inside("self_attn", "attn1", _WAN_ATTENTION),
    **_inside("cross_attn", "attn2", _WAN_ATTENTION | _WAN_PICTURE_ATTENTION),
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
    "norm3": "norm2",
    "modulation": "scale_shift_table",
    "attn1.to_qkv": fused({"attn1.to_q": 1, "attn1.to_k": 1, "attn1.to_v": 1}),
    "attn2.to_kv": fused({"attn2.to_k": 1, "attn2.to_v": 1}),
}

_WAN = NameTable(
    {
        **_inside("time_embedding", "condition_embedder.time_embedder", {"0": "linear_1", "2": "linear_2"}),
        **_inside("text_embedding", "condition_embedder.text_embedder", {"0": "linear_1", "2": "linear_2"}),
        "time_projection.1": "condition_embedder.time_proj",
        "head.head": "proj_out",
        "head.modulation": "scale_shift_table",
        **_inside(
            "img_emb",
            "condition_embedder.image_embedder",
            {
                "proj.0": "norm1",
                "proj.1": "ff.net.0.proj",
                "proj.3": "ff.net.2",
                "proj.4": "norm2",
                "emb_pos": "pos_embed",
            },
        ),
        **_inside("blocks.{}", "blocks.{}", _WAN_BLOCK),
        **_inside(
            "vace_blocks.{}", "vace_blocks.{}", _WAN_BLOCK | {"before_proj": "proj_in", "after_proj": "proj_out"}
        ),
    },
    siblings="add_[kv]_proj|norm_added_k|image_embedder|^vace_|^patch_embedding",
    input_layer="patch_embedding",
    leftovers="norm_added_q",
)

_UMT5 = NameTable(
    {
        "token_embedding": "shared",
        "norm": "encoder.final_layer_norm",
        **_inside(
            "blocks.{}",
            "encoder.block.{}.layer",
            {
                **_inside("attn", "0.SelfAttention", {name: name for name in "qkvo"}),
                "pos_embedding.embedding": "0.SelfAttention.relative_attention_bias",
                "norm1": "0.layer_norm",
                **_inside("ffn", "1.DenseReluDense", {"gate.0": "wi_0", "fc1": "wi_1", "fc2": "wo"}),
                "norm2": "1.layer_norm",
            },
        ),
    }
)

_BY_CLASS = {
    "FluxTransformer2DModel": _FLUX1,
    "Flux2Transformer2DModel": _FLUX2,
    "Flux3Transformer2DModel": _FLUX3,
    "ZImageTransformer2DModel": _Z_IMAGE,
    "Krea2Transformer2DModel": _KREA2,
    "QwenImageTransformer2DModel": _QWEN_IMAGE_1,
    "QwenImage21Transformer2DModel": _QWEN_IMAGE_21,
    "WanTransformer3DModel": _WAN,
    "WanVACETransformer3DModel": _WAN,
    "WanAnimateTransformer3DModel": _WAN,
    "AnyFlowTransformer3DModel": _WAN,
    "AnyFlowFARTransformer3DModel": _WAN,
    "ChronoEditTransformer3DModel": _WAN,
    "SkyReelsV2Transformer3DModel": _WAN,
    "UMT5EncoderModel": _UMT5,
}

# The first of these that matches one of a file's names says what the file is for.
_TELLTALES = {
    "Krea 2": r"blocks_\d+_attn_(w[qkvo]|to_gate)",
    "FLUX 3": r"mode_blocks|stream_modulations|single_blocks_\d+_[qkv]_proj",
    "FLUX.2": r"to_qkv_mlp_proj|ff_linear_in|stream_modulation",
    "FLUX.1": r"(img|txt)_mod_lin|blocks_\d+_modulation_lin|proj_mlp|processor_qkv_lora",
    "FLUX.1 or FLUX.2": r"(double|single|single_transformer)_blocks_\d",
    "Qwen-Image 2.1": r"img_mlp_(gate|proj|out)",
    "Qwen-Image 1": r"(img|txt)_mlp_net|(img|txt)_mod_1",
    "Stable Diffusion or SDXL": r"(input|output)_blocks_\d|blocks_\d+_attentions",
    "Stable Diffusion 3": r"joint_blocks_\d",
    "Z-Image": r"noise_refiner|layers_\d+_(attention|feed_forward|adaLN)",
    "Wan": r"(?<!transformer_)blocks_\d+_(self_attn|cross_attn|attn[12]|ffn)",
    "a VAE": r"decoder_(conv_in|conv1|mid)",
    "a text encoder": r"layers_\d+_(self_attn|mlp)|SelfAttention|DenseReluDense",
}


def table_of(class_name: str) -> NameTable:
    """By the name of a class of diffusers or transformers. It is empty for one whose other names are not known."""
    return _BY_CLASS.get(class_name) or NameTable({})


def resemblance(names: Iterable[str]) -> str:
    """The end of an error's message: which model the file with these tensors seems to be for, if that shows."""
    text = " ".join(flat(name.removeprefix("transformer.")) for name in names)
    for model, pattern in _TELLTALES.items():
        if re.search(pattern, text):
            return f"; by its names, the file is for {model}"
    return ""
