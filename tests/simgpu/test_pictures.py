"""From a request's pictures to its result, on the simulated GPU."""

import pytest

from tests.simgpu.support import small_model, start, take_stages
from tests.support.families import FAMILIES

_RUNNER = "tests.simgpu.vae_runner.WithFusedVae"
_UPLOADERS = ("uploads.py", "autoencoder.py", "repaint.py", "family.py:initial_latents", "family.py:draw")


@pytest.mark.full
@pytest.mark.parametrize("family", ["flux2-klein", "flux1-fill", "qwen-image"])
def test_no_upload_waits_and_a_decode_is_fused_and_queued_before_the_host_waits(family, tmp_path_factory):
    with start(small_model(family, tmp_path_factory), _RUNNER, attention_backend="cudnn") as client:
        for call in FAMILIES[family].tasks.values():
            take_stages(client)
            client.generate(**call | {"output_type": "pil"})
            stages = take_stages(client)
            waits = [wait for stage in stages for wait in stage["waits"]]
            assert not [wait for wait in waits if any(place in wait for place in _UPLOADERS)]
            (decode,) = (stage for stage in stages if stage["stage"] == "decode")
            assert decode["waits"][0] == "a copy to the host in family.py:present"
        assert any(form.startswith("_add_residual") for form in client.collective_rpc("triton_forms")[0])
