"""`calotype bench`."""

import argparse
import importlib.util
from pathlib import Path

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
{}

The model may also be one that is built for the run, with random weights and no network:
  bench:FAMILY   small enough for a CPU
  random:FAMILY  the published transformer's dimensions, a full-size VAE and a thin text encoder
FAMILY is qwen-image-2.1, flux2-klein-kv or wan.

Peers serve one request at a time in arrival order, with as many threads as all workers together.
On a GPU, one contender at a time has its weights there, and the others wait in host memory."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = _EPILOG.format("\n".join(f"  {name:<9} {summary}" for name, summary in _WORKLOADS.items()))
    add = parser.add_argument
    add(
        "--workload", nargs="+", choices=_WORKLOADS, default=[], metavar="NAME", help="default: all that suit the model"
    )
    add(
        "--peer",
        nargs="*",
        choices=("diffusers", "compiled"),
        default=["diffusers"],
        help="stock diffusers (the default), diffusers with its blocks under torch.compile, both or neither",
    )
    add("--scale", type=positive_number, default=1.0, metavar="X", help="multiplies every side; 4 suits a GPU")
    add("--size", nargs="+", type=positive_integer, default=[], metavar="PX", help="the sides of single and video")
    add("--steps", type=positive_integer, metavar="N", help="the steps of every request")
    add("--frames", type=positive_integer, metavar="N", help="the frames of video")
    add("--requests", type=positive_integer, metavar="N", help="the requests of small, edits and poisson")
    add("--repeats", type=positive_integer, metavar="N", help="default: 5 for single and video, 1 for poisson, else 3")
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
    result = harness.benchmark(parsed.model, engine_options(parsed), names, peers, overrides, phase_printer())
    print(report.as_text(result))
    if parsed.output is not None:
        report.write(result, parsed.output)
    return 0
