"""Pipelines without a native family, against the same pipelines in stock diffusers."""

import contextlib
import json
import shutil
import wave

import av
import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from calotype import DiffusionRequestAbortedError, GenerationError, InvalidRequestError
from calotype.config import DiffusionConfig
from calotype.inputs.checkpoint import Checkpoint
from calotype.loader.components import Loader
from calotype.models.adapter.opening import open_pipeline
from calotype.runner import collective
from tests import support
from tests.support import (
    SMALL,
    assert_all_match,
    assert_close,
    assert_matches,
    assert_scheduler_matches,
    checkpoint,
    oracle,
    picture,
    steering,
    stock,
)
from tests.support.checkpoints import update_json
from tests.support.files import renamed, saved
from tests.support.loras import lora_oracle, lora_tensors
from tests.support.random_loras import STRENGTH, add_layer, by_hand
from tests.support.runner import SteeredRunner

PROMPT = "a red fox"


class CountingRunner(SteeredRunner):
    """Counts the denoiser's forwards, which a pipeline's own loop hides from the runner."""

    forwards = 0

    def load_model(self, checkpoint, announce):
        loaded = super().load_model(checkpoint, announce)
        for name in {"unet", "transformer"} & set(self.family.parts):
            self.family.parts[name].register_forward_hook(lambda *_: setattr(self, "forwards", self.forwards + 1))
        return loaded

    @collective
    def take_forwards(self):
        forwards = self.forwards
        self.forwards = 0
        return forwards


def start(model, **options):
    return steering.start(model, diffusion_model_runner_cls=f"{__name__}.CountingRunner", **options)


def forwards(client):
    return sum(client.collective_rpc("take_forwards"))


@contextlib.contextmanager
def held_request(client, **arguments):
    """A job that stays after its second step until the block ends."""
    with steering.hold("step", prompt="held", after=1) as gate:
        job = client.submit("held", **arguments)
        gate.wait()
        assert any(event.step == 2 for event in job)
        yield job


@pytest.fixture(scope="module")
def sdxl():
    with start(checkpoint("sdxl"), max_steps=60, max_pixels=256 * 256) as client:
        yield client


@pytest.fixture(scope="module")
def sd3():
    """Batches. A burst ends the wait by filling a batch; a lone request pays the quiet period of 50 ms."""
    with start(checkpoint("sd3"), request_batching=True, request_batch_max_wait_ms=5000, max_num_seqs=4) as client:
        yield client


@pytest.fixture(scope="module")
def audio():
    with start(checkpoint("stable-audio")) as client:
        yield client


OWN_PIPELINE = """
from dataclasses import dataclass

import torch
from diffusers import DiffusionPipeline
from diffusers.utils import BaseOutput

@dataclass
class FaderOutput(BaseOutput):
    images: object
    captions: list
    fades: torch.Tensor

class Fader(DiffusionPipeline):
    def __init__(self, vae):
        self.register_modules(vae=vae)

    def __call__(self, prompt: str, fade: float, height: int = 20, num_inference_steps: int = 8, generator=None,
                 grain: float = 0.0):
        if fade > 100:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED")
        pixels = torch.rand(1, height // 10 * 10, 20, 3, generator=generator)
        for _ in self.progress_bar(range(num_inference_steps)):
            pixels = pixels * torch.tensor(fade).sqrt() + grain * torch.rand(pixels.shape)
        return FaderOutput(images=pixels.numpy(), captions=[prompt.upper()], fades=torch.tensor([[fade, 2 * fade]]))
"""


@pytest.fixture(scope="module")
def own_code(tmp_path_factory):
    """A checkpoint with a pipeline of its own, which has no callback, a required argument and its own rounding."""
    folder = tmp_path_factory.mktemp("own-code")
    shutil.copytree(checkpoint("sdxl") / "vae", folder / "vae")
    (folder / "fader.py").write_text(OWN_PIPELINE)
    index = {"_class_name": ["fader", "Fader"], "vae": ["diffusers", "AutoencoderKL"]}
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


@pytest.fixture(scope="module")
def fader(own_code, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))
        client = start(own_code, trust_remote_code=True)
    with client:
        yield client


