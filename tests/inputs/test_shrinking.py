"""Intake holds a picture no larger than the workers read it, and they see exactly the pixels that they would have."""

from types import SimpleNamespace

import pytest
import torch

from calotype.config import DiffusionConfig
from calotype.engine.budget import Budget
from calotype.engine.intake import Intake
from calotype.inputs.checkpoint import Checkpoint
from calotype.ipc import export, read
from calotype.models.base.pictures import InputPictures, video_pixels
from calotype.models.registry import planner_class
from calotype.request import DiffusionRequest, DiffusionSamplingParams
from tests.support import QWEN, checkpoint, picture, video
from tests.support.families import mask

SIZE = {"height": 64, "width": 96}
MASKED = {"mask_image": mask(1500, 1100).convert("RGB")}
# A family, its arguments, its inputs other than `image`, and the (height, width) at which `image` is held.
CASES = {
    "qwen": (QWEN, {"output_resolution": 128}, {}, (96, 160)),
    "klein": ("flux2-klein", {}, {}, (876, 1195)),
    "image-to-image": ("flux1", SIZE, {}, (64, 96)),
    "inpainting": ("flux1", SIZE, MASKED, (64, 96)),
    "fill": ("flux1-fill", SIZE, MASKED, (64, 96)),
    "kontext": ("flux1-kontext", {}, {}, (880, 1184)),
    "kontext inpainting": ("flux1-kontext", {}, MASKED, (880, 1184)),
    "qwen 1 edit": ("qwen-image-edit", {}, {}, (864, 1184)),
    "qwen 1 edit, at two sizes": ("qwen-image-edit-2511", {}, {}, (1100, 1500)),
    "klein inpainting": ("flux2-klein", {}, MASKED, (876, 1195)),
    "flux3": ("flux3", {}, {}, (1100, 1500)),
    "wan": ("wan2.2-i2v", SIZE, {}, (64, 96)),
    "a crop": ("flux1", SIZE | {"padding_mask_crop": 8}, MASKED, (1100, 1500)),
}


def take_in(family, arguments, inputs):
    """The planned request, and its inputs as a worker reads them."""
    model = Checkpoint(checkpoint(family))
    intake = Intake(planner_class(model.pipeline)(model, DiffusionConfig(str(model.path))), Budget(1024))
    handles = {name: list(map(export, pictures)) for name, pictures in inputs.items()}
    request = DiffusionRequest("id", "a fox", DiffusionSamplingParams.from_arguments(arguments), handles)
    planned = intake.plan(intake.hold_inputs(request))
    return planned, {name: list(map(read, handles)) for name, handles in planned.inputs.items()}


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize("case", CASES)
def test_the_workers_see_the_same_pixels(case, mode):
    family, arguments, others, held_size = CASES[case]
    whole = {name: [value] for name, value in {"image": picture(0, 1500, 1100, mode), **others}.items()}
    planned, held = take_in(family, arguments, whole)
    assert planned.inputs["image"][0].shape[:2] == held_size
    assert all(handles[0].shape[0] <= held_size[0] for handles in planned.inputs.values())

    branch = planned.plan.branches[0]
    repaint = branch.target.repaint
    expected, actual = (
        InputPictures(inputs, SimpleNamespace(stride=16, channels=16), repaint) for inputs in (whole, held)
    )
    for segment in [repaint.picture] if repaint else (*branch.pictures, *branch.target.keyframes):
        assert torch.equal(actual.pixels(segment), expected.pixels(segment))
        if others:
            assert torch.equal(actual.mask(segment), expected.mask(segment))
    for segment in branch.seen_pictures:
        assert actual.resized(segment) == expected.resized(segment)


def test_the_frames_of_a_video():
    frames = [picture(number, 300, 200, "RGBA") for number in range(5)]
    planned, held = take_in("anyflow-far", video.ANYFLOW, {"video": frames})
    assert {handle.shape for handle in planned.inputs["video"]} == {(32, 48, 3)}
    sampling = planned.sampling_params
    assert torch.equal(video_pixels(held["video"], sampling), video_pixels(frames, sampling))


def test_a_small_picture_is_not_enlarged():
    planned, _ = take_in(QWEN, {"output_resolution": 128}, {"image": [picture(0)]})
    assert planned.inputs["image"][0].shape == (64, 64, 3)
