"""One engine with real values on the simulated GPU: its features, its kernels and its memory."""

import os
import re
import signal

import numpy as np
import pytest

import calotype
from tests.simgpu.support import PACING, small_model, start, steady_waits, take_stages
from tests.support import (
    QWEN,
    SMALL,
    assert_all_match,
    assert_close,
    assert_idle,
    assert_matches,
    assert_scheduler_matches,
    eventually,
    oracle,
    picture,
    stock,
)
from tests.support.loras import lora_oracle, make_lora
from tests.support.random_loras import assert_random_loras_match
from tests.support.rollouts import NOISY, assert_trajectory_matches

MIB = 2**20
PLANTED = "tests.simgpu.planted.PlantedRunner"
EDIT = SMALL | {"image": picture(1), "output_resolution": 64, "true_cfg_scale": 2, "negative_prompt": "no"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small_model(QWEN, tmp_path_factory)


@pytest.fixture(scope="module")
def engine(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("USE_HUB_KERNELS", "YES")  # the tests are offline, so fetching one would end the start
        client = start(model, PLANTED)
    with client:
        yield client
        assert client.stats()["restarts"] == 0


def test_default_options_measure_every_backend_and_fuse_the_chains(engine):
    stats = engine.stats()
    timings = stats["attention_timings_ms"]
    assert (stats["device"], stats["fused_chains"]) == ("cuda:0", True)
    assert list(timings) == ["cudnn", "triton", "triton-tma", "torch"]
    assert timings[stats["attention_backend"]] <= 1.05 * min(timings.values())


def test_pictures_are_diffusers_alone_cached_and_together(engine, model):
    compiled = engine.collective_rpc("triton_forms")
    for _ in ("cold", "cached"):
        assert_matches(engine, model, "a fox", **EDIT)
    calls = [EDIT | {"prompt": "a hen", "seed": 1}, SMALL | {"prompt": "rain", "seed": 2, "width": 96}]
    assert_all_match(engine, model, calls)
    assert engine.stats()["prefix_hit_tokens"] > 0

    def chains(forms):
        return [form.partition("(")[2].split(", ")[:-2] for form in forms[0] if not form.startswith(("paged", "store"))]

    # The interpreter's tiles, the last two arguments, follow the size of the input. A GPU's do not.
    assert all(form in chains(compiled) for form in chains(engine.collective_rpc("triton_forms")))


def test_a_steady_step_waits_only_to_keep_pace(engine):
    engine.generate("a fox", **EDIT)
    assert steady_waits(engine) == PACING


def test_a_rollout_stays_on_the_gpu_until_its_end(engine, model):
    call = EDIT | NOISY | {"prompt": "a fox", "seed": 0, "num_inference_steps": 4}
    for _ in ("while its graph is made and checked", "replayed"):
        assert_trajectory_matches(engine.generate(**call), stock(model), call)
    assert steady_waits(engine) == PACING


def test_a_planted_host_wait_is_caught(engine):
    engine.generate("host wait", **SMALL)
    assert steady_waits(engine) == ["_local_scalar_dense in planted.py:forward", *PACING]


def test_a_planted_device_mismatch_is_caught(engine):
    with pytest.raises(calotype.GenerationError, match="Expected all tensors to be on the same device"):
        engine.generate("device mismatch", **SMALL)


def test_steps_are_timed_by_the_device(engine):
    """The simulated device takes microseconds where its host takes tenths of a second."""
    _, short, long = (engine.generate("a fox", **SMALL | {"num_inference_steps": steps}) for steps in (1, 1, 3))
    assert 0 < long.timings["denoise"] < 1e-3
    assert long.timings["denoise"] == pytest.approx(3 * short.timings["denoise"], rel=0.2)


def test_every_kind_of_lora(engine, model, tmp_path):
    assert_random_loras_match(engine, QWEN, tmp_path, files=1)


def test_a_requests_own_scheduler(engine, model):
    call = SMALL | {"prompt": "a fox", "seed": 0}
    flow = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
    assert_scheduler_matches(engine, model, call, {"scheduler": "UniPCMultistepScheduler"}, flow)
    for name in ("DPMSolverMultistepScheduler", "FlowMatchLCMScheduler"):
        first, second = (engine.generate(**call, scheduler=name).images for _ in range(2))
        assert_close(first, second)


def test_loras_previews_and_other_outputs(engine, model, tmp_path):
    call = SMALL | {"prompt": "a fox", "seed": 0, "lora": make_lora(model, tmp_path / "ink.safetensors")}
    assert_close(engine.generate(**call).images, lora_oracle(model, **call))
    job = engine.submit("a fox", quality="fast", preview_every=1, **SMALL)
    assert [event.preview.size for event in job if event.preview] == [(64, 64)] * 2
    for output_type in ("pt", "latent"):
        assert_matches(engine, model, "a fox", num_images_per_prompt=2, **SMALL | {"output_type": output_type})


def test_cuda_ipc_is_probed_only_when_needed_and_without_it_results_come_through_the_host(engine, model, monkeypatch):
    call = SMALL | {"output_type": "pt"}
    assert engine.collective_rpc("has_probed_ipc") == [False]
    with monkeypatch.context() as patch:  # this process is not on the simulated GPU
        patch.setattr("torch.cuda.is_available", lambda: True)
        patch.setattr("torch.Tensor.cuda", lambda tensor: tensor)
        result = engine.generate("a fox", seed=0, output_device="cuda", **call)
    assert_close(result.images, oracle(model, "a fox", seed=0, **call))
    assert engine.collective_rpc("has_probed_ipc") == [True]


def test_sleep_frees_the_device(engine, model):
    engine.sleep()
    assert engine.collective_rpc("allocated_bytes")[0] < 2**13  # the indices of the last batch
    engine.wake_up()
    assert_matches(engine, model, "a fox", **EDIT)


@pytest.mark.full
@pytest.mark.parametrize("options", [{"attention_backend": "torch", "fused_chains": False}, {"family": "diffusers"}])
def test_a_worker_that_restarts_during_a_sleep_puts_no_weight_on_the_device(model, options):
    with start(model, **options) as client:
        client.sleep()
        (worker,) = client.stats()["worker_pids"]
        os.kill(worker, signal.SIGKILL)
        eventually(lambda: worker not in client.stats()["worker_pids"])
        assert client.collective_rpc("peak_bytes") == [0]
        client.wake_up()
        assert client.collective_rpc("allocated_bytes")[0] >= client.collective_rpc("weight_bytes")[0]["total"]
        assert_matches(client, model, "a fox", **EDIT)


class TestShortOfMemory:
    """A 512 px decode takes about 30 MiB, and the pool 96."""

    @pytest.fixture(scope="class")
    @classmethod
    def tight(cls, model):
        with start(model, PLANTED, attention_backend="torch", kv_cache_pages=1024) as client:
            yield client
            assert_idle(client)
            assert client.stats()["restarts"] == 0

    @pytest.fixture
    def client(self, tight, model):
        """With the usual pool, and 5 MiB to spare beyond the margin."""
        tight.collective_rpc("leave_room", args=(256 * MIB,))
        assert_matches(tight, model, "a fox", **EDIT)
        assert tight.stats()["kv_pages_total"] == 1024
        tight.collective_rpc("leave_room", args=(5 * MIB,))
        take_stages(tight)
        return tight

    def test_the_chains_are_fused_whatever_the_backend(self, tight):
        stats = tight.stats()
        assert (stats["attention_backend"], stats["fused_chains"], stats["attention_timings_ms"]) == ("torch", True, {})

    def test_the_pool_makes_room_for_a_decode_before_the_first_step(self, client, model):
        large = {"height": 512, "width": 512, "num_inference_steps": 2}
        assert_matches(client, model, "a fox", **large)
        assert client.stats()["kv_pages_total"] == 1
        assert [stage["stage"] for stage in take_stages(client)].count("step") == 2
        hits = client.stats()["prefix_hit_tokens"]
        client.generate("a fox", **EDIT | {"true_cfg_scale": 1})
        assert client.stats()["prefix_hit_tokens"] == hits

    def test_a_decode_that_cannot_fit_is_refused_at_once_with_advice_that_works(self, client, model):
        huge = {"height": 1024, "width": 1024, "num_inference_steps": 1, "output_type": "pil"}
        with pytest.raises(calotype.GenerationError, match=r"1024x1024 would run out.*vae_tiling=True, with which"):
            client.generate("a fox", **huge)
        assert "step" not in [stage["stage"] for stage in take_stages(client)]

        client.generate("a hen", **SMALL)
        with pytest.raises(calotype.GenerationError, match="vae_tiling=True, with which"):
            client.generate("a fox", **huge)
        assert client.stats()["kv_pages_total"] == 1024, "a size that is known not to fit emptied the pool"
        assert np.asarray(client.generate("a fox", vae_tiling=True, **huge).images[0]).std() > 1

    def test_a_running_decode_does_not_hold_up_the_steps_of_the_next_request(self, client, tmp_path):
        large = {"height": 512, "width": 512, "num_inference_steps": 2}
        client.collective_rpc("leave_room", args=(48 * MIB,))  # for one decode, and not for two
        (before,) = client.collective_rpc("allocated_bytes")
        (gate := tmp_path / "gate").touch()
        try:
            first = client.submit(str(gate), **large)
            eventually(lambda: client.collective_rpc("allocated_bytes")[0] > before + 31 * MIB)
            forwards = client.stats()["forward_passes"]
            second = client.submit("a fox", **large)
            eventually(lambda: client.stats()["forward_passes"] == forwards + 2)
        finally:
            gate.unlink()
        assert len(first.result().images + second.result().images) == 2
        assert client.stats()["kv_pages_total"] == 1024

    def test_a_pool_that_cannot_grow_back_fails_nobody(self, client, model):
        client.generate("a fox", height=512, width=512, num_inference_steps=1)
        client.collective_rpc("leave_room", args=(10 * MIB,))  # another program has taken the pool's place
        for _ in range(2):
            assert_matches(client, model, "a hen", **EDIT)

    def test_tiling_is_advised_only_if_it_fits(self, client):
        client.generate("a fox", height=512, width=512, num_inference_steps=1)
        client.collective_rpc("leave_room", args=(2 * MIB,))
        with pytest.raises(calotype.GenerationError) as refusal:
            client.generate("a fox", height=544, width=544)
        assert re.search(r"would run out of memory in the decode.*; use a smaller size", str(refusal.value))
