"""The public API as a program meets it."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile

import numpy as np
import pytest
import torch
from PIL import Image

import calotype
from tests.support import (
    LONG,
    SMALL,
    assert_close,
    assert_idle,
    eventually,
    is_gone,
    oracle,
    shared_memory_of,
    steering,
    stock,
)


def test_a_three_line_script_leaves_nothing_behind(qwen, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import calotype, sys\n"
        f"with calotype.Client({str(qwen)!r}, device='cpu') as client: stats = client.stats(); "
        "client.generate('a fox', height=32, width=32, num_inference_steps=2).images[0].save('fox.png')\n"
        "import os, json; print(json.dumps([[stats['engine_pid'], *stats['worker_pids']], 'torch' in sys.modules, "
        "[os.path.exists(f'/proc/{pid}') for pid in stats['worker_pids']], os.listdir(os.environ['TMPDIR']), "
        "[to for n in os.listdir('/proc/self/fd') if 'memfd' in (to := os.path.realpath(f'/proc/self/fd/{n}'))]]))\n"
    )
    with tempfile.TemporaryDirectory() as private:
        done = subprocess.run(
            [sys.executable, script], cwd=tmp_path, env=os.environ | {"TMPDIR": private}, capture_output=True, text=True
        )
    assert (done.returncode, done.stderr) == (0, "")
    pids, loaded_torch, alive, files, memory = json.loads(done.stdout)
    assert (loaded_torch, alive, [name for name in files if "calotype" in name], memory) == (False, [False], [], [])
    assert all(map(is_gone, pids))
    assert Image.open(tmp_path / "fox.png").size == (32, 32)


def test_results_are_released_once_read(client):
    stats = client.stats()
    processes = (os.getpid(), stats["engine_pid"], *stats["worker_pids"])
    before = [len(shared_memory_of(pid)) for pid in processes]
    client.generate("a fox", image=np.zeros((40, 40), np.uint8), output_resolution=64, **SMALL)
    eventually(lambda: all(len(shared_memory_of(pid)) <= count for pid, count in zip(processes, before, strict=True)))


def test_a_random_seed_is_reported_and_each_output_can_be_made_again(client):
    first, second = (client.generate("a fox", num_images_per_prompt=2, **SMALL) for _ in range(2))
    assert first.seeds == [first.seeds[0], first.seeds[0] + 1] != second.seeds
    assert_close(client.generate("a fox", seed=first.seeds[1], **SMALL).images[0], first.images[1])
    assert first.frames is first.audios is None


def test_a_list_of_prompts_gives_a_list_of_results(client, qwen):
    guided = SMALL | {"true_cfg_scale": 2, "seed": 4}
    results = client.generate(["a fox", "a very small hen"], negative_prompt=["dog", "cat"], **guided)
    for result, prompt, negative in zip(results, ("a fox", "a very small hen"), ("dog", "cat"), strict=True):
        assert_close(result.images, oracle(qwen, prompt, negative_prompt=negative, **guided))
    assert client.generate([]) == []


def test_events_previews_and_leaving_the_loop_early(client, qwen):
    call = SMALL | {"num_inference_steps": 6, "seed": 0}
    job = client.submit("a fox", preview_every=2, **call)
    first = next(iter(job))
    events = [first, *job]
    assert [(event.step, event.total_steps) for event in events] == [(step, 6) for step in range(1, 7)]
    assert [event.step for event in events if event.preview] == [2, 4]
    assert_close(job.result().images, oracle(qwen, "a fox", **call))

    # The estimate after step 2 is where a schedule that jumps from there to the end arrives.
    pipeline, latents = stock(qwen), []

    def keep(pipeline, step, timestep, tensors):
        latents.append(tensors["latents"])
        return {}

    oracle(pipeline, "a fox", callback_on_step_end=keep, **call)
    sigmas = pipeline.scheduler.sigmas
    estimate = latents[0] - sigmas[1] * (latents[1] - latents[0]) / (sigmas[2] - sigmas[1])
    mean, std = (torch.tensor(pipeline.vae.config[f"latents_{name}"]) for name in ("mean", "std"))
    with torch.no_grad():
        pixels = pipeline.vae.decode((estimate * std + mean).transpose(1, 2).reshape(1, 64, 1, 4, 4)).sample[0, :, 0]
    assert np.abs(np.asarray(events[1].preview) - (pixels.permute(1, 2, 0).numpy() + 1) * 127.5).max() < 1


def test_timeout_latents_and_abort(client):
    with steering.hold("step", after=1):
        job = client.submit("a fox", **LONG)
        next(iter(job))
        with pytest.raises(TimeoutError, match="still running"):
            job.result(timeout=0.01)
    earlier = job.latents()
    assert earlier.shape == (1, 16, 64)
    eventually(lambda: not torch.equal(earlier, job.latents()))
    job.abort()
    with pytest.raises(calotype.DiffusionRequestAbortedError):
        job.result()
    assert (job.done(), job.latents()) == (True, None)
    assert_idle(client)


def test_the_async_client_mirrors_it(client, qwen):
    async def main():
        async with calotype.AsyncClient.connect(client.address) as joined:
            job = await joined.submit("a fox", seed=1, **SMALL)
            steps = [event.step async for event in job]
            results = [await job.result(), *await joined.generate(["a fox"], seed=1, **SMALL)]
            with pytest.raises(calotype.InvalidRequestError):
                await joined.submit("a fox", height=1)
            return steps, results, await joined.collective_rpc("ping"), await joined.stats()

    steps, results, ranks, stats = asyncio.run(main())
    assert (steps, ranks, stats["engine_pid"]) == ([1, 2, 3], [0], client.stats()["engine_pid"])
    for result in results:
        assert_close(result.images, oracle(qwen, "a fox", seed=1, **SMALL))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hieght": 64}, "did you mean 'height'"),
        ({"steps": 3}, "num_inference_steps"),
        ({"generator": torch.Generator()}, "seed=N"),
        ({"callback_on_step_end": print}, "submit"),
        ({"return_dict": False}, "Result"),
        ({"height": 100}, "height must be a multiple of 32, not 100; the nearest valid sizes are 96 and 128"),
        ({"output_type": "jpeg"}, "output_type must be 'pil' or 'np' or 'pt' or 'latent'"),
        ({"num_inference_steps": 0}, "num_inference_steps must be an integer from 1 to 1000"),
        ({"sigmas": [2.0]}, r"sigmas\[0\] must be a number from 0 to 1"),
        ({"latents": torch.zeros(1, 4, 64)}, r"latents must be one tensor of shape \(1, 16, 64\)"),
        ({"prompt_embeds": torch.zeros(1, 4, 32)}, "give either prompt or prompt_embeds, not both"),
        ({"quality": "best"}, "quality must be 'exact' or 'fast'"),
        ({"priority": "high"}, "priority must be an integer"),
        ({"preview_every": 1}, r"needs submit\(\)"),
    ],
)
def test_an_invalid_request_names_the_argument_and_what_is_allowed(client, arguments, message):
    with pytest.raises(calotype.InvalidRequestError, match=message):
        client.generate("a fox", **SMALL | arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_seqs": 2}, "did you mean 'max_num_seqs'"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"max_num_seqs": True}, "max_num_seqs must be a positive integer"),
        ({"device": "tpu"}, "device must be"),
    ],
)
def test_an_invalid_option_is_refused_before_anything_starts(qwen, options, message):
    with pytest.raises(calotype.InvalidRequestError, match=message):
        calotype.Client(qwen, **options)


@pytest.mark.parametrize("output_type", ["pil", "np", "pt"])
def test_saved_pictures_carry_their_recipe(client, tmp_path, output_type):
    result = client.generate("un été 狐", seed=8, num_images_per_prompt=2, **SMALL | {"output_type": output_type})
    paths = result.save(tmp_path / "new" / "fox.png")
    assert [path.name for path in paths] == ["fox-0.png", "fox-1.png"]
    saved = Image.open(paths[1])
    assert (saved.text["prompt"], saved.text["seed"]) == ("un été 狐", "9")
    again = client.generate(saved.text["prompt"], **json.loads(saved.text["settings"]) | {"output_type": "pil"})
    assert np.abs(np.asarray(again.images[0], int) - np.asarray(saved, int)).max() <= 1
    assert Image.open(result.save(tmp_path / "fox.jpg")[0]).format == "JPEG"
    with pytest.raises(FileExistsError):
        result.save(tmp_path / "fox.jpg", overwrite=False)
    with pytest.raises(calotype.InvalidRequestError, match=r"end the name in \.png"):
        result.save(tmp_path / "fox.mp4")


def test_a_list_that_cannot_run_says_why(client):
    with pytest.raises(calotype.InvalidRequestError, match=r"prompt\[1\]: prompt must not contain"):
        client.generate(["a fox", "<|image_pad|>"], **SMALL)
    with pytest.raises(calotype.InvalidRequestError, match="1025 prompts and max_queue_size is 1024"):
        client.generate(["a fox"] * 1025, **SMALL)
    with pytest.raises(calotype.InvalidRequestError, match="did you mean 'true_cfg_scale'"):
        client.generate("a fox", guidance_scale=3)
    assert_idle(client)
