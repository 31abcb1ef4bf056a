"""Several clients send mixed requests to two replicas under `ulimit -n 1024`, with aborts, bad inputs and faults.

Exits with 1 if a request is lost, answered twice or wrong, or if any process grows. It runs in rounds, and measures
each process when a round has ended. Workers are killed in the first rounds and in none after them, so that the last
workers have time to show a leak.
"""

from __future__ import annotations

import random
import resource
import sys
import time
from typing import Any

import psutil

from benchmarks.common import parser_with
from benchmarks.rig import Rig
from benchmarks.soak import callers
from benchmarks.soak.callers import EXPECTED, Case, Outcomes
from benchmarks.soak.faults import Faults
from calotype.bench.report import table

# A pool and a cache this small are always full, so requests are preempted and prefixes evicted.
_FLAGS = (
    "--data-parallel-size 2 --kv-cache-pages 24 --encoder-cache-mb 1 --max-num-seqs 8 "
    "--kv-transfer-timeout 1 --download-timeout 1"
)
_DESCRIPTORS = 1024
_CLIENTS = 3
# Allocators keep some freed memory, and the thread that answered `stats` may not have ended yet.
_ALLOWED_GROWTH = {"descriptors": 0, "threads": 1, "resident MiB": 16}
_IDLE = ("running", "waiting", "held_back", "held_bytes", "held_descriptors", "kv_pages_in_use")

Sample = dict[str, dict[str, float]]
"""What each process holds, by its name."""


class Soak:
    def __init__(self, rig: Rig, kinds: int) -> None:
        chance = random.Random(0)
        cases = [Case.run(rig.client, callers.draw_call(chance)) for _ in range(kinds)]
        self._rig = rig
        self._outcomes = Outcomes(completed=kinds)
        self._clients = [rig.enter_context(callers.start_client(rig.address, cases)) for _ in range(_CLIENTS)]
        spare_client = rig.enter_context(callers.start_client(rig.address, []))
        for joined in [client.submit(callers.settle) for client in (*self._clients, spare_client)]:
            joined.result()
        self.faults = Faults(rig, spare_client)

    @property
    def outcomes(self) -> Outcomes:
        return self._outcomes + self.faults.outcomes

    def run_round(self, seeds: range, *, kills: bool) -> None:
        """Each fault has its own share of the requests running beside it."""
        faults = self.faults.each_round()
        if kills:
            faults = [self.faults.clean_the_temporary_folder, self.faults.kill_a_worker, *faults]
        for number, fault in enumerate(faults):
            share = seeds[number :: len(faults)]
            sent = [client.submit(callers.send_requests, share[i::_CLIENTS]) for i, client in enumerate(self._clients)]
            time.sleep(0.1)
            fault()
            for outcomes in sent:
                self._outcomes += outcomes.result()
        if kills:
            self._rig.workers()
            self.faults.kill_a_sleeping_worker()

    def measure(self) -> Sample:
        pids = {"server": self._rig.server.pid, "engine": self._rig.engine_pid}
        pids |= {f"worker {rank}": pid for rank, pid in enumerate(self._rig.workers())}
        pids |= {f"client {i}": client.submit(callers.settle).result() for i, client in enumerate(self._clients)}
        time.sleep(0.5)
        return {name: _resources(psutil.Process(pid)) for name, pid in pids.items()}

    def check_idle(self) -> list[str]:
        """The engine counts every answer that it gives, so its tally must equal the callers'."""
        stats = self._rig.client.stats()
        found = [f"{key} is {stats[key]}" for key in _IDLE if stats[key]]
        for outcome in ("completed", "aborted", "failed"):
            if stats[outcome] != self.outcomes[outcome]:
                found.append(f"the engine {outcome} {stats[outcome]} requests, callers saw {self.outcomes[outcome]}")
        return found


def _resources(process: psutil.Process) -> dict[str, float]:
    resident = process.memory_info().rss / 2**20
    return {"descriptors": process.num_fds(), "threads": process.num_threads(), "resident MiB": resident}


def _check_growth(first: Sample, last: Sample) -> list[str]:
    rows: list[dict[str, Any]] = []
    found = []
    for process, now in last.items():
        before = first[process]
        rows.append({"process": process} | {key: f"{before[key]:.0f} to {now[key]:.0f}" for key in now})
        found += [f"{process}: {key} grew" for key in now if now[key] - before[key] > _ALLOWED_GROWTH[key]]
    print(table(rows))
    return found


def main() -> int:
    parser = parser_with(__doc__, requests=20_000, rounds=10, kills=3, kinds=100)
    parser.add_argument("--model", default="demo", help="the folder of a Qwen-Image 2.1 (default: %(default)s)")
    args = parser.parse_args()
    if args.rounds < args.kills + 2 or args.requests < args.rounds:
        parser.error("--rounds must exceed --kills by at least 2, and be at most --requests")
    resource.setrlimit(resource.RLIMIT_NOFILE, (_DESCRIPTORS, _DESCRIPTORS))
    samples = []
    complaints = []
    with Rig(args.model, _FLAGS) as rig:
        soak = Soak(rig, args.kinds)
        for index in range(args.rounds):
            seeds = range(index * args.requests // args.rounds, (index + 1) * args.requests // args.rounds)
            if index == args.kills:
                soak.faults.decode_on_each_replica()
            soak.run_round(seeds, kills=index < args.kills)
            samples.append(soak.measure())
            complaints += soak.check_idle()
        stats = rig.client.stats()
        soak.faults.terminate_everything()
    complaints += _check_growth(samples[args.kills], samples[-1])
    complaints += [f"{count} {what}" for what, count in soak.outcomes.items() if what not in EXPECTED]
    print(dict(soak.outcomes), {key: stats[key] for key in ("restarts", "preemptions", "kv_pages_received")})
    print("\n".join(dict.fromkeys(complaints)) or "Nothing was lost, repeated, wrong or leaked.")
    return bool(complaints)


if __name__ == "__main__":
    sys.exit(main())
