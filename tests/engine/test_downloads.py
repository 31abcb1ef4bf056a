"""LoRAs from a hub on loopback, which sends half of each file and then waits to be told to go on."""

import asyncio
import contextlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import calotype
from calotype.engine.downloads import Downloads
from tests.support import PATIENCE, SMALL, assert_close, assert_matches, eventually, picture, steering
from tests.support.loras import lora_oracle, make_lora


class SlowHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(404 if "absent" in self.path else 200)
        self.send_header("ETag", f'"{Path(self.path).stem}"')
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("Content-Length", str(len(self.server.content)))
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.server.downloads.append(Path(self.path).stem)
        half = len(self.server.content) // 2
        self.wfile.write(self.server.content[:half])
        if self.server.go_on.wait(PATIENCE):
            self.wfile.write(self.server.content[half:])

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def hub_server(qwen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), SlowHub) as hub, pytest.MonkeyPatch.context() as patch:
        hub.file = make_lora(qwen, folder / "source.safetensors")
        hub.content = Path(hub.file).read_bytes()
        hub.cache = folder / "cache"
        hub.handle_error = lambda *arguments: None  # a download that is stopped breaks its connection
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        patch.setenv("HF_HUB_CACHE", str(hub.cache))
        patch.setenv("HF_HUB_OFFLINE", "0")
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("NO_PROXY", "127.0.0.1")
        yield hub
        hub.shutdown()


@pytest.fixture
def hub(hub_server):
    hub_server.downloads = []
    hub_server.go_on = threading.Event()
    yield hub_server
    hub_server.go_on.set()


@pytest.fixture(scope="module")
def engine(qwen, hub_server):
    with steering.start(qwen) as client:
        yield client


def downloaders(pid=None):
    found = []
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):  # it has just ended
            if "calotype.download_main" in child.cmdline():
                found.append(child.pid)
    return found


def partial_files(hub):
    return list(hub.cache.rglob("*.incomplete"))


def test_many_requests_share_one_download_that_holds_up_nobody_else(engine, hub, qwen):
    call = SMALL | {"seed": 0, "lora": ("someone/style/shared.safetensors", 0.8)}
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(engine.generate, ["a fox"] * 20, **call)
        eventually(lambda: hub.downloads, PATIENCE)
        assert_matches(engine, qwen, "without a LoRA", **SMALL)
        with pytest.raises(calotype.InvalidRequestError, match="cannot get someone/absent"):
            engine.generate("a fox", lora="someone/absent/a.safetensors", **SMALL)
        assert not waiting.done()
        hub.go_on.set()
    expected = lora_oracle(qwen, prompt="a fox", **call | {"lora": (hub.file, 0.8)})
    for result in (*waiting.result(), engine.generate("a fox", **call)):
        assert_close(result.images, expected)
    assert hub.downloads == ["shared"]


def test_a_download_stops_with_the_last_request_that_wants_it(engine, hub):
    pid = engine.stats()["engine_pid"]

    async def main():
        async with calotype.AsyncClient.connect(engine.address) as client:
            lora = "someone/style/unwanted.safetensors"
            first, second = (asyncio.create_task(client.generate("a fox", lora=lora, **SMALL)) for _ in range(2))
            await asyncio.to_thread(eventually, lambda: partial_files(hub), PATIENCE)
            first.cancel()
            await asyncio.sleep(0.5)
            assert len(downloaders(pid)) == 1
            second.cancel()
            await asyncio.to_thread(eventually, lambda: not downloaders(pid))

    asyncio.run(main())
    assert partial_files(hub) == []


def test_a_download_has_a_deadline(hub):
    downloads = Downloads(timeout=1)
    futures = [downloads.fetch(f"someone/style/late{number}.safetensors") for number in range(100)]
    for future in futures:  # most never get their turn
        with pytest.raises(calotype.InvalidRequestError, match=r"cannot get someone/style/late.*download_timeout=1 s"):
            future.result(PATIENCE)
    eventually(lambda: downloaders() == partial_files(hub) == [])
    assert len(hub.downloads) <= 8


def test_one_clients_downloads_leave_room_for_anothers(hub):
    with contextlib.closing(Downloads(timeout=2 * PATIENCE)) as downloads:
        for number in range(20):
            downloads.fetch(f"someone/style/slow{number}.safetensors", client=0)
        with pytest.raises(calotype.InvalidRequestError, match="cannot get someone/absent"):
            downloads.fetch("someone/absent/a.safetensors", client=1).result(PATIENCE)
        eventually(lambda: sorted(hub.downloads) == ["slow0", "slow1", "slow2", "slow3"], PATIENCE)


def test_inputs_count_against_the_budget_while_their_request_waits_for_a_download(engine, hub):
    call = SMALL | {"image": picture(0, 64, 64), "output_resolution": 64, "lora": "someone/style/edit.safetensors"}
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(engine.generate, "a fox", **call)
        eventually(lambda: hub.downloads, PATIENCE)
        held = engine.stats()["held_bytes"]
        hub.go_on.set()
    assert len(waiting.result().images) == 1 and held == 64 * 64 * 3


def test_closing_waits_for_no_download(hub):
    downloads = Downloads(timeout=PATIENCE)
    future = downloads.fetch("someone/style/closed.safetensors")
    eventually(lambda: partial_files(hub), PATIENCE)
    downloads.close()
    for refused in (future, downloads.fetch("someone/style/later.safetensors")):
        with pytest.raises(calotype.EngineDeadError, match="closed"):
            refused.result(0)
    assert downloaders() == partial_files(hub) == []
