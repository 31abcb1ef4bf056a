"""Parallel layouts of two workers against one worker, with one thread each.

Replicas are judged by the throughput of many requests of half the size, sequence and guidance parallelism by the
latency of one guided request, and tensor parallelism by the share of the blocks' weights that a rank holds.
"""

from __future__ import annotations

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import calotype
from benchmarks.common import median_seconds, parser_with
from calotype.bench.models import open_model
from calotype.bench.report import table
from calotype.bench.workloads import Overrides, Workloads

_ONE = "one worker"
_LAYOUTS = ("data_parallel_size", "sequence_parallel_size", "cfg_parallel_size", "tensor_parallel_size")


def main() -> None:
    parser = parser_with(__doc__, size=512, steps=8, requests=8, repeats=3)
    parser.add_argument("--model", default="bench:qwen-image-2.1", help="a Qwen-Image 2.1 (default: %(default)s)")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        checkpoint, options = stack.enter_context(open_model(args.model, {"num_threads": 1}))

        def start(layout: str) -> calotype.Client:
            sizes = {} if layout == _ONE else {layout: 2}
            return stack.enter_context(calotype.Client(checkpoint.path, **options, **sizes))

        one = start(_ONE)
        clients = {_ONE: one} | {layout: start(layout) for layout in _LAYOUTS}
        workloads = Workloads(Overrides(), one.info.arguments, {})

        def many(client: calotype.Client, steps: int) -> None:
            calls = [workloads.request(args.size // 2, steps).call() for _ in range(args.requests)]
            with ThreadPoolExecutor(len(calls)) as callers:
                list(callers.map(lambda call: client.generate(**call), calls))

        def guided(client: calotype.Client, steps: int) -> None:
            call = workloads.request(args.size, steps).call()
            client.generate(**call, negative_prompt=f"{call['prompt']}, blurred", true_cfg_scale=4.0)

        for work, label, layouts in ((many, "all requests", _LAYOUTS[:1]), (guided, "one request", _LAYOUTS[1:3])):
            runs = {layout: functools.partial(work, clients[layout]) for layout in (_ONE, *layouts)}
            for run in runs.values():
                run(1)
            seconds = median_seconds({k: functools.partial(run, args.steps) for k, run in runs.items()}, args.repeats)
            print(table([{"layout": k, f"s for {label}": s, "gain": seconds[_ONE] / s} for k, s in seconds.items()]))

        whole = one.collective_rpc("weight_bytes")[0]["blocks"]
        ranks = enumerate(clients["tensor_parallel_size"].collective_rpc("weight_bytes"))
        print(table([{"tensor rank": rank, "share of block weights": held["blocks"] / whole} for rank, held in ranks]))


if __name__ == "__main__":
    main()
