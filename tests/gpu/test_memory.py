"""Offload and quantisation on a CUDA device."""

import pytest
import torch

import calotype
from calotype.attention import fp8_checks
from calotype.memory.host import pinned_copy
from tests.support import SMALL, assert_all_match, assert_close, assert_matches, checkpoint, oracle
from tests.support.checkpoints import example_call
from tests.support.quantising import quantised_stock, saved_as_gguf

pytestmark = pytest.mark.gpu

# Latents, and no reference: cuDNN's float32 convolutions are TF32, in diffusers as here.
CALL = SMALL | {"prompt": "a fox", "seed": 0, "output_type": "latent"}


def test_host_copies_are_pinned_and_can_be_pinned_again():
    for _ in range(3):  # the same pages come back, which fails if they were not released
        assert pinned_copy(torch.ones(2**20, device="cuda")).is_pinned()


def test_offloaded_blocks_give_diffusers_latents_without_a_host_wait():
    model = checkpoint(size="bench")
    options = {"dtype": "float32", "diffusion_model_runner_cls": "tests.gpu.strict_runner.StrictRunner"}
    with calotype.Client(model, offload="blocks", attention_backend="cudnn", **options) as client:
        assert_matches(client, model, **CALL | {"num_inference_steps": 6})
        assert_all_match(client, model, [CALL | {"prompt": f"fox {seed}", "seed": seed} for seed in range(6)])
        client.sleep()
        client.wake_up()
        assert_matches(client, model, **CALL)


def test_fp8_is_as_near_to_float32_as_the_plain_reference():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 units")
    assert fp8_checks.use_checked_chains(torch.device("cuda", 0), torch.bfloat16)
    model = checkpoint(size="bench")
    call = CALL | {"latents": torch.randn(1, 16, 64, generator=torch.Generator().manual_seed(0))}
    exact = oracle(model, **call)
    plain = oracle(quantised_stock(model, "fp8", activations=True), **call)
    with calotype.Client(model, quantization="fp8", kv_cache_pages=64) as client:
        assert client.stats()["fp8_products"]
        ours = client.generate(**call).images.float().numpy()
    assert abs(ours - exact).mean() < 1.5 * abs(plain - exact).mean()


@pytest.mark.full
@pytest.mark.parametrize("options", [{}, {"compile": True}, {"family": "diffusers"}], ids=str)
def test_two_experts_in_int8_and_gguf(options, tmp_path):
    pytest.importorskip("gguf")
    model, call = checkpoint("wan2.2"), example_call("wan2.2") | {"seed": 0, "output_type": "latent"}
    reference = quantised_stock(model, "int8")
    file, values = saved_as_gguf(reference.transformer.state_dict(), tmp_path / "a.gguf", lambda name: "Q5_0")
    reference.transformer.load_state_dict(values)
    options = options | {"dtype": "float32", "offload": "blocks", "components": {"transformer": file}}
    with calotype.Client(model, quantization="int8", **options) as client:
        assert_close(client.generate(**call).frames, oracle(reference, **call))
