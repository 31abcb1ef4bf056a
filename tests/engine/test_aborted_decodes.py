"""An aborted decode stops at its next output, tile or run of frames, and the engine knows of it until then."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import calotype
from tests.support import LARGE, PATIENCE, SMALL, assert_close, checkpoint, eventually, oracle, steering, video

full = pytest.mark.full


def assert_stops_after_one_piece(client, call):
    with steering.hold("decoder") as gate:
        job = client.submit("unwanted", **call)
        gate.wait()
        steering.abort(client, job)
        if client.info.config.step_execution is not False and call["height"] >= 512:  # in the background
            eventually(lambda: client.collective_rpc("held")[0]["states"] == 0)
    with pytest.raises(calotype.DiffusionRequestAbortedError):
        job.result(PATIENCE)
    client.sleep()  # which waits for the decode
    client.wake_up()
    assert len(steering.calls("decoder")) == 1
    assert not steering.calls("decoded")


@pytest.mark.parametrize(
    "call",
    [SMALL | {"num_images_per_prompt": 4}, LARGE | {"num_images_per_prompt": 4}, LARGE | {"vae_tiling": True}],
    ids=["outputs", "outputs in the background", "tiles"],
)
def test_between_outputs_and_tiles(calm, call):
    assert_stops_after_one_piece(calm, call)


@pytest.mark.parametrize("options", [{}, pytest.param({"family": "diffusers"}, marks=full)], ids=["native", "adapter"])
def test_between_frames(options):
    with steering.start(checkpoint("wan"), **options) as client:
        steering.clear_log()
        assert_stops_after_one_piece(client, video.WAN | {"num_frames": 17})


def test_sleep_does_not_move_the_weights_from_under_it(calm):
    with ThreadPoolExecutor(1) as thread, steering.hold("decoder") as gate:
        job = calm.submit("unwanted", **LARGE)
        gate.wait()
        steering.abort(calm, job)
        sleeping = thread.submit(calm.sleep)
        with pytest.raises(TimeoutError):
            sleeping.result(1)
    sleeping.result()
    calm.wake_up()


@full
def test_a_bystander_is_not_blamed_when_it_kills_the_worker(qwen):
    """The bystander is then alone in one more crash, which it survives only if the first was not counted so."""
    call = {"prompt": "bystander", "seed": 0, **SMALL}
    with steering.start(qwen) as client:
        with steering.hold("step", prompt="bystander", times=None) as stepping:
            with steering.hold("decoded", prompt="poison") as decoding:
                poison = client.submit("poison", **LARGE)
                decoding.wait()
                steering.abort(client, poison)
                bystander = client.submit(**call)
                os.kill(stepping.wait(), signal.SIGKILL)
            eventually(lambda: len(stepping.strikes) == 2, PATIENCE)
            os.kill(stepping.strikes[1], signal.SIGKILL)
        assert_close(bystander.result(PATIENCE).images, oracle(qwen, **call))
