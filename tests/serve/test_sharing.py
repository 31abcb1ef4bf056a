"""Many callers on one engine: dropped connections, joined programs, metrics and logs."""

import os
import signal
import socket
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import calotype
from calotype.ipc.messages import Abort, Control
from tests.serve.support import EDITS, ENDLESS, GENERATIONS, HTTP, PATIENCE, Server, assert_same, noise, opened, png
from tests.support import assert_idle, eventually, shared_memory_of


def assert_nothing_held(server):
    assert_idle(server.client)
    stats = server.client.stats()
    # The engine keeps the cancel flag's handle and its mapping, and the worker its mapping.
    for pid, lasting in ((server.process.pid, 0), (stats["engine_pid"], 2), (stats["worker_pids"][0], 1)):
        eventually(lambda pid=pid, lasting=lasting: len(shared_memory_of(pid)) == lasting)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", [GENERATIONS, EDITS])
def test_a_dropped_connection_aborts_its_work(server, route, stream):
    aborted = server.client.stats()["aborted"]
    dropped = server.metric("http_responses_total", route=route, status="499") or 0
    with server.send(route, prompt="a", num_inference_steps=ENDLESS, stream=stream):
        eventually(lambda: server.client.stats()["running"], PATIENCE)
    assert_nothing_held(server)
    assert server.client.stats()["aborted"] == aborted + 1
    assert server.metric("http_responses_total", route=route, status="499") == dropped + 1


def test_connections_dropped_before_their_work_starts_leave_nothing(server):
    def dropped():
        """From the metrics, because the log leaves lines out once other tests have caused many."""
        return sum(server.metric("http_responses_total", route=route, status="499") or 0 for route in routes)

    routes = (GENERATIONS, EDITS)
    start, before = len(server.log), dropped()
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"POST {GENERATIONS} HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{{".encode())
    for index in range(60):  # a moment of less than a millisecond must not be missed
        with server.send(routes[index % 2], prompt="a", num_inference_steps=ENDLESS, stream=index % 3 == 0):
            time.sleep(index / 5000)
    eventually(lambda: dropped() == before + 61, PATIENCE)
    assert server.openai.images.generate(prompt="a").data
    assert_nothing_held(server)
    assert "Traceback" not in server.log[start:]


def test_fifty_callers_and_three_programs_of_which_a_fifth_drop(model):
    life = 10

    def call(index):
        fields = {"prompt": f"p{index}", "extra_body": {"seed": index}}
        if index % 4 == 0:
            return opened(server.openai.images.generate(**fields).data[0].b64_json)
        if index % 4 == 1:
            return opened(server.openai.images.edit(image=png(noise(index)), **fields).data[0].b64_json)
        if index % 4 == 2:
            return opened(list(server.openai.images.generate(stream=True, partial_images=1, **fields))[-1].b64_json)
        urls.append(url := server.openai.images.generate(response_format="url", **fields).data[0].url)
        return opened(server.http.get(url).content)

    with Server(model, *HTTP, "--max-steps", ENDLESS, "--url-seconds", life) as server, ThreadPoolExecutor(40) as pool:
        server.until_ready()
        urls, health = [], []
        joined = [calotype.Client.connect(server.address, timeout=PATIENCE) for _ in range(2)]
        endless = {"prompt": "a", "num_inference_steps": ENDLESS}
        with server.joined_program(f"job = client.submit(**{endless})"):
            with server.worker_paused():  # so that all 53 are in the engine at once
                leavers = [server.send((GENERATIONS, EDITS)[i % 2], stream=i < 5, **endless) for i in range(10)]
                calls = [pool.submit(call, index) for index in range(40)]
                jobs = [client.submit(f"p{index}", seed=index) for index, client in zip((40, 42), joined, strict=True)]
                server.until_holding(53)
                health.append(server.health())
            eventually(lambda: health.append(server.health()) or server.client.stats()["completed"], PATIENCE)
        for connection in leavers:
            connection.close()
        eventually(lambda: health.append(server.health()) or all(call.done() for call in calls), PATIENCE)
        pictures = dict(enumerate(call.result() for call in calls))
        all_made = time.monotonic()
        pictures |= {40: jobs[0].result().images[0], 42: jobs[1].result().images[0]}
        assert set(health) == {(200, "ready")}
        assert_nothing_held(server)
        stats = server.client.stats()
        assert (stats["completed"], stats["aborted"], stats["failed"]) == (42, 11, 0)
        for index, picture in pictures.items():
            alone = server.client.generate(f"p{index}", seed=index, image=noise(index) if index % 4 == 1 else None)
            assert_same(picture, alone.images[0], levels=1)
        time.sleep(max(0, all_made + life - time.monotonic()))
        assert server.health() == (200, "ready")  # after this, the server has run its timers that were due
        assert server.metric("stored_bytes") == 0
        assert [server.http.get(url).status_code for url in urls] == [404] * 10
        for client in joined:
            client.close()


