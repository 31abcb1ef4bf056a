"""The order that streams and events promise, and the accesses to memory that it leaves open.

Kernels run as they are launched, so a race never spoils a value here. Instead every stream has a vector clock: how
much of each stream's work is sure to be done before its own next kernel.
"""

import itertools
import threading
from dataclasses import dataclass, field

_numbers = itertools.count()


class RaceError(RuntimeError):
    pass


@dataclass
class Clock:
    """`seconds` is when all that work will be done, at the card's assumed rates."""

    done: dict[int, int] = field(default_factory=dict)
    seconds: float = 0.0

    def catch_up(self, other):
        for stream, count in list(other.done.items()):
            if count > self.done.get(stream, 0):
                self.done[stream] = count
        self.seconds = max(self.seconds, other.seconds)

    def copy(self):
        return Clock(dict(self.done), self.seconds)


class Queue:
    """One stream."""

    def __init__(self):
        self.number = next(_numbers)
        self.clock = Clock()

    def advance(self):
        self.clock.done[self.number] = count = self.clock.done.get(self.number, 0) + 1
        return count

    def is_after(self, stream, count):
        return self.clock.done.get(stream, 0) >= count


@dataclass
class _History:
    owner: Queue
    written: tuple[int, int]
    read: dict[int, int] = field(default_factory=dict)
    is_recorded: bool = False


class Streams:
    """`races` lists all that were found, also those that no exception could report."""

    def __init__(self):
        self.default = Queue()
        self.queues = [self.default]
        self.host = Clock()
        self.races = []
        self._current = threading.local()
        self._histories = {}

    def new_queue(self):
        self.queues.append(Queue())
        return self.queues[-1]

    @property
    def current(self):
        """It comes after whatever the host has waited for."""
        queue = getattr(self._current, "queue", self.default)
        queue.clock.catch_up(self.host)
        return queue

    def switch_to(self, queue):
        self._current.queue = queue

    def synchronize(self):
        for queue in self.queues:
            self.host.catch_up(queue.clock)

    def allocate(self, key, queue):
        """Torch hands out memory that earlier kernels of the same stream may still be using."""
        self._histories[key] = _History(queue, (queue.number, queue.advance()))

    def record(self, key):
        """`Tensor.record_stream`, after which the allocator itself waits."""
        self._histories[key].is_recorded = True

    def free(self, key):
        history = self._histories.pop(key)
        if history.is_recorded:
            return
        history.owner.clock.catch_up(self.host)
        if not all(itertools.starmap(history.owner.is_after, (history.written, *history.read.items()))):
            self.races.append("memory is freed while another stream may be using it")

    def access(self, kernel, reads, writes):
        queue = self.current
        count = queue.advance()
        for key in reads:
            history = self._histories[key]
            if not queue.is_after(*history.written):
                self.fail(f"{kernel} reads memory that another stream may still be writing")
            history.read[queue.number] = count
        for key in writes:
            history = self._histories[key]
            if not all(itertools.starmap(queue.is_after, (history.written, *history.read.items()))):
                self.fail(f"{kernel} overwrites memory that another stream may still be using")
            history.written = (queue.number, count)
            history.read = {}

    def fail(self, race):
        self.races.append(race)
        raise RaceError(f"{race} (simulated)")
