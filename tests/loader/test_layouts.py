"""The tables of names, against diffusers' converters and against layouts that are written out in the tests."""

import accelerate
import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils as converters

from calotype.inputs.checkpoint import Checkpoint
from calotype.loader.component_files import ComponentFiles
from calotype.loader.vae_names import vae_name
from tests.support import QWEN, checkpoint
from tests.support.files import in_ldm_layout, in_makers_layout, renamed, saved, weights_of

BLOCKS = {"num_layers": 2, "num_single_layers": 2}
MODELS = {
    "flux1": (BLOCKS | {"guidance_embeds": True}, converters.convert_flux_transformer_checkpoint_to_diffusers),
    "flux2-klein": (BLOCKS, converters.convert_flux2_transformer_checkpoint_to_diffusers),
    "wan": ({"num_layers": 2}, converters.convert_wan_transformer_to_diffusers),
    "wan-flf2v": (
        {"num_layers": 2, "image_dim": 1280, "added_kv_proj_dim": 5120},
        converters.convert_wan_transformer_to_diffusers,
    ),
    "flux3": (BLOCKS | {"flow_map": True}, converters.convert_flux3_transformer_checkpoint_to_diffusers),
    "z-image": ({"n_layers": 2}, converters.convert_z_image_transformer_checkpoint_to_diffusers),
    "krea2": ({"num_layers": 2}, converters.convert_krea2_transformer_checkpoint_to_diffusers),
    QWEN: ({"num_layers": 2}, converters.convert_qwen_image21_transformer_checkpoint_to_diffusers),
}


def numbered_rows(model):
    """A tensor for each of a model's, with as many rows and one column. No two rows are equal."""
    tensors = {}
    start = 0
    for name, tensor in model.state_dict().items():
        tensors[name] = torch.arange(start, start + len(tensor), dtype=torch.float32)[:, None]
        start += len(tensor)
    return tensors


@pytest.mark.parametrize("family", MODELS)
def test_at_published_widths_a_table_gives_what_diffusers_converter_gives(family, tmp_path):
    config, convert = MODELS[family]
    own = Checkpoint(checkpoint(family))
    with accelerate.init_empty_weights():
        tensors = numbered_rows(getattr(diffusers, own.index["transformer"][1])(**config))
    theirs = in_makers_layout(family, tensors)
    assert theirs.keys() != tensors.keys()
    torch.testing.assert_close(convert(dict(theirs)), tensors, rtol=0, atol=0)

    files = ComponentFiles(
        Checkpoint(own.path, {"transformer": saved(theirs, tmp_path / "a.safetensors")}), "transformer"
    )
    torch.testing.assert_close({name: files.read(name) for name in files.shapes}, tensors, rtol=0, atol=0)


def test_latent_diffusions_vae():
    config = Checkpoint(checkpoint("sdxl")).config("vae")
    ours = weights_of(checkpoint("sdxl"), "vae")
    theirs = in_ldm_layout(ours)
    torch.testing.assert_close(converters.convert_ldm_vae_checkpoint(theirs, config), ours)
    torch.testing.assert_close(
        {vae_name(name, config): own.squeeze() for name, own in theirs.items()},
        {name: own.squeeze() for name, own in ours.items()},
    )
    assert [vae_name(name, config) for name in ours] == list(ours)


WAN_VAE = {
    r"^quant_conv": "conv1",
    r"^post_quant_conv": "conv2",
    r"(resnets\.\d|down_blocks\.\d+)\.(norm1|conv1|norm2|conv2)": lambda match: (
        f"{match[1]}.residual.{dict(norm1=0, conv1=2, norm2=3, conv2=6)[match[2]]}"  # noqa: C408
    ),
    r"conv_shortcut": "shortcut",
    r"conv_in": "conv1",
    r"norm_out": "head.0",
    r"conv_out": "head.2",
    r"mid_block\.resnets\.(\d)": lambda match: f"middle.{2 * int(match[1])}",
    r"mid_block\.attentions\.0": "middle.1",
}
IN_ONE_LIST = {
    r"down_blocks": "downsamples",
    r"up_blocks\.(\d)\.resnets\.(\d)": lambda match: f"upsamples.{4 * int(match[1]) + int(match[2])}",
    r"up_blocks\.(\d)\.upsamplers\.0": lambda match: f"upsamples.{4 * int(match[1]) + 3}",
}
BY_LEVEL = {
    r"(down|up)_blocks\.(\d)\.resnets": r"\1samples.\2.\1samples",
    r"down_blocks\.(\d)\.downsampler": r"downsamples.\1.downsamples.2",
    r"up_blocks\.(\d)\.upsampler": r"upsamples.\1.upsamples.3",
}


@pytest.mark.parametrize("is_residual", [False, True], ids=["2.1", "2.2"])
def test_wans_vae(is_residual):
    with accelerate.init_empty_weights():
        vae = diffusers.AutoencoderKLWan(is_residual=is_residual)
    theirs = {renamed(name, WAN_VAE | (BY_LEVEL if is_residual else IN_ONE_LIST)): name for name in vae.state_dict()}
    assert {name: vae_name(name, vae.config) for name in theirs} == theirs
    assert all(vae_name(name, vae.config) == name for name in theirs.values())
    if not is_residual:  # diffusers has no converter for the other
        assert converters.convert_wan_vae_to_diffusers(theirs) == {name: name for name in theirs.values()}
