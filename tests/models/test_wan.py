"""Wan 2.1 and 2.2 against stock diffusers."""

import json
import shutil

import av
import diffusers
import numpy as np
import pytest
import torch

import calotype
from calotype.bench import components
from tests.support import (
    assert_close,
    assert_idle,
    assert_matches,
    assert_scheduler_matches,
    checkpoint,
    load_stock,
    oracle,
    steering,
)
from tests.support.files import saved
from tests.support.loras import make_lora
from tests.support.random_loras import (
    STRENGTH,
    add_layer,
    assert_encoder_lora_matches,
    assert_random_loras_match,
    by_hand,
)
from tests.support.video import (
    WAN,
    WAN_MIX,
    assert_lora_matches,
    assert_mix_matches,
    expected,
    random,
    start,
)

FOX = WAN_MIX[0]
PAGES = 40  # one request with the default 512 text tokens takes 32


@pytest.fixture(scope="module")
def model():
    return checkpoint("wan2.2")


@pytest.fixture(scope="module")
def client(model):
    with start(model, kv_cache_pages=PAGES) as client:
        yield client


def test_defaults_and_prompt_cleaning_match(client, model):
    result = assert_matches(client, model, " a\tred  fox &amp;amp; 雪\n", height=16, width=16, num_frames=1)
    assert result.settings["num_inference_steps"] == 50


def test_each_expert_has_its_own_guidance(client, model):
    result = assert_matches(client, model, **FOX, guidance_scale_2=2.0)
    assert np.abs(result.frames - expected(model, **FOX)).max() > 0.05


def test_a_long_prompt_is_cut_as_diffusers_cuts_it(client, model):
    assert_matches(client, model, "a red fox in deep snow", **WAN | {"max_sequence_length": 9})


def test_rows_of_both_experts_share_a_cycle(client, model):
    before = client.stats()
    assert assert_mix_matches(client, model, WAN_MIX) > 1
    after = client.stats()
    cycles = sum(after["batch_size"]["counts"]) - sum(before["batch_size"]["counts"])
    assert after["forward_passes"] - before["forward_passes"] > cycles
    assert_idle(client)


def test_a_shared_negative_prompt_is_stored_once(client, model):
    call = WAN | {"negative_prompt": "dull colours"}
    client.generate("a heron", **call)
    steering.clear_log()
    before = client.stats()["prefix_hit_tokens"]
    assert_matches(client, model, "an otter", **call)
    assert client.stats()["prefix_hit_tokens"] - before == 2 * 70  # once for each expert
    assert_matches(client, model, "dull colours", **call | {"negative_prompt": "a heron"})
    assert steering.encodings() == [("an otter", ["latents", "prompt_embeds"]), ("dull colours", ["latents"])]


def test_given_embeddings_and_latents_are_used_and_never_shared(client, model):
    before = client.stats()["prefix_hit_tokens"]
    for seed in (0, 1):
        embeds = {"prompt_embeds": random(1, 9, 32, seed=seed), "negative_prompt_embeds": random(1, 5, 32, seed=7)}
        assert_matches(client, model, **WAN, **embeds, latents=random(1, 16, 2, 4, 6))
    assert client.stats()["prefix_hit_tokens"] == before


def test_output_types(client, model):
    for output_type in ("pt", "latent"):
        assert isinstance(assert_matches(client, model, **FOX, output_type=output_type).frames, torch.Tensor)
    pictures = client.generate(**FOX, output_type="pil").frames
    assert pictures[0][0].size == (48, 32)
    assert np.abs(np.asarray(pictures) - 255 * expected(model, **FOX)).max() <= 1


def test_tiling_matches_diffusers_tiling(client, model):
    call, tiled = FOX | {"height": 16, "width": 272}, load_stock(model)
    tiled.vae.enable_tiling()
    reference = oracle(tiled, **call)
    assert_close(client.generate(**call, vae_tiling=True).frames, reference)
    assert np.abs(client.generate(**call).frames - reference).max() > 0.01


def test_a_preview_is_the_first_frame_of_the_solvers_estimate(client, model):
    job = client.submit(**FOX, preview_every=1)
    previews = [event.preview for event in job]
    assert_close(job.result().frames, expected(model, **FOX))
    assert [preview is not None for preview in previews] == [True, True, True, False]

    # UniPC's first step is a straight line, so there its own estimate of the end is the preview's.
    stock, estimates = load_stock(model), []

    def keep(pipeline, *_):
        estimates.append(pipeline.scheduler.model_outputs[-1])
        return {}

    oracle(stock, **FOX, callback_on_step_end=keep)
    mean, std = torch.tensor([stock.vae.config.latents_mean, stock.vae.config.latents_std])[..., None, None, None]
    frame = stock.vae.decode(estimates[0] * std + mean).sample[0, :, 0].permute(1, 2, 0).detach().numpy()
    assert np.abs(np.asarray(previews[0]) - 127.5 * (frame + 1)).max() <= 1


