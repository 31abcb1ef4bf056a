"""Weights as their makers and ComfyUI save them, written from the test checkpoints without the package's own tables."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

_BOTH_FLUXES = {
    r"^x_embedder": "img_in",
    r"^context_embedder": "txt_in",
    r"^proj_out": "final_layer.linear",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
    r"^\w+\.timestep_embedder": "time_in",
    r"^\w+\.guidance_embedder": "guidance_in",
    r"^\w+\.text_embedder": "vector_in",
    r"_in\.linear_1": "_in.in_layer",
    r"_in\.linear_2": "_in.out_layer",
    r"^single_transformer_blocks(\.\d+)\.(attn\.to_[qkv]\w*|proj_mlp)": r"single_blocks\1.linear1",
    r"^single_transformer_blocks(\.\d+)\.(proj_out|attn\.to_out)": r"single_blocks\1.linear2",
    r"^single_transformer_blocks(\.\d+)\.norm\.linear": r"single_blocks\1.modulation.lin",
    r"^single_transformer_blocks(\.\d+)\.attn": r"single_blocks\1",
    r"^transformer_blocks": "double_blocks",
    r"\.attn\.to_[qkv]": ".img_attn.qkv",
    r"\.attn\.add_[qkv]_proj": ".txt_attn.qkv",
    r"\.attn\.to_out\.0": ".img_attn.proj",
    r"\.attn\.to_add_out": ".txt_attn.proj",
    r"\.attn\.norm_added_": ".txt_attn.norm_",
    r"\.attn\.norm_": ".img_attn.norm_",
    r"norm_q\.weight": "norm.query_norm.scale",
    r"norm_k\.weight": "norm.key_norm.scale",
    r"\.ff\.": ".img_mlp.",
    r"\.ff_context\.": ".txt_mlp.",
    r"mlp\.(net\.0\.proj|linear_in)": "mlp.0",
    r"mlp\.(net\.2|linear_out)": "mlp.2",
    r"\.norm1\.linear": ".img_mod.lin",
    r"\.norm1_context\.linear": ".txt_mod.lin",
    r"(modulation\w*)\.linear": r"\1.lin",
}
_WAN = {
    r"^condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"^condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"^condition_embedder\.time_proj": "time_projection.1",
    r"^proj_out": "head.head",
    r"^scale_shift_table": "head.modulation",
    r"scale_shift_table": "modulation",
    r"attn1": "self_attn",
    r"attn2": "cross_attn",
    r"to_out\.0": "o",
    r"to_([qkv])": r"\1",
    r"ffn\.net\.(\d)(\.proj)?": r"ffn.\1",
    r"(?<=\d\.)norm2": "norm3",
    r"^condition_embedder\.image_embedder": "img_emb",
    r"img_emb\.norm1": "img_emb.proj.0",
    r"img_emb\.ff\.net\.0\.proj": "img_emb.proj.1",
    r"img_emb\.ff\.net\.2": "img_emb.proj.3",
    r"img_emb\.norm2": "img_emb.proj.4",
    r"pos_embed": "emb_pos",
    r"add_([kv])_proj": r"\1_img",
    r"norm_added_k": "norm_k_img",
}
_FLUX3 = {
    r"^x_embedders": "emb_in",
    r"^context_embedder": "txt_in",
    r"^proj_out": "final_layer.image.linear",
    r"^norm_out\.linear": "final_layer.image.adaLN_modulation.1",
    r"^timestep_embedder": "time_in",
    r"^target_timestep_embedder": "ref_time_in",
    r"linear_1": "in_layer",
    r"linear_2": "out_layer",
    r"^mode_blocks": "content_mode_blocks",
    r"^single_transformer": "single",
    r"attn\.to_out\.0": "attn_out",
    r"attn\.to_([qkv])": r"\1_proj",
    r"attn\.norm_q\.weight": "norm.query_norm.scale",
    r"attn\.norm_k\.weight": "norm.key_norm.scale",
    r"ff\.linear_": "mlp_",
    r"(modulations\.\w+)\.linear": r"\1.lin",
}
_Z_IMAGE = {r"all_(\w+)\.2-1": r"\1", r"to_out\.0": "out", r"to_[qkv]": "qkv", r"norm_([qk])": r"\1_norm"}
_KREA = {
    r"^img_in": "first",
    r"^time_embed\.linear_1": "tmlp.0",
    r"^time_embed\.linear_2": "tmlp.2",
    r"^time_mod_proj": "tproj.1",
    r"^txt_in\.norm\.weight": "txtmlp.0.scale",
    r"^txt_in\.linear_1": "txtmlp.1",
    r"^txt_in\.linear_2": "txtmlp.3",
    r"^text_fusion": "txtfusion",
    r"^transformer_": "",
    r"^final_layer\.scale_shift_table": "last.modulation.lin",
    r"^final_layer\.norm\.weight": "last.norm.scale",
    r"^final_layer": "last",
    r"scale_shift_table": "mod.lin",
    r"to_out\.0": "wo",
    r"to_gate": "gate",
    r"to_([qkv])": r"w\1",
    r"norm_([qk])\.weight": r"qknorm.\1norm.scale",
    r"\.ff\.": ".mlp.",
    r"norm1\.weight": "prenorm.scale",
    r"norm2\.weight": "postnorm.scale",
}
_QWEN = {r"img_mlp\.(gate_layer|proj)": "img_mlp.gate_up"}
_RULES = {"flux3": _FLUX3, "flux": _BOTH_FLUXES, "qwen": _QWEN, "z-image": _Z_IMAGE, "krea": _KREA, "": _WAN}
_ORDER = ("to_q", "add_q", "to_k", "add_k", "to_v", "add_v", "proj_mlp", "gate_layer", "mlp.proj")


def renamed(name, rules):
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def makers_names(family, names):
    """By the makers' name of each tensor, diffusers' names of those that it fuses, in the order of its rows."""
    rules = next(rules for start, rules in _RULES.items() if family.startswith(start))
    fused = {}
    for name in sorted(names, key=lambda name: next((n for n, word in enumerate(_ORDER) if word in name), 0)):
        fused.setdefault(renamed(name, rules), []).append(name)
    return fused


def in_makers_order(family, name, rows):
    """FLUX's final modulation is (shift, scale). The swap is its own inverse."""
    return rows.roll(len(rows) // 2, 0) if "adaLN_modulation" in name and family.startswith("flux") else rows


def in_makers_layout(family, tensors):
    stored = {}
    for theirs, ours in makers_names(family, tensors).items():
        rows = in_makers_order(family, theirs, torch.cat([tensors[own] for own in ours]))
        stored[theirs] = rows.flatten() if family.startswith("krea") and theirs.endswith("mod.lin") else rows
    return stored


def in_ldm_layout(vae, levels=4):
    """A picture VAE's tensors as Latent Diffusion names them, with its attention's layers as convolutions."""
    rules = {
        r"down_blocks\.(\d)\.resnets": r"down.\1.block",
        r"down_blocks\.(\d)\.downsamplers\.0": r"down.\1.downsample",
        r"up_blocks\.(\d)": lambda match: f"up.{levels - 1 - int(match[1])}",
        r"(up\.\d)\.resnets": r"\1.block",
        r"upsamplers\.0": "upsample",
        r"mid_block\.resnets\.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}",
        r"mid_block\.attentions\.0": "mid.attn_1",
        r"to_out\.0": "proj_out",
        r"to_([qkv])": r"\1",
        r"group_norm": "norm",
        r"conv_shortcut": "nin_shortcut",
        r"conv_norm_out": "norm_out",
    }
    return {renamed(name, rules): own[..., None, None] if own.ndim == 2 else own for name, own in vae.items()}


def weights_of(model, component):
    (file,) = (Path(model) / component).glob("*.safetensors")
    return {name: tensor.clone() for name, tensor in load_file(file).items()}


def saved(tensors, file, metadata=None):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.clone().contiguous() for name, tensor in tensors.items()}, file, metadata)
    return str(file)


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def as_bytes(descriptor):
    return torch.tensor(list(json.dumps(descriptor).encode()), dtype=torch.uint8)


