"""Published dimensions on the cards that people have, with no options, and in FP8."""

import pytest

import calotype
from benchmarks.simulated import count_request, simulated_engine
from tests.simgpu.card import GIB, Card
from tests.simgpu.published import write_published
from tests.simgpu.support import PACING
from tests.simgpu.test_published import HD, square

full = pytest.mark.full


def assert_fits(counts, gpu_gb):
    """With a tenth of the card to spare, as the plan foresaw, and with the copies hidden."""
    card = Card()
    card.set_size(gpu_gb)
    assert (counts["error"], counts["races"], counts["host_waits"]) == (None, [], PACING)
    assert card.free_bytes - counts["peak_gib"] * GIB >= 0.1 * card.total_bytes
    assert counts["predicted_peak_gib"] == pytest.approx(counts["peak_gib"], rel=0.1)
    assert counts["step_over_slower_part"] <= 1.15


@pytest.mark.parametrize(
    ("name", "gpu_gb", "arguments", "streamed"),
    [
        pytest.param("qwen-image-2.1", 24, square(1024), 0, marks=full),
        pytest.param("qwen-image-2.1", 16, square(1024), 12, marks=full),
        pytest.param("qwen-image-2.1", 12, square(1024), 21, marks=full),
        pytest.param("klein-9b", 24, square(1024), 0, marks=full),
        pytest.param("klein-9b", 16, square(1024), 13, marks=full),
        pytest.param("klein-9b", 12, square(1024), 21),
        pytest.param("wan-1.3b", 12, {}, 21, marks=full),
        pytest.param("wan-a14b", 24, {"num_inference_steps": 6}, 27, marks=full),
        pytest.param("wan-a14b", 80, HD, 0, marks=full),
        pytest.param("qwen-image-2.1", 24, square(2048), 11, marks=full),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_with_no_options(name, gpu_gb, arguments, streamed, tmp_path):
    with simulated_engine(write_published(name, tmp_path / name), gpu_gb) as client:
        counts = count_request(client, **arguments)
        (most_pinned,) = client.collective_rpc("most_pinned_bytes")
    assert_fits(counts, gpu_gb)
    assert counts["streamed_blocks"] == streamed
    assert most_pinned <= (counts["host_gib"] + 0.01) * GIB
    if not streamed and name != "wan-a14b":  # whose steady step may be the one at which the experts change
        assert counts["uploaded_gb_per_step"] == 0


@full
def test_a_named_mode_that_leaves_no_room_for_the_pool_says_what_helps(tmp_path, capfd):
    model = write_published("qwen-image-2.1", tmp_path / "qwen")
    with pytest.raises(calotype.CalotypeError, match=r"do not fit beside the weights.*offload='blocks' frees 12"):
        simulated_engine(model, 16, offload="encoders").__enter__()
    assert "with offload='auto' it fits" in capfd.readouterr().err


@full
@pytest.mark.parametrize(("output_type", "room"), [("pil", 0), ("latent", -GIB)], ids=["decode", "forward"])
def test_blocks_give_way_if_there_is_less_room_than_was_planned(output_type, room, tmp_path):
    with simulated_engine(write_published("klein-9b", tmp_path / "klein"), 24) as client:
        client.collective_rpc("leave_room", args=(room,))  # another program has come
        first, again = (count_request(client, output_type=output_type) for _ in range(2))
        assert (first["error"], again["error"], again["steps_begun"]) == (None, None, 4)
        assert 0 < first["streamed_blocks"] == again["streamed_blocks"] < 16
        assert count_request(client, output_type="latent", **square(64))["streamed_blocks"] == 0


@full
@pytest.mark.parametrize(("name", "memory_bound_gb"), [("qwen-image-2.1", 21.7), ("klein-9b", 22), ("wan-1.3b", 173)])
def test_fp8_does_nearly_all_products_and_rounds_inside_the_chains(name, memory_bound_gb, tmp_path):
    """That is less than in bfloat16, except where a GELU can no longer be a part of its product."""
    with simulated_engine(write_published(name, tmp_path / name), 24, quantization="fp8") as client:
        counts = count_request(client)
    assert_fits(counts, 24)
    assert counts["fp8_share_of_gemm"] >= 0.95
    assert counts["memory_bound_gb_per_step"] <= memory_bound_gb
