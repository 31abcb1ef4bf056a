"""The worker processes and the socket that reaches them. Only the core's thread may use it."""

import contextlib
import dataclasses
import functools
import io
import itertools
import os
import subprocess
import weakref
from collections.abc import Callable, Iterator, Sequence

import zmq

from calotype.config import DiffusionConfig
from calotype.handle import TensorHandle
from calotype.ipc import memfd, messages, process
from calotype.ipc.messages import FromWorker, Message, Mode, Release, Shutdown, Start
from calotype.ipc.sockets import Listener, Mailbox, SocketFolder, open_router, poll_until

_SHUTDOWN_PATIENCE = 2.0

Command = Callable[[], object]
"""Work that another thread leaves in the mailbox for the core's thread."""

_READABLE = int(zmq.POLLIN)


@dataclasses.dataclass(frozen=True, eq=False)
class WorkerProcess:
    """`rank` counts over all replicas. `exit_watch` is a descriptor that becomes readable when the process ends."""

    replica: int
    rank: int
    identity: bytes
    process: subprocess.Popen[bytes]
    exit_watch: int


class Executor:
    def __init__(self, config: DiffusionConfig, model_path: str, runner_class: str, mailbox: Mailbox[Command]) -> None:
        self._config = config
        self._model_path = model_path
        self._runner_class = runner_class
        self._mailbox = mailbox
        self._folder = SocketFolder()
        self._context = zmq.Context()
        self._socket = open_router(self._context)
        self._socket.setsockopt(zmq.SNDHWM, 0)  # at most two scheduler steps and one call are ever outstanding
        self._listener = Listener(self._socket, self._folder.path / "workers")
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(mailbox.fileno(), zmq.POLLIN)
        self._decode: messages.Decoder[FromWorker] = messages.Decoder(FromWorker)
        self._serials = itertools.count()
        self._workers: dict[bytes, WorkerProcess] = {}
        self._stores: dict[int, io.FileIO] = {}  # by replica: the file through which its ranks find each other
        # They outlast restarts, as step ids do, so that replacing a replica takes no descriptor.
        self._cancel_flags = [memfd.create("numpy", "int64", (1,)) for _ in range(config.data_parallel_size)]
        self._cancelled_steps = [memoryview(memfd.attach(flag, writable=True)).cast("q") for flag in self._cancel_flags]

    def spawn(self, replica: int) -> Iterator[WorkerProcess]:
        """Start a replica's workers. They die with the calling thread."""
        config = self._config
        self.restore_socket()
        if old := self._stores.pop(replica, None):
            old.close()
        self._stores[replica] = io.FileIO(memfd.anonymous_file("store"))  # which needs no folder and no disk
        for rank in range(replica * config.replica_size, (replica + 1) * config.replica_size):
            identity = f"{rank}-{next(self._serials)}"  # ZeroMQ ignores a peer that reuses one
            arguments = (str(self._listener.path), identity, str(os.getpid()), config.device, config.attention_backend)
            child = process.spawn("calotype.worker_main", *arguments, env=_worker_environment(config))
            worker = WorkerProcess(replica, rank, identity.encode(), child, process.watch(child.pid))
            self._workers[worker.identity] = worker
            self._poller.register(worker.exit_watch, zmq.POLLIN)
            yield worker

    def restore_socket(self) -> None:
        self._listener.restore()

    def has_workers(self, replica: int) -> bool:
        return any(worker.replica == replica for worker in self._workers.values())

    def send_start(self, worker: WorkerProcess, mode: Mode) -> None:
        cancel_flag = self._cancel_flags[worker.replica]
        store = f"/proc/{os.getpid()}/fd/{self._stores[worker.replica].fileno()}"
        start = Start(self._config, self._model_path, self._runner_class, worker.rank, store, cancel_flag, mode)
        self.broadcast([worker], start)

    def cancel_step(self, replica: int, step_id: int) -> None:
        self._cancelled_steps[replica][0] = step_id + 1

    def broadcast(self, workers: Sequence[WorkerProcess], message: Message) -> None:
        data = messages.encode(message)
        for worker in workers:
            with contextlib.suppress(zmq.ZMQError):  # it has died, which its watch will report
                self._socket.send(worker.identity, zmq.SNDMORE)
                self._socket.send(data)

    def wait(self, deadline: float) -> tuple[bool, list[WorkerProcess]]:
        """Sleep until something happens. Returns whether there are messages, and the workers that have exited."""
        ready = poll_until(self._poller, deadline)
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
            identity = identity.partition(b"/")[0]  # a worker's second thread adds a suffix
            if worker := self._workers.get(identity):
                yield worker, self._decode(data)
            if not int(self._socket.getsockopt(zmq.EVENTS)) & _READABLE:  # far cheaper than a `recv` that fails
                return

    def adopt(self, worker: WorkerProcess, handle: TensorHandle) -> TensorHandle:
        """Own a result's host memory, so the worker can let go. It keeps GPU memory until our handle is dropped."""
        release = functools.partial(self.broadcast, [worker], Release([handle.key]))
        if handle.cuda is not None:
            own = dataclasses.replace(handle)
            weakref.finalize(own, self._mailbox.put, release).atexit = False
            return own
        try:
            return memfd.adopt(handle)
        finally:
            release()

    def reap(self, worker: WorkerProcess) -> None:
        del self._workers[worker.identity]
        self._poller.unregister(worker.exit_watch)
        os.close(worker.exit_watch)
        worker.process.poll()

    def close(self, listening: Sequence[WorkerProcess]) -> None:
        """Ask, then kill. Workers that are still loading read no messages, so they are not asked."""
        workers = list(self._workers.values())
        self.broadcast(listening, Shutdown())
        for worker in workers:
            if worker not in listening:
                worker.process.kill()
        process.stop([worker.process for worker in workers], _SHUTDOWN_PATIENCE)
        for worker in workers:
            self.reap(worker)
        for store in self._stores.values():
            store.close()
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
        "TQDM_DISABLE": "1",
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
