"""The rate of a step's matrix work on a CPU, from a worker's own profile, against a large sgemm on as many threads.

"products" are the linear layers. "whole step" divides their arithmetic and attention's by all the denoising time,
which the profiler itself lengthens a little.
"""

from __future__ import annotations

import json
import math
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import calotype
from benchmarks.common import parser_with
from calotype.bench.arithmetic import matrix_rate
from calotype.bench.models import open_model
from calotype.bench.report import table
from calotype.bench.workloads import Overrides, Workloads

_FIRST_FACTOR = {"aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1, "mkldnn::_linear_pointwise": 0}
"""Where each operator's first factor is among its inputs. The second follows it."""


def arithmetic(event: dict[str, Any]) -> tuple[str, int] | None:
    """The kind and the floating-point operations of an event of a trace, if it is matrix work."""
    name, shapes = event.get("name"), event.get("args", {}).get("Input Dims")
    if name in _FIRST_FACTOR:
        left, right = shapes[_FIRST_FACTOR[name] :][:2]
        return "products", 2 * math.prod(left[:-1]) * math.prod(right)
    if name == "aten::_scaled_dot_product_flash_attention_for_cpu":
        return "attention", 4 * math.prod(shapes[0]) * shapes[1][-2]
    return None


def profile(client: calotype.Client, call: dict[str, Any], folder: str) -> dict[str, tuple[float, float]]:
    """Operations and seconds by kind of work."""
    client.profile(True, "step")
    result = client.generate(**call | {"output_type": "latent"})
    client.profile(False)
    work = dict.fromkeys(("products", "attention"), (0.0, 0.0))
    for event in json.loads(Path(folder, "step_rank0.json").read_text())["traceEvents"]:
        if found := arithmetic(event):
            operations, seconds = work[found[0]]
            work[found[0]] = operations + found[1], seconds + event["dur"] / 1e6
    return work | {"whole step": (sum(operations for operations, _ in work.values()), result.timings["denoise"])}


def main() -> None:
    parser = parser_with(__doc__, sizes=[256, 512], steps=8, repeats=3, threads=len(os.sched_getaffinity(0)))
    parser.add_argument("--model", default="bench:qwen-image-2.1", help="default: %(default)s")
    args = parser.parse_args()
    rows = []
    with (
        open_model(args.model, {"device": "cpu", "num_threads": args.threads}) as (checkpoint, options),
        tempfile.TemporaryDirectory() as folder,
        calotype.Client(checkpoint.path, profile_dir=folder, **options) as client,
    ):
        workloads = Workloads(Overrides(), client.info.arguments, {})
        for size in args.sizes:
            client.generate(**workloads.request(size, 2).call())
            samples = [
                (
                    matrix_rate("cpu", "float32", args.threads),
                    profile(client, workloads.request(size, args.steps).call(), folder),
                )
                for _ in range(args.repeats)
            ]
            sgemm, profiles = statistics.median(rate for rate, _ in samples), [work for _, work in samples]
            for kind, (operations, _) in profiles[0].items():
                seconds = statistics.median(work[kind][1] for work in profiles)
                rate = operations / seconds if seconds else math.nan
                rows.append(
                    {"px": size, "work": kind, "GFLOP a step": operations / args.steps / 1e9}
                    | {"ms a step": 1000 * seconds / args.steps, "GFLOP/s": rate / 1e9}
                    | {"sgemm GFLOP/s": sgemm / 1e9, "share of sgemm": rate / sgemm}
                )
    print(table(rows))


if __name__ == "__main__":
    main()
