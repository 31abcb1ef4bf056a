"""From the makers' names of a VAE's tensors to diffusers'. It takes rules, because they number blocks differently."""

import re
from collections.abc import Mapping
from typing import Any

VAE_CLASSES = (
    "AutoencoderKL",
    "AutoencoderKLFlux2",
    "AutoencoderKLWan",
    "AutoencoderKLQwenImage",
    "AutoencoderKLQwenImage21",
)

# Latent Diffusion's layout, which Stable Diffusion and both FLUXes have.
_PICTURE_RULES = {
    r"^(?:encoder|decoder)\.((post_)?quant_conv)": r"\1",
    r"^encoder\.down\.(\d+)\.block": r"encoder.down_blocks.\1.resnets",
    r"^encoder\.down\.(\d+)\.downsample": r"encoder.down_blocks.\1.downsamplers.0",
    r"\.mid\.block_1": ".mid_block.resnets.0",
    r"\.mid\.block_2": ".mid_block.resnets.1",
    r"\.mid\.attn_1\.([qkv])\.": r".mid_block.attentions.0.to_\1.",
    r"\.mid\.attn_1\.proj_out": ".mid_block.attentions.0.to_out.0",
    r"\.mid\.attn_1\.norm": ".mid_block.attentions.0.group_norm",
    r"\.nin_shortcut": ".conv_shortcut",
    r"coder\.norm_out": "coder.conv_norm_out",
    # What diffusers once called the layers of that attention.
    r"(attentions\.0\.)(?:(q)uery|(k)ey|(v)alue)\.": r"\1to_\2\3\4.",
    r"(attentions\.0\.)proj_attn": r"\1to_out.0",
}

# Wan's layout, which Qwen-Image has too.
_VIDEO_RULES = {
    r"^conv1": "quant_conv",
    r"^conv2": "post_quant_conv",
    r"coder\.conv1": "coder.conv_in",
    r"coder\.head\.0": "coder.norm_out",
    r"coder\.head\.2": "coder.conv_out",
    r"\.middle\.0": ".mid_block.resnets.0",
    r"\.middle\.1": ".mid_block.attentions.0",
    r"\.middle\.2": ".mid_block.resnets.1",
    # From Wan 2.2 on, blocks are grouped by their level.
    r"\.(down|up)samples\.(\d+)\.\1samples\.\d+\.(resample|time_conv)": r".\1_blocks.\2.\1sampler.\3",
    r"\.(down|up)samples\.(\d+)\.\1samples\.": r".\1_blocks.\2.resnets.",
    r"\.downsamples\.": ".down_blocks.",
    r"\.residual\.0": ".norm1",
    r"\.residual\.2": ".conv1",
    r"\.residual\.3": ".norm2",
    r"\.residual\.6": ".conv2",
    r"(\d)\.shortcut": r"\1.conv_shortcut",
}


def vae_name(name: str, config: Mapping[str, Any]) -> str:
    """A name that is diffusers' already stays as it is."""
    is_for_video = "block_out_channels" not in config
    for pattern, replacement in (_VIDEO_RULES if is_for_video else _PICTURE_RULES).items():
        name = re.sub(pattern, replacement, name)

    if match := re.fullmatch(r"decoder\.up\.(\d+)\.(block|upsample)\.(.+)", name):  # numbered from the output
        level = len(config["block_out_channels"]) - 1 - int(match[1])
        kind = "resnets" if match[2] == "block" else "upsamplers.0"
        return f"decoder.up_blocks.{level}.{kind}.{match[3]}"
    if match := re.fullmatch(r"decoder\.upsamples\.(\d+)\.(.+)", name):  # all levels in one list
        resnets = config.get("num_res_blocks", 2) + 1
        level, place = divmod(int(match[1]), resnets + 1)
        kind = f"resnets.{place}" if place < resnets else "upsamplers.0"
        return f"decoder.up_blocks.{level}.{kind}.{match[2]}"
    return name
