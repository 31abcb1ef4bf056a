"""Starting, failing and stopping, and the install without the extra."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import calotype
from calotype.serve import service
from tests.serve.support import (
    CALOTYPE,
    ENDLESS,
    GENERATIONS,
    HTTP,
    PATIENCE,
    WITHOUT_EXTRA,
    Server,
    assert_same,
    environment,
    opened,
)
from tests.support import assert_idle, checkpoint, eventually, is_gone
from tests.support.loras import make_lora


def assert_exits(server, processes, status=0):
    assert server.process.wait(PATIENCE) == status
    assert all(map(is_gone, processes))
    assert not os.path.exists(server.address)
    assert not list(server.folder.glob("calotype-run-*"))
    assert "Traceback" not in server.log


def complaint(folder, *flags, command=CALOTYPE, key=None):
    arguments = [*command, "serve", folder / "missing", *map(str, flags)]
    run = subprocess.run(arguments, env=environment(folder, key), capture_output=True, text=True, timeout=PATIENCE)
    assert run.returncode in (1, 2)
    assert "Traceback" not in run.stderr
    return run.stderr


def test_health_from_loading_through_a_drain_that_finishes_running_work(model):
    with Server(model, *HTTP) as server, ThreadPoolExecutor() as pool:
        engine = server.descendants()[0]
        os.kill(engine, signal.SIGSTOP)
        try:
            assert server.health() == (503, "loading")
            assert server.http.get("/health/live").status_code == 200
            assert server.http.get("/v1/models").json()["data"][0]["output"] is None
            assert server.http.post(GENERATIONS, json={"prompt": "a"}).json()["error"]["code"] == "loading"
            assert (server.metric("state", state="loading"), server.metric("kv_pages")) == (1, None)
        finally:
            os.kill(engine, signal.SIGCONT)
        assert server.until_ready().health() == (200, "ready")
        expected, processes = server.client.generate("a", seed=0).images[0], server.descendants()
        fields = {"prompt": "a", "extra_body": {"seed": 0}}
        with server.worker_paused():
            job = server.client.submit("a", seed=0)
            stream = server.openai.images.generate(stream=True, **fields)
            by_url = pool.submit(server.openai.images.generate, response_format="url", **fields)
            server.until_holding(3)
            server.process.terminate()
            eventually(lambda: server.health() == (503, "draining"))
            assert server.http.get("/health/live").status_code == 200
            with pytest.raises(openai.InternalServerError) as refused:
                server.openai.images.generate(prompt="late")
            assert refused.value.status_code == 503
        stored = server.http.get(by_url.result().data[0].url).content
        for picture in (job.result().images[0], opened(list(stream)[-1].b64_json), opened(stored)):
            assert_same(picture, expected, levels=1)
        assert_exits(server, processes)


def test_sigterm_to_every_process_drains_without_a_restart(model):
    with Server(model, *HTTP) as server, ThreadPoolExecutor() as pool:
        processes = server.until_ready().descendants()
        with server.worker_paused():
            response = pool.submit(server.http.post, GENERATIONS, json={"prompt": "a"})
            server.until_holding(1)
            for pid in (server.process.pid, *processes):
                os.kill(pid, signal.SIGTERM)
        assert response.result().status_code == 200
        assert_exits(server, processes)
        assert "restarting" not in server.log


def test_without_the_extra_it_serves_python_and_drains_past_a_stopped_client(model):
    with Server(model, command=WITHOUT_EXTRA) as server, contextlib.ExitStack() as programs:
        expected = server.until_ready().client.generate("a", seed=0).images[0]
        processes, late = server.descendants(), []

        def is_refused():
            try:
                late.append(server.client.submit("late"))
            except calotype.EngineDeadError as error:
                return "shutting down" in str(error)
            return False

        with server.worker_paused():
            program = programs.enter_context(server.joined_program("job = client.submit('b', preview_every=1)"))
            program.send_signal(signal.SIGSTOP)
            job = server.client.submit("a", seed=0)
            server.process.terminate()
            eventually(is_refused)
        assert_same(job.result().images[0], expected, levels=1)
        assert_exits(server, processes)
        assert server.client.wait_closed() == "the engine has shut down"


def test_without_the_extra_http_says_how_to_get_it(tmp_path):
    assert "pip install 'calotype[serve]'" in complaint(tmp_path, *HTTP, command=WITHOUT_EXTRA)


def test_a_failed_start_shows_in_health_and_in_the_exit_status(tmp_path):
    with Server(tmp_path / "missing", *HTTP) as server:
        eventually(lambda: server.health() == (503, "failed"), PATIENCE)
        assert server.http.get("/health/live").status_code == 503
        response = server.http.post(GENERATIONS, json={"prompt": "a"})
        assert response.status_code == 503
        assert str(tmp_path) not in response.text + server.http.get("/v1/models").text
        server.wait_for("is not a folder")
        server.process.terminate()
        assert_exits(server, [], status=1)


def test_a_socket_in_use_is_left_alone(server, tmp_path):
    assert "is in use" in complaint(tmp_path, *HTTP, "--socket-path", server.address)
    calotype.Client.connect(server.address, timeout=PATIENCE).close()


@pytest.mark.full
def test_an_engine_that_dies_later_shows_in_health(model):
    with Server(model, *HTTP) as server:
        server.until_ready()
        with server.worker_paused():
            stream = server.openai.images.generate(prompt="a", stream=True)
            os.kill(server.client.stats()["engine_pid"], signal.SIGKILL)
        with pytest.raises(openai.APIError, match="stopped taking requests"):
            list(stream)
        eventually(lambda: server.health() == (503, "failed"))
        assert server.metric("state", state="failed") == 1


@pytest.mark.full
@pytest.mark.parametrize("by", ["a second signal", "the time limit"])
def test_a_drain_can_be_cut_short(model, by):
    seconds = 1 if by == "the time limit" else 3600
    with Server(model, *HTTP, "--max-steps", ENDLESS, "--drain-seconds", seconds) as server:
        processes = server.until_ready().descendants()
        stream = server.openai.images.generate(prompt="a", stream=True, extra_body={"num_inference_steps": ENDLESS})
        server.process.send_signal(signal.SIGINT)
        server.wait_for("draining")
        if by == "a second signal":
            server.process.terminate()
        with pytest.raises(openai.APIError, match="stopped taking requests"):
            list(stream)
        assert_exits(server, processes)


@pytest.mark.full
def test_a_signal_while_loading_leaves_nothing(model):
    with Server(model) as server:
        processes = eventually(lambda: len(found := server.descendants()) > 1 and found, PATIENCE)
        server.process.terminate()
        assert_exits(server, processes)


@pytest.mark.full
def test_a_lora_for_another_model_stops_the_start(model, tmp_path):
    lora = make_lora(checkpoint("wan"), tmp_path / "ink.safetensors")
    with Server(model, *HTTP, f"--lora=ink={lora}") as server:
        server.wait_for("ink.safetensors: no layer of this model matches")
        assert server.process.wait(PATIENCE) == 1


def test_bad_options_are_refused_before_loading(tmp_path):
    assert "--port needs --http" in complaint(tmp_path, "--port", 0)
    assert "NAME=PATH" in complaint(tmp_path, *HTTP, "--lora", "ink")
    assert "does not exist" in complaint(tmp_path, *HTTP, "--lora", f"ink={tmp_path / 'ink'}")
    (tmp_path / "ink.safetensors").touch()
    assert "ink.safetensors is damaged" in complaint(tmp_path, *HTTP, "--lora", f"ink={tmp_path / 'ink.safetensors'}")
    assert "not empty" in complaint(tmp_path, *HTTP, key="")
    assert "--port needs --http" in complaint(tmp_path, "--no-http", "--port", 9)
    assert "positive" in complaint(tmp_path, *HTTP, "--url-seconds", "nan")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in complaint(tmp_path, "--http", "--port", taken.getsockname()[1])
    (shared := tmp_path / f"calotype-{os.getuid()}").mkdir()
    shared.chmod(0o755)
    assert "this user alone" in complaint(tmp_path)


def test_help_and_the_server_import_only_what_they_need():
    code = """
