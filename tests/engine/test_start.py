"""Starts that fail, restarts that keep failing, and closing."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import calotype
from calotype.config import DiffusionConfig
from calotype.engine.startup import _own_request
from calotype.inputs.checkpoint import Checkpoint
from calotype.models.registry import planner_class
from tests.support import (
    LONG,
    PATIENCE,
    SMALL,
    STEP_TIMEOUT,
    assert_serves,
    checkpoint,
    eventually,
    is_gone,
    steering,
    with_defaults,
)

full = pytest.mark.full
CAUSES = {"raise": "RuntimeError: injected fault", "exit": "exited with status 7", "hang": "hung"}


def fail_to_start(model, stage, action, rank, times=1, **options):
    """The constructor's error. A deadline is lengthened until even a busy machine reaches the fault before it."""
    deadline = "startup_timeout" if stage == "load" else "step_timeout"
    order = steering.arm(stage, action, rank=rank, times=times)
    for attempt in range(5):
        timeout = {deadline: STEP_TIMEOUT * 2**attempt} if action == "hang" else {}
        with pytest.raises(calotype.EngineDeadError) as failure:
            steering.start(model, **options | timeout)
        if order.strikes:
            break
    assert len(order.strikes) == times
    return str(failure.value)


@pytest.mark.parametrize(
    ("action", "ranks"),
    [("raise", 1), *(pytest.param(a, r, marks=full) for r in (1, 2) for a in CAUSES if (a, r) != ("raise", 1))],
)
def test_a_fault_in_loading_is_raised_with_rank_phase_and_cause(qwen, private_tmp, action, ranks):
    message = fail_to_start(qwen, "load", action, ranks - 1, tensor_parallel_size=ranks)
    rank = f"worker {ranks - 1} "
    assert rank in message or (action == "hang" and "worker 0 or 1 " in message)  # its peer may be loading still
    assert "while loading the model" in message or "worker 0 or 1 " in message
    assert CAUSES[action] in message
    assert private_tmp.remains() == []


@pytest.mark.parametrize(
    ("action", "ranks"), [("raise", 1), pytest.param("exit", 2, marks=full), pytest.param("hang", 1, marks=full)]
)
def test_a_fault_in_warm_up_is_raised_with_rank_phase_and_cause(qwen, private_tmp, action, ranks):
    times = 2 if action == "raise" else 1  # at the small size, and then at the default one
    message = fail_to_start(qwen, "step", action, ranks - 1, times, tensor_parallel_size=ranks)
    assert f"worker {ranks - 1} " in message or f"on rank {ranks - 1} " in message
    assert "while warming up" in message
    assert CAUSES[action] in message
    assert private_tmp.remains() == []


@pytest.mark.parametrize("at_default_size", [None, pytest.param("run out of memory", marks=full)])
def test_a_warm_up_that_fails_only_at_our_size_is_a_warning(qwen, tmp_path, capfd, at_default_size):
    model = with_defaults(qwen, tmp_path / "model", output_resolution=96)
    steering.arm("step", "raise")
    if at_default_size:
        steering.arm("step", at_default_size, prompt="warm-up", after=1, times=None)
    with steering.start(model) as client:
        assert client.stats()["failed"] == 0
        assert_serves(client, qwen)
    assert re.search("WARNING engine: the warm-up failed.*injected fault", capfd.readouterr().err)


@pytest.mark.parametrize(
    "family",
    ["qwen-image-2.1", "flux1", "flux1-kontext", "flux1-fill", "flux2-klein", "flux2-klein-kv", "wan", "anyflow-far"],
)
def test_the_engines_own_requests_warn_of_nothing(family, caplog):
    model = Checkpoint(checkpoint(family))
    planner = planner_class(model.pipeline)(model, DiffusionConfig(str(model.path)))
    caplog.clear()
    _own_request(planner, "warm-up", planner.warmup_arguments(), side=64)
    _own_request(planner, "size", planner.heavy_arguments(), side=1024)
    assert caplog.messages == []


def test_restarts_back_off_and_then_every_caller_gets_the_cause(qwen, private_tmp):
    with steering.start(qwen, max_restarts=3) as client, calotype.Client.connect(client.address) as joined:
        with steering.hold("step") as gate:
            jobs = [client.submit("running", **SMALL), joined.submit("waiting", **SMALL)]
            worker, order = gate.wait(), steering.arm("load", "raise", times=None)
            os.kill(worker, signal.SIGKILL)
        with ThreadPoolExecutor(1) as thread:
            call = thread.submit(lambda: eventually(lambda: order.strikes) and client.collective_rpc("ping"))
            workers, pauses = watch_restarts(client, worker)
        for use in (*(job.result for job in jobs), call.result, client.stats, lambda: joined.submit("late", **SMALL)):
            with pytest.raises(calotype.EngineDeadError, match=r"max_restarts=3.*loading the model.*injected fault"):
                use()
    assert workers == order.strikes and len(workers) == 3
    assert pauses[1] >= 0.2 and pauses[2] >= 0.7
    assert private_tmp.remains() == []


def watch_restarts(client, first):
    """Each new worker until the engine dies, and an upper bound of the time for which there was none before it."""
    workers, pauses, last_seen = [first], [], time.monotonic()
    with pytest.raises(calotype.EngineDeadError):
        while True:
            asked = time.monotonic()
            if pids := client.stats()["worker_pids"]:
                if pids[0] != workers[-1]:
                    workers += pids
                    pauses.append(time.monotonic() - last_seen)
                last_seen = asked
            time.sleep(0.05)
    return workers[1:], pauses


def test_a_client_outlives_its_makers_thread_and_closes_over_a_hung_worker(qwen, private_tmp):
    with ThreadPoolExecutor(1) as thread:
        client = thread.submit(steering.start, qwen).result()
    with client:
        assert_serves(client, qwen)
        assert client.stats()["restarts"] == 0
        assert private_tmp.remains()
        order = steering.arm("step", "hang")
        job = client.submit("stuck", **LONG)
        worker = order.wait()
    assert is_gone(worker)
    with pytest.raises(calotype.EngineDeadError, match="closed"):
        job.result(PATIENCE)
    client.close()
    assert private_tmp.remains() == []


def test_a_message_limit_below_a_greeting_does_not_hang_the_constructor(tmp_path):
    with pytest.raises(calotype.InvalidRequestError, match=r"model_index\.json is missing"):
        calotype.Client(tmp_path, max_message_bytes=1)


CONDA_PYTHON = """
import fcntl, os
for module in (fcntl, os):
    for name in dir(module):
        if "SEAL" in name or name.startswith(("memfd_", "MFD_", "pidfd_")):
            delattr(module, name)
"""


def test_a_python_that_was_built_for_an_old_c_library_serves(qwen, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(CONDA_PYTHON)
    monkeypatch.syspath_prepend(tmp_path)  # which the engine and its workers inherit
    with calotype.Client(qwen) as client:
        assert_serves(client, qwen)
