"""Those that are timed: an engine, and diffusers in a process of its own."""

import contextlib
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import msgspec
import numpy as np

from calotype.bench.workloads import Flops, PeerOrder, PeerReply, Request, sleep_until
from calotype.client import Client
from calotype.config import DiffusionConfig
from calotype.errors import GenerationError
from calotype.ipc.process import spawn

_HEAD_START = 0.05  # seconds in which every caller's thread gets ready


@dataclass(frozen=True)
class Run:
    """For each request, its output and the second of the run at which that was ready."""

    finished: list[float]
    outputs: list[np.ndarray]


class Contender(Protocol):
    def serve(self, requests: Sequence[Request]) -> Run: ...

    def peak_memory(self) -> dict[str, float]:
        """Of the process that computes, over its whole life. With several workers, of the largest."""

    def sleep(self) -> None:
        """Move the weights to host memory."""

    def wake_up(self) -> None: ...


class SharedDevice:
    """Lets one contender at a time keep its weights on the device. Two copies of a real model fit few GPUs."""

    def __init__(self, holder: Contender) -> None:
        self._holder: Contender | None = holder

    def clear(self) -> None:
        if self._holder is not None:
            self._holder.sleep()
        self._holder = None

    def give_to(self, contender: Contender) -> None:
        if contender is not self._holder:
            self.clear()
            contender.wake_up()
            self._holder = contender


def peak_resident_mb(pid: int) -> float:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else float("nan")


class Engine:
    """Each request has a caller of its own."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._peak_gpu_mb = 0.0

    def serve(self, requests: Sequence[Request]) -> Run:
        calls = [request.call() for request in requests]
        origin = time.perf_counter() + _HEAD_START

        def ask(index: int) -> tuple[float, np.ndarray, float]:
            sleep_until(origin + requests[index].arrival)
            result = self._client.generate(seed=requests[index].seed, **calls[index])
            finished = time.perf_counter() - origin
            return finished, result.frames if result.images is None else result.images, result.peak_memory_mb

        callers = ThreadPoolExecutor(len(requests))
        try:
            finished, outputs, peaks = zip(*callers.map(ask, range(len(requests))), strict=True)
        finally:
            callers.shutdown(wait=False)  # after Ctrl-C, closing the client ends them
        self._peak_gpu_mb = max(self._peak_gpu_mb, *peaks)
        return Run(list(finished), list(outputs))

    def peak_memory(self) -> dict[str, float]:
        host = max(map(peak_resident_mb, self._client.stats()["worker_pids"]))
        return {"peak_host_mb": host, "peak_gpu_mb": self._peak_gpu_mb}

    def sleep(self) -> None:
        self._client.sleep()

    def wake_up(self) -> None:
        self._client.wake_up()


class Peer:
    """It takes an order as a line, and answers with a line. Its model, device and dtype are those of `config`."""

    def __init__(self, name: str, config: DiffusionConfig, threads: int) -> None:
        self._name = name
        self._folder = tempfile.TemporaryDirectory(prefix="calotype-peer-")
        self._outputs = Path(self._folder.name) / "outputs.npz"
        self.last = PeerReply([], 0.0, None, 0)
        arguments = (name, str(os.getpid()), msgspec.json.encode(config).decode(), str(self._outputs))
        environment = {
            "TQDM_DISABLE": "1",
            "USE_HUB_KERNELS": "0",  # as in the workers: a benchmark downloads and runs no code
            "OMP_NUM_THREADS": str(threads),
            "MKL_NUM_THREADS": str(threads),
        }
        self._process = spawn(
            "calotype.bench.peer", *arguments, env=environment, new_session=True, pipe=subprocess.PIPE
        )

    def serve(self, requests: Sequence[Request]) -> Run:
        self.last = msgspec.json.decode(self._ask(list(requests)), type=PeerReply)
        with np.load(self._outputs) as outputs:
            return Run(self.last.finished, list(outputs.values()))

    def count(self, request: Request) -> Flops:
        return msgspec.json.decode(self._ask(request), type=Flops)

    def sleep(self) -> None:
        self._ask("sleep")

    def wake_up(self) -> None:
        self._ask("wake_up")

    def _ask(self, order: PeerOrder) -> bytes:
        assert self._process.stdin is not None and self._process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(msgspec.json.encode(order) + b"\n")
            self._process.stdin.flush()
        if not (line := self._process.stdout.readline()):
            raise GenerationError(f"the peer {self._name!r} ended with status {self._process.wait()}; see above")
        return line

    def peak_memory(self) -> dict[str, float]:
        return {"peak_host_mb": peak_resident_mb(self._process.pid), "peak_gpu_mb": self.last.peak_gpu_mb}

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()
        self._folder.cleanup()
