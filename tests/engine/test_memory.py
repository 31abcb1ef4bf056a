"""Running out of memory, and output that is not finite. The `calm` fixture checks that memory comes back."""

import numpy as np
import pytest

import calotype
from tests.support import LARGE, PATIENCE, SMALL, assert_close, assert_matches, media, oracle, steering, stock

OOM = "run out of memory"
STAGES = [("encode", SMALL), ("step", SMALL), ("decode", SMALL), ("decode", LARGE)]


def test_a_batch_that_does_not_fit_is_halved_until_it_does(calm, qwen):
    steering.arm("step", OOM, min_batch=2, times=None)
    calls = [{"prompt": f"fox {index}", "seed": index, **SMALL} for index in range(4)]
    for job, call in zip(steering.submit_together(calm, calls), calls, strict=True):
        assert_close(media(job.result(PATIENCE)), oracle(qwen, **call))
    assert {len(call.prompts) for call in steering.calls("step", prompt="fox 0")} == {4, 2, 1}


@pytest.mark.parametrize(("stage", "size"), STAGES)
def test_a_passing_shortage_is_not_the_callers_problem(calm, qwen, stage, size):
    order = steering.arm(stage, OOM)
    assert_matches(calm, qwen, "a fox", **size)
    assert order.strikes


@pytest.mark.parametrize(("stage", "size"), STAGES)
def test_the_pool_shrinks_before_a_request_fails(calm, qwen, stage, size):
    assert_matches(calm, qwen, "before", **SMALL)
    usual_pages = calm.stats()["kv_pages_total"]
    steering.arm(stage, OOM, prompt="giant", times=2)  # each stage has two tries beside the usual pool
    job = calm.submit("giant", seed=0, **size)
    assert [event.step for event in job] == list(range(1, size["num_inference_steps"] + 1))
    assert_close(media(job.result(PATIENCE)), oracle(qwen, "giant", seed=0, **size))
    assert calm.stats()["kv_pages_total"] == 1
    assert_matches(calm, qwen, "after", **SMALL)
    assert calm.stats()["kv_pages_total"] == usual_pages


def test_tiling_is_not_advised_to_a_request_that_has_it(calm):
    steering.arm("decode", OOM, prompt="giant", times=None)
    with pytest.raises(calotype.GenerationError, match=r"GiB\); use a smaller size"):
        calm.generate("giant", vae_tiling=True, **SMALL)


@pytest.mark.parametrize(("stage", "size"), STAGES)
def test_only_the_request_that_cannot_fit_alone_fails(calm, qwen, stage, size):
    steering.arm(stage, OOM, prompt="giant", times=None)
    small = {"prompt": "neighbour", "seed": 1, **SMALL}
    giant, neighbour = steering.submit_together(calm, [{"prompt": "giant", **size}, small])
    advice = {"encode": "smaller reference", "step": "smaller size", "decode": "vae_tiling=True"}[stage]
    with pytest.raises(calotype.GenerationError, match=f"{size['width']}x{size['height']}.*20.00 GiB.*{advice}"):
        giant.result(PATIENCE)
    assert_close(media(neighbour.result(PATIENCE)), oracle(qwen, **small))


@pytest.mark.parametrize("output_type", ["pil", "latent"])
def test_latents_that_overflow_give_an_error_and_no_black_picture(calm, output_type):
    steering.arm("step", "spoil the latents", after=1)
    with pytest.raises(calotype.GenerationError, match="NaN or infinite"):
        calm.generate("a fox", **SMALL | {"output_type": output_type})


def test_nan_reaches_neither_a_neighbour_nor_the_next_user_of_its_pages(calm, qwen):
    embeds = np.full((1, 64, stock(qwen).transformer.config.context_in_dim), np.nan, np.float32)
    healthy = {"prompt": "beside NaN", "seed": 1, **SMALL}
    spoilt, neighbour = steering.submit_together(calm, [{"prompt_embeds": embeds, **SMALL}, healthy])
    with pytest.raises(calotype.GenerationError, match="NaN or infinite"):
        spoilt.result(PATIENCE)
    assert_close(media(neighbour.result(PATIENCE)), oracle(qwen, **healthy))
    assert_matches(calm, qwen, "after NaN", **SMALL)
