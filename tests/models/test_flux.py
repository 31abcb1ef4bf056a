"""What is particular to FLUX.1, and the parts of repainting and LoRAs that it shares with other families."""

import contextlib
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import calotype
from calotype.config import DiffusionConfig
from calotype.inputs.checkpoint import Checkpoint
from calotype.models.registry import choose_planner
from tests.support import PATIENCE, assert_close, checkpoint, media, oracle, picture, steering
from tests.support.checkpoints import update_json
from tests.support.families import (
    EDIT,
    EDIT_MASKED,
    EXAMPLES,
    FILL_IN,
    FLUX1,
    IMAGE_TO_IMAGE,
    INPAINT,
    TEXT,
    as_tensor,
    assert_batch_matches,
    expected,
    mask,
    noise,
    stock_for,
)
from tests.support.loras import adapted, lora_tensors, make_lora
from tests.support.random_loras import assert_encoder_lora_matches

full = pytest.mark.full
DEV = "flux1"
KONTEXT = "flux1-kontext"
FILL = "flux1-fill"


@pytest.fixture(scope="module")
def engines():
    """Starts the engine of a checkpoint when it is first asked for."""
    started = {}
    with contextlib.ExitStack() as stack:

        def engine(family):
            if family not in started:
                started[family] = stack.enter_context(steering.start(checkpoint(family)))
            return started[family]

        yield engine


@pytest.fixture
def dev(engines):
    return engines(DEV)


def test_two_prompts_at_the_same_timestep_keep_their_own_modulation(dev):
    """T5 reads the same text for both, so only the pooled vector tells them apart."""
    calls = [TEXT | {"prompt": prompt, "prompt_2": "the same"} for prompt in ("a fox", "thunder over a lake")]
    assert np.abs(expected(DEV, calls[0]) - expected(DEV, calls[1])).max() > 0.02
    jobs = steering.submit_together(dev, calls)
    for job, call in zip(jobs, calls, strict=True):
        assert_close(media(job.result(PATIENCE)), expected(DEV, call))
    assert [sorted(batch) for batch in steering.batches() if "a fox" in batch] == [["a fox", "thunder over a lake"]] * 3


EMBEDDED = FLUX1["prompt_embeds"]


@pytest.mark.parametrize(
    ("family", "call"),
    [
        pytest.param(DEV, IMAGE_TO_IMAGE | {"image": noise(1, 16, 8, 8)}, id="latents as the picture"),
        pytest.param(DEV, INPAINT | {"image": [picture(1)], "mask_image": [mask()]}, id="lists of one"),
        pytest.param(DEV, INPAINT | {"mask_image": as_tensor(mask())[0, 0]}, id="a mask with two axes"),
        pytest.param(DEV, INPAINT | {"strength": 1, "output_type": "latent"}, id="latents as the result"),
        pytest.param(DEV, TEXT | {"sigmas": [1.02, 0.5]}, id="a sigma above 1"),
        pytest.param(DEV, TEXT | {"pooled_prompt_embeds": noise(1, 32)}, id="a pooled vector alone"),
        pytest.param(DEV, TEXT | {"joint_attention_kwargs": {"scale": None}}, id="no LoRA scale"),
        pytest.param(KONTEXT, EDIT | {"image": None}, id="no reference"),
        pytest.param(KONTEXT, EDIT | {"image": noise(1, 16, 4, 6)}, id="latents as the reference"),
        pytest.param(KONTEXT, EDIT | {"_auto_resize": True}, id="a training size", marks=full),
        pytest.param(KONTEXT, EDIT_MASKED | {"num_images_per_prompt": 2, "strength": 0.7}, id="kontext strength"),
    ],
)
def test_other_forms_of_a_call(engines, family, call):
    assert_batch_matches(engines(family), family, [call])


def test_a_mask_of_booleans_and_a_reference_by_its_path(engines, tmp_path):
    picture(8).save(tmp_path / "reference.png")
    call = EDIT_MASKED | {"mask_image": as_tensor(mask()) > 0, "image_reference": tmp_path / "reference.png"}
    usual = EDIT_MASKED | {"image_reference": picture(8)}
    assert_close(media(engines(KONTEXT).generate(**call)), expected(KONTEXT, usual))