def test_sdxl_matches_diffusers_with_its_own_arguments(sdxl):
    arguments = {"negative_prompt": "blur", "original_size": (96, 80), "guidance_rescale": 0.5, "clip_skip": 1}
    result = assert_matches(sdxl, checkpoint("sdxl"), PROMPT, seed=3, num_images_per_prompt=2, **SMALL, **arguments)
    assert result.seeds == [3, 4]
    assert result.settings["guidance_scale"] == 5.0


def test_sd3_matches_diffusers_with_its_own_defaults(sd3):
    assert assert_matches(sd3, checkpoint("sd3"), PROMPT, seed=1).settings["num_inference_steps"] == 28


@pytest.mark.parametrize("output_type", ["pil", "pt", "latent"])
def test_output_types(sdxl, output_type):
    arguments = SMALL | {"output_type": output_type}
    actual = support.media(sdxl.generate(PROMPT, seed=0, **arguments))
    expected = oracle(checkpoint("sdxl"), PROMPT, seed=0, **arguments)
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    assert np.abs(actual.astype(float) - expected).max() <= (1 if output_type == "pil" else support.TOLERANCE)


def test_stable_audio_matches_diffusers_and_its_wav_reads_back(audio, tmp_path):
    arguments = {"audio_end_in_s": 0.75, "num_inference_steps": 4}
    result = audio.generate("rain", seed=5, num_waveforms_per_prompt=2, **arguments)
    expected = oracle(checkpoint("stable-audio"), "rain", seed=6, **arguments)
    assert isinstance(result.audios, torch.Tensor) and audio.info.output_kind == "audios"
    assert_close(result.audios[1:], expected)
    with wave.open(str(result.save(tmp_path / "rain.wav")[1])) as file:
        assert (file.getframerate(), file.getnchannels(), file.getnframes()) == (8000, 2, 6000)
        samples = np.frombuffer(file.readframes(6000), "<i2").reshape(-1, 2).T / 32767
    assert_close(samples, expected[0].clip(-1, 1))


def test_audio_can_start_from_a_waveform(audio):
    start_from = {"initial_audio_waveforms": torch.linspace(0, 900, 8192).sin().expand(1, 2, -1)}
    arguments = {"initial_audio_sampling_rate": 8000, "num_inference_steps": 3, "audio_end_in_s": 0.5}
    assert_matches(audio, checkpoint("stable-audio"), "rain", **start_from, **arguments)


@pytest.mark.parametrize("engine", ["sdxl", "sd3", "audio"])
def test_an_abort_stops_the_pipeline_within_two_steps(engine, request):
    client = request.getfixturevalue(engine)
    arguments = {"num_inference_steps": 3, "output_type": "np", "seed": 0}
    before = support.media(client.generate(PROMPT, **arguments))
    forwards(client)
    with held_request(client, num_inference_steps=40) as job:
        steering.abort(client, job)
    with pytest.raises(DiffusionRequestAbortedError):
        job.result(60)
    assert 2 <= forwards(client) <= 4
    assert np.array_equal(support.media(client.generate(PROMPT, **arguments)), before)


@pytest.mark.parametrize(("engine", "stem"), [("sdxl", "StableDiffusionXL"), ("sd3", "StableDiffusion3")])
def test_image_to_image_and_inpainting_from_a_text_to_image_checkpoint(engine, stem, request):
    client, parts = request.getfixturevalue(engine), stock(checkpoint(engine)).components
    arguments = {"image": picture(0), "strength": 0.5, "num_inference_steps": 6, "output_type": "np"}
    job = client.submit(PROMPT, seed=2, **arguments | {"image": picture(0).convert("RGBA")})
    assert [(event.step, event.total_steps) for event in job] == [(1, 3), (2, 3), (3, 3)]
    redrawn = job.result().images
    assert_close(redrawn, oracle(getattr(diffusers, f"{stem}Img2ImgPipeline")(**parts), PROMPT, seed=2, **arguments))

    inpaint = getattr(diffusers, f"{stem}InpaintPipeline")(**parts)
    mask = picture(1).convert("L").point(lambda value: 255 * (value > 128))
    inpainted = assert_matches(client, inpaint, PROMPT, seed=2, mask_image=mask, **arguments).images
    assert np.abs(inpainted - redrawn).max() > 0.05


