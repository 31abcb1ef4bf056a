"""The Ray Serve application on a cluster of one host. Only `test_ray.py` runs these, in a network namespace."""

import fcntl
import os
import signal
import socket
import struct
import tempfile

import httpx2
import openai
import psutil
import pytest

import calotype
from tests.serve.support import ENDLESS, GENERATIONS, PATIENCE, VIDEOS, assert_same, noise, opened, png
from tests.support import checkpoint, eventually, is_gone, with_defaults

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API")

SIOCSIFFLAGS = 0x8914
IFF_UP = 1
KEY = "k3y"


@pytest.fixture(scope="module")
def serve():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run these through test_ray.py"
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", IFF_UP))
    import ray
    from ray import serve

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        small = {"include_dashboard": False, "object_store_memory": 2**27, "_temp_dir": folder}
        ray.init(num_cpus=2, num_gpus=2, _node_ip_address="127.0.0.1", **small)  # torch finds no GPU, and takes the CPU
        yield serve
        ray.shutdown()


def deploy(serve, model, folder, route_prefix="/"):
    """Two replicas, and the engine of each."""
    from calotype.serve.ray import application

    deployment = {"num_replicas": 2, "health_check_period_s": 1}
    keys = {"model": model, "store_dir": folder, "api_key": KEY, "max_steps": ENDLESS, "deployment": deployment}
    serve.run(application(keys), route_prefix=route_prefix)
    assert len(engines()) == 2
    return openai.OpenAI(base_url=f"http://127.0.0.1:8000{route_prefix.rstrip('/')}/v1", api_key=KEY, max_retries=0)


def engines():
    processes = psutil.process_iter(["cmdline"])
    return [process for process in processes if "calotype.engine" in (process.info["cmdline"] or ())]


def count(engine, outcome):
    arguments = engine.cmdline()
    with calotype.Client.connect(arguments[arguments.index("calotype.engine") + 1], timeout=PATIENCE) as client:
        return client.stats()[outcome]


def until_both_have_served(ask):
    """Returns the answers."""
    both = engines()
    before = [count(engine, "completed") for engine in both]
    answers = []

    def have_both():
        answers.append(ask())
        return all(count(engine, "completed") > own for engine, own in zip(both, before, strict=True))

    eventually(have_both, PATIENCE)
    return answers


def running_replicas(serve):
    return serve.status().applications["default"].deployments["Calotype"].replica_states.get("RUNNING", 0)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"store_dir": None}, "all replicas share"),
        ({"port": 9}, "leave out port"),
        ({"device": "cuda:1"}, "Ray chooses"),
        ({"max_step": 2}, "did you mean 'max_steps'"),
    ],
)
def test_wrong_keys_are_refused_before_anything_is_deployed(serve, keys, words):
    from calotype.serve.ray import application

    with pytest.raises(calotype.InvalidRequestError, match=words):
        application({"model": "demo", "store_dir": "store"} | keys)


def test_two_replicas_give_the_clients_picture_and_a_killed_one_is_replaced(serve, model, tmp_path):
    api = deploy(serve, model, tmp_path)
    with calotype.Client(model) as client:
        expected = client.generate("a fox", seed=5).images[0]
        edited = client.generate("snow", image=noise(), seed=5).images[0]

    def picture():
        made = api.images.generate(prompt="a fox", response_format="url", extra_body={"seed": 5})
        return opened(httpx2.get(made.data[0].url).content)

    for made in until_both_have_served(picture):
        assert_same(made, expected, levels=1)
    *_, last = api.images.edit(prompt="snow", image=png(noise()), stream=True, extra_body={"seed": 5})
    assert_same(opened(last.b64_json), edited, levels=1)
    assert sorted(engine.environ()["CUDA_VISIBLE_DEVICES"] for engine in engines()) == ["0", "1"]
    refused = httpx2.post(f"http://127.0.0.1:8000{GENERATIONS}", headers={"X-Request-Id": "mine"})
    assert (refused.status_code, refused.headers["x-request-id"]) == (401, "mine")

    with api.images.generate(prompt="a", stream=True, extra_body={"num_inference_steps": ENDLESS}):
        eventually(lambda: sum(count(engine, "running") for engine in engines()) == 1, PATIENCE)
    eventually(lambda: sum(count(engine, "aborted") for engine in engines()) == 1, PATIENCE)

    # Ray sees for itself that a replica's process has gone. Of a dead engine it learns through our health.
    for victim in (psutil.Process.parent, lambda engine: engine):
        lost, survivor = engines()
        victim(lost).send_signal(signal.SIGKILL)
        eventually(lambda: running_replicas(serve) == 1, PATIENCE)
        before = count(survivor, "completed")
        assert_same(picture(), expected, levels=1)
        assert count(survivor, "completed") == before + 1
        eventually(lambda: running_replicas(serve) == 2, PATIENCE)
        assert is_gone(lost.pid)
        for made in until_both_have_served(picture):
            assert_same(made, expected, levels=1)
    serve.delete("default")
    eventually(lambda: not engines(), PATIENCE)


def test_a_video_is_polled_and_deleted_through_any_replica_and_outlasts_them(serve, tmp_path):
    sizes = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2, "max_sequence_length": 16}
    wan = with_defaults(checkpoint("wan"), tmp_path / "wan", **sizes)
    api = deploy(serve, wan, tmp_path / "store", route_prefix="/wan")
    assert "<html" in httpx2.get("http://127.0.0.1:8000/wan/").text
    assert httpx2.get(f"http://127.0.0.1:8000/wan{VIDEOS}").status_code == 401

    def video():
        made = api.videos.create_and_poll(prompt="a fox", poll_interval_ms=20, extra_body={"seed": 1})
        return api.videos.download_content(made.id).read()

    assert all(content[4:8] == b"ftyp" for content in until_both_have_served(video))

    running = [api.videos.create(prompt="a", extra_body={"num_inference_steps": ENDLESS}) for _ in range(6)]
    for each in running:
        assert api.videos.retrieve(each.id).status in ("queued", "in_progress")
        api.videos.delete(each.id)
    eventually(lambda: sum(count(engine, "aborted") for engine in engines()) == 6, PATIENCE)

    last = api.videos.create(prompt="a", extra_body={"num_inference_steps": 1500})
    serve.delete("default")
    eventually(lambda: not engines(), PATIENCE)
    assert '"completed"' in (tmp_path / "store" / last.id / "record.json").read_text()
