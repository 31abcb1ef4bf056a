"""Planning image-to-image and inpainting, for any family with a flow schedule."""

from typing import Annotated

from msgspec import Struct
from msgspec.structs import replace

from calotype.errors import InvalidRequestError
from calotype.inputs import arguments as checks
from calotype.inputs.call import Call
from calotype.segments import Picture, Repaint

Strength = Annotated[float | None, checks.number(0, 1)]
CropPadding = Annotated[int | None, checks.integer(0, 2**31)]


class RepaintArguments(Struct):
    """A family that repaints derives its arguments from these, and lists "image" and "mask_image" as inputs."""

    num_inference_steps: int = 28
    sigmas: list[float] | None = None
    strength: Strength = None
    padding_mask_crop: CropPadding = None


def plan_repaint(
    call: Call,
    arguments: RepaintArguments,
    shape: tuple[int, ...],
    strength: float,
    *,
    pastes: bool = True,
    size: tuple[int, int] | None = None,
) -> Repaint | None:
    """How a target of `shape` tokens starts from `image`, if there is one, which is first resized to any `size`.

    `strength` is the default.
    """
    call.refuse_without("image", "mask_image", "strength")
    call.refuse_without("mask_image", "padding_mask_crop")
    image = call.picture_or_tensor("image")
    mask = call.picture_or_tensor("mask_image")
    if image is None:
        return None

    if arguments.strength is None:
        arguments.strength = strength
    steps = len(arguments.sigmas or ()) or arguments.num_inference_steps
    first_step = int(steps - steps * arguments.strength)
    if first_step == steps:
        raise InvalidRequestError("no denoising step is left to run; raise strength or num_inference_steps")

    repaint = Repaint(
        picture=Picture(shape=shape, key=image.key, size=size),
        first_step=first_step,
        keeps_unmasked=mask is not None,
        has_latents=call.has("latents"),
    )
    if mask is None:
        return repaint
    brightest = call.read(call.request.handles("mask_image")[0])[:, :, :3].max() if mask.key else 255
    if arguments.padding_mask_crop is None:
        if brightest < 128:
            call.warn("the mask marks nothing: that takes white (255) in mask_image, or transparency over HTTP")
        return repaint

    if not image.key or not mask.key or call.values["output_type"] != "pil":
        raise InvalidRequestError("padding_mask_crop needs pictures rather than tensors, and output_type='pil'")
    if pastes and (mask.height, mask.width) not in ((image.height, image.width), size):
        raise InvalidRequestError("padding_mask_crop needs a mask_image of the size of image")
    if not brightest:
        raise InvalidRequestError("mask_image is all black, so padding_mask_crop finds nothing to paint")
    uncached = Picture(shape=shape, size=size)  # its encoding depends on the mask too
    return replace(repaint, picture=uncached, crop_padding=arguments.padding_mask_crop, pastes=pastes)


def ignore_masked_latents(call: Call) -> None:
    """Inpainting pipelines take them, and only a model that is trained to fill reads them."""
    call.refuse_without("mask_image", "masked_image_latents")
    if call.has("masked_image_latents"):
        call.warn("masked_image_latents has no effect: only FLUX.1 Fill reads the masked picture")