def test_a_results_settings_give_it_again(engines, tmp_path):
    """Neither the size that Kontext has chosen nor a LoRA's scale may be worked out a second time."""
    lora = make_lora(checkpoint(KONTEXT), tmp_path / "lora.safetensors")
    call = EDIT | {"height": 80, "width": 144, "max_area": 128 * 128, "joint_attention_kwargs": {"scale": 0.5}}
    first = engines(KONTEXT).generate(**call, lora=lora)
    assert (first.settings["width"], first.settings["joint_attention_kwargs"]) == (160, {})
    assert_close(media(engines(KONTEXT).generate("a fox", image=EDIT["image"], **first.settings)), media(first))


def test_transparency_is_dropped_as_the_adapter_drops_it(dev):
    call = INPAINT | {"image": picture(1, 80, 50, "RGBA"), "mask_image": mask().convert("LA")}
    opaque = {name: call[name].convert("RGB") for name in ("image", "mask_image")}
    assert_close(media(dev.generate(**call)), expected(DEV, call | opaque))


def test_tiling_applies_to_the_encoder_too(dev):
    call = IMAGE_TO_IMAGE | {"height": 96, "width": 128}
    whole = media(dev.generate(**call))
    pipeline = stock_for(DEV, call, adapted(checkpoint(DEV), []))
    pipeline.vae.enable_tiling()
    try:
        tiled = oracle(pipeline, **call)
    finally:
        pipeline.vae.disable_tiling()
    assert np.abs(tiled - whole).max() > 0.02
    assert_close(media(dev.generate(**call, vae_tiling=True)), tiled)


@pytest.mark.parametrize(
    ("family", "call", "message"),
    [
        (DEV, TEXT | {"strength": 0.5}, "strength needs image"),
        (DEV, TEXT | {"mask_image": mask()}, "mask_image needs image"),
        (DEV, IMAGE_TO_IMAGE | {"padding_mask_crop": 2}, "padding_mask_crop needs mask_image"),
        (DEV, IMAGE_TO_IMAGE | {"strength": 0}, "no denoising step is left"),
        (DEV, IMAGE_TO_IMAGE | {"strength": 1.5}, "strength must be a number from 0 to 1"),
        (DEV, IMAGE_TO_IMAGE | {"image": [picture(0), picture(1)]}, "image must be one picture"),
        (DEV, IMAGE_TO_IMAGE | {"image": noise(1, 5, 64, 64)}, "image has 5 channels"),
        (DEV, IMAGE_TO_IMAGE | {"image": noise(1, 16, 4, 16)}, "latents of another size"),
        (DEV, INPAINT | {"padding_mask_crop": 2}, "output_type='pil'"),
        (DEV, INPAINT | {"padding_mask_crop": 2, "output_type": "pil", "mask_image": mask()}, "the size of image"),
        (
            DEV,
            INPAINT | EXAMPLES["padding_mask_crop"] | {"mask_image": Image.new("L", (80, 50))},
            "mask_image is all black",
        ),
        (DEV, TEXT | {"prompt": None, "prompt_embeds": noise(1, 7, 32)}, "needs pooled_prompt_embeds"),
        (DEV, TEXT | EMBEDDED | {"prompt_2": "both"}, "either prompt_2 or prompt_embeds"),
        (DEV, TEXT | {"max_sequence_length": 513}, "from 1 to 512"),
        (DEV, TEXT | {"joint_attention_kwargs": {"scale": "big"}}, "the scale in joint_attention_kwargs"),
        (KONTEXT, EDIT | {"image": picture(0, 8, 64)}, "at least 16"),
        (KONTEXT, EDIT | {"max_area": 2**30}, "max_pixels"),
        (KONTEXT, EDIT | {"image_reference": picture(0)}, "image_reference needs mask_image"),
        (FILL, TEXT | {"image": picture(0)}, "needs image and mask_image"),
        (FILL, FILL_IN | {"padding_mask_crop": 2}, "padding_mask_crop does not apply"),
        (FILL, FILL_IN | {"negative_prompt": "blur"}, "unknown argument 'negative_prompt'"),
    ],
)
def test_bad_arguments(engines, family, call, message):
    with pytest.raises(calotype.InvalidRequestError, match=message):
        engines(family).generate(**call)


def test_progress_and_previews_count_only_the_steps_that_run(dev):
    job = dev.submit(**IMAGE_TO_IMAGE | {"num_inference_steps": 7, "strength": 0.7}, preview_every=2)
    events = [(event.step, event.total_steps, event.preview is not None) for event in job]
    assert events == [(1, 5, False), (2, 5, True), (3, 5, False), (4, 5, True), (5, 5, False)]
    assert job.result().settings["strength"] == 0.7


