"""The pipelines that share a checkpoint's weights: for image-to-image, for inpainting, and with ControlNets."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import diffusers
from torch import nn

from calotype.errors import InvalidRequestError
from calotype.inputs.attachments import CONTROLNET
from calotype.models.adapter.contract import OWN
from calotype.models.adapter.source import stem_of

_SIBLINGS = {"Inpaint": "mask_image", "Img2Img": "image"}  # the first whose input is given serves the request
_CONTROL_SIBLINGS = ("Inpaint", "Inpainting", "Img2Img", "")
_CONTROL_INPUTS = ("control_image", "conditioning_frames")
_SHARED_WIDTHS = ("cross_attention_dim", "joint_attention_dim", "attention_head_dim")


class Task(NamedTuple):
    """With `image_controls`, the pipeline's `image` is what callers know as `control_image`."""

    pipeline: Any
    image_controls: bool = False


def find_tasks(own: Any, controlnet: nn.Module | None) -> dict[str, Task]:
    """By the inputs that select each, the more particular ones first."""
    is_stock = type(own).__module__.startswith("diffusers.")
    parts = dict(own.config) | own.components | {CONTROLNET: controlnet}
    stem = stem_of(type(own).__name__)
    tasks = _control_tasks(stem, parts) if is_stock and controlnet is not None else {}
    if controlnet is not None and not tasks and CONTROLNET not in own.components:
        raise InvalidRequestError(f"diffusers has no ControlNet pipeline for {type(own).__name__}")
    if not is_stock:
        return {OWN: Task(own)}

    plain = own
    if tasks and CONTROLNET in own.components:
        plain = _build(f"{stem}Pipeline", parts) or own
    for infix, selector in _SIBLINGS.items():
        if selector not in _parameters(plain) and (sibling := _build(f"{stem}{infix}Pipeline", parts)):
            tasks[selector] = Task(sibling)
    if plain is not own and not set(_CONTROL_INPUTS) & _parameters(own):
        tasks["image"] = Task(own)  # as in diffusers, for a checkpoint that was saved with its ControlNets
    return tasks | {OWN: Task(plain)}


def _control_tasks(stem: str, parts: Mapping[str, Any]) -> dict[str, Task]:
    control = "ControlNetUnion" if "Union" in type(parts[CONTROLNET]).__name__ else "ControlNet"
    tasks = {}
    for infix in _CONTROL_SIBLINGS:
        if (pipeline := _build(f"{stem}{control}{infix}Pipeline", parts)) is None:
            continue
        names = _parameters(pipeline)
        control_input = next((name for name in _CONTROL_INPUTS if name in names), None)
        selectors = [control_input or "control_image"]
        if infix:
            selectors.append(next(name for name in ("mask_image", "control_mask", "image") if name in names))
        tasks["+".join(selectors)] = Task(pipeline, image_controls=control_input is None)
    return tasks


def _build(class_name: str, parts: Mapping[str, Any]) -> Any:
    """None if diffusers has no such pipeline, or it needs other parts."""
    kind = getattr(diffusers, class_name, None)
    if kind is None:
        return None
    wanted = inspect.signature(kind).parameters
    if any(name not in parts and parameter.default is parameter.empty for name, parameter in wanted.items()):
        return None
    try:
        return kind(**{name: part for name, part in parts.items() if name in wanted})
    except ValueError:  # as Z-Image's inpainting says of a ControlNet that cannot inpaint
        return None


def _parameters(pipeline: Any) -> set[str]:
    return set(inspect.signature(pipeline.__call__).parameters)


def join_controlnets(nets: Sequence[Any], denoiser: Any) -> nn.Module | None:
    """As a pipeline takes them."""
    for net in nets:
        _check_fit(net, denoiser)
    if len(nets) < 2:
        return next(iter(nets), None)
    names = sorted({type(net).__name__ for net in nets})
    several = getattr(diffusers.models, names[0].replace("ControlNet", "MultiControlNet"), None)
    if len(names) > 1 or several is None:
        raise InvalidRequestError(f"diffusers cannot run several ControlNets of the class {' and '.join(names)}")
    return several(nets)


def _check_fit(net: Any, denoiser: Any) -> None:
    made_for = type(net).__name__.partition("ControlNet")[0].removeprefix("Sparse") or "UNet"
    complaint = None if type(denoiser).__name__.startswith(made_for) else f"it is a {type(net).__name__}"
    for key in _SHARED_WIDTHS:
        own, wanted = net.config.get(key), denoiser.config.get(key)
        if isinstance(own, int) and isinstance(wanted, int) and own != wanted:
            complaint = f"its {key} is {own} and the model's {wanted}"
    if complaint:
        raise InvalidRequestError(
            f"a controlnet was made for another model than this {type(denoiser).__name__}: {complaint}"
        )
