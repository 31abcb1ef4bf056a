"""Rollouts: the noisy sampler, trajectories, and what else a trainer passes and gets."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import calotype
from calotype import InvalidRequestError, QueueFullError
from tests.support import (
    LARGE,
    LONG,
    PATIENCE,
    SMALL,
    assert_close,
    checkpoint,
    eventually,
    oracle,
    picture,
    shared_memory_of,
    steering,
    stock,
)
from tests.support.families import first_call, mask, stock_for
from tests.support.loras import lora_oracle, lora_tensors, make_lora
from tests.support.rollouts import NOISY, TOLERANCE, assert_trajectory_matches, step_distribution, trained

full = pytest.mark.full

CALL = SMALL | NOISY | {"prompt": "a fox", "seed": 3, "num_inference_steps": 4}
GUIDED = CALL | {"true_cfg_scale": 2.5, "negative_prompt": "blur"}
MIXED = [
    CALL,
    GUIDED | {"seed": 4, "width": 96, "noise_level": 0.3, "noisy_steps": (1, 3)},
    CALL | {"prompt": "rain", "num_images_per_prompt": 2, "num_inference_steps": 5, "noise_level": 1.2},
    CALL | {"image": picture(1), "output_resolution": 64},
]


def assert_same_trajectory(first, second):
    assert (first.latents - second.latents).abs().max() < 1e-4
    assert (first.log_probs - second.log_probs).abs().max() < 1e-5


def log_probs_by_transformer(transformer, trajectory, call):
    """From nothing but the trajectory, as a trainer has it."""

    def velocity(latents, timestep, embeds):
        tokens = latents.shape[1]
        slots = torch.cat([torch.zeros(1, embeds.shape[1]), torch.ones(1, tokens // 4)], dim=1).bool()
        shapes = [[(1, call["height"] // 16, call["width"] // 16)]]
        inputs = {"encoder_hidden_states": embeds, "img_shapes": shapes, "img_mask": slots, "return_dict": False}
        return transformer(latents, timestep=timestep[None] / 1000, **inputs)[0][:, -tokens:]

    log_probs = []
    for step, timestep in enumerate(trajectory.timesteps):
        latents = trajectory.latents[:, step]
        positive = velocity(latents, timestep, trajectory.prompt_embeds)
        negative = velocity(latents, timestep, trajectory.negative_prompt_embeds)
        guided = negative + call["true_cfg_scale"] * (positive - negative)
        mean, deviation = step_distribution(latents, guided, trajectory.sigmas, step, call["noise_level"])
        log_probs.append(torch.distributions.Normal(mean, deviation).log_prob(trajectory.latents[:, step + 1]).mean())
    return torch.stack(log_probs).detach()


def test_the_stock_transformer_gives_the_same_log_probabilities_and_another_does_not(calm, qwen):
    long_prompt = GUIDED | {"prompt": "so long that whole pages of it are cached " * 4}
    calm.generate(**long_prompt)
    hits = calm.stats()["prefix_hit_tokens"]
    trajectory = calm.generate(**long_prompt).trajectory
    assert calm.stats()["prefix_hit_tokens"] > hits
    assert trajectory.latents.shape == (1, 5, 16, 64) and trajectory.pooled_prompt_embeds is None
    same, other = stock(qwen).transformer, trained(qwen, 1)[0].transformer
    assert (log_probs_by_transformer(same, trajectory, GUIDED) - trajectory.log_probs[0]).abs().max() < TOLERANCE
    assert (log_probs_by_transformer(other, trajectory, GUIDED) - trajectory.log_probs[0]).abs().max() > 10 * TOLERANCE


def test_a_mixed_batch_gives_what_each_request_gives_alone(calm, qwen):
    *jobs, ordinary = steering.submit_together(calm, [*MIXED, SMALL | {"prompt": "plain", "seed": 0}])
    results = [job.result(PATIENCE) for job in jobs]
    assert max(map(len, steering.batches())) >= 4
    assert_close(ordinary.result(PATIENCE).images, oracle(qwen, "plain", seed=0, **SMALL))
    assert ordinary.result().trajectory is None
    for call, result in zip(MIXED, results, strict=True):
        assert_trajectory_matches(result, stock(qwen), call)
        assert_same_trajectory(calm.generate(**call).trajectory, result.trajectory)


def test_each_output_is_that_of_its_seed_with_or_without_the_trajectory(client):
    both = client.generate(**CALL, num_images_per_prompt=2)
    second = client.generate(**CALL | {"seed": 4, "return_trajectory": False})
    assert second.trajectory is None
    assert_close(second.images[0], both.images[1])


def test_the_steps_noise_is_the_same_with_given_latents_and_unlike_them(client):
    first = client.generate(**CALL).trajectory
    again = client.generate(**CALL, latents=first.latents[:, 0], noisy_steps=range(4)).trajectory
    assert_same_trajectory(again, first)
    assert again.latents[:, 1].std() < 1.2


def test_without_noise_it_is_the_ordinary_picture(client, qwen):
    ordinary = client.generate("a fox", seed=3, **SMALL | {"output_type": "latent"}).images
    for arguments in ({"noise_level": 0}, {"noise_level": 0, "noisy_steps": (0, 2)}, {}):
        result = client.generate("a fox", seed=3, return_trajectory=True, **SMALL, **arguments)
        assert_close(result.images, oracle(qwen, "a fox", seed=3, **SMALL))
        assert not result.trajectory.log_probs.any()
        assert_close(result.trajectory.latents[:, -1], ordinary)
    assert np.abs(client.generate("a fox", seed=3, noise_level=0.7, **SMALL).images - result.images).max() > 0.05


def test_one_that_is_overtaken_or_decoded_in_the_background_has_every_step(calm, qwen):
    call = CALL | LARGE | {"num_inference_steps": 3}
    with steering.hold("step", prompt="a fox", after=1) as gate:
        job = calm.submit(**call)
        gate.wait()
        urgent = calm.submit("urgent", **SMALL, priority=1)
    urgent.result(PATIENCE)
    assert_trajectory_matches(job.result(PATIENCE), stock(qwen), call)
    assert ["urgent"] in steering.batches()[2:-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"noise_level": -1}, "noise_level must be a number from 0"),
        ({"noise_level": float("nan")}, "noise_level must be a number"),
        ({"noisy_steps": (0, 2), "noise_level": None}, "noisy_steps needs noise_level"),
        ({"noisy_steps": (2, 2)}, "must have start < stop <= 4"),
        ({"noisy_steps": (0, 5)}, "must have start < stop <= 4"),
        ({"noisy_steps": (0, 1, 2)}, "must be a pair"),
        ({"noisy_steps": (-1, 2)}, r"noisy_steps\[0\] must be an integer from 0"),
        ({"return_trajectory": 1}, "True or False"),
        ({"scheduler": "UniPCMultistepScheduler"}, "brings its own sampler"),
        ({"sigmas": [1.0, 0.5, 0.5, 0.1]}, "sigmas that fall"),
        ({"seed": [1, 2]}, "seed lists 2 seeds and prompt lists 1"),
    ],
)
def test_refusals(client, arguments, message):
    with pytest.raises(InvalidRequestError, match=message):
        client.generate(**CALL | arguments)


def test_a_step_that_drowns_the_latents_is_named(client):
    call = CALL | {"sigmas": [0.999, 0.5, 0.2]}
    (warning,) = client.generate(**call).warnings
    assert "start noisy_steps after it" in warning
    assert client.generate(**call, noisy_steps=(1, 3)).warnings == []


def test_a_list_of_prompts_takes_a_list_of_seeds(client, qwen):
    for seeds in ([7, 2], np.array([7, 2]), torch.tensor([7, 2]), range(7, 0, -5)):
        results = client.generate(["a fox", "rain"], seed=seeds, **SMALL)
        assert [result.seeds for result in results] == [[7], [2]]
    assert_close(results[1].images, oracle(qwen, "rain", seed=2, **SMALL))


def test_a_notebook_shows_the_pictures_side_by_side(client):
    for output_type in ("pil", "np", "pt"):
        result = client.generate("a fox", seed=0, num_images_per_prompt=2, **SMALL | {"output_type": output_type})
        if output_type == "pil":
            expected = np.hstack(result.images)
        assert np.array_equal(Image.open(io.BytesIO(result._repr_png_())), expected)
    assert client.generate("a fox", **SMALL | {"output_type": "latent"})._repr_png_() is None
    video = calotype.Result(frames=[[picture(0), picture(1)]])
    assert np.array_equal(Image.open(io.BytesIO(video._repr_png_())), picture(0))
    assert calotype.Result(audios=np.zeros((1, 1, 8)))._repr_png_() is None


def test_a_lora_may_be_a_dict_of_tensors(calm, qwen, tmp_path):
    call = SMALL | {"prompt": "so long that whole pages of it are cached " * 4, "seed": 0}
    files = [make_lora(qwen, tmp_path / f"{seed}.safetensors", seed) for seed in (0, 1)]
    tensors = lora_tensors(qwen, 0)
    first, again = calm.generate([call["prompt"]] * 2, seed=0, lora=tensors, **SMALL)
    assert_close(first.images, lora_oracle(qwen, files[0], **call))
    assert_close(again.images, first.images)

    for name, tensor in lora_tensors(qwen, 1).items():  # as an optimiser does
        tensors[name].copy_(tensor)
    arrays = {name: np.asfortranarray(tensor) for name, tensor in tensors.items()}
    expected = lora_oracle(qwen, [(files[1], 0.5), files[0]], **call)
    for entry in ((tensors, 0.5), {"path": arrays, "scale": 0.5}):
        assert_close(calm.generate(**call, lora=[entry, files[0]]).images, expected)

    alphas = {name.replace("lora_A.weight", "alpha"): 2 for name in tensors if "lora_A" in name}
    assert_close(calm.generate(**call, lora=[tensors | alphas, files[0]]).images, expected)

    with pytest.raises(InvalidRequestError, match="given as tensors; pass them again"):
        calm.generate("a fox", **first.settings)
    with pytest.raises(InvalidRequestError, match=r"cannot use the LoRA tensors:\w+: .*lacks the factor"):
        calm.generate(**call, lora=dict(list(tensors.items())[:1]))
    with pytest.raises(InvalidRequestError, match="alpha must be a whole, dense tensor"):
        calm.generate(**call, lora=tensors | {"alpha": "four"})
    calm.collective_rpc("forget_loras")


def test_a_collective_call_takes_and_returns_tensors(calm):
    held_before = len(shared_memory_of("self"))
    tensor = torch.randn(3, 5).bfloat16().T
    array = np.arange(6, dtype=np.int16).reshape(2, 3)
    large = torch.ones(calm.info.config.max_message_bytes, dtype=torch.int16)
    sent = {"nested": [1, tensor, {"array": array}], "twice": tensor, "large": large, "empty": torch.zeros(0)}
    (answer,) = calm.collective_rpc("echo_unlogged", kwargs={"value": sent})
    assert answer["nested"][0] == 1 and answer["empty"].shape == (0,)
    assert torch.equal(answer["nested"][1], tensor) and torch.equal(answer["twice"], tensor)
    assert np.array_equal(answer["nested"][2]["array"], array) and torch.equal(answer["large"], large)
    assert torch.equal(calm.collective_rpc("echo_unlogged", args=[tensor], unique_reply_rank=0), tensor)
    for unsendable in (torch.eye(2).to_sparse(), np.array([None]), torch.zeros(2, dtype=torch.complex64)):
        with pytest.raises(ValueError, match="be sent"):
            calm.collective_rpc("echo_unlogged", args=[unsendable])
    with pytest.raises(ValueError, match=r"args=\[tensor\]"):
        calm.collective_rpc("echo_unlogged", args=tensor)
    with steering.hold("step") as gate:
        job = calm.submit("in the way", **SMALL)
        gate.wait()
        with pytest.raises(TimeoutError):
            calm.collective_rpc("echo_unlogged", timeout=0.1, args=[tensor])
    job.result(PATIENCE)
    eventually(lambda: len(shared_memory_of("self")) <= held_before)


def test_trajectories_count_against_the_limit_and_outlast_a_restart(qwen):
    with steering.start(qwen, max_held_mb=8) as client:
        with pytest.raises(InvalidRequestError, match=r"trajectory would take 7\.8 MiB.*max_held_mb=8"):
            client.submit("a fox", num_images_per_prompt=2, **LONG | NOISY)
        with steering.hold("step"):
            first = client.submit("a fox", **LONG | NOISY)
            with pytest.raises(QueueFullError, match="queued inputs and trajectories"):
                client.submit("a fox", **LONG | NOISY)
            steering.abort(client, first)
        eventually(lambda: client.stats()["held_bytes"] == 0)

        with steering.hold("step"):
            job = client.submit(**GUIDED)
            reserved = client.stats()["held_bytes"]
        undisturbed = job.result(PATIENCE).trajectory
        embeds = undisturbed.prompt_embeds.nbytes + undisturbed.negative_prompt_embeds.nbytes
        assert reserved == undisturbed.latents.nbytes + embeds

        steering.arm("step", "exit", after=2)
        assert_same_trajectory(client.generate(**GUIDED).trajectory, undisturbed)
        assert client.stats()["restarts"] == 1


@full
def test_inpainting_has_a_trajectory_only_without_noise():
    call = first_call("flux1", image=picture(1), mask_image=mask(), return_trajectory=True)
    with steering.start(checkpoint("flux1")) as client:
        with pytest.raises(InvalidRequestError, match="its steps have no log-probabilities"):
            client.generate(**call, noise_level=0.7)
        assert client.generate(**call).trajectory.latents.shape == (1, 3, 16, 64)
        repainted = first_call("flux1", image=picture(1), num_inference_steps=7, noisy_steps=(1, 3), **NOISY)
        assert_trajectory_matches(client.generate(**repainted), stock_for("flux1", repainted), repainted)


@full
def test_the_adapter_says_why_it_has_no_rollouts(qwen):
    with (
        calotype.Client(checkpoint("sd3"), device="cpu") as client,
        pytest.raises(InvalidRequestError, match="noise_level needs a native family"),
    ):
        client.generate("a fox", noise_level=0.7)


@full
def test_the_example_raises_its_reward():
    example = Path(calotype.__file__).parents[1] / "examples" / "grpo.py"
    printed = subprocess.check_output([sys.executable, example], text=True, timeout=6 * PATIENCE)
    before, after = (float(line.split()[-1]) for line in printed.splitlines() if "fresh seeds" in line)
    assert after > before + 0.1
