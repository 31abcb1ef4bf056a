"""OpenAI's videos API through the official package, with the Python client as the reference."""

import asyncio
import errno
import io
import json
import os
import shutil
import signal
import time
from pathlib import Path

import av
import numpy as np
import openai
import pytest

from calotype.serve import shelves
from calotype.serve.options import HttpOptions
from calotype.serve.store import Store
from calotype.serve.videos import Videos
from tests.serve.support import ENDLESS, GENERATIONS, HTTP, PATIENCE, VIDEOS, Server, noise, opened, png, refusal
from tests.support import assert_idle, checkpoint, eventually, steering, with_defaults

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API")  # the package calls this API deprecated

STORED_BY_VERSION_1 = {
    "version": 1,
    "video": {
        "id": "video_18df3c0000000000aaaaaaaaaaaaaaaa",
        "object": "video",
        "model": "wan",
        "prompt": "a fox",
        "size": "48x32",
        "seconds": "0.312",
        "status": "completed",
        "progress": 100,
        "created_at": 1798718400,
        "completed_at": 1798718401,
        "error": None,
        "seed": 3,
        "preview_step": None,
        "warnings": [],
    },
}


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    """It makes videos from text, or from a picture."""
    defaults = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 4, "max_sequence_length": 16}
    return with_defaults(checkpoint("wan-5b"), tmp_path_factory.mktemp("video") / "wan", **defaults)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("shared") / "store"


@pytest.fixture(scope="module")
def server(wan, store):
    flags = ["--store-dir", store, "--max-steps", ENDLESS, "--open-metrics"]
    flags += ["--diffusion-model-runner-cls", steering.RUNNER, "--profile-dir", steering.folder()]
    with Server(wan, *HTTP, *flags, key="k3y") as server:
        yield server.until_ready()


@pytest.fixture(scope="module")
def tight(wan):
    """Its store is in memory and holds a few videos. Every request that it accepts is cheap."""
    flags = "--max-stored-mb 0.02 --max-steps 4 --max-pixels 4096 --max-frames 33"
    with Server(wan, *HTTP, *flags.split(), key="k3y") as server:
        yield server.until_ready()


def made(server, prompt="a fox", **fields):
    return server.videos.create_and_poll(prompt=prompt, poll_interval_ms=20, timeout=PATIENCE, **fields)


def endless(server, **extras):
    return server.videos.create(prompt="a", extra_body={"num_inference_steps": ENDLESS, **extras})


