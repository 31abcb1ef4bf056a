"""Timing and arguments that the scripts share."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from calotype.bench.harness import turns
from calotype.cli.options import positive_integer

K = TypeVar("K")


def parser_with(description: str | None, **numbers: int | list[int]) -> argparse.ArgumentParser:
    """A flag for each of `numbers`, which are the defaults."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in numbers.items():
        flag, count = "--" + name.replace("_", "-"), "+" if isinstance(default, list) else None
        parser.add_argument(flag, type=positive_integer, nargs=count, default=default, help="default: %(default)s")
    return parser


def median_seconds(runs: Mapping[K, Callable[[], object]], repeats: int) -> dict[K, float]:
    """The runs take turns. Warming up is the caller's job."""
    samples: dict[K, list[float]] = {name: [] for name in runs}
    for repeat in range(repeats):
        for name in turns(runs, repeat):
            started = time.perf_counter()
            runs[name]()
            samples[name].append(time.perf_counter() - started)
    return {name: statistics.median(own) for name, own in samples.items()}
