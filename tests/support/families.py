"""The table of native families: each checkpoint, the stock pipelines that it stands for, and a small call of each.

A new family adds a row here, its builder to `checkpoints.FAMILIES`, and its dimensions to `bench.published`.
"""

import functools
import inspect
from dataclasses import dataclass, field

import diffusers
import numpy as np
import pytest
import torch
from diffusers.image_processor import VaeImageProcessor
from PIL import Image, ImageDraw

from tests.support import PATIENCE, SMALL, assert_close, checkpoint, media, oracle, picture, stock


def mask(width=64, height=64):
    """A white ellipse, whose edge runs through the middle of tokens."""
    drawn = Image.new("L", (width, height))
    ImageDraw.Draw(drawn).ellipse((width * 0.2, height * 0.3, width * 0.7, height * 0.85), fill=255)
    return drawn


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def as_tensor(image):
    return torch.from_numpy(np.array(image)).float().div(255).reshape(1, image.height, image.width, -1).movedim(3, 1)


@dataclass(frozen=True)
class Family:
    """`tasks` has a call for each stock pipeline, and `guided` turns a second branch on, or off if it is usual.

    `examples` gives a stock parameter other values than `EXAMPLES` does, and `others` has further forms of a call.
    `heads` changes the transformer so that ranks get uneven shares, if the checkpoint's own would not do.
    """

    tasks: dict[str, dict]
    guided: dict
    examples: dict[str, dict | None] = field(default_factory=dict)
    others: tuple[dict, ...] = ()
    heads: dict = field(default_factory=dict)


TEXT = SMALL | {"prompt": "a fox", "seed": 0, "max_sequence_length": 16}
IMAGE_TO_IMAGE = TEXT | {"image": picture(1, 80, 50), "num_inference_steps": 5}
INPAINT = IMAGE_TO_IMAGE | {"mask_image": mask(80, 50)}
EDIT = TEXT | {"image": picture(2, 100, 50), "max_area": 64 * 64, "_auto_resize": False}
EDIT_MASKED = EDIT | {"image": picture(2), "mask_image": mask()}
FILL_IN = TEXT | {"image": picture(3, 80, 50), "mask_image": mask(80, 50)}

CHAT = TEXT | {"max_sequence_length": 96}  # room for a chat template, whose every byte is a token here
OWN_SIZE = {"height": None, "width": None}
REFERENCES = CHAT | {"image": [picture(1, 70, 64), picture(2, 64, 100)]}
VIDEO = TEXT | {"height": 32, "width": 48, "num_frames": 5, "num_inference_steps": 4, "max_sequence_length": 70}
ANIMATE = VIDEO | {"image": picture(1, 80, 50), "num_frames": 9}
WITH_CLIP = ANIMATE | {"max_sequence_length": 512}
QWEN = TEXT | {"max_sequence_length": 256, "height": 48}
QWEN_EDIT = QWEN | {"image": picture(2, 100, 50), "num_inference_steps": 2, "max_sequence_length": None}

TRUE_CFG = {"true_cfg_scale": 2.5, "negative_prompt": "blur"}
NEGATIVE = {"guidance_scale": 2.5, "negative_prompt": "blur"}
FIVE_HEADS = {"num_attention_heads": 5}


def _embedded(*shape, **more):
    return {"prompt": None, "prompt_embeds": noise(1, *shape)} | more


def _masked(prefix="", *width):
    holes = torch.tensor([[1, 1, 0, 1, 1, 0, 0]]).bool()
    return {f"{prefix}prompt_embeds": noise(1, 7, *width, seed=len(prefix)), f"{prefix}prompt_embeds_mask": holes}


