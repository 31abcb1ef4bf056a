"""Starting, watching and ending child processes."""

import atexit
import contextlib
import ctypes
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

_PR_SET_PDEATHSIG = 1
LOG_LEVEL_VARIABLE = "CALOTYPE_LOG_LEVEL"


def spawn(
    module: str,
    *arguments: str,
    env: Mapping[str, str] | None = None,
    new_session: bool = False,
    pipe: int | None = None,
) -> subprocess.Popen[bytes]:
    """Run `python -m module` with this process's import path. `pipe` is for its standard input and output."""
    import_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        env={**os.environ, **(env or {}), "PYTHONPATH": import_path},
        stdin=pipe or subprocess.DEVNULL,
        stdout=pipe,
        start_new_session=new_session,
    )


def set_up_child(name: str) -> None:
    """What every child does first. Ctrl-C is the parent's to handle."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {name}: %(message)s"))
    handler.setLevel(logging.getLevelNamesMapping().get(os.environ.get(LOG_LEVEL_VARIABLE, "").upper(), "WARNING"))
    logging.getLogger("calotype").addHandler(handler)
    logging.getLogger("calotype").setLevel(handler.level)
    raise_descriptor_limit()


def raise_descriptor_limit() -> None:
    """Every picture in the queue holds a descriptor, and the usual soft limit is only 1024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def descriptor_limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft


def die_with_parent(parent_pid: int) -> None:
    """Have the kernel kill this process when the *thread* that started it ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:  # it died before the call, so no signal will come
        os._exit(1)


def leave() -> NoReturn:
    """Exit without waiting for threads, or for the second that tearing down torch takes."""
    atexit._run_exitfuncs()
    with contextlib.suppress(OSError):  # the log's disk may be full
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(0)


def watch(pid: int) -> int:
    """A descriptor that becomes readable when `pid` ends. Raises `ProcessLookupError` if it has already gone."""
    try:
        return os.pidfd_open(pid)
    except ProcessLookupError:
        raise
    except (OSError, AttributeError):  # old kernels and some sandboxes
        readable, writable = os.pipe()
        threading.Thread(target=_close_on_exit, args=(pid, writable), daemon=True).start()
        return readable


def _close_on_exit(pid: int, descriptor: int) -> None:
    while is_alive(pid):
        time.sleep(0.1)
    os.close(descriptor)


def is_alive(pid: int) -> bool:
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (OSError, IndexError):
        return False
    return state not in "ZX"


def stop(processes: Sequence[subprocess.Popen[bytes]], patience: float) -> None:
    """Wait for processes that were asked to leave, then terminate, then kill. Takes at most `patience` + 6 s."""
    for signal_number, seconds in ((None, patience), (signal.SIGTERM, min(patience, 1.0)), (signal.SIGKILL, 5.0)):
        for process in processes:
            if signal_number is not None:
                process.send_signal(signal_number)
        deadline = time.monotonic() + seconds
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0.0, deadline - time.monotonic()))


def describe_exit(process: subprocess.Popen[bytes]) -> str:
    code = process.wait()
    if code >= 0:
        return f"exited with status {code}"
    hint = " (the kernel does that when the host runs out of memory)" if -code == signal.SIGKILL else ""
    return f"was ended by signal {-code}, {signal.strsignal(-code)}{hint}"