def test_an_edit_takes_the_size_that_is_asked_for(sdxl):
    """SDXL's image-to-image pipeline has no height or width, and takes its size from the picture."""
    img2img = diffusers.StableDiffusionXLImg2ImgPipeline(**stock(checkpoint("sdxl")).components)
    call = {"prompt": PROMPT, "seed": 0, "strength": 0.5, "num_inference_steps": 4, "output_type": "np"}
    resized = picture(0, 100, 70).resize((64, 48), Image.Resampling.LANCZOS)
    result = sdxl.generate(**call, image=picture(0, 100, 70), height=48, width=64)
    assert_close(result.images, oracle(img2img, **call, image=resized))
    assert result.warnings == []
    assert sdxl.generate(**call, image=picture(0, 64, 70)).warnings == [
        "StableDiffusionXLImg2ImgPipeline turns height=70 into 64"
    ]


@pytest.mark.full
def test_diffusers_warnings_reach_the_log_and_its_bars_do_not(capfd, monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE")
    with start(checkpoint("sdxl")) as client:
        result = client.generate("a fox " * 20 + "secret", **SMALL, image=picture(0), strength=1)
    assert any("truncated" in warning and "secret" in warning for warning in result.warnings)
    lines = capfd.readouterr().err.splitlines()
    assert any(line.endswith("up to 77 tokens") and "WARNING worker 0: diffusers: " in line for line in lines)
    assert all(" worker 0: " in line and "float32" not in line for line in lines), lines


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"control_image": picture(0)}, r"started with components\['controlnet'\]"),
        ({"guidance_scal": 2}, "did you mean 'guidance_scale'"),
        ({"guidance_scale": "high"}, "guidance_scale must be a number"),
        ({"original_size": (1, 2, 3)}, "original_size must be a tuple of 2"),
        ({"prompt_2": ["a", "b"]}, "prompt_2 must be a string"),
        ({"height": 68}, "multiple of 8"),
        ({"height": 512, "width": 512}, "max_pixels"),
        ({"image": picture(0, 512, 512)}, "max_pixels"),
        ({"num_inference_steps": 61}, "max_steps"),
        ({"quality": "fast"}, "quality='fast' is not available"),
        ({"strength": 0.5}, "takes no strength; it applies when image is given"),
        ({"image": torch.rand(1, 3, 64, 64), "height": 32}, "need image to be a picture"),
        ({"image": [picture(0), picture(1)]}, "takes one image, not 2"),
        ({"image": torch.rand(1, 5, 64, 64)}, "cannot run with these arguments; check .* of image"),
        ({"ip_adapter_image": picture(0)}, "started with components..ip_adapter"),
        ({"mask_image": picture(0)}, "needs image"),
        ({"latents": torch.zeros(2, 4, 8, 8)}, "latents must be one tensor of shape"),
        ({"image": picture(0), "strength": 1.5}, "refuses the request: .*strength"),
        ({"image": picture(0), "strength": 0.01}, "no denoising step is left"),
        ({"prompt_embeds": torch.zeros(1, 77, 64)}, "refuses the request: Cannot forward both"),
    ],
)
def test_bad_arguments_are_refused(sdxl, arguments, message):
    with pytest.raises(InvalidRequestError, match=message):
        sdxl.submit(PROMPT, **arguments).result()


@pytest.mark.parametrize("output_type", ["pil", "latent"])
def test_nan_is_an_error(sdxl, output_type):
    with pytest.raises(GenerationError, match="NaN"):
        sdxl.generate(PROMPT, latents=torch.full((1, 4, 8, 8), torch.nan), **SMALL | {"output_type": output_type})


def test_vae_tiling_lasts_one_request(sdxl):
    arguments = SMALL | {"height": 128, "width": 96, "num_inference_steps": 1}
    tiling = support.load_stock(checkpoint("sdxl"))
    tiling.vae.enable_tiling()
    tiled = sdxl.generate(PROMPT, seed=0, vae_tiling=True, **arguments).images
    assert_close(tiled, oracle(tiling, PROMPT, seed=0, **arguments))
    assert np.abs(tiled - assert_matches(sdxl, checkpoint("sdxl"), PROMPT, **arguments).images).max() > 0.01


