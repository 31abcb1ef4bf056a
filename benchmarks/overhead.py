"""The engine's own cost, through the real processes, with a model that does nothing.

First the time and peak memory for a queue and for ten times that queue, then the time of a step by batch size.
"""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path
from typing import Any

import calotype
from benchmarks.common import median_seconds, parser_with
from calotype.bench.contenders import peak_resident_mb
from calotype.bench.report import table


def generate(client: calotype.Client, requests: int, steps: int) -> None:
    client.generate(["nothing"] * requests, num_inference_steps=steps, output_type="np")


def queue_rows(client: calotype.Client, queue: int, repeats: int) -> list[dict[str, Any]]:
    runs = {count: functools.partial(generate, client, count, 4) for count in (queue, 10 * queue)}
    stats, memory = client.stats(), {}
    for count, run in runs.items():  # a peak never falls, so the short queue must come first
        run()
        memory[count] = {
            "engine MiB": peak_resident_mb(stats["engine_pid"]),
            "worker MiB": peak_resident_mb(stats["worker_pids"][0]),
        }
    return [
        {"queued": count, "ms per request": 1000 * seconds / count} | memory[count]
        for count, seconds in median_seconds(runs, repeats).items()
    ]


def step_rows(client: calotype.Client, batches: list[int], steps: int, repeats: int) -> list[dict[str, Any]]:
    """`forwards` near `steps` shows that the requests really shared them."""
    runs = {batch: functools.partial(generate, client, batch, steps) for batch in batches}
    forwards = {}
    for batch, run in runs.items():
        before = client.stats()["forward_passes"]
        run()
        forwards[batch] = client.stats()["forward_passes"] - before
    return [
        {"batch": batch, "steps": steps, "forwards": forwards[batch], "ms per step": 1000 * seconds / steps}
        for batch, seconds in median_seconds(runs, repeats).items()
    ]


def main() -> None:
    args = parser_with(__doc__, batches=[1, 8], steps=2000, queue=100, repeats=5).parse_args()
    options = {"family": "benchmarks.idle_plan.IdlePlanner", "max_steps": args.steps, "max_queue_size": 10 * args.queue}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model_index.json").write_text('{"_class_name": "IdlePipeline"}')
        with calotype.Client(folder, device="cpu", num_threads=1, **options) as client:
            print(table(queue_rows(client, args.queue, args.repeats)))
            print(table(step_rows(client, args.batches, args.steps, args.repeats)))


if __name__ == "__main__":
    main()
