"""Callers that stall, crowds, and a host that is short of room."""

import contextlib
import http.client
import json
import os
import re
import resource
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.serve.support import EDITS, ENDLESS, GENERATIONS, HTTP, PATIENCE, Server, noise, png
from tests.support import assert_idle, descriptor_limit, eventually, steering

STALL_SECONDS = 2
POST = (
    f"POST {EDITS} HTTP/1.1\r\nHost: a\r\nContent-Type: multipart/form-data; boundary=b\r\nContent-Length: %d\r\n\r\n"
)
FILE_PART = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a.png"\r\n\r\n'


@pytest.fixture(scope="module")
def strict(model):
    flags = ["--stall-seconds", STALL_SECONDS, "--max-connections", 16, "--max-buffered-mb", 2, "--max-steps", ENDLESS]
    flags += ["--diffusion-model-runner-cls", steering.RUNNER, "--profile-dir", steering.folder()]
    with Server(model, *HTTP, *flags) as server:
        yield server.until_ready()
        assert "Traceback" not in server.log


def connect(server, sent=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
    connection.sendall(sent)
    return connection


def last_words(connection):
    """All that the server sends before it closes the connection."""
    received = b""
    with connection, contextlib.suppress(ConnectionResetError):
        while data := connection.recv(2**20):
            received += data
    return received


def upload(server, side):
    return server.http.post(EDITS, data={"prompt": "a"}, files={"image": png(noise(side=side))})


def test_silence_is_ended_before_during_and_after_a_request(strict):
    silent = connect(strict)
    in_headers = connect(strict, b"GET /health HTTP/1.1\r\nHo")
    in_body = connect(strict, (POST % 1000).encode() + FILE_PART)
    in_the_next = connect(strict, b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
    assert in_the_next.recv(12) == b"HTTP/1.1 200"
    in_the_next.sendall(b"G")  # which stops uvicorn's own timer
    assert last_words(silent) == last_words(in_headers) == b""
    head, _, body = last_words(in_body).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 408") and json.loads(body)["error"]["code"] == "request_timeout"
    strict.wait_for(f"POST {EDITS} gave 408")
    assert last_words(in_the_next).endswith(b'{"status":"ready"}')


@pytest.mark.parametrize("start", [b"GET /health HTTP/1.1\r\nX: ", (POST % 10**6).encode() + FILE_PART])
def test_a_trickle_is_ended_too(strict, start):
    with connect(strict, start) as connection, pytest.raises((BrokenPipeError, ConnectionResetError)):
        for _ in range(PATIENCE * 10):
            connection.sendall(b"x")
            time.sleep(0.1)


def test_a_slow_upload_and_a_long_job_are_not_stalls(strict):
    request = strict.http.build_request("POST", EDITS, data={"prompt": "a"}, files={"image": png(noise(side=256))})
    body = request.read()

    def slowly():
        for start in range(0, len(body), 2**14):
            time.sleep(STALL_SECONDS / 8)
            yield body[start : start + 2**14]

    with ThreadPoolExecutor(1) as thread, steering.hold("step") as gate:
        response = thread.submit(strict.http.post, EDITS, content=slowly(), headers=request.headers)
        gate.wait()
        time.sleep(STALL_SECONDS + 1)
    assert response.result().status_code == 200


def test_a_caller_that_does_not_read_its_pictures_is_dropped(strict):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", strict.port))
    body = json.dumps({"prompt": "a", "size": "512x512", "n": 8, "num_inference_steps": 1})
    head = f"POST {GENERATIONS} HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        port = connection.getsockname()[1]
        server = psutil.Process(strict.process.pid)
        eventually(lambda: not any(each.raddr and each.raddr.port == port for each in server.net_connections("tcp")))
        with pytest.raises(http.client.IncompleteRead):
            response.read()


def test_a_crowd_of_silent_or_malformed_callers_keeps_nobody_out_and_writes_little(strict):
    lines = strict.log.count("\n")
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(connect(strict))
        assert strict.health() == (200, "ready")
        assert len(psutil.Process(strict.process.pid).net_connections("tcp")) <= 16 + 1  # and the listener
    for _ in range(300):
        assert last_words(connect(strict, b"nonsense\r\n\r\n")).startswith(b"HTTP/1.1 400")
        assert strict.http.get("/nothing").status_code == 404
    assert strict.log.count("\n") - lines <= 3 * 100


def test_running_requests_leave_connections_for_health_and_refusals(strict):
    with contextlib.ExitStack() as stack:
        for _ in range(14):
            stack.enter_context(strict.send(GENERATIONS, prompt="a", num_inference_steps=ENDLESS))
        strict.until_holding(14)
        refused = strict.http.post(GENERATIONS, json={"prompt": "a"})
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert strict.health() == (200, "ready")
    assert_idle(strict.client)


def temporary_files(server):
    sizes = []
    for link in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with contextlib.suppress(OSError):  # it has just been closed
            if re.fullmatch(r"(?!/memfd:).* \(deleted\)", os.readlink(link)) and int(link.name) > 2:
                sizes.append(link.stat().st_size)
    return sizes


def test_uploads_share_a_budget_that_small_requests_are_outside_of(strict):
    with connect(strict, (POST % 2**22).encode() + FILE_PART) as large:
        assert upload(strict, side=256).status_code == 200  # a declared length takes no room
        large.sendall(bytes(3 * 2**20))
        eventually(lambda: sum(temporary_files(strict)) > 2**21)
        assert upload(strict, side=256).status_code == 429
        assert upload(strict, side=64).status_code == 200
    eventually(lambda: upload(strict, side=1024).status_code == 200)  # alone, it may pass the budget


def test_the_temporary_files_of_uploads_leave_descriptors_for_other_requests(server):
    body = (FILE_PART + bytes(2**20 + 1) + b"\r\n") * 16
    with descriptor_limit(server.process.pid, 256), contextlib.ExitStack() as stack:
        for _ in range(20):
            with contextlib.suppress(ConnectionError):  # it is refused
                stack.enter_context(connect(server, (POST % (len(body) + 100)).encode())).sendall(body)
        assert upload(server, side=64).status_code == 200
        assert 16 <= len(temporary_files(server)) <= 256 // 8


@pytest.mark.parametrize("side", [640, 512], ids=["in the temporary folder", "in shared memory"])
def test_a_lack_of_room_for_an_upload_is_the_servers_fault(strict, side):
    pid = strict.process.pid
    before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (2**19, before[1]))
    try:
        response = upload(strict, side)
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, before)
    assert (response.status_code, response.json()["error"]["code"]) == (503, "no_room")
    strict.wait_for(f"request {response.headers['x-request-id']}: cannot keep its body: .*File too large")
    assert upload(strict, side).status_code == 200


def test_health_fails_while_the_engine_is_frozen(strict):
    engine = strict.client.stats()["engine_pid"]
    os.kill(engine, signal.SIGSTOP)
    try:
        assert strict.health() == (503, "unresponsive")
        assert strict.metric("state", state="unresponsive") == 1
        assert strict.http.post(GENERATIONS, json={"prompt": "a"}).status_code == 503
    finally:
        os.kill(engine, signal.SIGCONT)
    eventually(lambda: strict.health() == (200, "ready"))


def test_health_fails_while_no_replica_is_up_and_a_request_waits_for_one(strict):
    with ThreadPoolExecutor(1) as thread, steering.hold("load") as gate:
        os.kill(strict.client.stats()["worker_pids"][0], signal.SIGKILL)
        gate.wait()
        assert strict.health() == (503, "restarting")
        response = thread.submit(strict.http.post, GENERATIONS, json={"prompt": "a"})
        strict.until_holding(1)
    assert response.result().status_code == 200
    assert strict.health() == (200, "ready")