def kohya_sdxl_lora():
    """With the makers' names for the UNet, which only diffusers' converter knows, and a convolution."""
    shapes = {
        "lora_unet_input_blocks_3_1_transformer_blocks_0_attn1_to_v": ((4, 64), (64, 4)),
        "lora_unet_input_blocks_1_0_in_layers_2": ((4, 32, 3, 3), (32, 4, 1, 1)),
        "lora_te1_text_model_encoder_layers_0_self_attn_out_proj": ((4, 32), (32, 4)),
        "lora_te2_text_model_encoder_layers_1_self_attn_v_proj": ((4, 32), (32, 4)),
        "lora_te2_text_model_encoder_layers_1_self_attn_out_proj": ((4, 32), (32, 4)),
    }
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for layer, (down, up) in shapes.items():
        tensors[f"{layer}.lora_down.weight"] = 0.15 * torch.randn(down, generator=generator)
        tensors[f"{layer}.lora_up.weight"] = 0.3 * torch.randn(up, generator=generator)
        tensors[f"{layer}.alpha"] = torch.tensor(3.0)
    return tensors


def test_a_kohya_lora_and_the_pipelines_own_scale_for_it(sdxl, tmp_path):
    call = SMALL | {"prompt": PROMPT, "seed": 0, "cross_attention_kwargs": {"scale": 0.7}}
    lora = saved(kohya_sdxl_lora(), tmp_path / "kohya.safetensors")
    expected = lora_oracle(checkpoint("sdxl"), lora, **call)
    assert np.abs(expected - oracle(checkpoint("sdxl"), **call)).max() > 0.02
    assert_close(sdxl.generate(**call, lora=lora).images, expected)

    dotted = {"lora_unet_input_blocks_1_0_in_layers_2": "diffusion_model.input_blocks.1.0.in_layers.2"}  # ComfyUI's
    dotted["lora_unet_input_blocks_3_1_transformer_blocks_0_attn1_to_v"] = (
        "diffusion_model.input_blocks.3.1.transformer_blocks.0.attn1.to_v"
    )
    comfy = {renamed(key, dotted): tensor for key, tensor in kohya_sdxl_lora().items()}
    assert_close(sdxl.generate(**call, lora=saved(comfy, tmp_path / "comfy.safetensors")).images, expected)

    beyond = {
        key.replace("blocks_3_1_transformer_blocks_0", "blocks_3_1_transformer_blocks_7"): tensor
        for key, tensor in kohya_sdxl_lora().items()
    }
    with pytest.raises(InvalidRequestError, match=r"no layer of this model matches .*transformer_blocks_7"):
        sdxl.generate(**call, lora=saved(beyond, tmp_path / "beyond.safetensors"))


@pytest.mark.parametrize("part", ["LoKr", "DoRA of rows", "DoRA of columns", "difference"])
def test_parts_that_diffusers_drops(sdxl, part, tmp_path):
    call = SMALL | {"prompt": PROMPT, "seed": 0}
    layers = {"input_blocks_3_1_proj_in": "down_blocks.1.attentions.0.proj_in"}
    if part != "DoRA of columns":  # a convolution's lengths go by its input channels
        layers["input_blocks_1_0_in_layers_2"] = "down_blocks.0.resnets.0.conv1"
    with by_hand(checkpoint("sdxl")) as pipeline:
        tensors = {}
        for theirs, ours in layers.items():
            tensors |= add_layer([pipeline.unet.get_submodule(ours).weight], f"lora_unet_{theirs}", part)
        expected = oracle(pipeline, **call)
    assert np.abs(expected - oracle(checkpoint("sdxl"), **call)).max() > 0.01
    assert_close(sdxl.generate(**call, lora=(saved(tensors, tmp_path / "a.safetensors"), STRENGTH)).images, expected)


