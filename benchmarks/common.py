"""Timing, memory and arguments that the scripts share."""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import psutil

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


def memory_mib(root: psutil.Process) -> float:
    """Of a process and its descendants: their private pages, and the shared memory that any of them holds."""
    private = 0
    shared = {}
    for process in (root, *root.children(recursive=True)):
        info = process.memory_info()
        private += info.rss - info.shared
        for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(OSError):  # it has just been closed
                if "memfd:" in os.readlink(descriptor):
                    status = descriptor.stat()
                    shared[status.st_ino] = status.st_blocks * 512
    return (private + sum(shared.values())) / 2**20
