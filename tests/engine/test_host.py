"""What a host does to a running engine: cleaning its temporary folder, and running short of processes."""

import os
import shutil
import signal
import stat
from pathlib import Path

import pytest

import calotype
from tests.support import LARGE, PATIENCE, assert_matches, assert_serves, descriptor_limit, eventually, steering


@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_cleaned_temporary_folder_stops_no_decode_join_or_restart(qwen, private_tmp, ranks):
    with steering.start(qwen, tensor_parallel_size=ranks) as client:
        for folder in private_tmp.folders():
            shutil.rmtree(folder)
        assert_matches(client, qwen, "decoded in the background", **LARGE)
        socket = Path(client.address)
        eventually(socket.is_socket)
        assert [stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (socket, socket.parent)] == [0, 0]
        with calotype.Client.connect(client.address) as joined:
            assert_serves(joined, qwen)

        worker = client.stats()["worker_pids"][0]
        os.kill(worker, signal.SIGKILL)
        eventually(lambda: client.stats()["worker_pids"][:1] not in ([], [worker]))
        for folder in private_tmp.folders():  # again, before the new worker has connected
            shutil.rmtree(folder)
        assert_serves(client, qwen)
        assert client.stats()["restarts"] == 1
    assert private_tmp.remains() == []


@pytest.mark.full
def test_a_worker_that_cannot_be_started_at_first_is_started_later(qwen):
    with steering.start(qwen, max_restarts=20) as client:
        stats = client.stats()
        with descriptor_limit(stats["engine_pid"], 8):
            os.kill(stats["worker_pids"][0], signal.SIGKILL)
            eventually(lambda: client.stats()["restarts"] >= 3, PATIENCE)
        assert_serves(client, qwen)