def test_a_requests_own_scheduler(sdxl, sd3):
    call = SMALL | {"prompt": PROMPT, "seed": 0}
    assert_scheduler_matches(sdxl, checkpoint("sdxl"), call, {"scheduler": "EulerAncestralDiscreteScheduler"}, {})
    heun = {"scheduler": "FlowMatchHeunDiscreteScheduler", "flow_shift": 2}
    assert_scheduler_matches(sd3, checkpoint("sd3"), call, heun, {"shift": 2})
    shifted = {"scheduler": "DPMSolverMultistepScheduler", "flow_shift": 2}
    flow = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 2}
    assert_scheduler_matches(sd3, checkpoint("sd3"), call, shifted | {"mu": 1.0}, flow)
    with pytest.raises(InvalidRequestError, match="flow_shift is for flow models"):
        sdxl.generate(**call, flow_shift=3)


@pytest.mark.full
def test_a_control_lora_widens_the_model_through_the_pipelines_own_loader(tmp_path):
    model = shutil.copytree(checkpoint("flux1"), tmp_path / "control")
    update_json(
        model / "model_index.json", _class_name="FluxControlPipeline", image_encoder=None, feature_extractor=None
    )
    tensors = lora_tensors(model, layers="to_v|x_embedder$")
    tensors["transformer.x_embedder.lora_A.weight"] = tensors["transformer.x_embedder.lora_A.weight"].repeat(1, 2)
    lora = saved(tensors, tmp_path / "canny.safetensors")
    call = SMALL | {"prompt": PROMPT, "seed": 0, "control_image": picture(0)}
    beyond = {key.replace("blocks.1", "blocks.7"): tensor for key, tensor in tensors.items()}
    with start(model) as client:
        assert_close(client.generate(**call, lora=lora).images, lora_oracle(model, lora, **call))
        assert client.generate(**call, lora=lora).warnings == []
        assert_close(client.generate(**call, lora=tensors).images, lora_oracle(model, lora, **call))
        (warning,) = client.generate(**call, lora=saved(beyond, tmp_path / "beyond.safetensors")).warnings
        assert "blocks.7" in warning and "blocks.0" not in warning


def test_a_lora_lasts_one_request(sd3, tmp_path):
    generator, layer = torch.Generator().manual_seed(0), "transformer.transformer_blocks.0.attn.to_v"
    shapes = {f"{layer}.lora_A.weight": (4, 64), f"{layer}.lora_B.weight": (64, 4)}
    save_file({name: torch.randn(s, generator=generator) for name, s in shapes.items()}, tmp_path / "a.safetensors")
    save_file({"other.lora_A.weight": torch.ones(4, 4)}, tmp_path / "other.safetensors")
    adapted = support.load_stock(checkpoint("sd3"))
    adapted.load_lora_weights(tmp_path, weight_name="a.safetensors", adapter_name="a")
    adapted.set_adapters("a", 0.5)
    styled = sd3.generate(PROMPT, seed=0, lora=(tmp_path / "a.safetensors", 0.5), **SMALL).images
    assert_close(styled, oracle(adapted, PROMPT, seed=0, **SMALL))
    with pytest.raises(InvalidRequestError, match="LoRA"):
        sd3.generate(PROMPT, lora=tmp_path / "other.safetensors", **SMALL)
    assert np.abs(styled - assert_matches(sd3, checkpoint("sd3"), PROMPT, **SMALL).images).max() > 0.01


def test_sleep_and_wake_up(sdxl):
    sdxl.sleep()
    sdxl.wake_up()
    assert_matches(sdxl, checkpoint("sdxl"), PROMPT, **SMALL)


def queue_behind_a_held_request(client, calls):
    """Returns the jobs, all waiting at once when the worker became free, and the forwards that they took."""
    forwards(client)
    with held_request(client, **SMALL) as held:
        jobs = [client.submit(**call) for call in calls]
    held.result(60)
    support.eventually(lambda: all(job.done() for job in jobs), 120)
    return jobs, forwards(client) - SMALL["num_inference_steps"]


def test_requests_run_alone_unless_batching_is_asked_for(sdxl):
    _, count = queue_behind_a_held_request(sdxl, [SMALL | {"prompt": PROMPT}] * 2)
    assert count == 2 * 3


