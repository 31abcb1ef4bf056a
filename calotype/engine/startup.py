"""Checks and requests that belong to an engine's start."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from PIL import Image

from calotype.config import DiffusionConfig
from calotype.engine import capabilities
from calotype.errors import InvalidRequestError
from calotype.ipc import export
from calotype.ipc.messages import Loaded
from calotype.kv import pages_for
from calotype.inputs.planner import Planner
from calotype.request import DiffusionRequest, DiffusionSamplingParams, Inputs
from calotype.scheduler import Capacity

RESERVED_ID_PREFIX = "calotype-startup-"

# (token budget, tokens from which a forward is efficient). Matrix products saturate a core at a few dozen rows
# and a large GPU at about a thousand; beyond the budget, batching only makes everyone wait.
_TOKENS = {"cpu": (1024, 128), "cuda": (8192, 1024)}
_HEAVY_PREFIXES = 8


def check_layout(config: DiffusionConfig, planner: Planner) -> None:
    """Refuse a parallel layout that the model cannot be divided into, and name those that it can."""
    if config.replica_size == 1:
        return
    if not planner.supports_step_execution:
        raise InvalidRequestError(
            f"{planner.checkpoint.pipeline} runs whole on one device; use data_parallel_size={config.world_size}"
        )
    heads, widths = planner.sharded_counts()

    def works(tensor: int, sequence: int) -> bool:
        return heads % (tensor * sequence) == 0 and all(width % tensor == 0 for width in widths)

    tensor, sequence = config.tensor_parallel_size, config.sequence_parallel_size
    if not works(tensor, sequence):
        pairs = itertools.product(range(1, tensor * sequence + 1), repeat=2)
        possible = [f"{t} x {s}" for t, s in pairs if t * s <= tensor * sequence and works(t, s)]
        raise InvalidRequestError(
            f"tensor_parallel_size x sequence_parallel_size is {tensor} x {sequence}, which does not divide the "
            f"model's {heads} heads{f' and feed-forward width {widths[0]}' if widths else ''}; these do: "
            f"{', '.join(possible)}. Other GPUs can go to data_parallel_size or cfg_parallel_size=2"
        )


def capacity(config: DiffusionConfig, planner: Planner, loaded: Loaded, num_pages: int, max_pages: int) -> Capacity:
    budget, efficient = _TOKENS[loaded.device.partition(":")[0]]
    ranks = config.replica_size  # each computes its share of a forward
    budget = config.max_num_batched_tokens or budget * ranks
    roles = tuple(loaded.cache_roles)
    return Capacity(num_pages, budget, efficient * ranks, roles, planner.per_row_fields, max_pages)


def warmup_request(config: DiffusionConfig, planner: Planner, name: str) -> DiffusionRequest | None:
    """Two small steps with every kind of input that the model takes, unless the family declines."""
    able = planner.capabilities(planner.checkpoint.pipeline)
    own_family = config.family if config.family != "diffusers" else None
    frames = capabilities.get_dummy_run_num_frames(own_family or planner.checkpoint.pipeline, able.support_audio_input)
    if frames <= 0 or not planner.warms_up:
        return None
    arguments = {"num_frames": frames} if "num_frames" in planner.all_parameters() else {}
    return _request(planner, name, arguments | planner.warmup_arguments(), side=64)


def heavy_request(planner: Planner, name: str) -> DiffusionRequest:
    """A request of the default size, to measure memory with."""
    return _request(planner, name, planner.heavy_arguments(), side=1024)


def pages_needed(request: DiffusionRequest, page_size: int) -> int:
    sequences = request.diffusion_kv_requests
    lengths = [s.prefix_len for s in sequences] + [context.num_tokens for s in sequences for context in s.contexts]
    return max(1, sum(pages_for(length, page_size) for length in lengths))


def useful_pages(heavy: DiffusionRequest, config: DiffusionConfig) -> int:
    """The prefixes of several heavy requests, running or cached, and at least a page for every resident request."""
    return max(_HEAVY_PREFIXES * pages_needed(heavy, config.page_size), config.max_resident_requests)


def _request(planner: Planner, name: str, arguments: dict[str, Any], side: int) -> DiffusionRequest:
    able, names = planner.capabilities(planner.checkpoint.pipeline), planner.argument_names()
    inputs: Inputs = {}
    if able.support_image_input and "image" in names:
        inputs["image"] = export(Image.new(able.color_format, (side, side), "white"))
    if able.support_audio_input and "audio" in names:
        inputs["audio"] = export(np.zeros(2 * 16_000, np.float32))
    steps = {"num_inference_steps": 2} if "num_inference_steps" in names else {}
    sampling = DiffusionSamplingParams.from_arguments({"seed": 0} | steps | arguments)
    return DiffusionRequest(RESERVED_ID_PREFIX + name, "warm-up", sampling, inputs)
