"""Engines and calls that the video tests share."""

import numpy as np
import torch

from tests.support import assert_close, load_stock, media, oracle, steering

# 70 text tokens are a page and a part of the next.
WAN = {"height": 32, "width": 48, "num_frames": 5, "num_inference_steps": 4, "max_sequence_length": 70}
ANYFLOW = WAN | {"num_frames": 21, "num_inference_steps": 2}

WAN_MIX = [
    WAN | {"prompt": "a red fox", "seed": 1, "negative_prompt": "blurry"},
    WAN | {"prompt": "rain", "seed": 2, "height": 16, "num_frames": 9, "num_inference_steps": 9, "guidance_scale": 1},
    WAN | {"prompt": "two boats", "seed": 3, "width": 16, "num_videos_per_prompt": 2, "max_sequence_length": 20},
]
ANYFLOW_MIX = [
    ANYFLOW | {"prompt": "a red fox", "seed": 1},
    ANYFLOW
    | {"prompt": "two boats", "seed": 2, "width": 32, "num_frames": 17, "chunk_partition": [2, 1, 1, 1]}
    | {"guidance_scale": 3, "negative_prompt": "blurry", "num_videos_per_prompt": 2, "num_inference_steps": 1},
]


def start(path, **options):
    """An engine whose batches are not limited by tokens."""
    return steering.start(path, **{"max_num_batched_tokens": 10_000} | options)


def assert_mix_matches(client, model, calls):
    """Queue all calls before any step has finished, and compare each with diffusers. Returns the largest batch."""
    steering.clear_log()
    with steering.hold("step") as gate:
        if client.info.config.step_execution is False:  # or the first call would already be running, alone
            doorstop = client.submit(**calls[0])
            gate.wait()
            doorstop.abort()
        jobs = [client.submit(**call) for call in calls]
    for job, call in zip(jobs, calls, strict=True):
        assert_close(media(job.result(300)), expected(model, **call))
    return max(map(len, steering.batches()))


_references = {}


def expected(model, **call):
    """The oracle, asked once for each call of plain values."""
    key = repr((model, sorted(call.items())))
    if key not in _references:
        _references[key] = oracle(model, **call)
    return _references[key]


def assert_lora_matches(client, model, file, call):
    """With the adapter, at a scale, between two requests for the same prompt without it."""
    adapted = load_stock(model)
    adapted.load_lora_weights(file)
    with_lora = oracle(adapted, **call, attention_kwargs={"scale": 0.8})
    assert np.abs(with_lora - expected(model, **call)).max() > 0.05
    jobs = [client.submit(**call, lora=lora) for lora in (None, (file, 0.8), None)]
    for job, reference in zip(jobs, (expected(model, **call), with_lora, expected(model, **call)), strict=True):
        assert_close(job.result(300).frames, reference)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
