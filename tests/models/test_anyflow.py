"""AnyFlow FAR against stock diffusers, and its stream of chunks."""

import contextlib
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import calotype
from tests.support import (
    assert_close,
    assert_idle,
    assert_matches,
    checkpoint,
    eventually,
    load_stock,
    oracle,
    steering,
)
from tests.support.loras import make_lora
from tests.support.video import (
    ANYFLOW_MIX,
    assert_lora_matches,
    assert_mix_matches,
    expected,
    random,
    start,
)

FOX = ANYFLOW_MIX[0]
SHORT = FOX | {"num_frames": 13, "chunk_partition": [1, 1, 2]}
CHUNK_FRAMES = [1, 8, 4, 4, 4]
PAGES = 24  # a guided request with 512 text tokens takes 18

SLOW_READER = """
import os, signal, sys
import calotype, numpy

with calotype.Client.connect(sys.argv[1]) as client:
    job = client.submit(**{call})
    os.kill(os.getpid(), signal.SIGSTOP)
    numpy.savez(sys.argv[2], *(event.frames for event in job if event.frames is not None))
"""


@pytest.fixture(scope="module")
def model():
    return checkpoint("anyflow-far")


@pytest.fixture(scope="module")
def client(model):
    with start(model, kv_cache_pages=PAGES) as client:
        yield client


def chunks_of(events):
    return [event.frames for event in events if event.frames is not None]


def assert_streams(job, chunks, reference, lengths=CHUNK_FRAMES):
    assert [chunk.shape[1] for chunk in chunks] == lengths
    assert np.array_equal(np.concatenate(chunks, axis=1), job.result().frames)
    assert_close(job.result().frames, reference)


def test_the_first_chunk_arrives_before_the_second_is_denoised(client, model):
    with steering.hold("step", chunk=1) as gate:
        job = client.submit(**FOX)
        events = iter(job)
        early = [next(events), next(events)]
        gate.wait()
        assert [event.frames is not None for event in early] == [False, True]
        assert not job.done()
    everything = [*early, *events]
    assert [(event.step, event.total_steps) for event in everything] == [(step, 10) for step in range(1, 11)]
    assert_streams(job, chunks_of(everything), expected(model, **FOX))


def test_streams_share_forwards(client, model):
    assert assert_mix_matches(client, model, ANYFLOW_MIX) > 1
    assert_idle(client)


def test_a_reader_that_has_stopped_holds_up_nobody_and_loses_nothing(client, model, tmp_path):
    command = [sys.executable, "-c", SLOW_READER.format(call=FOX), client.address, tmp_path / "chunks.npz"]
    with contextlib.ExitStack() as stack:
        with steering.hold("step"):  # so that no chunk is made while it can still read
            reader = stack.enter_context(subprocess.Popen(command))
            stack.callback(reader.send_signal, signal.SIGCONT)
            eventually(lambda: psutil.Process(reader.pid).status() == psutil.STATUS_STOPPED)
        assert_close(client.submit(**FOX).result(120).frames, expected(model, **FOX))
        assert_idle(client)
    chunks = list(np.load(tmp_path / "chunks.npz").values())
    assert [chunk.shape[1] for chunk in chunks] == CHUNK_FRAMES
    assert_close(np.concatenate(chunks, axis=1), expected(model, **FOX))


def test_a_history_of_several_pages(client, model):
    assert_matches(client, model, **FOX | {"height": 96, "width": 128, "num_inference_steps": 1})


@pytest.mark.parametrize(
    "arguments", [{"sigmas": [0.9, 0.3, 0.0]}, {"timesteps": [950, 400], "use_mean_velocity": False}], ids=str
)
def test_own_schedules(client, model, arguments):
    assert_matches(client, model, **SHORT | arguments)


def test_a_single_chunk_is_the_start_of_a_longer_video(client, model):
    """Diffusers itself fails on one chunk."""
    noise = random(1, 16, 4, 4, 6)
    call = {name: value for name, value in SHORT.items() if name != "prompt"} | {"prompt_embeds": random(1, 9, 32)}
    single = client.generate(**call | {"num_frames": 1, "chunk_partition": [1]}, latents=noise[:, :, :1])
    assert_close(single.frames, oracle(model, **call, latents=noise)[:, :1])


def test_a_context_video_comes_with_the_first_chunk(client, model):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 32, 48, 3), dtype=np.uint8)
    array = pixels[None].astype(np.float32) / 255
    tensor = torch.from_numpy(array).movedim(-1, 2)
    reference = oracle(model, **FOX, video=tensor)
    for video in (tensor, array, [Image.fromarray(frame) for frame in pixels]):
        job = client.submit(**FOX, video=video)
        assert_streams(job, chunks_of(job), reference, [13, 4, 4])
    assert_matches(client, model, **SHORT, video=random(1, 1, 3, 50, 40).sigmoid(), output_type="pt")


def test_context_latents_that_end_inside_a_chunk(client, model):
    context = random(1, 2, 16, 4, 6)
    assert_matches(client, model, **FOX, video_latents=context, num_videos_per_prompt=2, output_type="latent")


