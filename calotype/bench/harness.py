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
from collections.abc import Callable, Collection, Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import calotype
from calotype.bench import noise
from calotype.bench.contenders import Contender, Engine, Peer, Run, SharedDevice
from calotype.bench.limit import Limit, Units
from calotype.bench.models import open_model
from calotype.bench.workloads import Overrides, Request, Workload, Workloads, warm_up
from calotype.client import Client
from calotype.config import DiffusionConfig
from calotype.errors import GenerationError, InvalidRequestError

T = TypeVar("T")

REPORT_VERSION = 1
ENGINE = "calotype"
FP8_ENGINE = "calotype-fp8"
PEERS = ("diffusers", "compiled")
_ALONE = ("single", "video")  # the workloads of one request
# With `image` the engine runs these as image-to-image, which is another pipeline in diffusers.
_WITHOUT_REFERENCES = ("FluxPipeline", "QwenImagePipeline", "ZImagePipeline")


class Lineup:
    """Starts the contenders one after another. A start-up ends with its first output."""

    def __init__(self, stack: contextlib.ExitStack, announce: Callable[[str], None]) -> None:
        self._stack = stack
        self._announce = announce
        self._started = 0.0
        self.contenders: dict[str, Contender] = {}
        self.peers: dict[str, Peer] = {}
        self.units: dict[str, Units] = {}
        self.startups: dict[str, float] = {}
        self.device: SharedDevice | None = None

    def start_engine(self, name: str, model: Path, options: dict[str, Any]) -> Client:
        self._begin(name)
        client = self._stack.enter_context(Client(model, **options))
        stats = client.stats()
        devices = 1 if stats["device"] == "cpu" else client.info.config.world_size
        self.units[name] = Units("fp8" if stats["fp8_products"] else stats["dtype"], stats["dtype"], devices)
        self.contenders[name] = Engine(client)
        return client

    def start_peer(self, name: str, config: DiffusionConfig, threads: int) -> None:
        self._begin(name)
        peer = Peer(name, config, threads)
        self._stack.callback(peer.close)
        dtype = self.units[ENGINE].attention
        self.units[name] = Units(dtype, dtype)
        self.contenders[name] = self.peers[name] = peer

    def _begin(self, name: str) -> None:
        self._announce(f"starting {name}")
        if self.device is not None:
            self.device.clear()
        self._started = time.perf_counter()

    def finish_start(self, name: str, first: Request) -> None:
        self.contenders[name].serve([first])
        self.startups[name] = time.perf_counter() - self._started
        if name == "compiled" and not self.peers[name].last.compiled_graphs:
            raise GenerationError("the peer 'compiled' ran without compiling anything; is torch.compile disabled?")
        if self.device is not None:
            self.device.give_to(self.contenders[name])

    def processes(self) -> dict[str, dict[str, float]]:
        own = {name: {"startup_s": self.startups[name]} | one.peak_memory() for name, one in self.contenders.items()}
        for name, peer in self.peers.items():
            own[name]["compiled_graphs"] = peer.last.compiled_graphs
        return own


