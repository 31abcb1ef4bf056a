"""The checkpoints that the benchmark builds, and the compiled peer on each kind of pipeline."""

import functools
import gc

import numpy as np
import pytest
import torch

from calotype.bench import peer
from calotype.bench.checkpoints import update_json
from calotype.bench.families import FAMILIES
from calotype.bench.models import open_model
from calotype.bench.published import MODELS
from calotype.bench.workloads import Overrides, Workloads
from calotype.config import DiffusionConfig
from calotype.inputs.checkpoint import Checkpoint
from calotype.models.registry import PLANNERS
from tests.support import TOLERANCE, checkpoint

pytestmark = pytest.mark.full

ACCEPTED = {
    "qwen-image-2.1": ["output_resolution"],
    "wan": ["num_frames"],
    "wan-i2v": ["num_frames"],
    "anyflow-far": ["num_frames", "chunk_partition"],
}


@pytest.fixture(autouse=True)
def _free_the_pipeline():
    """One of a published width takes up to 10 GiB, and refers to itself."""
    yield
    gc.collect()


def serve(pipeline, family, folder, side=64, steps=2):
    workloads = Workloads(Overrides(frames=5), ACCEPTED.get(family, ()), {}, animates=family == "wan-i2v")
    reply = peer.serve(pipeline, [workloads.request(side, steps)], str(folder / "outputs.npz"))
    with np.load(folder / "outputs.npz") as outputs:
        return reply, outputs["arr_0"]


def test_every_native_family_can_be_built():
    def package_of(pipeline):
        return PLANNERS[pipeline].rpartition(".plan.")[0]

    built = {package_of(Checkpoint(checkpoint(family.builder)).pipeline) for family in FAMILIES.values()}
    assert built == set(map(package_of, PLANNERS))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_model_runs_at_its_published_width(family, tmp_path):
    published = MODELS[FAMILIES[family].published]
    with open_model(f"random:{family}", {"device": "cpu"}) as (built, options):
        assert published.transformer.items() <= built.config("transformer").items()
        assert all(built.config("vae")[key] in (value, None) for key, value in published.vae.items())
        depths = {"num_layers", "num_single_layers", "n_layers", "n_refiner_layers", "num_refiner_text_blocks"}
        shallow = dict.fromkeys(depths & built.config("transformer").keys(), 1)
        update_json(built.path / "transformer" / "config.json", **shallow)
        pipeline = peer.load(DiffusionConfig.from_options(built.path, **options), compiled=False)
        _, output = serve(pipeline, family, tmp_path, side=32, steps=1)
    assert output.shape[-3:-1] == (32, 32)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_compiled_peer_compiles(family, tmp_path, monkeypatch):
    """All but the generation of code, which takes minutes."""
    compile_module = torch.nn.Module.compile
    monkeypatch.setattr(torch.nn.Module, "compile", functools.partialmethod(compile_module, backend="aot_eager"))
    config = DiffusionConfig(checkpoint(FAMILIES[family].builder), device="cpu")
    torch.compiler.reset()
    before, expected = serve(peer.load(config, compiled=False), family, tmp_path)
    with torch._dynamo.config.patch(recompile_limit=8, fail_on_recompile_limit_hit=False):  # undoes the peer's own
        after, output = serve(peer.load(config, compiled=True), family, tmp_path)
    assert after.compiled_graphs > before.compiled_graphs
    assert np.abs(output - expected).max() <= TOLERANCE
