"""Counters and histograms of everything that an engine has served."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Sequence
from typing import Any

from calotype.outputs import DiffusionOutput

_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


class Histogram:
    """`counts[i]` is of values up to `bounds[i]` and above the bound before. One more counts the rest."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def as_dict(self) -> dict[str, Any]:
        return {"bounds": list(self._bounds), "counts": list(self._counts), "sum": self._sum}


class Stats:
    def __init__(self) -> None:
        self.forward_passes = 0
        self.restarts = 0
        self.batch_size = Histogram(_BATCH_SIZES)
        self._outcomes = Counter({"completed": 0, "aborted": 0, "failed": 0})
        self._stages: dict[str, Histogram] = {}

    def count_request(self, output: DiffusionOutput) -> str:
        outcome = "aborted" if output.aborted else "completed" if output.error is None else "failed"
        self._outcomes[outcome] += 1
        for stage, seconds in output.stage_durations.items() if outcome == "completed" else ():
            self._stages.setdefault(stage, Histogram(_SECONDS)).add(seconds)
        return outcome

    def as_dict(self) -> dict[str, Any]:
        return {
            "forward_passes": self.forward_passes,
            "restarts": self.restarts,
            **self._outcomes,
            "batch_size": self.batch_size.as_dict(),
            "stage_seconds": {stage: histogram.as_dict() for stage, histogram in self._stages.items()},
        }
