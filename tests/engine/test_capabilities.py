"""What each family says it can do, asked in a process that never loads torch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ASK = """
import json, pathlib, sys, tempfile
from calotype import engine

answers = {}
for case in json.loads(sys.argv[1]):
    pipeline, _, family = case.partition(" as ")
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "model_index.json").write_text(json.dumps({"_class_name": pipeline}))
        config = engine.DiffusionConfig(folder if pipeline else folder + "/absent", family=family or None)
        name = family if "." in family else pipeline
        image, audio = engine.supports_multimodal_input(config)
        flags = {
            "batch": engine.supports_request_batch(config),
            "cancel": engine.supports_request_cancellation(config),
            "image": image,
            "audio-in": audio,
            "audio-out": engine.supports_audio_output(name),
        }
    abilities = " ".join(flag for flag, value in flags.items() if value)
    answers[case] = [abilities, engine.image_color_format(name), engine.get_dummy_run_num_frames(name, audio)]
print(json.dumps({"answers": answers, "loaded": sorted({"torch", "diffusers"} & set(sys.modules))}))
"""

# Abilities, the colour format, and the frames of the warm-up.
EXPECTED = {
    "QwenImage21Pipeline": ["batch cancel image", "RGBA", 1],
    "Flux2KleinPipeline": ["batch cancel image", "RGB", 1],
    "Flux2KleinKVPipeline": ["batch cancel image", "RGB", 1],
    "WanPipeline": ["batch cancel", "RGB", 1],
    "AnyFlowFARPipeline": ["batch cancel", "RGB", 1],
    "StableDiffusionXLPipeline": ["batch cancel", "RGB", 1],
    "StableDiffusion3Pipeline": ["batch cancel", "RGB", 1],
    "FluxPipeline": ["batch cancel", "RGB", 1],
    "StableDiffusionXLInpaintPipeline": ["batch cancel image", "RGB", 0],
    "StableAudioPipeline": ["batch cancel audio-out", "RGB", 2],
    "LTX2Pipeline": ["batch cancel audio-in", "RGB", 0],
    "DDPMPipeline": ["cancel", "RGB", 0],
    "FluxPriorReduxPipeline": ["image", "RGB", 0],
    "DiTPipeline": ["cancel", "RGB", 0],
    "DiTPipeline as custom_family.DiTPlanner": ["batch cancel", "RGB", 1],
    "QwenImage21Pipeline as diffusers": ["batch cancel image", "RGBA", 1],
    "NoSuchPipeline": ["", "RGB", 1],
    "": ["", "RGB", 1],
}


@pytest.fixture(scope="module")
def asked():
    root = Path(__file__).parents[2]
    program = f"import sys; sys.path.append({str(root / 'examples')!r})\n{ASK}"
    command = [sys.executable, "-c", program, json.dumps(list(EXPECTED))]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=root, timeout=120).stdout)


@pytest.mark.parametrize("case", EXPECTED)
def test_capabilities(asked, case):
    assert asked["answers"][case] == EXPECTED[case]


def test_asking_loads_neither_torch_nor_diffusers(asked):
    assert asked["loaded"] == []