# LoRAs, as the pipelines' own loader reads them.


def factors(names, inputs, outputs, down=".lora_A.weight", up=".lora_B.weight"):
    tensors = {}
    for seed, name in enumerate(names):
        tensors[name + down] = noise(4, inputs, seed=seed) / inputs**0.5
        tensors[name + up] = noise(outputs, 4, seed=100 + seed) / 2
    return tensors


def clip_lora():
    return factors(
        [f"text_encoder.text_model.encoder.layers.{n}.self_attn.{p}_proj" for n in (0, 2) for p in "qv"], 32, 32
    )


def kohya_lora():
    clip_layers = ("self_attn_v_proj", "self_attn_out_proj")
    ends = {"down": ".lora_down.weight", "up": ".lora_up.weight"}
    tensors = factors(
        ["lora_unet_double_blocks_0_img_attn_proj", "lora_unet_double_blocks_1_txt_attn_proj"], 64, 64, **ends
    )
    tensors |= factors([f"lora_te1_text_model_encoder_layers_1_{name}" for name in clip_layers], 32, 32, **ends)
    return tensors | {key.replace(ends["down"], ".alpha"): torch.tensor(6.0) for key in tensors if "down" in key}


def attention_lora():
    return lora_tensors(checkpoint(DEV), layers=r"attn\.to_(q|v|out)|proj_mlp|blocks.*proj_out")


def beside_each_layer(suffix, make):
    tensors = attention_lora()
    return tensors | {key.replace(".lora_B.weight", suffix): make(up) for key, up in tensors.items() if "lora_B" in key}


def xlabs_lora():
    ends = {"down": ".down.weight", "up": ".up.weight"}
    tensors = factors([f"double_blocks.0.processor.proj_lora{n}" for n in (1, 2)], 64, 64, **ends)
    return tensors | factors(["single_blocks.1.processor.proj_lora"], 320, 64, **ends)


LORAS = {
    "every layer": lambda: lora_tensors(checkpoint(DEV)),
    "CLIP alone": clip_lora,
    "kohya with CLIP": kohya_lora,
    "alphas": lambda: beside_each_layer(".alpha", lambda up: torch.tensor(12.0)),
    "XLabs": xlabs_lora,
    "DoRA": lambda: beside_each_layer(".lora_magnitude_vector", lambda up: 1 + noise(len(up)) / 4),
    "a layer that T5 lacks": lambda: attention_lora() | factors(["text_encoder_2.encoder.block.0.layer.0.q"], 32, 32),
    "head norms": lambda: attention_lora() | {"transformer.transformer_blocks.0.attn.norm_q.weight": 3 * noise(16)},
}


def assert_adapts(client, family, call, lora):
    reference = expected(family, call, adapted(checkpoint(family), lora))
    assert np.abs(reference - expected(family, call)).max() > 0.02, "diffusers ignored the LoRA"
    assert_close(media(client.generate(**call, lora=lora)), reference)


def write(folder, tensors):
    folder.mkdir(exist_ok=True)
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "lora.safetensors")
    return str(folder / "lora.safetensors")


@pytest.mark.parametrize("kind", LORAS)
def test_a_lora_applies_to_its_request_alone(dev, kind, tmp_path):
    assert_batch_matches(dev, DEV, [TEXT])
    assert_adapts(dev, DEV, TEXT, (write(tmp_path, LORAS[kind]()), 0.8))
    assert_batch_matches(dev, DEV, [TEXT])


def test_kohyas_third_encoder_is_t5(dev, tmp_path):
    layer = "encoder.block.0.layer.0.SelfAttention.v"
    stems = {("text_encoder_2", layer): f"lora_te3_{layer.replace('.', '_')}"}
    assert_encoder_lora_matches(dev, checkpoint(DEV), TEXT, tmp_path / "t5.safetensors", stems)


def test_the_scale_of_joint_attention_kwargs_multiplies_every_lora(dev, tmp_path):
    loras = [(write(tmp_path, clip_lora()), 2.0), make_lora(checkpoint(DEV), tmp_path / "other.safetensors")]
    assert_adapts(dev, DEV, INPAINT | {"joint_attention_kwargs": {"scale": 0.4}}, loras)


