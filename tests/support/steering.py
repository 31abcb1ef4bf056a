"""See and steer the stages of an engine's workers.

    with steering.start(model) as client:
        steering.arm("decode", "raise", prompt="doomed")  # a fault
        with steering.hold("step", prompt="slow", after=2) as gate:  # a gate, which opens when the block ends
            job = client.submit("slow")
            gate.wait()  # the worker now stands before its third step
            ...
        steering.calls("step", prompt="slow")  # the log

Orders and the log are files, so they work while a worker is held, and outlast its restart. All engines of a test
process share one folder, which is emptied between tests. `tests.support.runner` is the workers' side.
"""

import atexit
import contextlib
import functools
import shutil
import tempfile
import uuid
from pathlib import Path
from typing import Any, Literal

import msgspec

import calotype
from tests.support import PATIENCE, SMALL, eventually

RUNNER = "tests.support.runner.SteeredRunner"
LOG = "log"

# A worker reaches a stage just before the work of that name, and "encoded" and "decoded" just after it.
# A pipeline with its own loop reaches "step" once it has reported one. "echo" is a collective call.
# "decoder" is each call of the VAE's decoder, for one output, tile or run of frames. "checked" follows the check of
# new weights, and "rewritten" the writing of each of their tensors.
Stage = Literal[
    "load",
    "encode",
    "encoded",
    "step",
    "decode",
    "decoder",
    "decoded",
    "read_pages",
    "free_pages",
    "woken",
    "echo",
    "checked",
    "rewritten",
]
Action = Literal[
    "wait",
    "raise",
    "raise surrogate",
    "run out of memory",
    "exit",
    "hang",
    "spoil the device",
    "spoil the latents",
]


class Call(msgspec.Struct, omit_defaults=True):
    """A line of the log: one worker has reached a stage. The first four lists have an item for each request."""

    stage: Stage
    rank: int
    prompts: list[str | None] = []
    chunks: list[int] = []
    qualities: list[str | None] = []
    stored: list[int | None] = []  # the tokens of its first sequence that are already in pages
    encoded: list[str] = []  # at "encoded", the names of the tensors
    pages: int = 0  # at "read_pages"
    value: Any = None  # at "echo"


class Terms(msgspec.Struct, forbid_unknown_fields=True):
    """Of the calls that match, let `after` pass, and do `action` in the next `times` (None: in all)."""

    stage: Stage
    action: Action
    prompt: str | None = None
    rank: int | None = None
    chunk: int | None = None
    min_batch: int = 0
    after: int = 0
    times: int | None = 1

    def match(self, call):
        return (
            call.stage == self.stage
            and self.rank in (None, call.rank)
            and self.prompt in (None, *call.prompts)
            and self.chunk in (None, *call.chunks)
            and len(call.prompts) >= self.min_batch
        )

    def cover(self, turn):
        """Whether to act in the matching call with this number, counted from 1."""
        if turn <= self.after:
            return False
        return self.times is None or turn <= self.after + self.times


class Order:
    """A file of `Terms`. Beside it, workers keep a line for each call that matched and for each that they acted in."""

    def __init__(self, path):
        self.path = path
        self.matches_file = path.with_suffix(".matches")
        self.strikes_file = path.with_suffix(".strikes")

    @property
    def strikes(self):
        """The process id of the worker, for each time that one has obeyed."""
        return [int(pid) for pid in _whole_lines(self.strikes_file)]

    def wait(self):
        """Wait until a worker has obeyed, and return its process id."""
        return eventually(lambda: self.strikes, PATIENCE)[0]

    def withdraw(self):
        """This also lets a waiting worker go on."""
        self.path.unlink(missing_ok=True)


@functools.cache
def folder():
    path = Path(tempfile.mkdtemp(prefix="steering-"))
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return path


def options():
    """The options of a steered engine. The folder reaches the workers as `profile_dir`, so traces land there too."""
    return {"device": "cpu", "profile_dir": str(folder()), "diffusion_model_runner_cls": RUNNER}


def start(model, **own_options):
    return calotype.Client(model, **options() | own_options)


def arm(stage, action, **terms):
    """Order the workers to do `action` at `stage`. `Terms` says in which calls."""
    checked = msgspec.convert({"stage": stage, "action": action, **terms}, Terms)
    draft = folder() / uuid.uuid4().hex
    draft.write_bytes(msgspec.json.encode(checked))
    return Order(draft.rename(draft.with_suffix(".order")))  # so that no worker reads half of it


@contextlib.contextmanager
def hold(stage, **terms):
    """A gate: the worker that reaches `stage` stays there until the block ends.

    Meanwhile the engine takes requests, aborts and `stats()`, but a collective call waits for that worker.
    """
    gate = arm(stage, "wait", **terms)
    try:
        yield gate
    finally:
        gate.withdraw()


def calls(*stages, prompt=None, rank=None):
    """The log of these stages, oldest first."""
    log = [msgspec.json.decode(line, type=Call) for line in _whole_lines(folder() / LOG)]
    return [
        call for call in log if call.stage in stages and rank in (None, call.rank) and prompt in (None, *call.prompts)
    ]


def batches():
    """The prompts of each step in the log."""
    return [call.prompts for call in calls("step")]


def encodings(rank=None):
    """The prompt of each encode in the log, with the names of the tensors that it made."""
    return [(call.prompts[0], call.encoded) for call in calls("encoded", rank=rank)]


def clear_log():
    (folder() / LOG).unlink(missing_ok=True)


def reset():
    """Withdraw every order, and remove the log and the traces."""
    for path in folder().iterdir():
        path.unlink(missing_ok=True)


def abort(client, *jobs):
    """Unlike `job.abort()`, this returns only once the engine has heard of it, so that a gate can open afterwards."""
    for job in jobs:
        job.abort()
    client.stats()  # answered after all that was sent before it


def submit_together(client, requests):
    """Submit while the worker is held, so that the scheduler sees all of `requests` at once."""
    with hold("step", prompt="doorstop") as gate:
        doorstop = client.submit("doorstop", **SMALL)
        gate.wait()
        jobs = [client.submit(**request) for request in requests]
        abort(client, doorstop)
    return jobs


def _whole_lines(path):
    try:
        return path.read_bytes().split(b"\n")[:-1]
    except FileNotFoundError:
        return []