_FLUX_NEGATIVE = {"true_cfg_scale": 2.5, "negative_prompt_embeds": noise(1, 16, 32, seed=1)}
_FLUX_NEGATIVE |= {"negative_pooled_prompt_embeds": noise(1, 32, seed=1)}
FLUX1 = {
    "prompt_2": {"prompt_2": "a wolf in the rain, and far more words than T5 is allowed to read"},
    "negative_prompt_2": TRUE_CFG | {"negative_prompt_2": "noise"},
    "prompt_embeds": _embedded(7, 32, pooled_prompt_embeds=noise(1, 32)),
    "pooled_prompt_embeds": _embedded(7, 32, pooled_prompt_embeds=noise(1, 32, seed=2)),
    "negative_prompt_embeds": _FLUX_NEGATIVE,
    "negative_pooled_prompt_embeds": _FLUX_NEGATIVE | {"negative_pooled_prompt_embeds": noise(1, 32, seed=2)},
    "latents": {"latents": noise(1, 16, 64)},
    "FluxInpaintPipeline.latents": {"latents": noise(1, 16, 8, 8)},
    "FluxKontextInpaintPipeline.latents": {"latents": noise(1, 16, 8, 8)},
    "FluxFillPipeline.masked_image_latents": None,
    "max_area": {"max_area": 96 * 96},
    "_auto_resize": {"_auto_resize": False, "image": picture(2, 70, 40)},
} | dict.fromkeys(f"{sign}ip_adapter_image{form}" for sign in ("", "negative_") for form in ("", "_embeds"))
FLUX2 = {
    "prompt_embeds": _embedded(7, 96),
    "negative_prompt_embeds": {"negative_prompt_embeds": noise(1, 9, 96)},
    "latents": {"latents": noise(1, 128, 4, 4)},
    "image": {"image": picture(7, 90, 70)},
    "text_encoder_out_layers": {"text_encoder_out_layers": (1, 2, 27)},
}
FLUX3 = {"latents": {"latents": noise(1, 128, 4, 4)}, "image": {"image": picture(7, 90, 70)}}
FLUX3_OTHERS = (
    CHAT | OWN_SIZE | {"image": picture(3, 70, 45)},
    CHAT | OWN_SIZE | {"image": picture(3, 12, 45), "output_type": "pil"},
    CHAT | {"image": picture(3, 70, 45), "width": None},
    REFERENCES | OWN_SIZE,
)
QWEN1 = {
    "prompt_embeds": _embedded(7, 32),
    "prompt_embeds_mask": {"prompt": None, "max_sequence_length": 4} | _masked("", 32),
    "negative_prompt_embeds": {"negative_prompt_embeds": noise(1, 9, 32)},
    "negative_prompt_embeds_mask": _masked("negative_", 32),
    "latents": {"latents": noise(1, 12, 64)},
    "QwenImageInpaintPipeline.latents": {},  # diffusers fails with any
    "masked_image_latents": {"masked_image_latents": noise(1, 16, 6, 8)},
}
QWEN1_EDIT = QWEN1 | {
    "image": {"image": picture(7, 50, 90)},
    "mask_image": {"mask_image": mask().rotate(90)},
    "QwenImageEditInpaintPipeline.latents": {},
    "masked_image_latents": {"masked_image_latents": noise(1, 16, 92, 180)},
    "padding_mask_crop": {"padding_mask_crop": 3, "output_type": "pil", "mask_image": mask(1440, 736)},
}
WAN = {
    "prompt_embeds": _embedded(7, 32),
    "negative_prompt_embeds": {"negative_prompt_embeds": noise(1, 9, 32)},
    "latents": {"latents": noise(1, 16, 3, 4, 6)},
    "WanPipeline.latents": {"latents": noise(1, 16, 2, 4, 6)},
    "height": {"height": 64},
    "width": {"width": 32},
    "guidance_scale_2": None,
    "image_embeds": None,
}
WAN_CLIP = WAN | {
    "prompt_embeds": _embedded(512, 32),
    "negative_prompt_embeds": {"negative_prompt_embeds": noise(1, 512, 32)},
    "max_sequence_length": {},  # with any other, diffusers takes part of the picture for text
}
BOTH_AS_TENSORS = {"image": as_tensor(picture(7)), "last_image": as_tensor(picture(8))}
EXPERTS = WAN | {"guidance_scale_2": {"guidance_scale_2": 2.0}}
_KREA_GIVEN = {"prompt": None} | _masked("", 3, 32) | _masked("negative_", 3, 32)
KREA = dict.fromkeys(_KREA_GIVEN.keys() - {"prompt"}, _KREA_GIVEN) | {"latents": {"latents": noise(1, 12, 64)}}
Z_IMAGE = CHAT | {"height": 96, "width": 112}  # 42 tokens, and 22 of padding
Z_REPAINT = CHAT | {"height": 48, "width": 80, "image": picture(1, 85, 50), "num_inference_steps": 5}