def test_fast_quality_approximates_and_leaves_its_neighbour_exact(client, model):
    call = FOX | {"num_inference_steps": 150}  # random weights change much with time, so the steps must be small
    with steering.hold("step"):
        fast, exact = client.submit(**call, quality="fast"), client.submit(**call)
    assert_close(exact.result().frames, expected(model, **call))
    assert 1e-4 < np.abs(fast.result().frames - exact.result().frames).mean() < 0.05


def test_random_loras_equal_those_merged_by_hand(client, tmp_path):
    assert_random_loras_match(client, "wan2.2", tmp_path, files=1)


def test_a_pair_of_loras_goes_to_the_two_experts(client, model, tmp_path):
    call = FOX | {"num_inference_steps": 4, "output_type": "np"}
    picture_attention = {"blocks.0.cross_attn.k_img.diff_b": torch.ones(64)}
    with by_hand(model) as pipeline:
        high, low = (
            add_layer([expert.blocks[0].attn1.to_v.weight], "diffusion_model.blocks.0.self_attn.v", "kohya")
            for expert in (pipeline.transformer, pipeline.transformer_2)
        )
        reference = oracle(pipeline, **call)
    by_name = [saved(high, tmp_path / "InkHighNoise.safetensors"), saved(low, tmp_path / "low" / "ink.safetensors")]
    nameless = saved(high | picture_attention, tmp_path / "ink.safetensors")
    targeted = {"path": saved(low, tmp_path / "high.safetensors"), "scale": STRENGTH, "target": "transformer_2"}

    named = client.generate(**call, lora=[(file, STRENGTH) for file in by_name])
    guessed = client.generate(**call, lora=[(nameless, STRENGTH), targeted])
    for result in (named, guessed):
        assert_close(result.frames, reference)
    assert named.warnings == []
    assert "high-noise expert alone" in guessed.warnings[0] and "k_img.diff_b" in guessed.warnings[1]
    assert guessed.settings["lora"] == [[nameless, STRENGTH], targeted]
    other = client.generate(**call, lora=[(nameless, STRENGTH), targeted | {"target": "transformer"}])
    assert np.abs(other.frames - reference).max() > 0.01


def test_an_encoders_lora_is_in_the_keys_of_the_stored_text(client, model, tmp_path):
    layer = "encoder.block.0.layer.0.SelfAttention.v"
    stems = {("text_encoder", layer): f"text_encoders.umt5xxl.transformer.{layer}"}
    assert_encoder_lora_matches(client, model, FOX, tmp_path / "te.safetensors", stems)


@pytest.mark.parametrize(
    ("request_", "changes"),
    [
        ({"flow_shift": 7.0}, {"flow_shift": 7.0}),
        ({"scheduler": "FlowMatchEulerDiscreteScheduler", "flow_shift": 4.0}, {"shift": 4.0}),
        ({"scheduler": "DPMSolverMultistepScheduler"}, {}),
    ],
)
def test_a_requests_own_scheduler(client, model, request_, changes):
    assert_scheduler_matches(client, model, FOX, request_, changes)


def test_a_scheduler_that_drops_the_shift_is_warned_of(client):
    (warning,) = client.generate(**FOX, scheduler="FlowMatchEulerDiscreteScheduler").warnings
    assert "pass flow_shift" in warning


def test_lora(client, model, tmp_path):
    assert_lora_matches(client, model, make_lora(model, tmp_path / "style.safetensors"), FOX)


def test_a_preempted_request_writes_its_text_again(client, model):
    slow, urgent = (FOX | {"max_sequence_length": 512, "prompt": p, "negative_prompt": p[::-1]} for p in ("ab", "cd"))
    with steering.hold("step") as gate:
        jobs = [client.submit(**slow)]
        gate.wait()
        jobs.append(client.submit(**urgent, priority=1))
    for job, call in zip(jobs, (slow, urgent), strict=True):
        assert_close(job.result().frames, expected(model, **call))
    encoded = steering.encodings()
    assert [prompt for prompt, _ in encoded] == ["ab", "cd", "ab"]
    assert encoded[-1][1] == ["negative_prompt_embeds", "prompt_embeds"]
    assert_idle(client)


