"""The time of a scheduler step, `schedule` plus `update_from_output`, by the length of the queue.

In a steady step the batch stays as it was. In a changing one, a request has just left and another has arrived.
"""

from __future__ import annotations

import itertools
import statistics
import time

from benchmarks.common import parser_with
from calotype.bench.report import table
from calotype.config import DiffusionConfig
from calotype.kv import DiffusionKVRequest
from calotype.outputs import BatchRunnerOutput, RunnerOutput
from calotype.request import DiffusionRequest, DiffusionSamplingParams, Plan
from calotype.scheduler import Capacity, DiffusionRequestStatus, StepScheduler

_TOKENS = 256
_ENDLESS = 10**6


class Driver:
    def __init__(self, running: int, waiting: int) -> None:
        self.scheduler = StepScheduler(DiffusionConfig("unused", max_num_seqs=running))
        self.scheduler.initialize(Capacity(num_pages=4 * running, token_budget=_ENDLESS, efficient_tokens=_ENDLESS))
        self._serials = itertools.count()
        self._batch: list[str] = []
        for _ in range(running + waiting):
            self._add()
        for _ in range(3):
            self.cycle()

    def _add(self) -> None:
        sampling = DiffusionSamplingParams(num_inference_steps=_ENDLESS)
        request = DiffusionRequest(str(next(self._serials)), sampling_params=sampling, plan=Plan(_TOKENS))
        request.diffusion_kv_requests = (DiffusionKVRequest(0, prefix_len=64, target_len=_TOKENS),)
        self.scheduler.add_request(request)

    def replace_one(self) -> None:
        self.scheduler.finish_requests(self._batch[0], DiffusionRequestStatus.FINISHED_ABORTED)
        for request_id in self.scheduler.pop_finished():
            self.scheduler.pop_request_state(request_id)
        self._add()

    def cycle(self) -> float:
        """Seconds, without those that a worker would spend on its reply."""
        started = time.perf_counter()
        output = self.scheduler.schedule()
        scheduled = time.perf_counter()
        self._batch = output.scheduled_request_ids
        reply = BatchRunnerOutput([RunnerOutput(request_id, output.step_id + 1) for request_id in self._batch])
        replied = time.perf_counter()
        self.scheduler.update_from_output(output, reply)
        return time.perf_counter() - replied + scheduled - started


def main() -> None:
    args = parser_with(__doc__, running=64, waiting=[1000, 10_000], cycles=1000).parse_args()
    drivers = [Driver(args.running, waiting) for waiting in (0, *args.waiting)]
    rows: list[dict[str, float]] = [
        {"running": driver.scheduler.num_running, "waiting": driver.scheduler.num_waiting} for driver in drivers
    ]
    for kind in ("steady", "changing"):
        samples: list[list[float]] = [[] for _ in drivers]
        for _, (driver, own) in itertools.product(range(args.cycles), zip(drivers, samples, strict=True)):
            if kind == "changing":
                driver.replace_one()
            own.append(driver.cycle())
        for row, own in zip(rows, samples, strict=True):
            row[f"{kind} us"] = 1e6 * statistics.median(own)
    print(table(rows))


if __name__ == "__main__":
    main()
