"""One client under many kinds of caller, and callers that go away."""

import asyncio
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import calotype
from calotype.ipc.sockets import Mailbox
from tests.support import (
    LARGE,
    LONG,
    PATIENCE,
    SMALL,
    assert_close,
    assert_idle,
    assert_matches,
    eventually,
    media,
    oracle,
    picture,
    steering,
)

STEPS_BEFORE = 5


def assert_aborts_within_two_steps(client, start_and_leave):
    """`start_and_leave(reached)` submits "doomed", calls `reached()` to wait for its sixth step, and goes away."""
    with steering.hold("step", prompt="doomed", after=STEPS_BEFORE) as gate:
        start_and_leave(gate.wait)
        eventually(lambda: not client.stats()["running"])
    assert_idle(client)
    assert 1 <= len(steering.calls("step", prompt="doomed")) - STEPS_BEFORE <= 2


def run_python(script, *arguments):
    return subprocess.Popen([sys.executable, "-c", script, *arguments], stdout=subprocess.PIPE, text=True)


def test_threads_each_get_their_own_picture(calm, qwen):
    expected = [oracle(qwen, f"fox {index}", seed=index, **SMALL) for index in range(6)]

    def generate(turn):
        assert calm.collective_rpc("ping") == [0]
        return media(calm.generate(f"fox {turn % 6}", seed=turn % 6, **SMALL))

    with ThreadPoolExecutor(12) as threads:
        for turn, actual in enumerate(threads.map(generate, range(36))):
            assert_close(actual, expected[turn % 6])


def test_a_thread_that_is_descheduled_until_its_request_is_accepted(calm, qwen, monkeypatch):
    put = Mailbox.put

    def put_and_doze(mailbox, item):
        put(mailbox, item)
        eventually(lambda: steering.calls("decode", prompt="dozy"))

    with monkeypatch.context() as patch:
        patch.setattr(Mailbox, "put", put_and_doze)
        assert_matches(calm, qwen, "dozy", **SMALL)


def test_the_blocking_client_works_inside_an_event_loop_as_in_a_notebook(calm, qwen):
    async def cell():
        with calotype.Client.connect(calm.address) as client:
            assert_matches(client, qwen, "a fox", **SMALL)

    asyncio.run(cell())


def test_an_async_client_outlives_its_event_loops(calm, qwen):
    client = calotype.AsyncClient.connect(calm.address)
    job = asyncio.run(client.submit("a fox", seed=0, **SMALL))
    assert_close(media(asyncio.run(job.result())), oracle(qwen, "a fox", seed=0, **SMALL))
    asyncio.run(client.close())


def test_abort(calm):
    jobs = []

    def abort(reached):
        jobs.append(calm.submit("doomed", **LONG))
        reached()
        jobs[0].abort()

    assert_aborts_within_two_steps(calm, abort)
    with pytest.raises(calotype.DiffusionRequestAbortedError):
        jobs[0].result(PATIENCE)


