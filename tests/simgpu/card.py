"""The simulated card: its memory, its clock, and a log of what it was asked to do."""

import sys
import threading
import weakref
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from tests.simgpu.streams import Streams

GIB = 2**30
SIZE_VARIABLE = "SIMGPU_GB"
HOST_VARIABLE = "SIMGPU_HOST_GIB"
_BYTES_PER_ADVERTISED_GB = 81_079 * 2**20 / 80  # what an H100 "80GB" really offers
_CONTEXT_BYTES = 700 * 2**20
_ALIGNMENT = 512
_OWN_FILES = ("card.py", "dispatch.py", "graphs.py", "runtime.py")

# The clock serves only code that times kernels. These rates are assumptions, near those published for an H100.
_FLOPS_PER_SECOND = {"gemm": 720e12, "fp8 gemm": 1224e12, "conv": 400e12, "sdpa": 620e12, "triton attention": 480e12}
_BYTES_PER_SECOND = 2.7e12
_UPLOADED_BYTES_PER_SECOND = 25e9


class Kernel(NamedTuple):
    """`kind` is a key of the card's rates, "upload", or "memory" for whatever else is bound by its bytes."""

    kind: str
    name: str
    flops: int
    bytes: int
    is_torch_in_a_block: bool = False


class Replay(NamedTuple):
    """One launch of a CUDA graph."""

    kernels: list[Kernel]


class Wait(NamedTuple):
    """The host stood still until the device had caught up."""

    cause: str
    place: str


class Mark(NamedTuple):
    """A stage begins, when the stream that computes has got to `seconds`."""

    stage: str
    seconds: float


@dataclass
class Card:
    has_values: bool = True
    capability: tuple[int, int] = (9, 0)
    total_bytes: int = 0
    allocated: int = 0
    reserved: int = 0
    peak: int = 0  # since torch was last told to reset it
    highest: int = 0  # since the log was last taken
    streams: Streams = field(default_factory=Streams)
    pinned: dict[int, int] = field(default_factory=dict)  # the lengths of registered host memory, by address
    most_pinned: int = 0
    rates: dict[str, float] = field(default_factory=lambda: dict(_FLOPS_PER_SECOND))
    log: list[Kernel | Replay | Wait | Mark] = field(default_factory=list)
    triton_forms: set[str] = field(default_factory=set)  # each would have been compiled when it was first launched
    recordings: int = 0
    thread_in_a_block: int | None = None
    recording_threads: dict = field(default_factory=dict)  # the graph that each is recording
    _storages: set[int] = field(default_factory=set)

    def set_size(self, advertised_gb):
        self.total_bytes = int(advertised_gb * _BYTES_PER_ADVERTISED_GB)

    @property
    def free_bytes(self):
        return self.total_bytes - _CONTEXT_BYTES - self.reserved

    @property
    def recording(self):
        return self.recording_threads.get(threading.get_ident())

    @recording.setter
    def recording(self, graph):
        if graph is None:
            del self.recording_threads[threading.get_ident()]
        else:
            self.recording_threads[threading.get_ident()] = graph

    def hold(self, storage):
        """Count `storage` against the card's memory for as long as it lives."""
        key = storage._cdata
        if key in self._storages:
            return
        size = -(-storage.nbytes() // _ALIGNMENT) * _ALIGNMENT
        if self.allocated + size > self.total_bytes - _CONTEXT_BYTES:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / GIB:.2f} GiB (simulated)")
        self._storages.add(key)
        self.streams.allocate(key, self.streams.default if self.recording else self.streams.current)
        self.allocated += size
        if self.recording:
            self.recording.allocate(storage)
        self.reserved = max(self.reserved, self.allocated)
        self.peak = max(self.peak, self.allocated)
        self.highest = max(self.highest, self.allocated)
        weakref.finalize(storage, self._free, key, size).atexit = False

    def _free(self, key, size):
        self._storages.remove(key)
        self.streams.free(key)
        self.allocated -= size

    def empty_cache(self):
        self.reserved = self.allocated

    def reset_peak(self, device=None):
        self.peak = self.allocated

    def is_pinned(self, tensor):
        return getattr(tensor, "was_pinned", False) or tensor.untyped_storage().data_ptr() in self.pinned

    def run(self, kernel, reads=(), writes=()):
        """`reads` and `writes` are tensors on the card."""
        self.streams.access(kernel.name, map(storage_key, reads), map(storage_key, writes))
        self.log.append(kernel)
        self.streams.current.clock.seconds += self._seconds_for(kernel)

    def replay(self, kernels):
        self.log.append(Replay(kernels))
        self.streams.current.clock.seconds += sum(map(self._seconds_for, kernels))

    def _seconds_for(self, kernel):
        arithmetic = kernel.flops / self.rates[kernel.kind] if kernel.flops else 0
        bandwidth = _UPLOADED_BYTES_PER_SECOND if kernel.kind == "upload" else _BYTES_PER_SECOND
        return max(arithmetic, kernel.bytes / bandwidth)

    def wait(self, cause, clock=None):
        """For the work of `clock`, or else for the current stream's."""
        if self.recording:
            self.recording.refuse(f"waiting for {cause}")
        self.streams.host.catch_up(clock or self.streams.current.clock)
        frame = sys._getframe()
        while frame.f_back and _is_plumbing(Path(frame.f_code.co_filename)):
            frame = frame.f_back
        self.log.append(Wait(cause, f"{Path(frame.f_code.co_filename).name}:{frame.f_code.co_name}"))

    def mark(self, stage):
        self.log.append(Mark(stage, self.streams.default.clock.seconds))

    def take_report(self):
        """The log as totals by stage, and the highest allocation, both since the last call. All are plain values."""
        entries, self.log = self.log, []
        stages = [_new_stage("start", 0.0)]
        for entry in entries:
            totals = stages[-1]
            if isinstance(entry, Mark):
                stages.append(_new_stage(entry.stage, entry.seconds))
            elif isinstance(entry, Wait):
                totals["waits"].append(f"{entry.cause} in {entry.place}")
            else:
                totals["launches"] += 1
                totals["replays"] += isinstance(entry, Replay)
                for kernel in entry.kernels if isinstance(entry, Replay) else [entry]:
                    self._count(kernel, totals)
        highest, self.highest = self.highest, self.allocated
        races, self.streams.races = self.streams.races, []
        return {"stages": stages, "peak_bytes": highest, "races": races}

    def _count(self, kernel, totals):
        totals["kernels"] += 1
        if kernel.is_torch_in_a_block and kernel.kind == "memory":
            totals["unfused"].append(kernel.name)
        totals["copying" if kernel.kind == "upload" else "computing"] += self._seconds_for(kernel)
        totals["flops"][kernel.kind] = totals["flops"].get(kernel.kind, 0) + kernel.flops
        totals["bytes"][kernel.kind] = totals["bytes"].get(kernel.kind, 0) + kernel.bytes