FAMILIES = {
    "qwen-image-2.1": Family(
        {"QwenImage21Pipeline": SMALL | {"prompt": "a fox", "seed": 0, "image": picture(1), "output_resolution": 64}},
        TRUE_CFG,
        heads=FIVE_HEADS,
    ),
    "qwen-image": Family(
        {
            "QwenImagePipeline": QWEN,
            "QwenImageImg2ImgPipeline": IMAGE_TO_IMAGE | QWEN,
            "QwenImageInpaintPipeline": INPAINT | QWEN,
        },
        TRUE_CFG,
        QWEN1,
        others=(QWEN | {"prompt": "longer than it may be " * 20},),
    ),
    "qwen-image-edit": Family(
        {
            "QwenImageEditPipeline": QWEN_EDIT,
            "QwenImageEditInpaintPipeline": QWEN_EDIT | OWN_SIZE | {"mask_image": mask(100, 50), "strength": 0.5},
        },
        TRUE_CFG,
        QWEN1_EDIT,
    ),
    "qwen-image-edit-2511": Family(
        {"QwenImageEditPlusPipeline": QWEN_EDIT},
        TRUE_CFG,
        QWEN1_EDIT,
        others=(QWEN_EDIT | OWN_SIZE | {"image": [picture(1), picture(2, 50, 100)], "output_type": "latent"},),
    ),
    "flux1": Family(
        {"FluxPipeline": TEXT, "FluxImg2ImgPipeline": IMAGE_TO_IMAGE, "FluxInpaintPipeline": INPAINT},
        TRUE_CFG,
        FLUX1,
        heads=FIVE_HEADS,
    ),
    "flux1-kontext": Family(
        {"FluxKontextPipeline": EDIT, "FluxKontextInpaintPipeline": EDIT_MASKED}, TRUE_CFG, FLUX1, heads=FIVE_HEADS
    ),
    "flux1-fill": Family({"FluxFillPipeline": FILL_IN}, {}, FLUX1, heads=FIVE_HEADS),
    "flux2-klein": Family(
        {
            "Flux2KleinPipeline": REFERENCES,
            "Flux2KleinInpaintPipeline": CHAT | OWN_SIZE | {"image": picture(1, 70, 66), "mask_image": mask(70, 66)},
        },
        {"guidance_scale": 1},
        FLUX2 | {"image_reference": {"image_reference": [picture(8, 37, 48), picture(9, 37, 48)]}},
        heads=FIVE_HEADS,
    ),
    "flux2-klein-kv": Family({"Flux2KleinKVPipeline": REFERENCES}, {}, FLUX2, heads=FIVE_HEADS),
    "flux2": Family(
        {"Flux2Pipeline": REFERENCES | {"max_sequence_length": 200}},
        {},
        FLUX2
        | {
            "text_encoder_out_layers": {"text_encoder_out_layers": (1, -2, 32)},
            "caption_upsample_temperature": {
                "caption_upsample_temperature": 0.5,
                "image": None,
                "num_images_per_prompt": 2,
            },
        },
    ),
    "flux3": Family({"Flux3ModularPipeline": REFERENCES}, {"guidance_scale": 1}, FLUX3, (*FLUX3_OTHERS, CHAT)),
    "flux3-distilled": Family({"Flux3DistilledModularPipeline": REFERENCES}, {}, FLUX3, (*FLUX3_OTHERS, CHAT)),
    "z-image": Family(
        {
            "ZImagePipeline": Z_IMAGE,
            "ZImageImg2ImgPipeline": Z_REPAINT,
            "ZImageInpaintPipeline": Z_REPAINT | {"mask_image": mask(85, 50)},
        },
        {"guidance_scale": 0},
        {
            "prompt_embeds": {"prompt_embeds": [noise(32, 32)], "prompt": None, "guidance_scale": 0},
            "negative_prompt_embeds": {"negative_prompt_embeds": [noise(9, 32)]},
            "latents": {"latents": noise(1, 16, 6, 10)},
            "masked_image_latents": {"masked_image_latents": noise(1, 16, 6, 10)},
            "image": {"image": as_tensor(picture(7, 80, 48))},
            "ZImagePipeline.latents": {"latents": noise(1, 16, 12, 14)},
            "ZImageImg2ImgPipeline.height": {"height": 48},  # these pipelines take no other than the picture's
            "ZImageImg2ImgPipeline.width": {"width": 80},
            "ZImageInpaintPipeline.height": {"height": 48},
            "ZImageInpaintPipeline.width": {"width": 80},
            "cfg_normalization": {"cfg_normalization": True, "num_images_per_prompt": 2},
            "cfg_truncation": {"cfg_truncation": 0.25, "num_inference_steps": 4},
        },
        others=(
            Z_IMAGE | {"height": 64, "width": 128, "cfg_normalization": 1.2, "cfg_truncation": 0.2},
            Z_REPAINT | OWN_SIZE,
        ),
    ),
    "krea2": Family({"Krea2Pipeline": QWEN}, {"guidance_scale": 0}, KREA, (QWEN | {"prompt": "too long " * 40},)),
    "krea2-turbo": Family({"Krea2Pipeline": QWEN | {"guidance_scale": 0}}, {"guidance_scale": 0.5}),
    "wan": Family({"WanPipeline": VIDEO}, {"guidance_scale": 1}, WAN, heads=FIVE_HEADS),
    "wan2.2": Family({"WanPipeline": VIDEO}, {"guidance_scale": 1}, EXPERTS, heads=FIVE_HEADS),
    "wan-i2v": Family({"WanImageToVideoPipeline": WITH_CLIP}, {"guidance_scale": 1}, WAN_CLIP | {"last_image": None}),
    "wan-flf2v": Family(
        {"WanImageToVideoPipeline": WITH_CLIP | {"last_image": picture(2)}},
        {"guidance_scale": 1},
        WAN_CLIP | {"image": BOTH_AS_TENSORS},
    ),
    "wan2.2-i2v": Family(
        {"WanImageToVideoPipeline": ANIMATE},
        {"guidance_scale": 1},
        EXPERTS,
        others=(ANIMATE | {"last_image": picture(2)}, ANIMATE | {"num_frames": 1}),
    ),
    "wan-5b": Family(
        {"WanPipeline": VIDEO | {"width": 64}, "WanImageToVideoPipeline": ANIMATE | {"width": 64}},
        {"guidance_scale": 1},
        WAN
        | {"latents": {"latents": noise(1, 48, 3, 2, 4)}, "WanPipeline.latents": {"latents": noise(1, 48, 2, 2, 4)}},
        others=(ANIMATE | {"width": 64, "num_frames": 1},),
    ),
    "anyflow-far": Family(
        {"AnyFlowFARPipeline": VIDEO | {"num_frames": 21, "num_inference_steps": 2}}, NEGATIVE, heads=FIVE_HEADS
    ),
}