def test_chunks_as_pictures_with_previews_between(client, model):
    job = client.submit(**FOX, output_type="pil", preview_every=1)
    events = list(job)
    frames = [frame for chunk in chunks_of(events) for frame in chunk[0]]
    assert np.abs(np.asarray(frames) - 255 * expected(model, **FOX)[0]).max() <= 1
    assert [event.preview and event.preview.size for event in events] == [(48, 32), None] * 5

    # A last step from 0 to 0 changes nothing, so the preview before it is a finished frame.
    job = client.submit(**SHORT, sigmas=[1.0, 0.0], output_type="pil", preview_every=1)
    previews = [event.preview for event in job if event.preview]
    assert np.array_equal(previews, np.asarray(job.result().frames[0])[[0, 4, 8]])


def test_tiled_chunks_match_diffusers_tiling(client, model):
    call, tiled = SHORT | {"height": 16, "width": 272, "num_inference_steps": 1}, load_stock(model)
    tiled.vae.enable_tiling()
    reference = oracle(tiled, **call)
    assert_close(client.generate(**call, vae_tiling=True).frames, reference)
    assert np.abs(client.generate(**call).frames - reference).max() > 0.01


def test_fast_quality_approximates_and_leaves_its_neighbour_exact(client, model):
    call = FOX | {"sigmas": [1.0, 0.997, 0.5, 0.2]}  # random weights change much with time, so one step is tiny
    with steering.hold("step"):
        fast, exact = client.submit(**call, quality="fast"), client.submit(**call)
    assert_close(exact.result().frames, expected(model, **call))
    assert 1e-4 < np.abs(fast.result().frames - exact.result().frames).mean() < 0.05


def test_lora(client, model, tmp_path):
    assert_lora_matches(client, model, make_lora(model, tmp_path / "style.safetensors"), FOX)


def test_a_decode_is_repeated_after_running_out_of_memory(client, model):
    steering.arm("decoded", "run out of memory", chunk=2)
    job = client.submit(**FOX)
    assert_streams(job, chunks_of(job), expected(model, **FOX))
    assert [call.chunks[0] for call in steering.calls("decoded")] == [0, 1, 2, 2, 3, 4]


def test_a_preempted_stream_rebuilds_its_history(client, model):
    guided = FOX | {"max_sequence_length": 512, "guidance_scale": 2}
    slow, urgent = (guided | {"prompt": prompt, "negative_prompt": prompt[::-1]} for prompt in ("ab", "cd"))
    with steering.hold("step", chunk=3) as gate:
        job = client.submit(**slow)
        gate.wait()
        other = client.submit(**urgent, priority=1)
    assert_streams(job, chunks_of(job), expected(model, **slow))
    other.result()
    assert [prompt for prompt, _ in steering.encodings()][:3] == ["ab", "cd", "ab"]  # ageing may swap again
    assert_idle(client)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_frames": 9}, "3 latent frames, and chunk_partition adds up to 6; pass num_frames=21"),
        ({"chunk_partition": [6, 0]}, r"chunk_partition\[1\] must be an integer from 1"),
        ({"height": 16}, "height and width must be at least 32"),
        ({"use_kv_cache": False}, "use_kv_cache must be True"),
        ({"sigmas": [1.0], "timesteps": [900]}, "give sigmas or timesteps, not both"),
        ({"video": torch.ones(1, 4, 3, 8, 8)}, "the frame count of video must be a multiple of 4 plus 1"),
        ({"video": torch.ones(1, 5, 8, 8, 3)}, r"video must be one tensor of shape \(any, any, 3, any, any\)"),
        ({"video": np.ones((1, 5, 8, 8, 3), np.uint8)}, "video must hold floats"),
        ({"video": torch.ones(1, 21, 3, 8, 8)}, "nothing is left to generate"),
        ({"video_latents": torch.ones(2, 1, 16, 4, 6)}, "video_latents holds 2 videos"),
        ({"video": torch.ones(1, 1, 3, 8, 8), "video_latents": torch.ones(1, 1, 16, 4, 6)}, "not both"),
    ],
)
def test_bad_requests_are_refused(client, arguments, message):
    with pytest.raises(calotype.InvalidRequestError, match=message):
        client.submit(**FOX | arguments)


def test_a_stream_whose_worker_dies_repeats_no_chunk(client, model):
    (worker,) = client.stats()["worker_pids"]
    with steering.hold("step", chunk=3) as gate:
        job = client.submit(**FOX)
        gate.wait()
        os.kill(worker, signal.SIGKILL)
    events = list(job)
    assert [event.step for event in events] == list(range(1, 11))
    assert_streams(job, chunks_of(events), expected(model, **FOX))
    assert client.stats()["worker_pids"] != [worker]


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"attention_backend": "triton"}, marks=pytest.mark.full),
        pytest.param({"attention_backend": "cudnn"}, marks=pytest.mark.full),
        pytest.param({"step_execution": False, "request_batch_max_wait_ms": 500}, marks=pytest.mark.full),
    ],
    ids=["triton", "cudnn", "request-mode"],
)
def test_alone_and_in_a_mixed_batch(model, options):
    with start(model, **options) as client:
        job = client.submit(**FOX)
        assert_streams(job, chunks_of(job), expected(model, **FOX))
        # Whole requests share a cycle only if they have one schedule, and neither doubles the other's cost.
        calls = [FOX, FOX | {"seed": 2, "width": 32}] if "step_execution" in options else ANYFLOW_MIX
        assert assert_mix_matches(client, model, calls) > 1