def storage_key(tensor):
    return tensor.held.untyped_storage()._cdata


def _new_stage(name, seconds):
    return {
        "stage": name,
        "began": seconds,
        "copying": 0,
        "computing": 0,
        "kernels": 0,
        "launches": 0,
        "replays": 0,
        "flops": {},
        "bytes": {},
        "waits": [],
        "unfused": [],
    }


def _is_plumbing(path):
    return "torch" in path.parts or (path.parent.name == "simgpu" and path.name in _OWN_FILES)


def steady_step(stages):
    """The totals of the last step that another follows, with the gap between them. Failing that, of the last."""
    steps = [index for index, stage in enumerate(stages) if stage["stage"] == "step"]
    chosen = stages[steps[-2] : steps[-1]] if len(steps) > 2 else [stages[steps[-1]]]
    kernels = sum(stage["kernels"] for stage in chosen)
    waits = [wait for stage in chosen for wait in stage["waits"]]

    def total(measure, *kinds):
        return sum(stage[measure].get(kind, 0) for stage in chosen for kind in kinds)

    counts = {
        "kernels_per_step": kernels,
        "launches_per_step": sum(stage["launches"] for stage in chosen),
        "host_waits_per_step": len(waits),
        "host_waits": waits,
        "unfused_in_blocks": dict(Counter(name for stage in chosen for name in stage["unfused"])),
        "memory_bound_gb_per_step": round(total("bytes", "memory") / 1e9, 2),
        "gemm_tflop_per_step": round(total("flops", "gemm", "fp8 gemm") / 1e12, 2),
        "fp8_share_of_gemm": round(total("flops", "fp8 gemm") / max(1, total("flops", "gemm", "fp8 gemm")), 4),
        "uploaded_gb_per_step": round(total("bytes", "upload") / 1e9, 2),
        "attention_tflop_per_step": round(total("flops", "sdpa", "triton attention") / 1e12, 2),
    }
    if len(steps) > 2:
        slower = max(sum(stage[work] for stage in chosen) for work in ("copying", "computing"))
        counts["step_over_slower_part"] = round((stages[steps[-1]]["began"] - chosen[0]["began"]) / slower, 3)
    return counts


card = Card()
