"""One request of every native family on the CPU, beside stock diffusers, with the two taking turns.

By default a picture has 256 px, and a video 17 frames of 128 px. Each family has its pipeline's default guidance.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.common import parser_with
from calotype.atomic import write_file
from calotype.bench import harness, limit, noise, report
from calotype.bench.families import FAMILIES
from calotype.bench.workloads import Overrides
from calotype.cli.options import phase_printer, positive_integer

_SIDES = {"single": 256, "video": 128}


def row_of(family: str, result: dict[str, Any]) -> dict[str, Any]:
    (workload,) = result["workloads"].values()
    own = workload["contenders"][harness.ENGINE]
    stock = workload["contenders"]["diffusers"]
    gain = own["gains"]["diffusers"]["latency"]
    return {
        "family": family,
        "Calotype s": report.figure_cell(own, "mean_s"),
        "diffusers s": report.figure_cell(stock, "mean_s"),
        "gain": report.gain_cell(gain),
        "verdict": gain["verdict"],
        "Calotype's share of limit": report.figure_cell(own, "share_of_limit"),
        "diffusers' share": report.figure_cell(stock, "share_of_limit"),
        "pixel error": own["pixel_error"],
    }


def main() -> None:
    parser = parser_with(__doc__, steps=4, repeats=5, threads=len(os.sched_getaffinity(0)))
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=list(FAMILIES), help="these families alone")
    parser.add_argument("--size", type=positive_integer, metavar="PX", help="the side of every request")
    parser.add_argument("--output", type=Path, metavar="DIR", help="write each family's report here, as FAMILY.json")
    args = parser.parse_args()
    if args.output:
        args.output.mkdir(parents=True, exist_ok=True)
    announce = phase_printer()
    options = {"device": "cpu", "num_threads": args.threads}
    rows = []
    for family in dict.fromkeys(args.only):
        workload = FAMILIES[family].workload
        overrides = Overrides(sizes=[args.size or _SIDES[workload]], steps=args.steps, repeats=args.repeats)
        result = harness.benchmark(f"bench:{family}", options, [workload], ["diffusers"], overrides, announce)
        if args.output:
            write_file(args.output / f"{family}.json", msgspec.json.format(msgspec.json.encode(result)) + b"\n")
        rows.append(row_of(family, result))
    medians = f"Requests of {args.steps} steps: medians of {args.repeats}, with the lowest and the highest."
    print(report.machine_line(result), report.note(medians, noise.RULE, limit.COUNTED), report.table(rows), sep="\n")


if __name__ == "__main__":
    main()