def test_a_client_sees_and_aborts_only_its_own_requests(server):
    job = server.client.submit("mine", num_inference_steps=ENDLESS)
    next(iter(job))
    with calotype.Client.connect(server.address, timeout=PATIENCE) as other:
        # The public API cannot even name another's request, so these are the messages that a confused client sends.
        other._connection.post(Abort(job.id))
        assert other._connection.call(Control(0, "latents", job.id)).result() is None
        with pytest.raises(calotype.InvalidRequestError, match="only the client that started"):
            other.drain()
        theirs = other.submit("theirs", num_inference_steps=ENDLESS)
    with pytest.raises(calotype.EngineDeadError):
        theirs.result()
    server.until_holding(1)
    assert job.latents() is not None
    assert not job.done()
    job.abort()
    assert_nothing_held(server)


def test_a_stopped_then_killed_program_harms_no_other(server):
    expected = server.client.generate("a", seed=0).images[0]
    with server.joined_program(f"job = client.submit('b', num_inference_steps={ENDLESS}, preview_every=1)") as program:
        program.send_signal(signal.SIGSTOP)
        passes = server.client.stats()["forward_passes"]
        eventually(lambda: server.client.stats()["forward_passes"] > passes + 40, PATIENCE)
        assert_same(server.client.generate("a", seed=0).images[0], expected, levels=1)
        made = server.openai.images.generate(prompt="a", extra_body={"seed": 0})
        assert_same(opened(made.data[0].b64_json), expected, levels=1)
        assert len(shared_memory_of(server.client.stats()["engine_pid"])) < 20, "unread previews pile up"
    assert_nothing_held(server)


def test_only_the_owner_can_reach_the_socket(server):
    path = Path(server.address)
    assert path == server.folder / f"calotype-{os.getuid()}" / "engine"
    assert path.is_socket()
    assert [stat.S_IMODE(entry.stat().st_mode) & 0o077 for entry in (path, path.parent)] == [0, 0]


def test_metrics_follow_the_engine(server):
    counts = {
        "requests_total": {"outcome": "completed"},
        "stage_seconds_count": {"stage": "queue"},
        "stage_seconds_bucket": {"stage": "denoise", "le": "+Inf"},
        "http_responses_total": {"route": GENERATIONS, "status": "200"},
        "batch_size_bucket": {"le": "1.0"},
        "forward_passes_total": {},
        "prefix_hit_tokens_total": {},
    }
    prompt = "a long prompt that fills a page " * 20
    server.openai.images.generate(prompt=prompt)
    before = [server.metric(name, **labels) for name, labels in counts.items()]
    server.openai.images.generate(prompt=prompt)
    *growth, hits = (server.metric(name, **counts[name]) - old for name, old in zip(counts, before, strict=True))
    assert growth == [1, 1, 1, 1, 4, 4]
    assert hits >= 64
    job = server.client.submit(prompt, num_inference_steps=ENDLESS)
    next(iter(job))
    assert [server.metric(name) for name in ("requests_running", "requests_waiting", "restarts_total")] == [1, 0, 0]
    assert 0 < server.metric("kv_pages_in_use") < server.metric("kv_pages") == server.client.stats()["kv_pages_total"]
    assert (server.metric("state", state="ready"), server.metric("state", state="failed")) == (1, 0)
    job.abort()
    assert_idle(server.client)


def test_logs_carry_ids_and_prompts_only_when_asked(server, guarded):
    for each in (server, guarded):
        request_id = each.openai.images.generate(prompt="a private matter", user="ada")._request_id
        each.wait_for(f"server: request {request_id} is for user 'ada'")
        each.wait_for(f"engine: request {request_id} accepted")
        each.wait_for(f"engine: request {request_id} completed")
        each.wait_for(f"server: request {request_id}: POST {GENERATIONS} gave 200")
    assert "a private matter" not in server.log
    assert "a private matter" in guarded.log