EXAMPLES = {
    "prompt": {"prompt": ""},
    "negative_prompt": {"negative_prompt": "dull"},
    "true_cfg_scale": TRUE_CFG,
    "max_sequence_length": {"max_sequence_length": 40},
    "height": {"height": 32},
    "width": {"width": 128},
    "num_frames": {"num_frames": 13},
    "num_inference_steps": {"num_inference_steps": 2},
    "sigmas": {"sigmas": [1.0, 0.9, 0.5, 0.1]},
    "timesteps": {"timesteps": [1000.0, 700.0, 200.0]},
    "guidance_scale": {"guidance_scale": 1.5},
    "num_images_per_prompt": {"num_images_per_prompt": 2},
    "num_videos_per_prompt": {"num_videos_per_prompt": 2},
    "output_type": {"output_type": "latent"},
    "attention_kwargs": {"attention_kwargs": {"scale": 0.5}},
    "joint_attention_kwargs": {"joint_attention_kwargs": {"scale": 0.5}},
    "image": {"image": as_tensor(picture(7))},
    "last_image": BOTH_AS_TENSORS,
    "mask_image": {"mask_image": as_tensor(mask().rotate(90))},
    "masked_image_latents": {"masked_image_latents": noise(1, 16, 8, 8)},
    "strength": {"strength": 0.7, "num_inference_steps": 7},
    "padding_mask_crop": {"padding_mask_crop": 3, "output_type": "pil"},
    "image_reference": {"image_reference": picture(8, 32, 48)},
    "text_encoder_out_layers": {"text_encoder_out_layers": tuple(range(1, 9))},
}
"""What a call changes to use each parameter of a stock pipeline. None marks one that fails in diffusers too."""


