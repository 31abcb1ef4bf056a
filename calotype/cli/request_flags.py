"""The flags of `calotype generate` that become a request's arguments."""

from __future__ import annotations

import argparse
import ast
import json
import re
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from calotype.cli.options import LORA_FORM, flag_of, lora_entry, positive_integer
from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError

if TYPE_CHECKING:
    from calotype.client import ModelInfo

_PLAIN_FLAGS: dict[str, tuple[tuple[str, ...], Callable[[str], Any], str]] = {
    "num_outputs_per_prompt": (("-n",), positive_integer, "outputs per prompt; output i uses seed + i"),
    "seed": (("--seed",), int, "the same seed gives the same picture (default: random)"),
    "num_inference_steps": (("--steps", "--num-inference-steps"), positive_integer, "the number of denoising steps"),
    "height": (("--height",), int, "the output's height in pixels"),
    "width": (("--width",), int, "the output's width in pixels"),
    "num_frames": (("--num-frames",), int, "the length of a video in frames"),
    "negative_prompt": (("--negative-prompt",), str, "what guidance steers away from"),
    "guidance_scale": (("--guidance-scale",), float, "the guidance of most models"),
    "true_cfg_scale": (("--true-cfg-scale",), float, "the guidance of Qwen-Image; for FLUX.1, a second branch"),
    "output_resolution": (("--output-resolution",), int, "Qwen-Image's default side, and that of its references"),
    "scheduler": (("--scheduler",), str, "a scheduler class of diffusers, in place of the checkpoint's"),
    "flow_shift": (("--flow-shift",), float, "the shift of a flow model's schedule"),
    "quality": (("--quality",), str, "'exact' (the default), or 'fast', which skips work and changes the picture"),
}
_PICTURE_FLAGS = {
    "image": ("--image", "a picture to edit; may be repeated"),
    "mask_image": ("--mask", "a picture that is white where --image is to be repainted"),
    "control_image": ("--control-image", "a picture that a ControlNet follows; may be repeated"),
    "ip_adapter_image": ("--ip-adapter-image", "a picture for an IP-Adapter; may be repeated"),
    "video": ("--video", "a video file or, repeated, a picture for each frame"),
}
# These take both scales, and `true_cfg_scale` is the one that is on by default. In FLUX.1 and the rest it is an extra.
_GUIDED_BY_TRUE_CFG = ("QwenImage", "HunyuanSkyreels")


def add_request_flags(parser: argparse.ArgumentParser) -> None:
    request = parser.add_argument_group("request", "What is left out takes the checkpoint's or the pipeline's default.")
    add = request.add_argument
    add("--size", type=_size, metavar="WIDTHxHEIGHT", help="in pixels, such as 1280x704, or one number for a square")
    add(
        "--cfg", type=float, metavar="N", help="the model's guidance: --guidance-scale or --true-cfg-scale, as suits it"
    )
    for name, (flags, kind, summary) in _PLAIN_FLAGS.items():
        add(*flags, dest=name, type=kind, metavar="TEXT" if kind is str else "N", help=summary)
    for name, (flag, summary) in _PICTURE_FLAGS.items():
        add(flag, dest=name, action="append", metavar="FILE", help=summary)
    add("--lora", action="append", type=lora_entry, metavar=LORA_FORM, help="a LoRA's file or hub id; may be repeated")
    add("--vae-tiling", action="store_const", const=True, help="decode in tiles, to save memory")
    add(
        "--set",
        action="append",
        type=_setting,
        default=[],
        metavar="NAME=VALUE",
        help="any other argument of the pipeline, as JSON, Python or plain text: --set 'sigmas=[1,0.5]'",
    )