def benchmark(
    model: str,
    options: dict[str, Any],
    names: Sequence[str],
    peers: Sequence[str],
    overrides: Overrides,
    announce: Callable[[str], None],
    *,
    one_at_a_time: bool = False,
    fp8: bool = False,
) -> dict[str, Any]:
    """The report on the workloads called `names`, or on all that suit the model. `options` are the engine's.

    On a GPU, or with `one_at_a_time`, all contenders but the one that is running are asleep. `fp8` adds a second
    engine with `quantization="fp8"`.
    """
    if fp8 and options.get("quantization"):
        raise InvalidRequestError("--fp8 adds a contender beside an engine that is not quantised: omit --quantization")
    world_size = DiffusionConfig.from_options(model, **options).world_size
    threads = options.get("num_threads") or max(1, len(os.sched_getaffinity(0)) // world_size)
    options = options | {"num_threads": threads}
    with contextlib.ExitStack() as stack:
        announce(f"opening {model}")
        checkpoint, options = stack.enter_context(open_model(model, options))

        lineup = Lineup(stack, announce)
        client = lineup.start_engine(ENGINE, checkpoint.path, options)
        info = client.info
        names = _suitable(names, client, overrides)
        animates = "ImageToVideo" in info.pipeline
        workloads = Workloads(overrides, info.arguments, checkpoint.generation_defaults()[0], animates=animates)
        first = workloads.first()
        lineup.finish_start(ENGINE, first)
        device_name = client.stats()["device"]
        if one_at_a_time or device_name != "cpu":
            lineup.device = SharedDevice(lineup.contenders[ENGINE])
        if fp8:
            lineup.start_engine(FP8_ENGINE, checkpoint.path, options | {"quantization": "fp8", "socket_path": None})
            lineup.finish_start(FP8_ENGINE, first)
        for name in peers:
            lineup.start_peer(name, info.config, threads * world_size)
            lineup.finish_start(name, first)

        reference = _reference(lineup.contenders)
        peer = lineup.peers.get(reference)
        seconds_for = functools.partial(_seconds_for, lineup.contenders[reference], lineup.device)
        rate = functools.partial(_matrix_rate, device_name, threads * world_size)
        results = {}
        for name in names:
            announce(f"running {name}")
            for workload in workloads.build(name, seconds_for):
                limit = Limit(lineup.units, peer.count, rate) if peer and name in _ALONE else None
                results[workload.name] = measure(workload, lineup.contenders, client, lineup.device, limit)
        return {
            "version": REPORT_VERSION,
            "model": model,
            "options": options,
            "overrides": dataclasses.asdict(overrides),
            "machine": describe_machine() | {"gpu": peer.last.gpu if peer else None, "threads": threads * world_size},
            "reference": reference,
            "processes": lineup.processes(),
            "workloads": results,
        }


def _reference(names: Collection[str]) -> str:
    return next((name for name in PEERS if name in names), ENGINE)


def _matrix_rate(device: str, threads: int, dtype: str) -> float:
    """In this process, so that the matrices add to no contender's peak memory."""
    from calotype.bench.arithmetic import matrix_rate

    return matrix_rate(device, dtype, threads)


def _suitable(names: Sequence[str], client: Client, overrides: Overrides) -> Sequence[str]:
    info = client.info
    edits = ["edits"] if "image" in info.arguments and info.pipeline not in _WITHOUT_REFERENCES else []
    suitable = {"images": ["single", "small", "overtake", *edits, "poisson"], "frames": ["video"]}.get(info.output_kind)
    if not suitable or not set(names) <= set(suitable):
        raise InvalidRequestError(f"the workloads that suit {info.pipeline} are: {', '.join(suitable or ['none'])}")
    names = names or suitable
    for flag, value, users in (
        ("size", overrides.sizes, _ALONE),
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
    workload: Workload,
    contenders: dict[str, Contender],
    client: Client,
    device: SharedDevice | None = None,
    limit: Limit | None = None,
) -> dict[str, Any]:
    """Contenders take turns at each repeat. On a shared `device` a change takes seconds, so one turn has them all."""
    warming = warm_up(workload.draw())
    draws = [workload.draw() for _ in range(workload.repeats)]
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    groups = [list(contenders)] if device is None else [[name] for name in contenders]
    reference = _reference(contenders)
    hits = 0
    for names in groups:
        for name in names:
            if device is not None:
                device.give_to(contenders[name])
            if limit is not None and name == reference:
                limit.count(workload.draw()[0])
            contenders[name].serve(warming)
        hits_before = client.stats()["prefix_hit_tokens"]
        for repeat, requests in enumerate(draws):
            for name in turns(names, repeat):
                runs[name].append(contenders[name].serve(requests))
            if limit is not None and reference in names:
                limit.sample()
        hits += client.stats()["prefix_hit_tokens"] - hits_before

    repeats = {name: list(map(figures, draws, own)) for name, own in runs.items()}
    if limit is not None:
        for name, own in repeats.items():
            for one in own:
                one["share_of_limit"] = limit.least_seconds(name) / one["mean_s"]
    return {
        "arrivals_s": [request.arrival for request in draws[-1]],
        "prefix_hit_tokens": hits,
        "limit": limit.figures() if limit else None,
        "contenders": {name: _summarise(name, repeats) | {"pixel_error": _pixel_error(name, runs)} for name in runs},
    }


def _summarise(name: str, repeats: dict[str, list[dict[str, float]]]) -> dict[str, Any]:
    def series(contender: str, key: str) -> list[float]:
        return [repeat[key] for repeat in repeats[contender]]

    keys = list(repeats[name][0])
    gains = {
        base: {
            "latency": noise.compare(series(base, "mean_s"), series(name, "mean_s")),
            "throughput": noise.compare(series(name, "requests_per_s"), series(base, "requests_per_s")),
        }
        for base in _bases(name)
        if base in repeats
    }
    medians = {key: statistics.median(series(name, key)) for key in keys}
    spreads = {key: noise.spread(series(name, key)) for key in keys}
    return medians | {"spread": spreads, "gains": gains, "repeats": repeats[name]}


def _bases(name: str) -> Sequence[str]:
    """Those over which a contender's gain is given."""
    order = (*PEERS, ENGINE, FP8_ENGINE)
    return order[: order.index(name)] if name in order else ()


def _pixel_error(name: str, runs: dict[str, list[Run]]) -> float | None:
    if name == "diffusers" or "diffusers" not in runs:
        return None
    errors = [
        np.abs(output - stock_output).max()
        for run, stock in zip(runs[name], runs["diffusers"], strict=True)
        for output, stock_output in zip(run.outputs, stock.outputs, strict=True)
    ]
    return float(np.max(errors))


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
