"""Mixed requests with aborts, bad inputs and worker kills. Exits with 1 if any is lost or wrong, or anything grows.

It runs in rounds, and measures each process when a round has ended. A worker is killed in each of the first
rounds and in none after them, so that the last worker has time to show a leak.
"""

from __future__ import annotations

import gc
import os
import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import psutil

import calotype
from benchmarks.common import parser_with
from calotype.bench.report import table

_TOLERANCE = 1e-3
_PATIENCE = 300
_CALLERS = 12
# Allocators keep some freed memory, and the thread that answered `stats` may not have ended yet.
_ALLOWED_GROWTH = {"descriptors": 0, "threads": 1, "resident MiB": 16}
_BAD = [{"height": 33}, {"seed": 2**70}, {"image": b"no picture"}, {"stepz": 2}, {"true_cfg_scale": float("nan")}]


def draw_call(chance: random.Random) -> dict[str, Any]:
    call = {
        "prompt": " ".join(chance.choices(["red", "blue", "star", "circle", "on", "狐"], k=chance.randint(1, 80))),
        "seed": chance.randrange(2**32),
        "height": chance.choice([32, 64, 96]),
        "width": chance.choice([32, 64]),
        "num_inference_steps": chance.randint(2, 5),
        "num_images_per_prompt": chance.choice([1, 1, 1, 2]),
        "true_cfg_scale": 1.0,
        "output_type": "np",
    }
    if chance.random() < 0.4:
        call |= {"true_cfg_scale": 2.0, "negative_prompt": chance.choice([" ", "green"])}
    if chance.random() < 0.3:
        pixels = np.random.default_rng(chance.randrange(5)).integers(0, 256, (64, 64, 3), np.uint8)
        call |= {"image": pixels, "output_resolution": chance.choice([64, 128])}
    return call


class Soak:
    def __init__(self, client: calotype.Client, kinds: int) -> None:
        self.client, self.outcomes = client, Counter[str]()
        chance = random.Random(0)
        self._calls = [draw_call(chance) for _ in range(kinds)]
        self._solo = [client.generate(**call).images for call in self._calls]
        self.outcomes["completed"] = kinds

    def run_round(self, seeds: range, *, kill: bool) -> None:
        victim = random.Random(seeds.start).choice(seeds[: len(seeds) // 2 + 1]) if kill else None
        with ThreadPoolExecutor(_CALLERS) as callers:
            self.outcomes.update(callers.map(lambda seed: self._request(seed, kill=seed == victim), seeds))

    def _request(self, seed: int, *, kill: bool) -> str:
        chance = random.Random(seed)
        kind, fate = chance.randrange(len(self._calls)), chance.random()
        if kill:
            os.kill(self.client.stats()["worker_pids"][0], signal.SIGKILL)
        try:
            job = self.client.submit(**self._calls[kind] | (chance.choice(_BAD) if fate < 0.1 else {}))
        except calotype.InvalidRequestError:
            return "refused" if fate < 0.1 else "wrongly refused"
        if fate < 0.1:
            return "wrongly accepted"
        if fate < 0.3:
            time.sleep(chance.uniform(0, 0.2))
            job.abort()
        try:
            images = job.result(_PATIENCE).images
        except calotype.DiffusionRequestAbortedError:
            return "aborted" if fate < 0.3 else "wrongly aborted"
        except TimeoutError:
            return "lost"
        if [event.step for event in job] != list(range(1, self._calls[kind]["num_inference_steps"] + 1)):
            return "steps lost or repeated"
        return "completed" if np.abs(images - self._solo[kind]).max() <= _TOLERANCE else "wrong picture"

    def measure(self) -> dict[str, dict[str, float]]:
        self.client.collective_rpc("ping")  # answered once the worker has let go of the last results
        gc.collect()  # a refusal's traceback holds its request's inputs in a cycle
        time.sleep(0.5)
        stats = self.client.stats()
        pids = {"client": os.getpid(), "engine": stats["engine_pid"], "worker": stats["worker_pids"][0]}
        return {name: _resources(psutil.Process(pid)) for name, pid in pids.items()}

    def complaints(self) -> list[str]:
        """The engine counts every answer that it gives, so its tally must equal the callers'."""
        stats = self.client.stats()
        found = [f"{n} {what}" for what, n in self.outcomes.items() if what not in ("completed", "aborted", "refused")]
        found += [f"{key} is {stats[key]}" for key in ("running", "waiting", "kv_pages_in_use", "failed") if stats[key]]
        for outcome in ("completed", "aborted"):
            if stats[outcome] != self.outcomes[outcome]:
                found.append(f"the engine {outcome} {stats[outcome]} requests, callers saw {self.outcomes[outcome]}")
        return found


def _resources(process: psutil.Process) -> dict[str, float]:
    resident = process.memory_info().rss / 2**20
    return {"descriptors": process.num_fds(), "threads": process.num_threads(), "resident MiB": resident}


def main() -> int:
    parser = parser_with(__doc__, requests=2000, rounds=10, kills=4, kinds=100)
    parser.add_argument("--model", default="demo", help="a Qwen-Image 2.1 (default: %(default)s)")
    args = parser.parse_args()
    if args.rounds < args.kills + 2 or args.requests < args.rounds:
        parser.error("--rounds must exceed --kills by at least 2, and be at most --requests")
    # A pool and a cache this small are always full, so requests are preempted and prefixes evicted.
    with calotype.Client(args.model, kv_cache_pages=24, encoder_cache_mb=1, max_num_seqs=8) as client:
        soak, samples, complaints = Soak(client, args.kinds), [], []
        for index in range(args.rounds):
            seeds = range(index * args.requests // args.rounds, (index + 1) * args.requests // args.rounds)
            soak.run_round(seeds, kill=index < args.kills)
            samples.append(soak.measure())
            complaints += soak.complaints()
        stats = client.stats()
    rows = []
    for process, last in samples[-1].items():
        first = samples[args.kills if process == "worker" else 0][process]
        rows.append({"process": process} | {key: f"{first[key]:.0f} to {last[key]:.0f}" for key in last})
        complaints += [f"{process}: {key} grew" for key in last if last[key] - first[key] > _ALLOWED_GROWTH[key]]
    if stats["restarts"] != args.kills:
        complaints.append(f"{stats['restarts']} restarts for {args.kills} kills")
    print(table(rows))
    print(dict(soak.outcomes - Counter(completed=args.kinds)), {key: stats[key] for key in ("restarts", "preemptions")})
    print("\n".join(dict.fromkeys(complaints)) or "Nothing was lost, repeated, wrong or leaked.")
    return bool(complaints)


if __name__ == "__main__":
    sys.exit(main())
