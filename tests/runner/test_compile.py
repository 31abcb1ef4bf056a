"""`compile=True` gives the same pictures, and compiles nothing after its warm-up."""

import pytest

from tests.support import QWEN, SMALL, assert_all_match, assert_close, checkpoint, load_stock, oracle, picture, steering
from tests.support.families import TEXT
from tests.support.loras import make_lora
from tests.support.video import WAN_MIX

EDIT = {"prompt": "edit", "seed": 1, "image": [picture(1), picture(2, 96)]}
QWEN_CALLS = [
    SMALL | {"prompt": "a fox", "seed": 0, "height": 32, "width": 32},
    SMALL | EDIT | {"output_resolution": 64, "true_cfg_scale": 2, "negative_prompt": "blurry"},
    SMALL | {"prompt": "a much longer prompt " * 9, "seed": 2, "width": 160, "num_images_per_prompt": 2},
]
KLEIN_CALLS = [
    SMALL | {"prompt": "a fox", "seed": 0, "height": 32, "max_sequence_length": 16},
    SMALL | EDIT | {"max_sequence_length": 48},
]
FLUX_CALLS = [TEXT, TEXT | {"prompt": "rain", "width": 32, "true_cfg_scale": 2, "negative_prompt": "blurry"}]


@pytest.mark.parametrize(
    ("family", "calls", "options", "kinds_of_block"),
    [
        pytest.param(QWEN, QWEN_CALLS, {}, 2, id="qwen"),
        pytest.param("flux2-klein-kv", KLEIN_CALLS, {}, 3, id="klein", marks=pytest.mark.full),
        pytest.param("flux1", FLUX_CALLS, {}, 3, id="flux", marks=pytest.mark.full),
        pytest.param("wan2.2", WAN_MIX, {"tensor_parallel_size": 2}, 2, id="wan-tensor-2", marks=pytest.mark.full),
    ],
)
def test_compiled_blocks_serve_any_size_prompt_and_batch(family, calls, options, kinds_of_block, tmp_path):
    model = checkpoint(family, **{"mlp_ratio": 8} if family == QWEN else {})  # wide enough to go through oneDNN
    with steering.start(model, compile=True, **options) as client:
        assert set(client.collective_rpc("compiled_graphs")) == {kinds_of_block}
        for call in calls:
            assert_all_match(client, model, [call])
        assert_all_match(client, model, calls)
        client.generate(**calls[0], quality="fast")

        lora, adapted = make_lora(model, tmp_path / "lora.safetensors"), load_stock(model)
        adapted.load_lora_weights(lora)
        result = client.generate(**calls[0] | {"output_type": "np"}, lora=lora)
        assert_close(result.frames if result.images is None else result.images, oracle(adapted, **calls[0]))
        assert set(client.collective_rpc("compiled_graphs")) == {kinds_of_block}


@pytest.mark.full
def test_compiled_blocks_follow_their_weights_as_they_are_offloaded():
    model = checkpoint(num_layers=5)
    runner = "tests.memory.host_offload.OffloadingRunner"
    with steering.start(model, compile=True, diffusion_model_runner_cls=runner) as client:
        (before,) = client.collective_rpc("copies")
        assert_all_match(client, model, QWEN_CALLS)
        assert client.collective_rpc("copies")[0] >= before + 5 * SMALL["num_inference_steps"]
        assert client.collective_rpc("compiled_graphs") == [2]
