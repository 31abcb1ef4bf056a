"""By family and message, the changes to its first call that are refused, and those that only get a warning."""

from importlib.util import find_spec

import numpy as np
import torch

from tests.support import picture
from tests.support.families import OWN_SIZE, mask, noise

_NOTHING_LEFT = {"prompt": None, "prompt_embeds_mask": torch.zeros(1, 7, dtype=torch.bool)}
_LONG = {"prompt": "a very long prompt " * 40}

REFUSALS = {
    "qwen-image": {
        "strength needs image": {"strength": 0.5},
        "leaves no token": _NOTHING_LEFT | {"prompt_embeds": noise(1, 7, 32)},
        r"latents must be one tensor of shape \(1, 12, 64\)": {"latents": noise(1, 16, 64)},
    },
    "qwen-image-edit": {
        "so it needs image": {"image": None},
        "Edit 2509 and later take several": {"image": [picture(0), picture(1)]},
        "too narrow": {"image": picture(0, 4000, 2)},
        "stands for a picture": {"prompt": "<|image_pad|>"},
        "strength needs mask_image": {"strength": 0.5},
    },
    "qwen-image-edit-2511": {"does not apply to Edit 2509": {"mask_image": mask()}},
    "flux2-klein": {
        "mask_image needs image": {"image": None, "mask_image": mask()},
        "image must be one picture": {"mask_image": mask()},
        "image_reference needs mask_image": {"image_reference": picture(0)},
        "too small or too narrow": {"image": picture(0, 8, 64), "mask_image": mask()},
    },
    "flux2": {
        "3 layers that the encoder has": {"text_encoder_out_layers": [1, 2, 33]},
        **({} if find_spec("torchvision") else {"needs torchvision": {"caption_upsample_temperature": 1.0}}),
        "needs one as text": {"prompt": None, "prompt_embeds": noise(1, 7, 96), "caption_upsample_temperature": 1.0},
    },
    "flux3": {
        "does not inpaint": {"mask_image": mask()},
        "height must be a multiple of 16": {"image": picture(0, 101, 75), "height": 75, "width": 96},
        "sigmas or timesteps, not both": {"sigmas": [1.0], "timesteps": [1000.0]},
        "takes no timesteps": {"timesteps": [1000.0], "scheduler": "UniPCMultistepScheduler"},
        "too small or too narrow": {"image": [picture(0), picture(1, 8, 64)]},
    },
    "flux3-distilled": {"unknown argument 'guidance_scale'": {"guidance_scale": 2}},
    "z-image": {
        "the result 64x0, .* pass height and width": OWN_SIZE | {"image": picture(0, 64, 8)},
        "must hold one tensor": {"prompt": None, "prompt_embeds": [noise(7, 32), noise(7, 32)]},
        "cfg_normalization must be a number": {"cfg_normalization": "yes"},
    },
    "krea2": {"leaves no token": _NOTHING_LEFT | {"prompt_embeds": noise(1, 7, 3, 32)}},
    "wan": {"needs an image-to-video checkpoint": {"image": picture(0)}},
    "wan-i2v": {"so it needs image": {"image": None}, "image has 16 channels": {"image": noise(1, 16, 4, 6)}},
    "wan-flf2v": {
        "so it needs last_image": {"last_image": None},
        "needs num_frames above 1": {"num_frames": 1},
        "a last frame is last_image": {"image": [picture(0), picture(1)], "last_image": None},
    },
    "wan-5b": {"last_image needs image": {"last_image": picture(0)}},
}

WARNINGS = {
    "qwen-image": {"guidance_scale has no effect": {"guidance_scale": 3}, "a prompt is cut": _LONG},
    "qwen-image-edit-2511": {"max_sequence_length has no effect": {"max_sequence_length": 8}},
    "flux2-klein": {"so the result is 80x48": {"image": picture(0, 80, 50), "mask_image": mask()}},
    "flux3": {"negative_prompt has no effect": {"guidance_scale": 1, "negative_prompt": "blur"}, "is cut": _LONG},
    "z-image": {
        "prompt has no effect beside": {"prompt_embeds": [noise(7, 32)]},
        "a prompt is cut": _LONG,
        "the mask marks nothing": {"image": picture(0), "mask_image": np.ones((64, 64), np.uint8)},
    },
    "krea2": {"a prompt is cut": _LONG},
    "krea2-turbo": {"wants guidance_scale=0, and the default of 4.5": {"guidance_scale": None}},
    "wan-flf2v": {"diffusers mixes up text and picture": {"max_sequence_length": 70}},
    "wan-5b": {"last_image has no effect": {"image": picture(0), "last_image": picture(1)}},
}