def test_equal_arguments_share_a_call_and_others_do_not(sd3):
    changes = [
        {"prompt": "a", "negative_prompt": "x"},
        {"prompt": "a longer prompt", "negative_prompt": "y"},
        {"prompt": "b", "negative_prompt": "z", "clip_skip": 1},
        {"prompt": "c"},
    ]
    calls = [SMALL | {"seed": seed} | change for seed, change in enumerate(changes)]
    calls[0]["num_images_per_prompt"] = calls[1]["num_images_per_prompt"] = 2
    jobs, count = queue_behind_a_held_request(sd3, calls)
    assert count == 3 * 3
    for job, call in zip(jobs, calls, strict=True):
        assert_close(job.result().images, oracle(checkpoint("sd3"), **call))


def test_latents_join_a_batch_and_bad_ones_fail_alone(sd3):
    noise = torch.randn(2, 1, 16, 8, 8, generator=torch.Generator().manual_seed(0))
    calls = [SMALL | {"prompt": PROMPT, "seed": 0, "latents": one} for one in (*noise, None, noise[0] * torch.nan)]
    *good, bad = queue_behind_a_held_request(sd3, calls)[0]
    with pytest.raises(GenerationError, match="NaN"):
        bad.result()
    for job, call in zip(good, calls, strict=False):
        assert_close(job.result().images, oracle(checkpoint("sd3"), **call))


def test_the_admission_wait_gathers_a_burst(sd3):
    """Without the wait, the first of a burst would always run alone. A busy machine may split some bursts."""

    def ran_as_one():
        forwards(sd3)
        sd3.generate(["a", "b", "c"], **SMALL)
        return forwards(sd3) == 3

    assert any(ran_as_one() for _ in range(10))
    assert sd3.generate(PROMPT, **SMALL).timings["queue"] >= 0.045


def test_a_video_pipeline_can_be_forced_through_the_adapter(tmp_path):
    arguments = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2, "max_sequence_length": 16}
    with start(checkpoint("wan"), family="diffusers") as client:
        result = assert_matches(client, checkpoint("wan"), PROMPT, **arguments)
        assert forwards(client) == 2 * 2  # no warm-up, and a pass for each guidance branch
        rounded = client.generate(PROMPT, **arguments | {"num_frames": 6})
        assert len(rounded.frames[0]) == 5 and rounded.warnings[-1] == "WanPipeline turns num_frames=6 into 5"
        with pytest.raises(InvalidRequestError, match="multiple of 16"):
            client.generate(PROMPT, **arguments | {"width": 40})
    with av.open(result.save(tmp_path / "fox.mp4")[0]) as video:
        assert (video.streams.video[0].average_rate, len(list(video.decode(video=0)))) == (16, 5)


def test_a_checkpoints_own_pipeline_runs_when_trusted(fader):
    job = fader.submit(PROMPT, fade=0.81, num_inference_steps=2, seed=4, output_type="np")
    assert [(event.step, event.total_steps) for event in job] == [(1, 2), (2, 2)]
    assert_close(job.result().images, 0.81 * torch.rand(1, 20, 20, 3, generator=torch.Generator().manual_seed(4)))


def test_the_caller_is_told_of_a_size_that_the_pipeline_rounds(fader):
    result = fader.generate(PROMPT, fade=1, height=25)
    assert (result.images[0].height, result.warnings) == (20, ["Fader turns height=25 into 20"])
    assert fader.generate(PROMPT, fade=1, height=30).warnings == []


def test_outputs_of_the_pipelines_own_are_returned(fader):
    extras = fader.submit(PROMPT, fade=0.25, num_images_per_prompt=2).result().extras
    assert extras["captions"] == [PROMPT.upper()] * 2
    assert extras["fades"].tolist() == [[0.25, 0.5]] * 2


def test_what_a_paused_call_draws_without_its_generator_stays_its_own(fader):
    call = {"fade": 0.25, "grain": 0.5, "seed": 0, "output_type": "np"}
    alone = fader.generate("held", **call).images
    before = fader.stats()["preemptions"]
    with held_request(fader, **call) as job:
        other = fader.submit(PROMPT, **call | {"seed": 1}, num_inference_steps=3, priority=1)
    assert_close(job.result(60).images, alone)
    assert other.done() and fader.stats()["preemptions"] == before + 1