def decoded(content):
    with av.open(io.BytesIO(content)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return np.stack(frames).astype(int), container.streams.video[0].average_rate


def assert_is_the_clients(server, video, tmp_path, **call):
    """Both go through the same codec, which may enlarge a difference of one level."""
    frames, rate = decoded(server.videos.download_content(video.id).read())
    (own,) = server.client.generate(video.prompt, seed=video.seed, **call).save(tmp_path / "own.mp4")
    expected, expected_rate = decoded(own.read_bytes())
    (other,) = server.client.generate(video.prompt, seed=video.seed + 1, **call).save(tmp_path / "other.mp4")
    assert (frames.shape, rate) == (expected.shape, expected_rate)
    assert np.abs(frames - expected).mean() < 2
    assert np.abs(frames - decoded(other.read_bytes())[0]).mean() > 8


def test_create_poll_download_and_delete(server, tmp_path):
    queued = server.videos.create(prompt="a fox", model="sora-2", size="64x32", seconds="0.5", extra_body={"seed": 4})
    assert (queued.status, queued.progress, queued.size, queued.seconds) == ("queued", 0, "64x32", "0.542")
    video = server.videos.poll(queued.id, poll_interval_ms=20)
    assert (video.status, video.progress, video.model, video.seed, video.error) == ("completed", 100, "wan", 4, None)
    assert (video.size, video.seconds) == (queued.size, queued.seconds)
    assert video.created_at <= video.completed_at and abs(video.expires_at - video.completed_at - 86_400) < PATIENCE
    assert_is_the_clients(server, video, tmp_path, width=64, height=32, num_frames=13)  # at 24 a second
    assert opened(server.videos.download_content(video.id, variant="thumbnail").read()).size == (64, 32)

    assert server.videos.delete(video.id).deleted
    for call in (server.videos.retrieve, server.videos.download_content, server.videos.delete):
        with pytest.raises(openai.NotFoundError):
            call(video.id)


def test_from_a_picture_with_the_models_own_arguments(server, tmp_path):
    extras = {"num_frames": 9, "flow_shift": 2.0, "negative_prompt": "blur"}
    video = made(server, input_reference=("first.png", png(noise())), extra_body=extras)
    assert_is_the_clients(server, video, tmp_path, image=noise(), **extras)


def test_progress_is_the_share_of_steps_and_the_thumbnail_is_the_latest_preview(server):
    with steering.hold("step", after=3) as gate:
        video = server.videos.create(prompt="a", extra_body={"num_inference_steps": 10, "preview_every": 1})
        gate.wait()
        eventually(lambda: server.videos.retrieve(video.id).progress == 30, PATIENCE)
        running = server.videos.retrieve(video.id)
        assert (running.status, running.preview_step, running.expires_at) == ("in_progress", 3, None)
        assert opened(server.videos.download_content(video.id, variant="thumbnail").read()).size == (32, 32)
        with pytest.raises(openai.ConflictError, match="in_progress"):
            server.videos.download_content(video.id)
    assert server.videos.poll(video.id, poll_interval_ms=20).status == "completed"


def test_a_job_outlives_its_connection_until_it_is_deleted(server, store):
    with server.new_http(server.key) as http:
        video_id = http.post(VIDEOS, data={"prompt": "a", "num_inference_steps": ENDLESS}).json()["id"]
    eventually(lambda: server.videos.retrieve(video_id).status == "in_progress", PATIENCE)
    server.videos.delete(video_id)
    assert_idle(server.client)
    assert not (store / video_id).exists()


def test_a_failure_is_a_status_and_its_cause_is_only_logged(server):
    steering.arm("decode", "raise", prompt="doomed")
    video = made(server, "doomed")
    assert (video.status, video.error.code) == ("failed", "server_error")
    assert video.seed is not None
    assert "injected" not in video.error.message
    server.wait_for(f"request {video.error.message.split()[1]}: .*injected fault in decode")


def test_the_list_has_pages_in_both_orders(server):
    newest = [made(server).id for _ in range(3)]
    page = server.videos.list(limit=2)
    assert ([video.id for video in page.data], page.has_more) == (newest[:0:-1], True)
    ascending = [video.id for video in server.videos.list(limit=2, order="asc")]
    assert ascending[-3:] == newest
    assert [video.id for video in server.videos.list(limit=1)] == ascending[::-1]
    server.videos.delete(newest[1])
    assert server.videos.list(after=newest[1]).data[0].id == newest[0]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"seconds": 1, "num_frames": 5}, "not both"),
        ({"seconds": 1000}, "max_frames"),
        ({"num_frames": 6}, "5 and 9"),
        ({"size": "50x32"}, "multiple of"),
        ({"input_reference": "first.png"}, "not read"),
        ({"input_reference[image_url]": "first.png"}, "not read"),
        ({"last_image": "last.png"}, "not read"),
        ({"image": "first.png"}, "input_reference"),
        ({"num_videos_per_prompt": 2}, "a request of its own"),
        ({"seed[]": 3}, "one value"),
        ({"seed": [3, 4]}, "one value"),
        ({"max_sequence_length": 2_000_000}, "over HTTP, max_sequence_length must be from -128 to 128"),
        ({"frames": 5}, "did you mean 'num_frames'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_and_leaves_no_record(server, fields, words):
    before = server.http.get(VIDEOS).json()
    assert words in refusal(server.http.post(VIDEOS, data={"prompt": "a"} | fields), 400).message
    assert server.http.get(VIDEOS).json()["first_id"] == before["first_id"]


def test_wrong_routes_bodies_and_ids(server, store):
    assert "/v1/videos" in refusal(server.http.post(GENERATIONS, json={"prompt": "a"}), 400).message
    assert "takes a form" in refusal(server.http.post(VIDEOS, json={"prompt": "a"}), 400).message
    clip = server.videos.download_content(made(server).id).read()
    as_picture = server.http.post(VIDEOS, data={"prompt": "a"}, files={"input_reference": clip})
    assert "input_reference is not a picture" in refusal(as_picture, 400).message
    (store / "video_mine").mkdir()
    for video_id in ("video_mine", "%2E%2E", "video_%00"):
        refusal(server.http.delete(f"{VIDEOS}/{video_id}"), 404)
    assert (store / "video_mine").exists()
    with server.new_http() as keyless:
        assert "calotype_stored_bytes" in keyless.get("/metrics").text


def test_servers_share_a_folder_and_it_outlasts_them(server, wan, store):
    with Server(wan, *HTTP, "--store-dir", store, "--max-steps", ENDLESS, "--drain-seconds", 1) as other:
        finished = made(other.until_ready())
        content = other.videos.download_content(finished.id).read()

        running = endless(other)
        eventually(lambda: server.videos.retrieve(running.id).status == "in_progress", PATIENCE)
        server.videos.delete(running.id)
        eventually(lambda: other.client.stats()["aborted"] == 1, PATIENCE)
        assert not (store / running.id).exists()

        cut_short = endless(other)
        other.process.terminate()
        assert other.process.wait(PATIENCE) == 0
    with Server(wan, *HTTP, "--store-dir", store) as restarted:  # it answers while its model loads
        assert restarted.videos.retrieve(finished.id) == finished
        assert restarted.videos.download_content(finished.id).read() == content
        assert restarted.videos.retrieve(cut_short.id).error.code == "interrupted"


def put(store, record, age=0, **files):
    folder = store / record["video"]["id"]
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, content in (files | {"record.json": json.dumps(record)}).items():
        Path(folder, name).write_text(content)
        os.utime(folder / name, (time.time() - age,) * 2)
    return folder.name


def test_records_of_version_1_of_a_killed_server_of_a_later_release_and_of_yesterday(server, store):
    stored = STORED_BY_VERSION_1["video"]
    video_id = put(store, STORED_BY_VERSION_1, **{"video.mp4": "frames"})
    assert server.http.get(f"{VIDEOS}/{video_id}").json().items() >= stored.items()
    assert server.videos.download_content(video_id).read() == b"frames"

    unfinished = {"version": 1, "video": stored | {"status": "in_progress"}}
    assert server.videos.retrieve(put(store, unfinished, lease="")).status == "in_progress"
    assert server.videos.retrieve(put(store, unfinished, age=61, lease="")).error.code == "interrupted"

    refusal(server.http.get(f"{VIDEOS}/{put(store, STORED_BY_VERSION_1 | {'version': 2})}"), 500)
    assert video_id not in [video.id for video in server.videos.list()]

    refusal(server.http.get(f"{VIDEOS}/{put(store, STORED_BY_VERSION_1, age=86_401)}"), 404)
    server.metric("stored_bytes")  # which tidies
    assert not (store / video_id).exists()


def test_a_video_that_has_been_called_interrupted_stays_so(server, store):
    video = endless(server)
    eventually(lambda: server.videos.retrieve(video.id).status == "in_progress", PATIENCE)
    server.process.send_signal(signal.SIGSTOP)
    try:
        for file in (store / video.id).iterdir():
            os.utime(file, (time.time() - 61,) * 2)
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert_idle(server.client)
    assert server.videos.retrieve(video.id).error.code == "interrupted"


def test_a_full_disk_gets_its_room_back(tmp_path, monkeypatch):
    store = Store(HttpOptions("wan", store_dir=tmp_path))
    key = Videos.new_id()

    def write_unless_full(path, content):
        if path.name == "second":
            raise OSError(errno.ENOSPC, "No space left on device")
        path.write_bytes(content)

    asyncio.run(store.begin(key, {"record": b"queued"}))
    monkeypatch.setattr(shelves, "write_file", write_unless_full)
    with pytest.raises(OSError, match="No space"):
        asyncio.run(store.finish(key, {"first": b"1", "second": b"2", "record": b"completed"}))
    assert {file.name: file.read_bytes() for file in (tmp_path / key).iterdir()} == {"lease": b"", "record": b"queued"}


def test_a_store_that_cannot_be_written_refuses_the_request_and_leaves_no_job(server, store):
    moved = store.rename(store.with_name("moved"))
    store.touch()
    try:
        refused = server.http.post(VIDEOS, data={"prompt": "a", "num_inference_steps": ENDLESS})
        assert refusal(refused, 503).code == "no_room"
        assert str(store) not in refused.text
        assert_idle(server.client)
    finally:
        store.unlink()
        moved.rename(store)


def test_a_full_store_drops_the_oldest_and_says_when_one_video_is_too_large(tight):
    ids = [made(tight).id for _ in range(8)]
    kept = [video.id for video in tight.videos.list(order="asc")]
    assert 0 < len(kept) < len(ids) and kept == ids[-len(kept) :]
    assert 0 < tight.metric("stored_bytes") <= 0.02 * 2**20
    large = made(tight, size="64x64", extra_body={"num_frames": 33})
    assert (large.status, large.error.code) == ("failed", "too_large")
    assert tight.videos.retrieve(ids[-1]).status == "completed"


@pytest.mark.parametrize(
    ("phases", "examples"),
    [("examples,fuzzing", 25), pytest.param("coverage,fuzzing,stateful", 100, marks=pytest.mark.full)],
)
def test_schemathesis_finds_no_server_error(tight, tmp_path, phases, examples):
    before = tight.client.stats()
    tight.fuzz(tmp_path, phases, examples, "--include-path-regex", f"{VIDEOS}|/health/live|/v1/models")
    assert_idle(tight.client)
    assert tight.client.stats()["completed"] > before["completed"], "no request got as far as the engine"
