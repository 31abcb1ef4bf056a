"""What the engine holds for its clients is bounded, in bytes and in descriptors, and one client cannot take it all."""

import contextlib
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from PIL import Image

import calotype
from calotype.client.pictures import PictureSource
from calotype.engine import DiffusionConfig, DiffusionEngine, DiffusionRequest, DiffusionSamplingParams
from calotype.ipc import export
from tests.serve.support import png
from tests.support import (
    LONG,
    PATIENCE,
    SMALL,
    assert_close,
    assert_matches,
    assert_serves,
    descriptor_limit,
    eventually,
    is_gone,
    oracle,
    picture,
    shared_memory_of,
    steering,
)

MIB = 2**20
EDIT = SMALL | {"prompt": "an edit", "seed": 0, "output_resolution": 64}
HEAVY = EDIT | {"image": picture(0, 512, 512), "output_resolution": 512}  # 0.75 MiB, read at that size


@pytest.fixture(scope="module")
def started(qwen):
    with steering.start(qwen, max_held_mb=8, max_num_seqs=4) as client:
        yield client


@pytest.fixture
def engine(started, qwen):
    """Every test leaves it with nothing held and the worker that it had."""
    yield started
    steering.reset()
    assert_serves(started, qwen)
    eventually(lambda: started.stats()["held_bytes"] == started.stats()["held_descriptors"] == 0)
    assert started.stats()["restarts"] == 0


def fill(client, call, words):
    jobs = []
    with pytest.raises(calotype.QueueFullError, match=words):
        for _ in range(1000):
            jobs.append(client.submit(**call))
    return jobs


def test_a_client_gets_half_of_the_bytes_and_the_next_half_of_the_rest(engine):
    with calotype.Client.connect(engine.address) as other, steering.hold("step") as gate:
        doorstop = engine.submit("doorstop", **SMALL)
        gate.wait()
        mine = fill(engine, HEAVY, "queued inputs take 4.5 MiB.*max_held_mb=8")
        theirs = fill(other, HEAVY, "queued inputs take 2.2 MiB.*max_held_mb=8")
        assert (len(mine), len(theirs), engine.stats()["held_bytes"]) == (5, 2, 7 * 0.75 * MIB)
        without_inputs = engine.submit("a fox", **SMALL)
        steering.abort(engine, doorstop, without_inputs, *mine)
        steering.abort(other, *theirs)


def test_inputs_that_can_never_fit_are_refused_for_good_and_never_decoded(engine, monkeypatch):
    monkeypatch.setattr(PictureSource, "load", lambda source: pytest.fail("it was decoded"))
    with pytest.raises(calotype.InvalidRequestError, match=r"inputs take 137\.3 MiB.*max_held_mb=8.*at most half"):
        engine.generate(**EDIT, image=png(Image.new("1", (8000, 6000))))


def test_a_queued_picture_is_held_at_the_size_that_the_model_reads_and_by_the_engine_alone(engine, qwen):
    photo = picture(1, 1100, 1100)
    with steering.hold("step"):
        own = len(shared_memory_of(os.getpid()))
        jobs = [engine.submit(**EDIT, image=photo) for _ in range(3)]
        eventually(lambda: engine.stats()["held_bytes"] == 3 * 64 * 64 * 3)
        assert len(shared_memory_of(os.getpid())) <= own
    for job in jobs:
        assert_close(job.result(PATIENCE).images, oracle(qwen, **EDIT, image=photo))


def test_the_prompts_of_a_list_share_one_picture(engine):
    call = SMALL | {"image": picture(1, 1100, 1100), "output_resolution": 64, "num_inference_steps": 1}
    assert len(engine.generate(["a fox"] * 12, **call)) == 12  # a second copy would pass the budget


def test_descriptors_are_refused_before_they_run_out_and_every_accepted_edit_is_made(engine, qwen):
    call = EDIT | {"image": [picture(0), picture(1)], "num_inference_steps": 2}
    with descriptor_limit(engine.stats()["engine_pid"], 160):
        with steering.hold("step"):
            jobs = fill(engine, call, "62 descriptors.*ulimit -n 160")
        assert len(jobs) == 30
        expected = oracle(qwen, **call)
        for job in jobs:
            assert_close(job.result(PATIENCE).images, expected)


@contextlib.contextmanager
def frozen_client(engine, count, **arguments):
    """A process that has submitted `count` requests and then stopped. Resumed, it prints how many have succeeded."""
    script = f"""
import os, signal, sys, calotype
client = calotype.Client.connect(sys.argv[1])
jobs = [client.submit("unread", seed=0, **{SMALL | arguments}) for _ in range({count})]
os.kill(os.getpid(), signal.SIGSTOP)
print(sum(job.result({PATIENCE}).images.std() > 0.01 for job in jobs))
"""
    with subprocess.Popen([sys.executable, "-c", script, engine.address], stdout=subprocess.PIPE, text=True) as program:
        try:
            with steering.hold("step"):
                eventually(lambda: psutil.Process(program.pid).status() == psutil.STATUS_STOPPED, PATIENCE)
            eventually(lambda: (stats := engine.stats())["held_back"] and not stats["running"] + stats["waiting"])
            yield program
        finally:
            program.kill()