@pytest.mark.parametrize("output_type", ["np", "pil", "pt"])
def test_saved_video_reads_back(client, tmp_path, output_type):
    call = FOX | {"num_frames": 17, "num_videos_per_prompt": 2, "num_inference_steps": 1}
    paths = client.generate(**call, output_type=output_type).save(tmp_path / "fox.mp4")
    assert [path.name for path in paths] == ["fox-0.mp4", "fox-1.mp4"]
    brightness = client.generate(**call).frames @ [0.299, 0.587, 0.114]  # colour is stored at half the resolution
    for path, original in zip(paths, brightness, strict=True):
        with av.open(path) as file:
            stream = file.streams.video[0]
            frames = np.stack([frame.to_ndarray(format="gray") for frame in file.decode(stream)])
            assert (stream.average_rate, stream.duration * stream.time_base) == (16, 17 / 16)
        assert frames.shape == (17, 32, 48)
        assert np.abs(frames / 255 - original).mean() < 0.03


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_frames": 8}, "num_frames must be a multiple of 4 plus 1, not 8; .* 5 and 9"),
        ({"height": 40}, "height must be a multiple of 16"),
        ({"prompt": None}, "give either prompt or prompt_embeds$"),
        ({"prompt_embeds": np.ones((1, 4, 32), np.float32)}, "give either prompt or prompt_embeds, not both"),
        ({"negative_prompt_embeds": np.ones((1, 4, 32), np.float32)}, "give either negative_prompt or"),
        ({"latents": np.ones((1, 16, 2, 4, 4), np.float32)}, r"latents must be .* \(1, 16, 2, 4, 6\)"),
        ({"sigmas": [1.0]}, "unknown argument 'sigmas'"),
    ],
)
def test_bad_requests_are_refused(client, arguments, message):
    with pytest.raises(calotype.InvalidRequestError, match=message):
        client.submit(**FOX | arguments)


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("wan", {}),
        ("wan2.2", {}),
        ("wan2.2", {"attention_backend": "triton"}),
        ("wan", {"attention_backend": "triton"}),
        ("wan2.2", {"step_execution": False, "request_batch_max_wait_ms": 50}),
    ],
    ids=["2.1", "2.2", "2.2-triton", "2.1-triton", "2.2-request-mode"],
)
def test_alone_and_in_a_mixed_batch(family, options):
    model = checkpoint(family)
    with start(model, **options) as client:
        assert_close(client.generate(**FOX).frames, expected(model, **FOX))
        assert assert_mix_matches(client, model, WAN_MIX) > 1
        if family == "wan":
            with pytest.raises(calotype.InvalidRequestError, match="needs a checkpoint with a boundary_ratio"):
                client.submit(**FOX, guidance_scale_2=2)


@pytest.mark.full
def test_the_5b_layout_with_the_second_expert_alone(tmp_path):
    """A timestep per token, 48 channels, and a residual VAE of stride 16."""
    parts = components.wan_components(0)
    mean, std = components.latent_statistics(48)
    shape = {"z_dim": 48, "in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
    vae = diffusers.AutoencoderKLWan(8, num_res_blocks=1, latents_mean=mean, latents_std=std, is_residual=True, **shape)
    expert = diffusers.WanTransformer3DModel(
        **components.WAN_TRANSFORMER_SHAPE, in_channels=48, out_channels=48, cross_attn_norm=False
    )
    diffusers.WanPipeline(
        **parts | {"vae": components.randomize(vae, 0, "vae", components.VAE_GAINS)},
        scheduler=diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        transformer_2=components.randomize(expert, 0, "expert", components.WAN_GAINS),
        boundary_ratio=1.0,
        expand_timesteps=True,
    ).save_pretrained(tmp_path)
    with start(tmp_path) as client:
        assert assert_matches(client, tmp_path, **FOX | {"width": 64}, guidance_scale_2=3).rate == 24
        with pytest.raises(calotype.InvalidRequestError, match="width must be a multiple of 32"):
            client.submit(**FOX)


@pytest.mark.full
def test_a_schedule_that_needs_a_missing_expert_is_refused(model, tmp_path):
    shutil.copytree(model, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("transformer_2"))
    index = json.loads((model / "model_index.json").read_text()) | {
        "transformer_2": [None, None],
        "boundary_ratio": 0.4,
    }
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    with start(tmp_path) as client:
        assert_matches(client, tmp_path, **FOX)
        with pytest.raises(calotype.InvalidRequestError, match="transformer_2, which it lacks"):
            client.generate(**FOX | {"num_inference_steps": 20})