def plain_arguments(parsed: argparse.Namespace) -> dict[str, Any]:
    """All but the files and `--cfg`, whose meaning depends on the model."""
    _let_typed_flags_win(parsed, "size", ("height", "width"))
    _let_typed_flags_win(parsed, "cfg", ("guidance_scale", "true_cfg_scale"))
    names = (*_PLAIN_FLAGS, "lora", "vae_tiling")
    arguments = {name: value for name in names if (value := getattr(parsed, name)) is not None}
    if parsed.size is not None:
        for name in ("height", "width"):
            if name in arguments and name in parsed.from_config:
                raise InvalidRequestError(f"{parsed.config}: size and {name} both set the {name}; give one")
            if name in arguments:
                raise InvalidRequestError(f"--size and {flag_of(name)} both set the {name}; give one")
        arguments["width"], arguments["height"] = parsed.size
    if "set" in parsed.from_config:
        arguments = dict(parsed.set) | arguments
    else:
        arguments |= dict(parsed.set)
    if arguments.get("return_trajectory"):
        raise InvalidRequestError("a trajectory cannot be saved; return_trajectory is for the Python client")
    return arguments


def _let_typed_flags_win(parsed: argparse.Namespace, shorthand: str, names: tuple[str, ...]) -> None:
    """Drop what the config file says of a setting that the command line gives under another name."""
    given = {name for name in (shorthand, *names) if getattr(parsed, name) is not None}
    typed = given - parsed.from_config
    if shorthand in typed:
        vars(parsed).update(dict.fromkeys(given - typed))
    elif shorthand in given and typed:
        if shorthand == "size":  # the side that was not typed still holds
            sides = dict(zip(("width", "height"), parsed.size, strict=True))
            vars(parsed).update({name: side for name, side in sides.items() if name not in typed})
        setattr(parsed, shorthand, None)


def read_inputs(parsed: argparse.Namespace, config: DiffusionConfig) -> dict[str, Any]:
    """The arguments that name files. A video is only checked here, and decoded when it is needed."""
    from calotype.client.pictures import load_picture
    from calotype.client.videos import VideoSource

    inputs: dict[str, Any] = {}
    for name, (flag, _) in _PICTURE_FLAGS.items():
        paths = getattr(parsed, name) or []
        if len(paths) > 1:
            inputs[name] = [load_picture(path, flag, config.max_input_pixels) for path in paths]
        elif paths and name == "video":
            inputs[name] = VideoSource(paths[0], flag, config)
        elif paths:
            inputs[name] = load_picture(paths[0], flag, config.max_input_pixels)
    return inputs


def with_guidance(arguments: dict[str, Any], scale: float | None, info: ModelInfo) -> dict[str, Any]:
    """`arguments` with `--cfg` under the name that this model's guidance has."""
    if scale is None:
        return arguments
    name = guidance_name(info)
    if name is None:
        raise InvalidRequestError(f"--cfg does not apply: {info.pipeline} has no guidance")
    if name in arguments:
        raise InvalidRequestError(f"--cfg sets {name} for this model, and so does {flag_of(name)} or --set; give one")
    return arguments | {name: scale}


def guidance_name(info: ModelInfo) -> str | None:
    names = ["guidance_scale", "true_cfg_scale"]
    if info.pipeline.startswith(_GUIDED_BY_TRUE_CFG):
        names.reverse()
    return next((name for name in names if name in info.arguments), None)


def explain_settings(message: str, settings: Mapping[str, Any]) -> str:
    """An error's message with a word on how `--set` reads values, if it refuses one that was read as text."""
    for name, value in settings.items():
        if isinstance(value, str) and f"{name} must be" in message:
            return f"{message}; --set read it as text, because it is not JSON such as 0.7, true or [0,2]"
    return message


def _size(text: str) -> tuple[int, int]:
    """The width and the height."""
    match = re.fullmatch(r"([1-9]\d{0,8})(?:[xX\u00d7]([1-9]\d{0,8}))?", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"expected WIDTHxHEIGHT, such as 1280x704, or one number, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    try:
        return name, json.loads(value)
    except (ValueError, RecursionError):
        is_prompt = "prompt" in name.split("_")  # for which `None` and `1,2` are texts
        return name, value if is_prompt else _python_value(value)


def _python_value(text: str) -> Any:
    """What JSON would hold for `True`, `.7` or `(0,2)`. Anything else is the text itself, with any quotes."""
    try:
        with warnings.catch_warnings(action="ignore"):  # the compiler warns of some texts
            value = json.loads(json.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
    if isinstance(value, str) or "#" in text:  # Python would drop the rest as a comment
        return text
    return value