def each_family(*sampled, among=FAMILIES):
    """Parameters of which all but the `sampled` belong to the full run."""
    return [pytest.param(name, marks=[] if name in sampled else pytest.mark.full) for name in among]


def stock_for(family, call, own=None):
    """The stock pipeline that serves `call` on the weights of `own`, or else of the family's checkpoint."""
    own = own or stock(checkpoint(family))
    tasks = FAMILIES[family].tasks

    def pictures(call):
        return [call.get(name) is not None for name in ("image", "mask_image")]

    name = next((name for name, usual in tasks.items() if pictures(usual) == pictures(call)), next(iter(tasks)))
    return own if name == next(iter(tasks)) else _sibling(own, name)


@functools.cache
def _sibling(own, name):
    kind = getattr(diffusers, name)
    parts = dict(own.config) | own.components
    sibling = kind(**{key: part for key, part in parts.items() if key in inspect.signature(kind).parameters})
    sibling.set_progress_bar_config(disable=True)
    if name == "Flux2KleinInpaintPipeline":  # its own pastes a painted crop back without scaling it to its place
        sibling.image_processor.apply_overlay = VaeImageProcessor().apply_overlay
    return sibling


def first_call(family, **changes):
    """That of the checkpoint's own pipeline."""
    return _given(next(iter(FAMILIES[family].tasks.values())) | changes)


def _given(call):
    return {name: value for name, value in call.items() if value is not None}


def expected(family, call, own=None):
    return oracle(stock_for(family, call, own), **_given(call))


@functools.cache
def references(family, **heads):
    """What diffusers gives for each call of the family's `mix`."""
    return [expected(family, call, stock(checkpoint(family, **heads))) for call in mix(family)]


def assert_mix_matches(client, family, **heads):
    jobs = [client.submit(**call) for call in mix(family)]
    for job, reference in zip(jobs, references(family, **heads), strict=True):
        assert_close(media(job.result(10 * PATIENCE)), reference)


def assert_batch_matches(client, family, calls, own=None):
    jobs = [client.submit(**call) for call in calls]
    for job, call in zip(jobs, calls, strict=True):
        assert_close(media(job.result(PATIENCE)), expected(family, call, own))


def mix(family):
    """Each task of a checkpoint, and then variations in prompt, size, schedule, guidance and outputs."""
    row = FAMILIES[family]
    calls = list(row.tasks.values())
    outputs = "num_videos_per_prompt" if "num_frames" in calls[0] else "num_images_per_prompt"
    narrow = calls[0] | {"prompt": "rain", "seed": 1, "width": 32, outputs: 2}
    last = calls[0] if family == "qwen-image-edit" else calls[-1]  # whose inpainting is always of a megapixel
    longer = last | row.guided | {"seed": 2, "num_inference_steps": last["num_inference_steps"] + 1}
    return [*calls, narrow, longer]
