"""SIGKILL for the client, the engine or a worker. Shared memory has no name, so it ends with its processes."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

import calotype
from tests.support import LONG, PATIENCE, eventually, shared_memory_of, steering

full = pytest.mark.full
HANG_AT = {"loading": {"stage": "load"}, "generating": {"stage": "step", "prompt": "endless"}}
CALLER = """
import signal, sys, numpy, calotype
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    client = calotype.Client({model!r}, **{options})
    client.generate("endless", image=numpy.zeros((64, 64, 3), "uint8"), output_resolution=64, **{call})
except (calotype.EngineDeadError, KeyboardInterrupt) as error:
    print(repr(error), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def start(qwen, private_tmp):
    """Run a program with a client until `moment`, where its worker hangs. Gives the pids."""
    callers = []

    def start(moment):
        order = None
        if moment in HANG_AT:
            order = steering.arm(action="hang", **HANG_AT[moment])
        script = CALLER.format(model=str(qwen), options=steering.options(), call=LONG)
        caller = subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        callers.append(caller)
        engine = eventually(psutil.Process(caller.pid).children, PATIENCE)[0].pid
        pids = {"client": caller.pid, "engine": engine}
        if order is not None:
            pids["worker"] = order.wait()
        return caller, pids

    yield start
    for caller in callers:
        caller.kill()
        caller.communicate()


@pytest.mark.parametrize("moment", ["spawning", pytest.param("loading", marks=full), "generating"])
def test_killing_the_client_leaves_nothing(start, private_tmp, moment):
    caller, _ = start(moment)
    caller.kill()
    eventually(lambda: not private_tmp.remains())


@pytest.mark.parametrize(
    ("victim", "moment"),
    [
        ("engine", "spawning"),
        ("engine", "loading"),
        pytest.param("engine", "generating", marks=full),
        pytest.param("worker", "loading", marks=full),
    ],
)
def test_killing_a_child_raises_in_the_caller_and_leaves_nothing(start, private_tmp, victim, moment):
    caller, pids = start(moment)
    os.kill(pids[victim], signal.SIGKILL)
    error = caller.stdout.readline().decode()
    assert "EngineDeadError" in error and victim in error and "signal 9" in error
    eventually(lambda: private_tmp.remains() == [caller.pid])
    eventually(lambda: not shared_memory_of(caller.pid))


def test_ctrl_c_in_the_constructor_leaves_nothing(start, private_tmp):
    caller, _ = start("loading")
    caller.send_signal(signal.SIGINT)
    assert b"KeyboardInterrupt" in caller.stdout.readline()
    assert private_tmp.remains() == [caller.pid]


def test_folders_left_by_killing_everything_go_at_the_next_start(start, private_tmp, tmp_path):
    _, pids = start("loading")
    os.kill(pids["client"], signal.SIGSTOP)  # so that neither can clean up after the other
    for name in ("engine", "client"):
        os.kill(pids[name], signal.SIGKILL)
    eventually(lambda: not private_tmp.processes())
    assert len(private_tmp.folders()) == 2
    with pytest.raises(calotype.InvalidRequestError):
        calotype.Client(tmp_path)
    assert private_tmp.remains() == []
