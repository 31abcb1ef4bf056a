"""Starts the contenders once, and takes turns among them through each workload."""

import contextlib
import dataclasses
import functools
import os
import platform
import re
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import calotype
from calotype.bench.contenders import Contender, Engine, Peer, Run, SharedDevice
from calotype.bench.models import open_model
from calotype.bench.workloads import Overrides, Request, Workload, Workloads, warm_up
from calotype.client import Client
from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError

T = TypeVar("T")

REPORT_VERSION = 1
_ENGINE = "calotype"


def benchmark(
    model: str,
    options: dict[str, Any],
    names: Sequence[str],
    peers: Sequence[str],
    overrides: Overrides,
    announce: Callable[[str], None],
    *,
    one_at_a_time: bool = False,
) -> dict[str, Any]:
    """The report on the workloads called `names`, or on all that suit the model. `options` are the engine's.

    On a GPU, or with `one_at_a_time`, all contenders but the one that is running are asleep.
    """
    world_size = DiffusionConfig.from_options(model, **options).world_size
    threads = options.get("num_threads") or max(1, len(os.sched_getaffinity(0)) // world_size)
    options = options | {"num_threads": threads}
    with contextlib.ExitStack() as stack:
        announce(f"opening {model}")
        checkpoint, options = stack.enter_context(open_model(model, options))

        announce(f"starting {_ENGINE}")
        started = time.perf_counter()
        client = stack.enter_context(Client(checkpoint.path, **options))
        names = _suitable(names, client, overrides)
        workloads = Workloads(overrides, client.info.arguments, checkpoint.generation_defaults()[0])
        first = [workloads.first()]
        contenders: dict[str, Contender] = {_ENGINE: Engine(client)}
        contenders[_ENGINE].serve(first)
        startups = {_ENGINE: time.perf_counter() - started}
        gpu = None
        device = None
        if one_at_a_time or client.stats()["device"] != "cpu":
            device = SharedDevice(contenders[_ENGINE])
        for name in peers:
            announce(f"starting {name}")
            if device is not None:
                device.clear()
            started = time.perf_counter()
            peer = contenders[name] = Peer(name, client.info.config, threads * world_size)
            stack.callback(peer.close)
            peer.serve(first)
            startups[name] = time.perf_counter() - started
            gpu = peer.last.gpu
            if device is not None:
                device.give_to(peer)

        reference = "diffusers" if "diffusers" in peers else list(contenders)[-1]
        results = {}
        for name in names:
            announce(f"running {name}")
            for workload in workloads.build(name, functools.partial(_seconds_for, contenders[reference], device)):
                results[workload.name] = measure(workload, contenders, client, device)
        return {
            "version": REPORT_VERSION,
            "model": model,
            "options": options,
            "overrides": dataclasses.asdict(overrides),
            "machine": describe_machine() | {"gpu": gpu, "threads": threads * world_size},
            "reference": reference,
            "processes": {name: {"startup_s": startups[name]} | one.peak_memory() for name, one in contenders.items()},
            "workloads": results,
        }


def _suitable(names: Sequence[str], client: Client, overrides: Overrides) -> Sequence[str]:
    info = client.info
    edits = ["edits"] if "image" in info.arguments else []
    suitable = {"images": ["single", "small", "overtake", *edits, "poisson"], "frames": ["video"]}.get(info.output_kind)
    if not suitable or not set(names) <= set(suitable):
        raise InvalidRequestError(f"the workloads that suit {info.pipeline} are: {', '.join(suitable or ['none'])}")
    names = names or suitable
    for flag, value, users in (
        ("size", overrides.sizes, ("single", "video")),
        ("frames", overrides.frames, ("video",)),
        ("requests", overrides.requests, ("small", "edits", "poisson")),
    ):
        if value and not set(users) & set(names):
            raise InvalidRequestError(f"--{flag} applies only to these workloads: {', '.join(users)}")
    return names


def _seconds_for(contender: Contender, device: SharedDevice | None, draw: Callable[[], Request]) -> float:
    if device is not None:
        device.give_to(contender)
    contender.serve(warm_up([draw()]))
    return statistics.median(contender.serve([draw()]).finished[0] for _ in range(3))


def turns(names: Iterable[T], repeat: int) -> Iterable[T]:
    """Each goes first in its turn, so that none always inherits another's heat or caches."""
    order = deque(names)
    order.rotate(-repeat)
    return order


def measure(
    workload: Workload, contenders: dict[str, Contender], client: Client, device: SharedDevice | None = None
) -> dict[str, Any]:
    """Contenders take turns at each repeat. On a shared `device` a change takes seconds, so one turn has them all."""
    warming = warm_up(workload.draw())
    draws = [workload.draw() for _ in range(workload.repeats)]
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    groups = [list(contenders)] if device is None else [[name] for name in contenders]
    hits = 0
    for names in groups:
        for name in names:
            if device is not None:
                device.give_to(contenders[name])
            contenders[name].serve(warming)
        hits_before = client.stats()["prefix_hit_tokens"]
        for repeat, requests in enumerate(draws):
            for name in turns(names, repeat):
                runs[name].append(contenders[name].serve(requests))
        hits += client.stats()["prefix_hit_tokens"] - hits_before
    return {
        "arrivals_s": [request.arrival for request in draws[-1]],
        "prefix_hit_tokens": hits,
        "contenders": {name: _summarise(name, draws, runs) for name in contenders},
    }


def _summarise(name: str, draws: Sequence[Sequence[Request]], runs: dict[str, list[Run]]) -> dict[str, Any]:
    repeats = [figures(requests, run) for requests, run in zip(draws, runs[name], strict=True)]
    medians = {key: statistics.median(repeat[key] for repeat in repeats) for key in repeats[0]}
    pixel_error = None
    if name != "diffusers" and "diffusers" in runs:
        errors = [
            np.abs(output - stock_output).max()
            for run, stock in zip(runs[name], runs["diffusers"], strict=True)
            for output, stock_output in zip(run.outputs, stock.outputs, strict=True)
        ]
        pixel_error = float(np.max(errors))
    return medians | {"pixel_error": pixel_error, "repeats": repeats}


def figures(requests: Sequence[Request], run: Run) -> dict[str, float]:
    latencies = [end - one.arrival for one, end in zip(requests, run.finished, strict=True) if one.is_timed]
    return {
        "requests_per_s": len(requests) / (max(run.finished) - requests[0].arrival),
        "mean_s": statistics.fmean(latencies),
        "p50_s": float(np.percentile(latencies, 50)),
        "p99_s": float(np.percentile(latencies, 99)),
    }


def describe_machine() -> dict[str, Any]:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {"calotype": calotype.__version__} | {name: metadata.version(name) for name in ("torch", "diffusers")}
    return {"cpu": cpu[1] if cpu else platform.machine(), "cores": len(os.sched_getaffinity(0)), **versions}
