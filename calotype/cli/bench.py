"""`calotype bench`."""

import argparse
import importlib.util
import textwrap
from pathlib import Path

from calotype.bench.families import FAMILIES
from calotype.bench.noise import RULE
from calotype.cli.options import add_engine_options, engine_options, phase_printer, positive_integer, positive_number
from calotype.errors import InvalidRequestError

_WORKLOADS = {
    "single": "one 8-step request at 256 px, and one at 512 px",
    "small": "thirty-two 8-step 64 px requests at once",
    "overtake": "the latency of a 4-step 128 px request that arrives four steps into a 40-step 512 px one",
    "edits": "eight 4-step 256 px edits of the same three references at once",
    "poisson": "forty arrivals, 80% 4-step 128 px and 20% 20-step 384 px, at 80% of diffusers' capacity",
    "video": "one 8-step video of 17 frames at 128 px",
}
_EPILOG = """workloads:
{workloads}

The model may also be one that is built for the run, with random weights and no network:
  bench:FAMILY   small enough for a CPU
  random:FAMILY  the published transformer's dimensions, a full-size VAE and a thin text encoder
{families}

Peers serve one request at a time in arrival order, with as many threads as all workers together.
On a GPU, one contender at a time has its weights there, and the others wait in host memory.

{rule}

With a peer, single and video also give each contender's share of the matrix-rate limit."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [options]"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = _EPILOG.format(
        workloads="\n".join(f"  {name:<9} {summary}" for name, summary in _WORKLOADS.items()),
        families=textwrap.fill(f"FAMILY is one of {', '.join(FAMILIES)}.", 100, break_on_hyphens=False),
        rule=textwrap.fill(RULE, 100),
    )
    add = parser.add_argument
    add(
        "--workload",
        nargs="+",
        choices=_WORKLOADS,
        default=[],
        metavar="NAME",
        help="the workloads to time, from the list below (default: all that suit the model)",
    )
    add(
        "--peer",
        nargs="*",
        choices=("diffusers", "compiled"),
        default=["diffusers"],
        help="stock diffusers (the default), diffusers with its blocks under torch.compile, both or neither",
    )
    add("--fp8", action="store_true", help="also time the engine with --quantization fp8, as calotype-fp8")
    add("--scale", type=positive_number, default=1.0, metavar="X", help="multiplies every side; 4 suits a GPU")
    add("--size", nargs="+", type=positive_integer, default=[], metavar="PX", help="the sides of single and video")
    add("--steps", type=positive_integer, metavar="N", help="the steps of every request")
    add("--frames", type=positive_integer, metavar="N", help="the frames of video")
    add("--requests", type=positive_integer, metavar="N", help="the requests of small, edits and poisson")
    add(
        "--repeats",
        type=positive_integer,
        metavar="N",
        help="timed runs of each workload (default: 5 for single and video, 1 for poisson, else 3)",
    )
    add("--output", type=Path, metavar="DIR", help="write report.json and report.png here")
    add_engine_options(parser)


def run(parsed: argparse.Namespace) -> int:
    from calotype.bench import harness, report
    from calotype.bench.workloads import Overrides

    if parsed.output is not None:
        if importlib.util.find_spec("matplotlib") is None:
            raise InvalidRequestError("--output needs matplotlib: pip install 'calotype[bench]'")
        parsed.output.mkdir(parents=True, exist_ok=True)
    overrides = Overrides(parsed.scale, parsed.size, parsed.steps, parsed.frames, parsed.requests, parsed.repeats)
    names = list(dict.fromkeys(parsed.workload))  # each once, in order
    peers = list(dict.fromkeys(parsed.peer))
    options = engine_options(parsed)
    result = harness.benchmark(parsed.model, options, names, peers, overrides, phase_printer(), fp8=parsed.fp8)
    print(report.as_text(result))
    if parsed.output is not None:
        report.write(result, parsed.output)
    return 0