def quantised(tensors, kind, layers=""):
    """What a file of this `kind` stores for the matrices whose names match `layers`, and the values it stands for."""
    stored = dict(tensors)
    values = dict(tensors)
    for name, weight in tensors.items():
        if weight.ndim == 2 and name.endswith(".weight") and re.search(layers, name):
            parts, values[name] = _QUANTISERS[kind](weight)
            stored |= prefixed(name.removesuffix("weight"), parts)
    if kind == "ComfyUI FP8":
        stored["scaled_fp8"] = torch.zeros(0, dtype=torch.float8_e4m3fn)
    return stored, values


def _plain_fp8(weight):
    narrow = weight.to(torch.float8_e5m2)
    return {"weight": narrow}, narrow.float()


def _scaled_fp8(weight, weight_scale, input_scale):
    scale = weight.abs().max() / 448
    narrow = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": narrow, weight_scale: scale, input_scale: torch.tensor(0.1)}, narrow.float() * scale


def _rotated_int8(weight):
    four = torch.tensor([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]]) / 2
    group = 64 if weight.shape[1] % 64 == 0 else 16
    block = torch.kron(four, four) if group == 16 else torch.kron(torch.kron(four, four), four)
    rotation = torch.block_diag(*[block] * (weight.shape[1] // group))
    scale = (weight @ rotation.T).abs().amax(1, keepdim=True) / 127
    codes = (weight @ rotation.T / scale).round().to(torch.int8)
    descriptor = as_bytes({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": group})
    return {"weight": codes, "weight_scale": scale, "comfy_quant": descriptor}, (codes * scale) @ rotation


_QUANTISERS = {
    "plain FP8": _plain_fp8,
    "BFL FP8": lambda weight: _scaled_fp8(weight, "weight_scale", "input_scale"),
    "ComfyUI FP8": lambda weight: _scaled_fp8(weight, "scale_weight", "scale_input"),
    "ComfyUI int8": _rotated_int8,
}


def flux2_vae(tensors):
    rules = {r"^quant": "encoder.quant", r"^post_quant": "decoder.post_quant"}
    return {renamed(name, rules): tensor for name, tensor in in_ldm_layout(tensors).items()}
