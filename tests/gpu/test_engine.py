"""End to end on a CUDA device."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import calotype
from tests.support import (
    QWEN,
    SMALL,
    assert_all_match,
    assert_close,
    assert_idle,
    assert_matches,
    assert_scheduler_matches,
    checkpoint,
    eventually,
    oracle,
    picture,
    stock,
)
from tests.support.checkpoints import load_pipeline
from tests.support.families import FAMILIES, assert_batch_matches, each_family, first_call, mix
from tests.support.loras import make_lora
from tests.support.random_loras import assembled_klein, assert_random_loras_match, by_hand
from tests.support.rollouts import NOISY, assert_trajectory_matches, trained

pytestmark = pytest.mark.gpu

EDIT = SMALL | {"image": picture(1), "output_resolution": 160, "true_cfg_scale": 2, "negative_prompt": "no"}


def test_bfloat16_is_as_near_to_float32_as_diffusers_is():
    model = checkpoint(size="bench")
    call = EDIT | {"latents": torch.randn(1, 16, 64, generator=torch.Generator().manual_seed(0))}
    exact = oracle(model, "a fox", seed=0, **call)
    theirs = oracle(load_pipeline(model, dtype=torch.bfloat16).to("cuda"), "a fox", seed=0, **call)
    with calotype.Client(model, gpu_memory_utilization=0.5) as client:
        stats = client.stats()
        assert (stats["device"], stats["dtype"], stats["fused_chains"]) == ("cuda:0", "bfloat16", True)
        assert stats["attention_backend"] in stats["attention_timings_ms"]
        assert stats["kv_pages_total"] > 512
        cold, cached = (client.generate("a fox", **call) for _ in range(2))
        for result in (cold, cached):
            assert np.abs(result.images - exact).mean() < 1.5 * np.abs(theirs - exact).mean()
        assert cold.peak_memory_mb > 0
        assert 0 < cold.timings["denoise"] < cold.timings["execution"]

        pool_bytes = stats["kv_pages_total"] * 6 * 64 * 2 * 512 * 2  # layers, tokens, K and V, width, bfloat16
        free = torch.cuda.mem_get_info()[0]
        client.sleep()
        assert torch.cuda.mem_get_info()[0] > free + pool_bytes
        client.wake_up()
        assert_close(client.generate("a fox", **call).images, cold.images)


def test_a_worker_that_restarts_during_a_sleep_leaves_the_gpu_free(qwen):
    call = SMALL | {"prompt": "a fox", "seed": 0, "output_type": "latent"}
    with calotype.Client(qwen, dtype="float32", kv_cache_pages=2**14) as client:  # a pool of 1.5 GiB
        client.sleep()
        free = torch.cuda.mem_get_info()[0]
        (worker,) = client.stats()["worker_pids"]
        os.kill(worker, signal.SIGKILL)
        eventually(lambda: worker not in client.stats()["worker_pids"])
        client.collective_rpc("ping")
        assert torch.cuda.mem_get_info()[0] > free - 2**29
        client.wake_up()
        assert_matches(client, qwen, **call)


def test_cuda_tensors_travel_by_handle_and_outlive_the_engine(qwen):
    latents = torch.randn(1, 16, 64, generator=torch.Generator().manual_seed(0))
    call = SMALL | {"output_type": "latent"}
    with calotype.Client(qwen, dtype="float32", kv_cache_pages=64) as client:
        result = client.generate("a fox", latents=latents.cuda(), output_device="cuda", **call)
        job = client.submit("a fox", output_device="cuda", **call | {"num_inference_steps": 1000})
        next(iter(job))
        assert job.latents().is_cuda
        job.abort()
        large = client.generate(
            "a fox", height=512, width=512, num_inference_steps=2, output_type="pt", output_device="cuda"
        )
        assert_idle(client)
        (worker,) = client.stats()["worker_pids"]
    assert not list(Path("/dev/shm").glob(f"torch_{worker}_*"))
    assert result.images.is_cuda and large.images.is_cuda and large.images.std() > 0.01
    assert_close(result.images.cpu(), oracle(qwen, "a fox", seed=0, latents=latents, **call))


@pytest.mark.parametrize(
    "size", ["data_parallel_size", "tensor_parallel_size", "sequence_parallel_size", "cfg_parallel_size"]
)
def test_two_gpus(qwen, size):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    # Latents, and no reference: cuDNN's float32 convolutions are TF32, in diffusers as here.
    call = SMALL | {"true_cfg_scale": 2, "negative_prompt": "no", "output_type": "latent", "prompt": "a fox " * 20}
    with calotype.Client(qwen, dtype="float32", kv_cache_pages=64, **{size: 2}) as client:
        for _ in ("cold", "cached"):
            assert_all_match(client, qwen, [call | {"seed": seed} for seed in range(4)])


def test_single_files_a_merged_lora_and_every_kind_of_unmerged_one(qwen, tmp_path):
    call = SMALL | {"prompt": "a fox", "seed": 0, "output_type": "latent"}
    with by_hand(checkpoint("flux2-klein")) as pipeline:
        assembled = assembled_klein(pipeline, tmp_path)
        expected = oracle(pipeline, **call)
    with calotype.Client(checkpoint("flux2-klein"), dtype="float32", **assembled) as client:
        assert_close(client.generate(**call).images, expected)
    with calotype.Client(qwen, dtype="float32", kv_cache_pages=64) as client:
        assert_random_loras_match(client, QWEN, tmp_path, files=2, output_type="latent")
        flow = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
        assert_scheduler_matches(client, qwen, call, {"scheduler": "UniPCMultistepScheduler"}, flow)


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_each_task_matches_and_steps_without_waiting_for_the_device(family):
    options = {"attention_backend": "cudnn", "diffusion_model_runner_cls": "tests.gpu.strict_runner.StrictRunner"}
    with calotype.Client(checkpoint(family), dtype="float32", cuda_graphs=False, **options) as client:
        assert_batch_matches(client, family, [call | {"output_type": "latent"} for call in mix(family)])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", each_family(QWEN, "flux2-klein"))
def test_graphs_give_the_eager_result_across_prompts_sizes_loras_and_a_sleep(family, dtype, tmp_path):
    model = checkpoint(family)
    lora = make_lora(model, tmp_path / "lora.safetensors")
    first = first_call(family, num_inference_steps=5, output_type="latent")
    changes = [{}, {"prompt": "a hen"}, {"prompt": "a cat", "seed": 3}, {"width": 32}, {"lora": lora}, {}]
    results = {}

    def latents(client, **change):
        result = client.generate(**first | change)
        return (result.frames if result.images is None else result.images).float()

    for graphs in (False, True):
        options = {"cuda_graphs": graphs, "diffusion_model_runner_cls": "tests.gpu.strict_runner.CountingRunner"}
        with calotype.Client(model, dtype=dtype, kv_cache_pages=256, **options) as client:
            results[graphs] = [latents(client, **change) for change in changes]
            client.sleep()
            client.wake_up()
            results[graphs].append(latents(client))
            (replays,) = client.collective_rpc("replays")
            assert (replays["count"] > 10, replays["failed"]) == (graphs, [])
    for eager, replayed in zip(results[False], results[True], strict=True):
        assert (replayed - eager).norm() <= (1e-4 if dtype == "float32" else 5e-2) * eager.norm()


def test_a_decode_that_cannot_fit_is_refused_and_the_pool_makes_room_for_one_that_can(qwen):
    runner = "tests.gpu.strict_runner.StrictRunner"
    options = {"attention_backend": "torch", "kv_cache_pages": 2**14, "diffusion_model_runner_cls": runner}
    with calotype.Client(qwen, **options) as client:  # a pool of 768 MiB
        client.collective_rpc("leave_room", args=(16 * 2**20,))
        client.generate("a fox", height=1024, width=1024, num_inference_steps=1)
        assert client.stats()["kv_pages_total"] == 1
        with pytest.raises(calotype.GenerationError, match="would run out of memory in the decode"):
            client.generate("a fox", height=4096, width=4096, num_inference_steps=1000)


@pytest.mark.parametrize("offload", ["none", "blocks"])
def test_a_trainer_keeps_everything_on_the_gpu(qwen, offload):
    call = EDIT | NOISY | {"prompt": "a fox", "seed": 0}
    pipeline, tensors = trained(qwen, 1)
    with calotype.Client(qwen, dtype="float32", offload=offload) as client:
        result = client.generate(**call, output_device="cuda")
        assert all(tensor.is_cuda for tensor in vars(result.trajectory).values() if tensor is not None)
        assert_trajectory_matches(result, stock(qwen), call)

        on_gpu = {name: tensor.cuda() for name, tensor in tensors.items()}
        client.update_weights(on_gpu)
        for tensor in on_gpu.values():
            tensor.zero_()
        assert client.stats()["kept_weight_bytes"] == 0
        assert_trajectory_matches(client.generate(**call), pipeline, call)

        os.kill(client.stats()["worker_pids"][0], signal.SIGKILL)
        assert "given as CUDA tensors" in client.wait_closed()
