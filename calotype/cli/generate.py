"""`calotype generate`: prompts in, files out."""

from __future__ import annotations

import argparse
import asyncio
import json
import re
import sys
import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import calotype
from calotype.cli.options import (
    LORA_FORM,
    add_engine_options,
    engine_options,
    lora_entry,
    phase_printer,
    positive_integer,
)
from calotype.config import DiffusionConfig
from calotype.errors import CalotypeError, EngineDeadError, InvalidRequestError
from calotype.logs import one_line

if TYPE_CHECKING:
    from tqdm import tqdm

    from calotype.cli.paths import Destination

_REQUEST_FLAGS: dict[str, tuple[tuple[str, ...], Callable[[str], Any], str]] = {
    "num_outputs_per_prompt": (("-n",), positive_integer, "outputs per prompt; output i uses seed + i"),
    "seed": (("--seed",), int, "default: random"),
    "num_inference_steps": (("--steps", "--num-inference-steps"), positive_integer, "denoising steps"),
    "height": (("--height",), int, "in pixels"),
    "width": (("--width",), int, "in pixels"),
    "num_frames": (("--num-frames",), int, "for video"),
    "negative_prompt": (("--negative-prompt",), str, "what guidance steers away from"),
    "guidance_scale": (("--guidance-scale",), float, "the guidance of most models"),
    "true_cfg_scale": (("--true-cfg-scale",), float, "the guidance of Qwen-Image"),
    "output_resolution": (("--output-resolution",), int, "Qwen-Image's default side, and that of its references"),
    "scheduler": (("--scheduler",), str, "a scheduler class of diffusers, in place of the checkpoint's"),
    "flow_shift": (("--flow-shift",), float, "the shift of a flow model's schedule"),
    "quality": (("--quality",), str, "'exact' (the default) or 'fast'"),
}
_PICTURE_FLAGS = {
    "image": ("--image", "a picture to edit"),
    "control_image": ("--control-image", "a picture that a ControlNet follows"),
    "ip_adapter_image": ("--ip-adapter-image", "a picture for an IP-Adapter"),
    "video": ("--video", "a video file, or a picture for each frame"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [PROMPT ...] [options]"
    request = parser.add_argument_group("request", "What is left out takes the checkpoint's or the pipeline's default.")
    add_engine_options(parser)
    parser.add_argument("prompts", nargs="*", metavar="prompt", help="one or more prompts, which run together")
    parser.add_argument("-f", "--prompts-file", metavar="FILE", help="one prompt per line; - for standard input")
    parser.add_argument("-o", "--output", default=".", metavar="PATH", help="a file, or a folder (default: this one)")
    parser.add_argument("--overwrite", action="store_true", help="replace the file that -o names if it exists")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only the names of the files")
    parser.add_argument(
        "--fps", type=float, metavar="N", help="the frame rate of saved videos; a model's own argument is --set fps=N"
    )
    for name, (flag, summary) in _PICTURE_FLAGS.items():
        request.add_argument(flag, dest=name, action="append", metavar="FILE", help=f"{summary}; may be repeated")
    for name, (flags, kind, summary) in _REQUEST_FLAGS.items():
        request.add_argument(*flags, dest=name, type=kind, metavar="TEXT" if kind is str else "N", help=summary)
    request.add_argument("--lora", action="append", type=lora_entry, metavar=LORA_FORM, help="may be repeated")
    request.add_argument("--vae-tiling", action="store_const", const=True, help="decode in tiles, to save memory")
    request.add_argument(
        "--set",
        action="append",
        type=_setting,
        default=[],
        metavar="NAME=VALUE",
        help="any other argument of the pipeline, as JSON or plain text: --set 'sigmas=[1,0.5]'",
    )


def run(parsed: argparse.Namespace) -> int:
    from calotype.cli.paths import Destination, read_prompts

    prompts = parsed.prompts
    if parsed.prompts_file:
        prompts = prompts + read_prompts(parsed.prompts_file)
    if not prompts:
        raise InvalidRequestError('give a prompt: calotype generate demo "a red circle on a blue background"')
    names = (*_REQUEST_FLAGS, "lora", "vae_tiling")
    arguments = {name: value for name in names if (value := getattr(parsed, name)) is not None} | dict(parsed.set)
    if arguments.get("return_trajectory"):
        raise InvalidRequestError("a trajectory cannot be saved; return_trajectory is for the Python client")
    options = engine_options(parsed)
    # Whatever can be checked is checked before the minutes that a model takes to load.
    arguments |= _read_inputs(parsed, DiffusionConfig.from_options(parsed.model, **options))
    outputs = parsed.num_outputs_per_prompt or 1
    destination = Destination(parsed.output, len(prompts), outputs, parsed.overwrite, parsed.fps)
    return asyncio.run(_generate(parsed, options, prompts, arguments, destination))


def _read_inputs(parsed: argparse.Namespace, config: DiffusionConfig) -> dict[str, Any]:
    """The arguments that name files. A video is only checked here, and decoded once the engine has room for it."""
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


async def _generate(
    parsed: argparse.Namespace,
    options: dict[str, Any],
    prompts: list[str],
    arguments: dict[str, Any],
    destination: Destination,
) -> int:
    from tqdm import tqdm

    on_phase = None if parsed.quiet else phase_printer()
    async with calotype.AsyncClient(parsed.model, on_phase=on_phase, **options) as client:
        info = client.info
        destination.check_kind(info.output_kind)
        if info.known_words and not parsed.quiet and not all(_has_any(prompt, info.known_words) for prompt in prompts):
            print(f"calotype: this model knows only these words: {', '.join(info.known_words)}", file=sys.stderr)
        window = asyncio.Semaphore(min(info.config.max_queue_size, 4 * info.config.max_num_seqs))
        failures: dict[str, list[str]] = {}

        async def make(index: int, bar: tqdm[Any]) -> None:
            try:
                async with window:
                    result = await _follow(await client.submit(prompts[index], **arguments), bar, len(prompts))
                    for path in await asyncio.to_thread(destination.save, result, index, info.output_kind):
                        bar.write(str(path), file=sys.stdout)
            except EngineDeadError:
                raise
            except CalotypeError as error:
                failures.setdefault(str(error), []).append(repr(textwrap.shorten(prompts[index], 40)))

        layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        with tqdm(total=1.0, bar_format=layout, disable=parsed.quiet or not sys.stderr.isatty(), leave=False) as bar:
            await asyncio.gather(*(make(index, bar) for index in range(len(prompts))))
    for message, failed in failures.items():
        which = "" if len(failed) == len(prompts) else f"for {', '.join(failed)}: "
        print(f"calotype: error: {which}{one_line(' '.join(message.split()))}", file=sys.stderr)
    return 1 if failures else 0


async def _follow(job: calotype.AsyncJob, bar: tqdm[Any], jobs: int) -> calotype.Result:
    shown = 0.0
    async for event in job:
        done = event.step / max(1, event.total_steps) / jobs
        if jobs == 1:
            bar.set_postfix_str(f"step {event.step}/{event.total_steps}", refresh=False)
        bar.update(min(done - shown, 1.0 - bar.n))
        shown = done
    return await job.result()


def _has_any(prompt: str, words: tuple[str, ...]) -> bool:
    return not set(re.findall(r"\w+", prompt.lower())).isdisjoint(words)


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    try:
        return name, json.loads(value)
    except json.JSONDecodeError:
        return name, value