def test_ctrl_c_in_generate(calm):
    kept = []  # as a notebook keeps the traceback, and with it the job

    def interrupt(reached):
        threading.Thread(target=lambda: reached() and signal.pthread_kill(main, signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt) as caught:
            calm.generate(["doomed", "its sibling"], **LONG)
        kept.append(caught)

    main, previous = threading.get_ident(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert_aborts_within_two_steps(calm, interrupt)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_ctrl_c_just_as_the_request_leaves(calm, monkeypatch):
    put = Mailbox.put

    def interrupt(reached):
        def put_and_interrupt(mailbox, item):
            monkeypatch.undo()
            put(mailbox, item)
            reached()
            raise KeyboardInterrupt

        monkeypatch.setattr(Mailbox, "put", put_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            calm.generate("doomed", **LONG)

    assert_aborts_within_two_steps(calm, interrupt)


@pytest.mark.parametrize("waiting_for", ["generate", "result", "events"])
def test_a_cancelled_task(calm, waiting_for):
    joined = calotype.AsyncClient.connect(calm.address)
    jobs = []

    async def work():
        if waiting_for == "generate":
            await joined.generate("doomed", **LONG)
        jobs.append(await joined.submit("doomed", **LONG))
        if waiting_for == "result":
            await jobs[0].result()
        async for _ in jobs[0]:
            pass

    async def cancel(reached):
        task = asyncio.create_task(work())
        await asyncio.to_thread(reached)
        task.cancel()
        await asyncio.wait([task])

    assert_aborts_within_two_steps(calm, lambda reached: asyncio.run(cancel(reached)))
    asyncio.run(joined.close())


def test_a_job_that_is_dropped_in_mid_stream(calm):

    def drop(reached):
        for _ in calm.submit("doomed", preview_every=1, **LONG):
            reached()
            break

    assert_aborts_within_two_steps(calm, drop)


def test_a_joined_client_that_closes(calm):

    def close(reached):
        with calotype.Client.connect(calm.address) as joined:
            job = joined.submit("doomed", **LONG)
            reached()
        with pytest.raises(calotype.EngineDeadError, match="closed"):
            job.result(PATIENCE)

    assert_aborts_within_two_steps(calm, close)


def test_a_joined_client_that_freezes_and_is_then_killed(calm, qwen):
    """The engine then holds a reference picture and unread previews for it."""
    script = f"""
import os, signal, sys, numpy, calotype
client = calotype.Client.connect(sys.argv[1])
image = numpy.zeros((64, 64, 3), "uint8")
job = client.submit("unread", image=image, output_resolution=64, preview_every=1, **{LONG})
os.kill(os.getpid(), signal.SIGSTOP)
"""
    with run_python(script, calm.address) as caller:
        try:
            eventually(lambda: len(steering.calls("step", prompt="unread")) > 20, PATIENCE)
            assert_matches(calm, qwen, "beside a frozen client", **SMALL)
            with steering.hold("step", prompt="unread") as gate:
                gate.wait()
                steps = len(steering.calls("step"))
                caller.kill()
                eventually(lambda: not calm.stats()["running"] + calm.stats()["waiting"])
        finally:
            caller.kill()
    assert_idle(calm)
    assert len(steering.calls("step")) <= steps + 1


def test_aborts_at_every_moment_leave_nothing(calm):
    with steering.hold("decode", prompt="large") as gate:
        large = calm.submit("large", **LARGE)
        gate.wait()
        large.abort()
        with pytest.raises(calotype.DiffusionRequestAbortedError):
            large.result(PATIENCE)
    for milliseconds in range(0, 40, 2):
        job = calm.submit("an edit", image=picture(milliseconds), output_resolution=64, **LONG)
        time.sleep(milliseconds / 1000)  # to hit the moments between stages too, where no gate stands
        job.abort()
        with pytest.raises(calotype.DiffusionRequestAbortedError):
            job.result(PATIENCE)


def test_a_forked_child_is_told_to_connect_and_cannot_harm_its_parent(calm):
    script = f"""
import os, sys, calotype
client = calotype.Client.connect(sys.argv[1])
job = client.submit("parent", **{LONG})
if not (child := os.fork()):
    for use in (client.stats, job.result, lambda: list(job)):
        try:
            use()
        except calotype.CalotypeError as error:
            print("fork" in str(error))
    print(calotype.Client.connect(client.address).generate("child", **{SMALL}).images.shape[1])
    job.abort()
    client.close()
    sys.exit()
os.waitpid(child, 0)
print(job.done())
"""
    with run_python(script, calm.address) as caller:
        try:
            assert caller.communicate(timeout=PATIENCE)[0].split() == ["True"] * 3 + ["64", "False"]
        finally:
            caller.kill()


def test_a_mistyped_control_argument_does_not_end_the_engine(calm):
    with pytest.raises(ValueError, match="Expected `str"):
        calm.profile(True, 5)


def test_a_refusal_that_quotes_an_undecodable_file_name_arrives(client, tmp_path):
    for name in ("one", "caf\udce9"):
        (tmp_path / f"{name}.safetensors").touch()
    with pytest.raises(calotype.InvalidRequestError, match=r"found caf\\udce9\.safetensors, one"):
        client.submit("a fox", lora=tmp_path, **SMALL)
