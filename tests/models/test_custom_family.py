"""The example family, which lives outside the package, as it is and as it was released, against diffusers' DiT."""

import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import calotype
from calotype.bench.components import IMAGE_VAE_SHAPE, VAE_GAINS, randomize
from tests.support import assert_close

EXAMPLES = Path(__file__).parents[2] / "examples"
RELEASED_EXAMPLES = Path(__file__).parents[1] / "released" / "v0_1_0"


@pytest.fixture(scope="module")
def dit(tmp_path_factory):
    """A stock pipeline and the folder that it is saved in."""
    transformer = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=16, num_layers=2, sample_size=8, out_channels=8
    )
    pipeline = diffusers.DiTPipeline(
        randomize(transformer, 0, "transformer"),
        randomize(diffusers.AutoencoderKL(**IMAGE_VAE_SHAPE), 0, "vae", VAE_GAINS),
        diffusers.DDIMScheduler(clip_sample=False),
    )
    pipeline.register_to_config(id2label={"1": "goldfish", "2": "great white shark, white shark"})
    folder = tmp_path_factory.mktemp("dit")
    pipeline.save_pretrained(folder)
    return pipeline, folder


def reference(pipeline, label, seed, **arguments):
    return pipeline([label], generator=torch.Generator().manual_seed(seed), output_type="np", **arguments).images


@pytest.mark.parametrize("layout", [{}, pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.full)], ids=str)
@pytest.mark.parametrize("examples", [EXAMPLES, RELEASED_EXAMPLES], ids=lambda path: path.name)
def test_the_example_family_matches_diffusers(dit, examples, layout, monkeypatch):
    pipeline, folder = dit
    monkeypatch.syspath_prepend(examples)
    calls = [("goldfish", 1, {"num_inference_steps": 20}), ("white shark", 2, {"guidance_scale": 1.0})]
    with calotype.Client(folder, device="cpu", family="custom_family.DiTPlanner", **layout) as client:
        jobs = [client.submit(name, seed=label, output_type="np", **arguments) for name, label, arguments in calls]
        for job, (_, label, arguments) in zip(jobs, calls, strict=True):
            assert_close(job.result(120).images, reference(pipeline, label, label, **arguments))
        with pytest.raises(calotype.InvalidRequestError, match="one of the model's classes"):
            client.generate("a red fox")
        if examples == EXAMPLES:  # whose planner offers rollouts, as every `SegmentPlanner` does
            with pytest.raises(calotype.InvalidRequestError, match="are for flow models"):
                client.generate("goldfish", noise_level=0.7)
        assert "libtorch" not in Path(f"/proc/{client.stats()['engine_pid']}/maps").read_text()


@pytest.mark.full
def test_a_family_that_does_not_state_its_heads_needs_a_layout_that_divides_them(dit, monkeypatch):
    monkeypatch.syspath_prepend(RELEASED_EXAMPLES)
    with pytest.raises(calotype.InvalidRequestError, match=r"3 x 1, which does not divide .* these do: .*2 x 1"):
        calotype.Client(dit[1], family="custom_family.DiTPlanner", tensor_parallel_size=3)


@pytest.mark.full
def test_the_example_runs_as_a_script(dit, tmp_path):
    pipeline, folder = dit
    command = [sys.executable, EXAMPLES / "custom_family.py", folder, "goldfish", tmp_path / "fish.png"]
    subprocess.run(command, check=True, timeout=300)
    expected = reference(pipeline, 1, 0, num_inference_steps=25)[0] * 255
    assert np.abs(np.asarray(Image.open(tmp_path / "fish.png")) - expected).max() <= 1


def test_every_public_name_resolves():
    names = {name: getattr(calotype.models, name).__name__ for name in calotype.models.__all__}
    assert names == {name: name for name in names} | {"PackedBatch": "ForwardBatch"}


def test_a_family_that_cannot_be_imported_is_named(dit):
    with pytest.raises(calotype.CalotypeError, match=r"cannot import 'no_such_module\.Planner'"):
        calotype.Client(dit[1], family="no_such_module.Planner")