def test_fill_takes_a_lora_of_dev_whose_input_layer_is_narrower(engines, tmp_path):
    assert_adapts(engines(FILL), FILL, FILL_IN, write(tmp_path, lora_tensors(checkpoint(DEV))))


def test_a_lora_for_another_model_is_refused(dev, tmp_path):
    with pytest.raises(calotype.InvalidRequestError, match="the file is for Wan"):
        dev.generate(**TEXT, lora=write(tmp_path, factors(["transformer.blocks.0.attn1.to_q"], 64, 64)))


# Other checkpoints, options and layouts.


def test_schnell_with_a_clip_tokenizer_as_it_is_published(tmp_path, capfd):
    model = shutil.copytree(checkpoint("flux1-schnell"), tmp_path / "schnell")
    pipeline = adapted(checkpoint("flux1-schnell"), [])
    pipeline.tokenizer.backend_tokenizer.model.save(str(model / "tokenizer"))
    (model / "tokenizer" / "tokenizer.json").unlink()
    with calotype.Client(model, device="cpu", step_execution=False) as client:
        assert_batch_matches(client, DEV, [TEXT | {"guidance_scale": 0}, IMAGE_TO_IMAGE, INPAINT], pipeline)
        assert "no effect" not in capfd.readouterr().err
        client.generate(**TEXT, guidance_scale=4, lora=write(tmp_path, LORAS["a layer that T5 lacks"]()))
    log = capfd.readouterr().err
    assert "guidance_scale has no effect" in log
    assert "wants num_inference_steps" not in log
    assert "has no use for text_encoder_2.encoder.block.0.layer.0.q" in log


LEFT_TO_THE_ADAPTER = {
    "scheduler is not the usual": lambda folder: update_json(
        folder / "model_index.json", scheduler=["diffusers", "FlowMatchHeunDiscreteScheduler"]
    ),
    "text_encoder_2 is not the usual": lambda folder: update_json(
        folder / "model_index.json", text_encoder_2=[None, None]
    ),
    "transformer is not the usual": lambda folder: update_json(
        folder / "model_index.json", transformer=["own_code", "FluxTransformer2DModel"]
    ),
    "stochastic": lambda folder: update_json(folder / "scheduler" / "scheduler_config.json", stochastic_sampling=True),
    "quantised": lambda folder: update_json(
        folder / "transformer" / "config.json", quantization_config={"quant_method": "bitsandbytes"}
    ),
    "latents have another shape": lambda folder: update_json(folder / "vae" / "config.json", latent_channels=1),
}


@pytest.mark.parametrize("reason", LEFT_TO_THE_ADAPTER)
def test_a_checkpoint_that_only_the_adapter_serves_stays_with_it(reason, tmp_path, caplog):
    model = shutil.copytree(checkpoint(DEV), tmp_path / "model")
    assert choose_planner(Checkpoint(model), DiffusionConfig(str(model))).__name__ == "FluxPlanner"
    LEFT_TO_THE_ADAPTER[reason](model)
    with caplog.at_level("WARNING", "calotype"):
        assert choose_planner(Checkpoint(model), DiffusionConfig(str(model))).__name__ == "AdapterPlanner"
    assert reason in caplog.text


@full
def test_the_adapters_own_options_still_select_it():
    with calotype.Client(checkpoint(DEV), device="cpu", request_batching=True, request_batch_max_wait_ms=50) as client:
        assert client.stats()["attention_backend"] == "diffusers"
        assert_batch_matches(client, DEV, [TEXT, TEXT | {"prompt": "rain", "seed": 1}, INPAINT])


@full
@pytest.mark.parametrize("size", ["tensor", "sequence", "cfg", "data"])
def test_loras_under_each_layout(size, tmp_path):
    with calotype.Client(checkpoint(DEV), device="cpu", step_timeout=60, **{f"{size}_parallel_size": 2}) as client:
        dora, foreign, clip = (tmp_path / name for name in ("dora", "foreign", "clip"))
        assert_adapts(client, DEV, TEXT, write(dora, LORAS["DoRA"]()))
        with pytest.raises(calotype.InvalidRequestError):  # by the leader alone, so that the ranks now differ
            client.generate(**TEXT, lora=write(foreign, factors(["transformer.blocks.0.to_q"], 64, 64)))
        assert_adapts(client, DEV, TEXT, str(dora / "lora.safetensors"))
        assert_adapts(client, DEV, TEXT, write(clip, clip_lora()))
        assert client.stats()["restarts"] == 0
