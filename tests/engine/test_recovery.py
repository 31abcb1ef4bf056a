"""One worker that raises, exits or hangs while it serves."""

import os
import signal
import threading

import pytest

import calotype
from tests.support import (
    LARGE,
    PATIENCE,
    SMALL,
    STEP_TIMEOUT,
    assert_close,
    assert_serves,
    eventually,
    is_gone,
    media,
    oracle,
    picture,
    steering,
)

full = pytest.mark.full
STAGES = ("encode", "step", "decode")


@pytest.fixture(scope="module")
def engine(qwen):
    with steering.start(qwen, step_timeout=STEP_TIMEOUT) as client:
        yield client


def assert_right(job, model, **call):
    assert_close(media(job.result(PATIENCE)), oracle(model, **call))


@pytest.mark.parametrize(
    ("stage", "action", "size"),
    [*((stage, "raise", SMALL) for stage in STAGES), ("decode", "raise", LARGE), ("step", "raise surrogate", SMALL)],
)
def test_an_exception_fails_its_request_and_restarts_nothing(engine, qwen, stage, action, size):
    before = engine.stats()["worker_pids"]
    steering.arm(stage, action, prompt="victim")
    with pytest.raises(calotype.GenerationError, match=r"failed on rank 0 \(RuntimeError: injected fault"):
        engine.generate("victim", **size)
    assert_serves(engine, qwen)
    assert engine.stats()["worker_pids"] == before


@pytest.mark.parametrize("stage", ["encode", "decode"])
def test_an_exception_outside_the_forward_spares_the_rest_of_the_batch(engine, qwen, stage):
    steering.arm(stage, "raise", prompt="victim")
    calls = [{"prompt": prompt, "seed": 1, **SMALL} for prompt in ("victim", "neighbour")]
    victim, neighbour = steering.submit_together(engine, calls)
    with pytest.raises(calotype.GenerationError, match="injected fault"):
        victim.result(PATIENCE)
    assert_right(neighbour, qwen, **calls[1])


@pytest.mark.parametrize(
    ("stage", "action", "size"),
    [
        pytest.param("encode", "exit", SMALL, marks=full),
        ("step", "exit", SMALL),
        pytest.param("decode", "exit", SMALL, marks=full),
        pytest.param("decode", "exit", LARGE, marks=full),
        *(pytest.param(stage, "hang", SMALL, marks=full) for stage in STAGES),
        ("decode", "hang", LARGE),
    ],
)
def test_requests_run_again_after_an_exit_or_hang(engine, qwen, stage, action, size):
    """The edit's reference has to outlive the worker, and the victim's events must not start over."""
    order = steering.arm(stage, action, prompt="victim", after=2 * (stage == "step"))
    victim = {"prompt": "victim", "seed": 1, **size}
    edit = {"prompt": "an edit", "seed": 2, "image": picture(0), "output_resolution": 64, **SMALL}
    jobs = steering.submit_together(engine, [victim, edit])
    assert [event.step for event in jobs[0]] == list(range(1, size["num_inference_steps"] + 1))
    assert_right(jobs[0], qwen, **victim)
    assert_right(jobs[1], qwen, **edit)
    assert is_gone(order.wait())
    assert_serves(engine, qwen)


def test_a_request_that_keeps_killing_workers_fails_alone(engine, qwen):
    """Its last step is short, so the neighbour's first would be sent out behind it and share the suspicion."""
    order = steering.arm("decode", "exit", prompt="poison", times=None)
    calls = [
        {"prompt": "poison", "seed": 1, **SMALL, "num_inference_steps": 6, "priority": 1},
        {"prompt": "neighbour", "seed": 2, **SMALL, "num_inference_steps": 40},
    ]
    poison, neighbour = steering.submit_together(engine, calls)
    eventually(lambda: poison.done() or len(order.strikes) > 3, PATIENCE)
    with pytest.raises(calotype.GenerationError, match=r"twice stopped a worker.*exited with status 7"):
        poison.result(0)
    assert len(order.strikes) == 3  # once in company, twice alone
    assert_right(neighbour, qwen, **calls[1])
    assert_serves(engine, qwen)


@full
def test_a_background_decode_that_keeps_killing_workers_is_told_from_the_steps_beside_it(engine, qwen):
    order = steering.arm("decode", "exit", prompt="poison", times=None)
    calls = [
        {"prompt": "poison", "seed": 1, **LARGE},
        {"prompt": "neighbour", "seed": 2, **SMALL, "num_inference_steps": 200},
    ]
    poison, neighbour = steering.submit_together(engine, calls)
    eventually(lambda: poison.done() or len(order.strikes) > 3, PATIENCE)
    with pytest.raises(calotype.GenerationError, match="twice stopped a worker"):
        poison.result(0)
    assert_right(neighbour, qwen, **calls[1])


def test_a_worker_killed_in_its_sleep_comes_back_asleep_and_still_recording(engine, qwen):
    engine.profile(True, "across")
    engine.sleep()
    (worker,) = engine.stats()["worker_pids"]
    os.kill(worker, signal.SIGKILL)
    eventually(lambda: worker not in engine.stats()["worker_pids"])
    assert engine.collective_rpc("has_pool") == [False]
    engine.wake_up()
    assert engine.collective_rpc("has_pool") == [True]
    assert_serves(engine, qwen)
    engine.profile(False)
    assert "aten::" in (steering.folder() / "across_rank0.json").read_text()


@pytest.mark.parametrize("call", ["sleep", pytest.param("wake_up", marks=full)])
def test_a_worker_that_dies_on_its_way_to_sleep_or_back_does_not_fail_the_call(engine, qwen, call):
    if call == "wake_up":
        engine.sleep()
    (worker,) = engine.stats()["worker_pids"]
    os.kill(worker, signal.SIGSTOP)
    killer = threading.Timer(0.5, os.kill, (worker, signal.SIGKILL))
    killer.start()
    getattr(engine, call)()
    killer.join()
    assert engine.stats()["asleep"] == (call == "sleep")
    assert engine.collective_rpc("has_pool") == [call == "wake_up"]
    engine.wake_up()
    assert_serves(engine, qwen)


def test_sigterm_is_left_to_the_engine(engine, qwen):
    (worker,) = engine.stats()["worker_pids"]
    os.kill(worker, signal.SIGTERM)
    assert_serves(engine, qwen)
    assert engine.stats()["worker_pids"] == [worker]


@full
def test_a_call_that_kills_the_worker_fails_and_does_not_run_again(engine, qwen):
    restarts = engine.stats()["restarts"]
    with pytest.raises(RuntimeError, match="worker 0 exited with status 7 while running a call"):
        engine.collective_rpc("die")
    assert_serves(engine, qwen)
    assert engine.stats()["restarts"] == restarts + 1


def test_an_error_that_spoils_the_device_restarts_the_worker(engine, qwen):
    workers = engine.stats()["worker_pids"]
    order = steering.arm("encode", "spoil the device")
    assert_serves(engine, qwen)
    assert order.strikes == workers != engine.stats()["worker_pids"]
