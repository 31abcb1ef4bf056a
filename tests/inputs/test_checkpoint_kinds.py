"""Which planner a checkpoint gets, and what planners work out in place of a stock processor."""

import json
import shutil

import numpy as np
import pytest
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from calotype.config import DiffusionConfig
from calotype.inputs.checkpoint import Checkpoint
from calotype.inputs.qwen_vl import Vision
from calotype.models.registry import choose_planner
from tests.support import checkpoint
from tests.support.checkpoints import update_json


def planner_of(folder):
    return choose_planner(Checkpoint.find(str(folder)), DiffusionConfig(str(folder))).__name__


@pytest.mark.parametrize(
    ("family", "file", "changes", "reason"),
    [
        ("z-image", "transformer/config.json", {"siglip_feat_dim": 8}, "has siglip_feat_dim=8"),
        ("qwen-image", "vae/config.json", {"z_dim": 4}, "latents have another shape"),
        ("wan2.2-i2v", "transformer_2/config.json", {"quantization_config": {"bits": 4}}, "transformer_2 is quantised"),
        ("wan-i2v", "model_index.json", {"image_encoder": ["transformers", "SiglipVisionModel"]}, "its image_encoder"),
    ],
)
def test_an_unusual_checkpoint_stays_with_the_adapter(family, file, changes, reason, tmp_path, caplog):
    folder = shutil.copytree(checkpoint(family), tmp_path / "model")
    assert planner_of(folder) != "AdapterPlanner"
    update_json(folder / file, **changes)
    assert planner_of(folder) == "AdapterPlanner"
    assert reason in caplog.text


@pytest.mark.parametrize("index_file", ["modular_model_index.json", "model_index.json"])
def test_flux3_needs_no_prompt_upsampler_whichever_file_lists_one(index_file, tmp_path):
    folder = shutil.copytree(checkpoint("flux3"), tmp_path / "model")
    index = json.loads((folder / "modular_model_index.json").read_text())
    (folder / "modular_model_index.json").unlink()
    elsewhere = {"pretrained_model_name_or_path": "nobody/nothing", "type_hint": ["transformers", "AutoModel"]}
    (folder / index_file).write_text(json.dumps(index | {"prompt_upsampler": [None, None, elsewhere]}))
    assert planner_of(folder) == "Flux3Planner"
    assert sorted(Checkpoint(folder).component_names()) == ["text_encoder", "tokenizer", "transformer", "vae"]


def test_a_pictures_tokens_are_counted_as_the_processor_makes_them():
    rng = np.random.default_rng(0)
    for least, most in [(56**2, 12_845_056), (56**2, 420**2), (900**2, 1000**2)]:
        for height, width in (32 * rng.integers(1, 70, (200, 2))).tolist():
            rows, columns = smart_resize(height, width, 28, least, most)
            assert Vision(least, most, 28).tokens(height, width) == rows * columns // 28**2
