"""Starts the contenders once, and takes turns among them through each workload."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import calotype
from calotype.bench.contenders import Contender, Engine, Peer, Run
from calotype.bench.models import open_model
from calotype.bench.workloads import Overrides, Request, Workload, Workloads, warm_up
from calotype.client import Client
from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError
from calotype.models.checkpoint import Checkpoint
from calotype.models.registry import planner_class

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
) -> dict[str, Any]:
    """The report on the workloads called `names`, or on all that suit the model. `options` are the engine's."""
    world_size = DiffusionConfig.from_options(model, **options).world_size
    threads = options.get("num_threads") or max(1, len(os.sched_getaffinity(0)) // world_size)
    options = options | {"num_threads": threads}
    with contextlib.ExitStack() as stack:
        announce(f"opening {model}")
        checkpoint, options = stack.enter_context(open_model(model, options))
        if _measures_its_pool(checkpoint, options):  # which would otherwise take the memory that the peers need
            options.setdefault("gpu_memory_utilization", 0.9 / (1 + len(peers)))

        announce(f"starting {_ENGINE}")
        started = time.perf_counter()
        client = stack.enter_context(Client(checkpoint.path, **options))
        names = _suitable(names, client, overrides)
        workloads = Workloads(overrides, client.info.arguments, checkpoint.generation_defaults()[0])
        first = [workloads.first()]
        contenders: dict[str, Contender] = {_ENGINE: Engine(client)}
        contenders[_ENGINE].serve(first)
        startups, gpu = {_ENGINE: time.perf_counter() - started}, None
        for name in peers:
            announce(f"starting {name}")
            started = time.perf_counter()
            peer = contenders[name] = Peer(name, client.info.config, threads * world_size)
            stack.callback(peer.close)
            peer.serve(first)
            startups[name], gpu = time.perf_counter() - started, peer.last.gpu

        reference = "diffusers" if "diffusers" in peers else list(contenders)[-1]
        results = {}
        for name in names:
            announce(f"running {name}")
            for workload in workloads.build(name, functools.partial(_seconds_for, contenders[reference])):
                results[workload.name] = measure(workload, contenders, client)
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


def _measures_its_pool(checkpoint: Checkpoint, options: dict[str, Any]) -> bool:
    import torch

    on_gpu = options.get("device") != "cpu" and torch.cuda.is_available()
    stores_kv = planner_class(checkpoint.pipeline, options.get("family")).stores_kv
    return on_gpu and stores_kv and not options.get("kv_cache_pages")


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


def _seconds_for(contender: Contender, draw: Callable[[], Request]) -> float:
    contender.serve(warm_up([draw()]))
    return statistics.median(contender.serve([draw()]).finished[0] for _ in range(3))


def turns(names: Mapping[T, Any], repeat: int) -> Iterator[T]:
    """Each goes first in its turn, so that none always inherits another's heat or caches."""
    order = list(names)
    return (order[(repeat + index) % len(order)] for index in range(len(order)))


def measure(workload: Workload, contenders: dict[str, Contender], client: Client) -> dict[str, Any]:
    warming = warm_up(workload.draw())
    for contender in contenders.values():
        contender.serve(warming)
    hits = client.stats()["prefix_hit_tokens"]
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in contenders}
    errors: dict[str, list[float]] = {name: [] for name in contenders}
    for repeat in range(workload.repeats):
        requests = workload.draw()
        runs = {name: contenders[name].serve(requests) for name in turns(contenders, repeat)}
        for name, run in runs.items():
            samples[name].append(figures(requests, run))
            if name != "diffusers" and "diffusers" in runs:
                pairs = zip(run.outputs, runs["diffusers"].outputs, strict=True)
                errors[name] += [np.abs(output - stock).max() for output, stock in pairs]
    return {
        "arrivals_s": [request.arrival for request in requests],
        "prefix_hit_tokens": client.stats()["prefix_hit_tokens"] - hits,
        "contenders": {
            name: {key: statistics.median(sample[key] for sample in own) for key in own[0]}
            | {"pixel_error": float(np.max(errors[name])) if errors[name] else None, "repeats": own}
            for name, own in samples.items()
        },
    }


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
