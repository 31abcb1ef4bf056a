"""The worker processes and the socket that reaches them. Only the busy loop's thread may use it."""

from __future__ import annotations

import contextlib
import itertools
import os
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import zmq

from calotype.config import DiffusionConfig
from calotype.ipc import messages, process
from calotype.ipc.messages import FromWorker, Loaded, Message, Shutdown
from calotype.ipc.sockets import SocketFolder, bind_router

_SHUTDOWN_PATIENCE = 2.0


@dataclass(eq=False)
class WorkerProcess:
    """`rank` counts over all replicas. `exit_watch` is a descriptor that becomes readable when it ends."""

    rank: int
    identity: bytes
    process: subprocess.Popen[bytes]
    exit_watch: int
    phase: str = "starting"
    loaded: Loaded | None = None
    pool_ready: bool = False
    pool: dict[str, Any] | None = None


class Executor:
    def __init__(self, config: DiffusionConfig, wake_descriptor: int) -> None:
        self._config = config
        self._folder = SocketFolder()
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.SNDHWM, 0)  # at most two cycles and one call are ever outstanding
        bind_router(self._socket, self._folder.path / "workers")
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(wake_descriptor, zmq.POLLIN)
        self._decode: messages.Decoder[FromWorker] = messages.Decoder(FromWorker)
        self._starts = itertools.count()
        self._workers: dict[bytes, WorkerProcess] = {}

    def new_store_path(self) -> str:
        return str(self._folder.path / f"store-{next(self._starts)}")

    def spawn(self, rank: int) -> WorkerProcess:
        """The worker dies with the calling thread. ZeroMQ ignores a reused identity, so each start has its own."""
        config, identity = self._config, f"{rank}-{next(self._starts)}"
        address = str(self._folder.path / "workers")
        arguments = (address, identity, str(os.getpid()), config.device, config.attention_backend)
        child = process.spawn("calotype.worker_main", *arguments, env=_worker_environment(config))
        worker = WorkerProcess(rank, identity.encode(), child, process.watch(child.pid))
        self._workers[worker.identity] = worker
        self._poller.register(worker.exit_watch, zmq.POLLIN)
        return worker

    def broadcast(self, workers: Sequence[WorkerProcess], message: Message) -> None:
        data = messages.encode(message)
        for worker in workers:
            with contextlib.suppress(zmq.ZMQError):  # it has died, which its watch will report
                self._socket.send(worker.identity, zmq.SNDMORE)
                self._socket.send(data)

    def wait(self, seconds: float | None) -> tuple[bool, list[WorkerProcess]]:
        """Sleep until something happens. Returns whether there are messages, and the workers that have exited."""
        ready = dict(self._poller.poll(None if seconds is None else int(max(0.0, min(seconds, 3600)) * 1000) + 1))
        exited = [worker for worker in self._workers.values() if worker.exit_watch in ready]
        return self._socket in ready, exited

    def receive(self) -> Iterator[tuple[WorkerProcess, FromWorker]]:
        while True:
            try:
                identity = self._socket.recv(zmq.NOBLOCK)
            except zmq.Again:
                return
            data = self._socket.recv()
            while self._socket.getsockopt(zmq.RCVMORE):
                data = self._socket.recv()
            if worker := self._workers.get(identity.partition(b"/")[0]):
                yield worker, self._decode(data)

    def reap(self, worker: WorkerProcess) -> None:
        del self._workers[worker.identity]
        self._poller.unregister(worker.exit_watch)
        os.close(worker.exit_watch)
        worker.process.poll()

    def close(self, listening: Sequence[WorkerProcess]) -> None:
        """Ask, terminate, kill. Workers that are still loading read no messages, so they are not asked."""
        workers = list(self._workers.values())
        self.broadcast(listening, Shutdown())
        for worker in workers:
            if worker not in listening:
                worker.process.terminate()
        process.stop([worker.process for worker in workers], _SHUTDOWN_PATIENCE)
        for worker in workers:
            self.reap(worker)
        self._context.destroy(linger=0)
        self._folder.close()


def _worker_environment(config: DiffusionConfig) -> dict[str, str]:
    threads = str(max(1, len(os.sched_getaffinity(0)) // config.world_size))
    defaults = {
        "OMP_NUM_THREADS": threads,
        # Threads spin just long enough to bridge two operators. Longer is many times slower on a contended core.
        "OMP_WAIT_POLICY": "PASSIVE",
        "GOMP_SPINCOUNT": "10000",
        # One heap that keeps its pages: steps take no page faults, and the decoding thread reuses their memory.
        "MALLOC_ARENA_MAX": "1",
        "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
        "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20),
        "TOKENIZERS_PARALLELISM": "false",
        "TRANSFORMERS_VERBOSITY": "error",
        "DIFFUSERS_VERBOSITY": "error",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    fixed = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    # On a GPU, transformers would download kernels for an encoder as it loads it, and run them.
    if config.trust_remote_code:
        defaults["USE_HUB_KERNELS"] = "0"
    else:
        fixed["USE_HUB_KERNELS"] = "0"
    if config.num_threads is not None:
        fixed |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(config.num_threads))
    return {name: value for name, value in defaults.items() if name not in os.environ} | fixed