import contextlib, sys
from calotype.cli import main
with contextlib.suppress(SystemExit):
    main(["serve", "--help"])
assert not sys.modules.keys() & {"numpy", "PIL", "zmq", "fastapi"}
import calotype.serve.server
assert not sys.modules.keys() & {"torch", "calotype.engine", "calotype.runner"}
"""
    assert "--lora NAME=PATH" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_a_sleeping_engine_is_unavailable(server):
    assert_idle(server.client)
    server.client.sleep()
    try:
        assert server.health() == (503, "asleep")
        assert server.http.post(GENERATIONS, json={"prompt": "a"}).status_code == 503
        assert server.metric("state", state="asleep") == 1
    finally:
        server.client.wake_up()
    assert server.health() == (200, "ready")


@pytest.mark.full
def test_an_engine_that_stays_unresponsive_is_not_live(model, monkeypatch):
    async def watch():
        served = service.Service(model, {"device": "cpu"})
        await served.until_loaded()
        engine = (await served.client.stats())["engine_pid"]
        os.kill(engine, signal.SIGSTOP)
        try:
            state, _ = await served.look()
            assert (state, served.is_live(state)) == ("unresponsive", True)
            monkeypatch.setattr(service, "_HUNG_SECONDS", 0)
            assert not served.is_live(state)
        finally:
            os.kill(engine, signal.SIGCONT)
            await served.stop(None, PATIENCE)

    asyncio.run(watch())
