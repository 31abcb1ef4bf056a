"""The stock pipelines that each FLUX.1 checkpoint stands for, and a small call of each task."""

import functools

import diffusers
from PIL import Image, ImageDraw

from tests.support import PATIENCE, SMALL, assert_close, checkpoint, media, oracle, picture, stock

DEV = "flux1"
KONTEXT = "flux1-kontext"
FILL = "flux1-fill"


def mask(width=64, height=64):
    """A white ellipse, whose edge runs through the middle of tokens."""
    drawn = Image.new("L", (width, height))
    ImageDraw.Draw(drawn).ellipse((width * 0.2, height * 0.3, width * 0.7, height * 0.85), fill=255)
    return drawn


TEXT = SMALL | {"prompt": "a fox", "seed": 0, "max_sequence_length": 16}
IMAGE_TO_IMAGE = TEXT | {"image": picture(1, 80, 50), "num_inference_steps": 5}
INPAINT = IMAGE_TO_IMAGE | {"mask_image": mask(80, 50)}
EDIT = TEXT | {"image": picture(2, 100, 50), "max_area": 64 * 64, "_auto_resize": False}
EDIT_MASKED = EDIT | {"image": picture(2), "mask_image": mask()}
FILL_IN = TEXT | {"image": picture(3, 80, 50), "mask_image": mask(80, 50)}

# The stock class of each task, with its checkpoint and a call.
TASKS = {
    "FluxPipeline": (DEV, TEXT),
    "FluxImg2ImgPipeline": (DEV, IMAGE_TO_IMAGE),
    "FluxInpaintPipeline": (DEV, INPAINT),
    "FluxKontextPipeline": (KONTEXT, EDIT),
    "FluxKontextInpaintPipeline": (KONTEXT, EDIT_MASKED),
    "FluxFillPipeline": (FILL, FILL_IN),
}


def pipeline_for(own, call):
    """The stock pipeline that serves `call` on the weights of the pipeline `own`."""
    name = type(own).__name__
    if name != "FluxFillPipeline" and call.get("mask_image") is not None:
        name = name.replace("Pipeline", "InpaintPipeline")
    elif name == "FluxPipeline" and call.get("image") is not None:
        name = "FluxImg2ImgPipeline"
    return _sibling(own, name)


@functools.cache
def _sibling(own, name):
    sibling = getattr(diffusers, name)(**own.components)
    sibling.set_progress_bar_config(disable=True)
    return sibling


def expected(family, call):
    return oracle(pipeline_for(stock(checkpoint(family)), call), **call)


def assert_batch_matches(client, family, calls):
    jobs = [client.submit(**call) for call in calls]
    for job, call in zip(jobs, calls, strict=True):
        assert_close(media(job.result(PATIENCE)), expected(family, call))


def mix(family):
    """Each task of a checkpoint, and then variations in size, schedule, guidance and outputs."""
    calls = [call for own, call in TASKS.values() if own == family]
    varied = [calls[0] | {"prompt": "rain", "seed": 1, "width": 32, "num_images_per_prompt": 2, "guidance_scale": 2}]
    if family != FILL:
        guided = {"seed": 2, "true_cfg_scale": 3, "negative_prompt": "blur", "max_sequence_length": 9}
        varied.append(calls[-1] | guided | {"num_images_per_prompt": 2})
    return calls + varied
