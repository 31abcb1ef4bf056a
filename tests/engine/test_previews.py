"""The previews of a large request are decoded beside the steps."""

import numpy as np
import pytest

import calotype
from tests.support import LARGE, PATIENCE, SMALL, assert_close, assert_matches, eventually, oracle, steering


def test_a_preview_holds_up_no_step_and_keeps_its_place_among_the_events(client, qwen):
    call = LARGE | {"num_inference_steps": 5, "seed": 0}
    with steering.hold("decoder") as gate:
        job = client.submit("watched", preview_every=2, **call)
        gate.wait()
        assert_matches(client, qwen, "a hen", **SMALL)
        eventually(lambda: len(steering.calls("step", prompt="watched")) == 5)
    events = list(job)
    assert [(event.step, bool(event.preview)) for event in events] == [(step, step in (2, 4)) for step in range(1, 6)]
    assert_close(job.result().images, oracle(qwen, "watched", **call))

    # Although it was decoded later, it shows its own step.
    again = [event.preview for event in client.submit("watched", preview_every=2, **call) if event.preview]
    late = np.asarray(events[3].preview, int)
    assert np.abs(late - again[1]).max() <= 1 < np.abs(late - again[0]).max()


def test_a_preview_that_fails_costs_only_itself(client):
    steering.arm("decoder", "raise")
    job = client.submit("watched", preview_every=1, **LARGE | {"num_inference_steps": 3})
    assert [bool(event.preview) for event in job] == [False, True, False]
    (warning,) = job.result().warnings
    assert warning.startswith("a preview is missing: decode failed")


@pytest.mark.full
def test_previews_that_fall_behind_are_bounded_and_take_turns_with_other_decodes(client):
    with steering.hold("decoder") as gate:
        job = client.submit("watched", preview_every=1, **LARGE | {"num_inference_steps": 20})
        gate.wait()
        eventually(lambda: len(steering.calls("step", prompt="watched")) == 20, PATIENCE)
        other = client.submit("other", **LARGE)
        eventually(lambda: len(steering.calls("step", prompt="other")) == 2)
        client.collective_rpc("ping")
    assert [event.step for event in job if event.preview] == list(range(1, 17))
    other.result(PATIENCE)
    assert [call.stage for call in steering.calls("decoder", "decode")][:3] == ["decoder", "decode", "decoder"]


def test_an_abort_drops_the_waiting_previews(client):
    with steering.hold("decoder") as gate:
        job = client.submit("unwanted", preview_every=1, **LARGE | {"num_inference_steps": 1000})
        gate.wait()
        eventually(lambda: len(steering.calls("step", prompt="unwanted")) > 2)
        steering.abort(client, job)
        eventually(lambda: client.collective_rpc("held")[0]["states"] == 0)
    with pytest.raises(calotype.DiffusionRequestAbortedError):
        job.result(PATIENCE)
    client.sleep()
    client.wake_up()
    assert len(steering.calls("decoder")) == 1
