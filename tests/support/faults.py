"""Faults on demand. A test writes orders into a folder, and `FaultyRunner` obeys them, across restarts too."""

import contextlib
import json
import uuid
from pathlib import Path

import calotype
from tests.support import SMALL, assert_idle, assert_matches, eventually

PATIENCE = 300
STEP_TIMEOUT = 8
LONG = SMALL | {"num_inference_steps": 1000}
LARGE = SMALL | {"height": 512, "width": 512, "num_inference_steps": 2}  # decoded in the background


class Faults:
    """The folder reaches the workers as `profile_dir`. They log there every stage that they enter."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.log = self.folder / "log"
        self.log.touch()

    @property
    def options(self):
        runner = "tests.support.faulty_runner.FaultyRunner"
        return {"device": "cpu", "profile_dir": str(self.folder), "diffusion_model_runner_cls": runner}

    def client(self, model, **options):
        return calotype.Client(model, **self.options | options)

    def arm(self, stage, action, *, prompt=None, rank=None, after=0, times=1, above=0):
        """Skip `after` calls of `stage`, then do `action` in `times` of them (None: in all).

        Only calls on `rank`, with `prompt` in the batch and with more than `above` requests count.
        """
        order = self.folder / f"{uuid.uuid4().hex}.order"
        terms = {"stage": stage, "action": action, "prompt": prompt, "rank": rank, "after": after, "times": times}
        order.with_suffix(".new").write_text(json.dumps(terms | {"above": above}))
        order.with_suffix(".new").rename(order)
        return Order(order)

    @contextlib.contextmanager
    def holding(self, stage, **terms):
        """A worker that enters `stage` stays there until the block ends."""
        order = self.arm(stage, "wait", **terms)
        try:
            yield order
        finally:
            order.path.unlink(missing_ok=True)

    def calls(self, stage, prompt=None):
        entries = [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]
        return [e for e in entries if e["stage"] == stage and (prompt is None or prompt in e["prompts"])]

    def clear(self):
        for order in self.folder.glob("*.order"):
            order.unlink()
        self.log.write_text("")


class Order:
    def __init__(self, path):
        self.path = path

    @property
    def strikes(self):
        """The process id of the worker, for each time that it has obeyed."""
        record = self.path.with_suffix(".struck")
        return [int(pid) for pid in record.read_text().split()] if record.exists() else []

    def wait(self):
        return eventually(lambda: self.strikes, PATIENCE)[0]


def submit_together(client, faults, calls):
    """Submit while the worker is held up, so that the scheduler sees all of `calls` at once."""
    with faults.holding("step", prompt="doorstop") as gate:
        doorstop = client.submit("doorstop", **SMALL)
        gate.wait()
        jobs = [client.submit(**call) for call in calls]
        doorstop.abort()
        client.stats()  # answered after all that was sent before it
    return jobs


def assert_serves(client, model):
    """The next request is right, and nothing is left of earlier ones."""
    assert_matches(client, model, "the next one", seed=99, **SMALL)
    assert_idle(client)
