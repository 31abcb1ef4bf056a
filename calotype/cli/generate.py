"""`calotype generate`: prompts in, files out."""

from __future__ import annotations

import argparse
import asyncio
import os
import re
import sys
import textwrap
from typing import TYPE_CHECKING, Any

import calotype
from calotype.cli import request_flags
from calotype.cli.options import add_engine_options, engine_options, phase_printer
from calotype.cli.parser import looks_like_model
from calotype.config import DiffusionConfig
from calotype.errors import CalotypeError, EngineDeadError, InvalidRequestError
from calotype.logs import one_line

if TYPE_CHECKING:
    from tqdm import tqdm

    from calotype.cli.paths import Destination

_EXAMPLE = "a red circle on a blue background"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [PROMPT ...] [options]"
    request_flags.add_request_flags(parser)
    add_engine_options(parser)
    add = parser.add_argument
    add("prompts", nargs="*", metavar="prompt", help="one or more prompts, each in quotes, which run together")
    add("--prompt", action="append", metavar="TEXT", help="one more prompt; may be repeated")
    add("-f", "--prompts-file", metavar="FILE", help="one prompt per line; - for standard input")
    add("-o", "--output", default=".", metavar="PATH", help="a file, or a folder (default: this one)")
    add("--overwrite", action="store_true", help="replace the file that -o names if it exists")
    add("-q", "--quiet", action="store_true", help="print only the names of the files")
    add("--fps", type=float, metavar="N", help="the frame rate of saved videos; a model's own argument is --set fps=N")


def run(parsed: argparse.Namespace) -> int:
    from calotype.cli.paths import Destination

    _check_model(parsed)
    prompts = _gather_prompts(parsed)
    arguments = request_flags.plain_arguments(parsed)
    options = engine_options(parsed)
    # Whatever can be checked is checked before the minutes that a model takes to load.
    config = DiffusionConfig.from_options(parsed.model, **options)
    arguments |= request_flags.read_inputs(parsed, config)
    outputs = parsed.num_outputs_per_prompt or 1
    destination = Destination(parsed.output, len(prompts), outputs, parsed.overwrite, parsed.fps)
    arguments = _check_against_model(parsed, config, prompts, arguments, destination)
    return asyncio.run(_generate(parsed, options, prompts, arguments, destination))


def _check_model(parsed: argparse.Namespace) -> None:
    """Catch a prompt in the model's place. The engine explains any other wrong model."""
    model = parsed.model
    if looks_like_model(model) or os.path.exists(os.path.expanduser(model)) or "engine_backend" in parsed:
        return
    message = f"{model!r} is not a folder, a hub id or 'demo'"
    if "model" in parsed.from_config:
        raise InvalidRequestError(f"{parsed.config}: the model {message}")
    raise InvalidRequestError(f'the model comes first, and {message}; try: calotype generate demo "{_EXAMPLE}"')


def _gather_prompts(parsed: argparse.Namespace) -> list[str]:
    from calotype.cli.paths import read_prompts

    sources = {name for name in ("prompts", "prompt", "prompts_file") if getattr(parsed, name)}
    sources = (sources - parsed.from_config) or sources  # typed prompts replace all of the config file's
    prompts = []
    if "prompt" in sources:
        prompts += parsed.prompt
    if "prompts" in sources:
        prompts += parsed.prompts
        if "prompts" not in parsed.from_config and not parsed.quiet:
            _warn_if_unquoted(prompts)
    if "prompts_file" in sources:
        prompts += read_prompts(parsed.prompts_file)
    if not prompts:
        raise InvalidRequestError(f'give a prompt: calotype generate demo "{_EXAMPLE}"')
    return prompts


def _warn_if_unquoted(prompts: list[str]) -> None:
    """Only a warning, because several prompts of one word are a valid request."""
    if len(prompts) > 1 and all(len(prompt.split()) == 1 for prompt in prompts):
        joined = one_line(" ".join(prompts))
        count = len(prompts)
        print(f'calotype: making {count} prompts of one word each; for one prompt, write "{joined}"', file=sys.stderr)


def _check_against_model(
    parsed: argparse.Namespace,
    config: DiffusionConfig,
    prompts: list[str],
    arguments: dict[str, Any],
    destination: Destination,
) -> dict[str, Any]:
    """Refuse what the model's small files rule out. Returns `arguments` and any negative prompt for `--cfg`."""
    from calotype.cli.preflight import open_preflight

    with open_preflight(config) as preflight:
        if preflight is None:
            return arguments
        info = preflight.info
        destination.check_kind(info.output_kind)
        # Without a negative prompt, `true_cfg_scale` would do nothing.
        needs_negative = (parsed.cfg or 0) > 1 and request_flags.guidance_name(info) == "true_cfg_scale"
        if needs_negative and "negative_prompt" not in preflight.defaults:
            arguments = {"negative_prompt": " "} | arguments
        try:
            preflight.check(prompts, request_flags.with_guidance(arguments, parsed.cfg, info))
        except InvalidRequestError as error:
            raise InvalidRequestError(request_flags.explain_settings(str(error), dict(parsed.set))) from None
    return arguments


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
        arguments = request_flags.with_guidance(arguments, parsed.cfg, info)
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
                message = request_flags.explain_settings(str(error), dict(parsed.set))
                failures.setdefault(message, []).append(repr(textwrap.shorten(prompts[index], 40)))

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
