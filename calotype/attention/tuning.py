"""Trying kernels on the GPU at hand: whether they agree with torch, and which attention backend is fastest."""

import contextlib
import hashlib
import importlib
import os
import statistics
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
import torch
from torch import Tensor

import calotype
from calotype.atomic import write_file
from calotype.attention import ops
from calotype.attention.interface import AttentionBackend
from calotype.attention.samples import AttentionSample, AttentionShape, run_chains
from calotype.attention.torch_backend import TorchBackend
from calotype.errors import InvalidRequestError, describe
from calotype.logs import get_logger

logger = get_logger(__name__)

Candidates = Mapping[str, Callable[[], AttentionBackend]]
"""How to build each backend, by name and in order of preference."""

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_ROUNDS = 5
_LAUNCHES_A_ROUND = 4
_LEAD = 0.05  # by which a backend must win to displace a preferred one


@torch.inference_mode()
def use_checked_chains(shape: AttentionShape, device: torch.device) -> bool:
    """Turn the fused chains on if they agree with torch's. Returns whether they are on."""
    ops.use_triton(False)
    expected = run_chains(shape, device)

    def run_fused() -> Tensor:
        ops.use_triton(True)
        return run_chains(shape, device)

    are_right = agrees("the fused chains", run_fused, expected, way_out="pass fused_chains=False")
    ops.use_triton(are_right)
    return are_right


def is_right(name: str, build: Callable[[], AttentionBackend], shape: AttentionShape, device: torch.device) -> bool:
    """Whether a backend runs and agrees with torch. If not, a warning says why."""
    samples = (AttentionSample.of_every_path(shape, device), AttentionSample.of_a_step(shape, device, 0, 200))

    def attend(backend: AttentionBackend) -> Tensor:
        return torch.cat([sample.prepare(backend)() for sample in samples])

    expected = attend(TorchBackend())
    return agrees(f"{name} attention", lambda: attend(build()), expected, way_out="name another attention_backend")


def agrees(what: str, run: Callable[[], Tensor], expected: Tensor, way_out: str, tolerance: float = 0) -> bool:
    """If not, a warning says why. Without a `tolerance`, it is that of the dtype."""
    tolerance = tolerance or _TOLERANCE[expected.dtype]
    try:
        error = (run().float() - expected).abs() / expected.abs().clamp(min=1)
        if (error <= tolerance).all():
            return True
        problem = f"the result differs from torch by {error.max().item():.3g}"
    except Exception as failure:  # a missing compiler or an unknown GPU fails in many ways
        problem = describe(failure)
    try:
        expected.sum().item()
    except RuntimeError as error:  # after an illegal access, every call on the device fails
        raise InvalidRequestError(f"trying {what} left the GPU unusable ({problem}); {way_out}") from error
    warnings.warn(f"not using {what}: {problem}", RuntimeWarning, stacklevel=2)
    return False


@torch.inference_mode()
def fastest(
    candidates: Candidates, shape: AttentionShape, device: torch.device
) -> tuple[AttentionBackend, dict[str, float]]:
    """The fastest candidate that is right, and the milliseconds that each right one took.

    The times are remembered, so a later start only checks the winner again.
    """
    record = _record_path(shape, device)
    timings = _recall(record)
    untried = dict(candidates)
    if timings.keys() == candidates.keys():
        name = _winner(timings)
        if is_right(name, untried.pop(name), shape, device):
            return candidates[name](), timings
    backends = {name: build() for name, build in untried.items() if is_right(name, build, shape, device)}
    try:
        timings = _time(backends, shape, device)
    except torch.OutOfMemoryError:
        logger.warning("there is too little memory left to time the attention backends")
        return next(iter(backends.values())), {}
    if len(backends) == len(candidates):  # what failed may work next time, once a compiler is installed
        _remember(record, timings)
    return backends[_winner(timings)], timings


def _winner(timings: Mapping[str, float]) -> str:
    best = min(timings.values())
    return next(name for name, milliseconds in timings.items() if milliseconds <= best * (1 + _LEAD))


def _time(backends: Mapping[str, AttentionBackend], shape: AttentionShape, device: torch.device) -> dict[str, float]:
    """For one layer of each of the shape's rows. The backends take turns, because a GPU's clock drifts."""
    timings = dict.fromkeys(backends, 0.0)
    for prefix, target in shape.rows:
        sample = AttentionSample.of_a_step(shape, device, prefix, target)
        runs = {name: sample.prepare(backend) for name, backend in backends.items()}
        rounds = [{name: _milliseconds(run) for name, run in runs.items()} for _ in range(_ROUNDS)]
        for name in backends:
            timings[name] += statistics.median(times[name] for times in rounds)
    return timings


def _milliseconds(run: Callable[[], Tensor]) -> float:
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    run()  # it compiles, and keeps the device busy while the timed launches are queued
    start.record()
    for _ in range(_LAUNCHES_A_ROUND):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / _LAUNCHES_A_ROUND


def _record_path(shape: AttentionShape, device: torch.device) -> Path:
    versions = [calotype.__version__, torch.__version__, torch.backends.cudnn.version()]
    with contextlib.suppress(ImportError):  # without Triton, torch is the only candidate left
        versions.append(importlib.import_module("triton").__version__)
    key = repr((torch.cuda.get_device_name(device), versions, shape))
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "calotype", "attention", f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json")


def _recall(record: Path) -> dict[str, float]:
    """Nothing if the record is missing or damaged."""
    try:
        return msgspec.json.decode(record.read_bytes(), type=dict[str, float])
    except (OSError, msgspec.DecodeError):
        return {}


def _remember(record: Path, timings: Mapping[str, float]) -> None:
    with contextlib.suppress(OSError):  # without a cache folder, every start measures
        record.parent.mkdir(parents=True, exist_ok=True)
        write_file(record, msgspec.json.encode(timings))
