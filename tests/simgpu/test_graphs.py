"""Steps and text encoders that are replayed as CUDA graphs give diffusers' picture, whatever changes between them."""

import pytest

from tests.simgpu.card import steady_step
from tests.simgpu.support import PACING, small_model, start, take_stages
from tests.support import QWEN, SMALL, assert_all_match, assert_close, assert_matches, checkpoint, media
from tests.support.families import each_family, first_call
from tests.support.loras import lora_oracle, make_lora

CALL = SMALL | {"num_inference_steps": 5}


def graphs(client):
    return client.collective_rpc("graphs")[0]


def assert_replayed(client, model, **call):
    """Returns the stages of the request."""
    take_stages(client)
    assert_close(media(client.generate(**call)), lora_oracle(model, **call))
    stages = take_stages(client)
    assert [stage["replays"] for stage in stages if stage["stage"] == "step"][-2:] == [1, 1]
    return stages


class TestQwen:
    """Its steps read a stored prompt, so each has other pages and lengths behind the same shapes."""

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tmp_path_factory):
        return small_model(QWEN, tmp_path_factory)

    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, model):
        with start(model, attention_backend="cudnn") as client:
            assert client.stats()["cuda_graphs"]
            yield client

    def test_a_new_prompt_replays_both_graphs_and_does_not_make_the_host_wait(self, client, model):
        for seed in range(2):
            assert_replayed(client, model, prompt=f"fox {seed}", seed=seed, **CALL)
        before = graphs(client)
        stages = assert_replayed(client, model, prompt="two hens", seed=2, **CALL)
        assert graphs(client) == before
        (encode,) = (stage for stage in stages if stage["stage"] == "encode")
        assert (encode["replays"], encode["waits"]) == (1, [])
        step = steady_step(stages)
        assert step["host_waits"] == PACING
        assert step["launches_per_step"] < step["kernels_per_step"] / 2

    @pytest.mark.full
    def test_other_sizes_and_batches_leave_a_graph_as_it_is(self, client, model):
        assert_replayed(client, model, prompt="a fox", seed=0, **CALL)
        before = graphs(client)
        calls = [CALL | {"prompt": "a hen " * 20, "seed": 1}, CALL | {"prompt": "rain", "seed": 2, "width": 96}]
        assert_all_match(client, model, calls)
        between = graphs(client)
        assert between["kept"] > before["kept"]
        assert_replayed(client, model, prompt="a cat", seed=3, **CALL)
        assert graphs(client) == between

    def test_loras_come_and_go_and_cost_two_products_a_layer(self, client, model, tmp_path):
        first, second = (make_lora(model, tmp_path / f"{seed}.safetensors", seed) for seed in range(2))
        steps = []
        for lora in (first, [(first, 0.5), (second, 1.0)], None, first):
            recorded = graphs(client)["recorded"]
            call = CALL | {"prompt": "a fox", "seed": 0} | ({"lora": lora} if lora else {})
            steps.append(steady_step(assert_replayed(client, model, **call)))
        assert graphs(client)["recorded"] == recorded
        layers = 3 * 4 + 6  # in the blocks, and for the time, the pictures and the output
        assert [step["kernels_per_step"] - steps[2]["kernels_per_step"] for step in steps[:2]] == [2 * layers] * 2
        assert all(step["unfused_in_blocks"] == {} for step in steps)

    def test_sleep_drops_the_graphs_and_they_come_back(self, client, model):
        assert_replayed(client, model, prompt="a fox", seed=0, **CALL)
        client.sleep()
        assert graphs(client)["bytes"] == 0
        client.wake_up()
        assert_replayed(client, model, prompt="a hen", seed=1, **CALL)

    @pytest.mark.full
    def test_the_plan_counts_them(self, client, model):
        def predicted_beside_graphs():
            client.generate("a fox", **CALL)
            (report,) = client.collective_rpc("take_report")
            return report["plan"]["predicted_peak_bytes"] - graphs(client)["bytes"]

        first = predicted_beside_graphs()
        held = graphs(client)["bytes"]
        client.generate("a fox", **CALL | {"height": 96, "width": 128, "num_inference_steps": 2})
        assert graphs(client)["bytes"] > held
        assert predicted_beside_graphs() == first


@pytest.mark.full
@pytest.mark.parametrize("family", each_family())
def test_each_family_replays_its_steps_and_its_encoder(family, tmp_path_factory):
    model = small_model(family, tmp_path_factory)
    call = first_call(family) | {"num_inference_steps": 6}
    with start(model, attention_backend="cudnn") as client:
        for prompt in ("a red fox", "a wet hen", "a big cat"):
            take_stages(client)
            assert_matches(client, checkpoint(family), **call | {"prompt": prompt})
        stages = take_stages(client)
    assert sum(stage["replays"] for stage in stages if stage["stage"] == "step") >= 4
    if not (family.startswith("qwen") and "image" in call):  # an encoder that reads pictures is not replayed
        assert any(stage["replays"] for stage in stages if stage["stage"] == "encode")


@pytest.mark.full
def test_they_can_be_switched_off(tmp_path_factory):
    model = small_model(QWEN, tmp_path_factory)
    with start(model, attention_backend="cudnn", cuda_graphs=False) as client:
        assert_matches(client, model, "a fox", **CALL)
        assert (client.stats()["cuda_graphs"], graphs(client)["recorded"]) == (False, 0)
