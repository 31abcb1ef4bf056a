"""End to end on a CUDA device."""

import numpy as np
import pytest
import torch

import calotype
from tests.checkpoints import load_pipeline
from tests.support import SMALL, assert_all_match, assert_close, assert_idle, checkpoint, oracle, picture

pytestmark = pytest.mark.gpu

EDIT = SMALL | {"image": picture(1), "output_resolution": 160, "true_cfg_scale": 2, "negative_prompt": "no"}


def test_bfloat16_with_triton_is_as_near_to_float32_as_diffusers_is():
    model = checkpoint(size="bench")
    call = EDIT | {"latents": torch.randn(1, 16, 64, generator=torch.Generator().manual_seed(0))}
    exact = oracle(model, "a fox", seed=0, **call)
    theirs = oracle(load_pipeline(model, dtype=torch.bfloat16).to("cuda"), "a fox", seed=0, **call)
    with calotype.Client(model, gpu_memory_utilization=0.5) as client:
        stats = client.stats()
        assert (stats["device"], stats["dtype"], stats["attention_backend"]) == ("cuda:0", "bfloat16", "triton")
        assert stats["kv_pages_total"] > 512
        cold, cached = (client.generate("a fox", **call) for _ in range(2))
        for result in (cold, cached):
            assert np.abs(result.images - exact).mean() < 1.5 * np.abs(theirs - exact).mean()
        assert cold.peak_memory_mb > 0

        free = torch.cuda.mem_get_info()[0]
        client.sleep()
        assert torch.cuda.mem_get_info()[0] > free + 2**30
        client.wake_up()
        assert_close(client.generate("a fox", **call).images, cold.images)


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