@pytest.mark.parametrize("short_of", ["bytes", "descriptors"])
def test_a_client_that_stops_reading_waits_alone_and_loses_nothing(engine, qwen, short_of):
    count, limit, arguments = {
        "bytes": (12, 1024, {"height": 256, "width": 256, "num_inference_steps": 1}),
        "descriptors": (100, 160, {"num_inference_steps": 1}),
    }[short_of]
    with descriptor_limit(engine.stats()["engine_pid"], limit), frozen_client(engine, count, **arguments) as program:
        stats = engine.stats()
        assert stats["held_bytes"] <= 7 * MIB and stats["held_descriptors"] <= 70
        assert_matches(engine, qwen, **EDIT, image=picture(0))
        engine.sleep()
        program.send_signal(signal.SIGCONT)
        eventually(lambda: engine.stats()["held_bytes"] == 0)
        assert engine.stats()["held_back"] == stats["held_back"]
        engine.wake_up()
        assert int(program.communicate(timeout=PATIENCE)[0]) == count


def test_a_client_whose_results_are_uncollected_may_still_make_a_plain_collective_call(engine, monkeypatch):
    with calotype.Client.connect(engine.address) as client:
        monkeypatch.setattr("calotype.client.connection.handles_of", lambda output: [])  # so it releases nothing
        with pytest.raises(calotype.QueueFullError, match="uncollected results"):
            for _ in range(12):
                client.generate("unread", **SMALL | {"height": 256, "width": 256, "num_inference_steps": 1})
        assert client.collective_rpc("ping") == [0]


def test_requests_that_are_held_back_end_with_their_client(engine):
    before = engine.stats()
    with frozen_client(engine, 12, height=256, width=256, num_inference_steps=1):
        held_back = engine.stats()["held_back"]
    eventually(lambda: engine.stats()["aborted"] == before["aborted"] + held_back)
    assert engine.stats()["held_back"] == 0


def test_a_result_that_finds_no_descriptor_fails_its_request_and_not_the_worker(engine):
    pid = engine.stats()["engine_pid"]
    with steering.hold("step") as gate:
        job = engine.submit("a fox", **SMALL)
        gate.wait()
        with descriptor_limit(pid, 3):
            gate.withdraw()
            with pytest.raises(calotype.GenerationError, match=r"no room for the result.*Too many open files"):
                job.result(PATIENCE)


def test_a_client_that_is_itself_out_of_descriptors_is_told_to_try_again(engine, tmp_path):
    picture(0).save(tmp_path / "a.png")
    for image in (tmp_path / "a.png", np.zeros((64, 64, 3), np.uint8)):
        with descriptor_limit(os.getpid(), 16), pytest.raises(calotype.QueueFullError) as refusal:
            engine.submit(**EDIT, image=image)
        refusal.match("this process has no room.*Too many open files")


def test_clients_are_refused_before_they_take_the_descriptors(engine):
    with descriptor_limit(engine.stats()["engine_pid"], 64), contextlib.ExitStack() as clients:
        for _ in range(3):
            clients.enter_context(calotype.Client.connect(engine.address))
        with pytest.raises(calotype.QueueFullError, match=r"has 4 clients.*ulimit -n 64"):
            calotype.Client.connect(engine.address)


@pytest.mark.full
def test_a_program_that_hosts_the_engine_has_the_same_budget(qwen):
    def request(number):
        sampling = DiffusionSamplingParams.from_arguments(LONG | {"output_resolution": 512})
        return DiffusionRequest(f"r{number}", "an edit", sampling, {"image": export(picture(number, 512, 512))})

    with DiffusionEngine(DiffusionConfig(str(qwen), max_held_mb=4)) as engine:
        for number in range(2):
            engine.add_request(request(number))
        with pytest.raises(calotype.QueueFullError, match="max_held_mb=4"):
            engine.add_request(request(2))


@pytest.mark.full
def test_a_client_that_sleeps_through_a_drain_is_told_that_the_engine_has_ended(qwen, capfd):
    with steering.start(qwen, max_held_mb=8) as engine, frozen_client(engine, 12, height=256, width=256) as program:
        pid = engine.stats()["engine_pid"]
        os.kill(pid, signal.SIGTERM)
        eventually(lambda: is_gone(pid), PATIENCE)
        program.send_signal(signal.SIGCONT)
        assert program.wait(PATIENCE) == 1
    log = capfd.readouterr().err
    assert f"client {program.pid} has not collected its results" in log
    assert "EngineDeadError: the engine ended before this client read the result" in log