def test_a_pipeline_without_a_callback_stops_at_its_progress_bar(fader):
    before = fader.stats()["forward_passes"]
    with held_request(fader, fade=1.0) as job:
        steering.abort(fader, job)
    fader.collective_rpc("ping")
    assert fader.stats()["forward_passes"] - before == 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, InvalidRequestError, "Fader needs fade"),
        ({"fade": 1, "preview_every": 1}, InvalidRequestError, "preview_every=1 is not available"),
        ({"fade": 1, "output_type": "latent"}, InvalidRequestError, "cannot give output_type='latent'"),
        ({"fade": 1, "lora": "style.safetensors"}, InvalidRequestError, "no LoRA loader"),
        ({"fade": -1}, GenerationError, "NaN"),
        ({"fade": 101}, GenerationError, "CUBLAS"),
    ],
)
def test_an_unknown_pipeline_is_checked_too(fader, arguments, error, message):
    with pytest.raises(error, match=message):
        fader.submit(PROMPT, **arguments).result()


@pytest.mark.full
def test_compiling_needs_something_to_compile(own_code, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path))
    with pytest.raises(InvalidRequestError, match="needs a unet or transformer"):
        start(own_code, trust_remote_code=True, compile=True)


def test_a_checkpoints_own_code_needs_trust(own_code):
    with pytest.raises(InvalidRequestError, match=r"fader\.py.*trust_remote_code=True"):
        start(own_code)


@pytest.mark.parametrize(
    "options",
    [
        {"attention_backend": "torch"},
        *(
            pytest.param(options, marks=pytest.mark.full)
            for options in (
                {"load_format": "random"},
                {"kv_cache_pages": 8},
                {"step_execution": True},
                {"max_paused_calls": 2, "step_execution": False},
                {"request_batch_max_wait_ms": 10},
            )
        ),
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_of_native_families_are_refused(options):
    with pytest.raises(InvalidRequestError, match=next(iter(options))):
        start(checkpoint("sdxl"), **options)


def pickle_the_unet(folder):
    next((folder / "unet").glob("*.safetensors")).rename(folder / "unet/diffusion_pytorch_model.bin")


def drop_a_tensor(folder):
    path = folder / "text_encoder/model.safetensors"
    save_file(dict(list(load_file(path).items())[1:]), path, {"format": "pt"})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (pickle_the_unet, "pickled weights.*save_pretrained"),
        (lambda folder: shutil.rmtree(folder / "vae"), "vae is missing; download"),
        pytest.param(drop_a_tensor, "lacks the tensor", marks=pytest.mark.full),
        pytest.param(
            lambda folder: (folder / "tokenizer/tokenizer.json").unlink(), "no vocabulary", marks=pytest.mark.full
        ),
    ],
)
def test_a_damaged_checkpoint_says_what_to_do(damage, message, tmp_path):
    damage(shutil.copytree(checkpoint("sdxl"), tmp_path / "copy"))
    with pytest.raises(InvalidRequestError, match=message):
        start(tmp_path / "copy")


@pytest.mark.full
def test_qwen_image_runs_through_the_adapter(qwen):
    with start(qwen, family="diffusers") as client:
        assert_matches(client, qwen, PROMPT, image=picture(0, mode="RGBA"), output_resolution=64, **SMALL)


@pytest.mark.full
def test_a_replica_serves_while_another_is_busy():
    with start(checkpoint("sdxl"), data_parallel_size=2) as client:
        with held_request(client, **SMALL) as held:
            calls = [SMALL | {"prompt": PROMPT, "seed": seed} for seed in range(2)]
            assert_all_match(client, checkpoint("sdxl"), calls)
            assert not held.done()
        held.result(60)
        assert sorted(client.collective_rpc("take_forwards")) == [2 + 3, 2 + 6]  # each warmed up for two steps


def test_an_optional_component_is_not_loaded_a_second_time():
    loaded = {}

    class Recording(Loader):
        def model(self, component, dtype=None):
            return loaded.setdefault(component, super().model(component, dtype))

    folder = Checkpoint(checkpoint("wan"))
    loader = Recording(folder, DiffusionConfig("wan"), torch.device("cpu"), torch.float32, None, True, print)
    assert open_pipeline(loader).pipeline.transformer is loaded["transformer"]
