"""Small Wan 2.2 pipelines that no benchmark builds. The other native families are in `calotype.bench.builders`."""

import diffusers

from calotype.bench.builders.wan import build_wan, wan_expert
from calotype.bench.components import causal_vae


def build_wan_experts_from_picture(seed, size):
    experts = {name: wan_expert(seed, size, name, in_channels=36) for name in ("transformer", "transformer_2")}
    parts = build_wan(seed, size, two_experts=False).components | experts
    return diffusers.WanImageToVideoPipeline(**parts, boundary_ratio=0.9)


def build_wan_5b(seed, size):
    shape = {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16, "is_residual": True}
    own = {
        "vae": causal_vae(diffusers.AutoencoderKLWan, seed, size, 48, **shape),
        "transformer": wan_expert(seed, size, "transformer", in_channels=48, out_channels=48),
    }
    return diffusers.WanPipeline(**build_wan(seed, size, two_experts=False).components | own, expand_timesteps=True)
