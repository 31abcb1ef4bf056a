"""The soak's requests, and the client processes that send them and judge the answers."""

from __future__ import annotations

import gc
import multiprocessing
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

import calotype
from benchmarks.rig import PATIENCE

_TOLERANCE = 1e-3
_THREADS = 4
_BAD = [{"height": 33}, {"seed": 2**70}, {"image": b"no picture"}, {"stepz": 2}, {"true_cfg_scale": float("nan")}]

Outcomes = Counter[str]
EXPECTED = ("completed", "aborted", "refused", "failed", "told to wait")


@dataclass(frozen=True)
class Case:
    """A call, with the pictures that it gave on the idle engine."""

    call: dict[str, Any]
    solo: np.ndarray

    @classmethod
    def run(cls, client: calotype.Client, call: dict[str, Any]) -> Case:
        return cls(call, client.generate(**call).images)

    def judge(self, job: calotype.Job) -> str:
        try:
            images = job.result(PATIENCE).images
        except calotype.DiffusionRequestAbortedError:
            return "aborted"
        except calotype.GenerationError as error:
            return f"wrongly failed: {error}"
        except TimeoutError:
            return "lost"
        if [event.step for event in job] != list(range(1, self.call["num_inference_steps"] + 1)):
            return "steps lost or repeated"
        return "completed" if np.abs(images - self.solo).max() <= _TOLERANCE else "wrong picture"


def draw_call(chance: random.Random) -> dict[str, Any]:
    call = {
        "prompt": " ".join(chance.choices(["red", "blue", "star", "circle", "on", "狐"], k=chance.randint(1, 80))),
        "seed": chance.randrange(2**32),
        "height": chance.choice([32, 64, 96]),
        "width": chance.choice([32, 64]),
        "num_inference_steps": chance.randint(2, 5),
        "num_images_per_prompt": chance.choice([1, 1, 1, 2]),
        "true_cfg_scale": 1.0,
        "output_type": "np",
    }
    if chance.random() < 0.4:
        call |= {"true_cfg_scale": 2.0, "negative_prompt": chance.choice([" ", "green"])}
    if chance.random() < 0.3:
        pixels = np.random.default_rng(chance.randrange(5)).integers(0, 256, (96, 96, 3), np.uint8)
        call |= {"image": pixels, "output_resolution": chance.choice([64, 128])}
    return call


def start_client(address: str, cases: list[Case]) -> ProcessPoolExecutor:
    """A process that has joined the engine, and runs the functions below."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _join, (address, cases))


_client: calotype.Client
_cases: list[Case]


def _join(address: str, cases: list[Case]) -> None:
    global _client, _cases
    _client = calotype.Client.connect(address, timeout=PATIENCE)
    _cases = cases


def settle() -> int:
    """Returns the process's id."""
    gc.collect()  # a refusal's traceback holds its request's inputs in a cycle
    return os.getpid()


def send_requests(seeds: range) -> Outcomes:
    with ThreadPoolExecutor(_THREADS) as threads:
        return sum(threads.map(_request, seeds), Outcomes())


def _request(seed: int) -> Outcomes:
    """A tenth of the requests are bad, and a fifth are aborted."""
    chance = random.Random(seed)
    case = chance.choice(_cases)
    fate = chance.random()
    is_bad = fate < 0.1
    call = case.call
    if is_bad:
        call = call | chance.choice(_BAD)
    outcomes = Outcomes()
    try:
        job = submit_patiently(_client, call, outcomes)
    except calotype.InvalidRequestError:
        outcomes["refused" if is_bad else "wrongly refused"] += 1
        return outcomes
    aborts = fate < 0.3
    if aborts:
        time.sleep(chance.uniform(0, 0.2))
        job.abort()
    outcome = case.judge(job)
    if is_bad or (outcome == "aborted" and not aborts):
        outcome = f"wrongly {outcome}"
    outcomes[outcome] += 1
    return outcomes


def submit_patiently(client: calotype.Client, call: dict[str, Any], outcomes: Outcomes) -> calotype.Job:
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return client.submit(**call)
        except calotype.QueueFullError:
            if time.monotonic() > deadline:
                raise
            outcomes["told to wait"] += 1
            time.sleep(0.1)


def submit_and_freeze(case: Case, count: int) -> Outcomes:
    """The process stops itself with all its requests queued. It goes on when it gets SIGCONT."""
    outcomes = Outcomes()
    jobs = [submit_patiently(_client, case.call, outcomes) for _ in range(count)]
    os.kill(os.getpid(), signal.SIGSTOP)
    return outcomes + Outcomes(map(case.judge, jobs))
