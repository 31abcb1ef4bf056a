"""The requests that the engine makes itself, to warm up and to size its memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from calotype.config import DiffusionConfig
from calotype.handle import TensorHandle
from calotype.inputs.planner import Planner
from calotype.kv import pages_for
from calotype.request import RESERVED_ID_PREFIX, DiffusionRequest, DiffusionSamplingParams, Inputs

USUAL_SIDE = 1024
"""Of the pictures in the heaviest usual request."""
_CACHED_PREFIXES = 8


def own_request(
    planner: Planner, name: str, arguments: dict[str, Any], side: int, export: Callable[[Any], TensorHandle]
) -> DiffusionRequest:
    """A request of two steps, with every kind of input that the model takes. It is still to be planned."""
    capabilities = planner.capabilities(planner.checkpoint.pipeline)
    names = planner.argument_names()
    inputs: Inputs = {}
    prompt: str | None = "warm-up"
    pictures = set(planner.required_pictures)
    if planner.checkpoint.left_out:
        prompt = None
        inputs |= {key: export(np.zeros(shape, np.float32)) for key, shape in planner.embedding_shapes().items()}
    elif capabilities.support_image_input and "image" in names:
        pictures.add("image")
    for picture in pictures:
        inputs[picture] = export(Image.new(capabilities.color_format, (side, side), "white"))
    if capabilities.support_audio_input and "audio" in names:
        inputs["audio"] = export(np.zeros(2 * 16_000, np.float32))
    return DiffusionRequest(RESERVED_ID_PREFIX + name, prompt, own_sampling(planner, arguments), inputs)


def own_sampling(planner: Planner, arguments: dict[str, Any]) -> DiffusionSamplingParams:
    defaults = {"seed": 0}
    if "num_inference_steps" in planner.argument_names():
        defaults["num_inference_steps"] = 2
    return DiffusionSamplingParams.from_arguments(defaults | arguments)


def pages_needed(request: DiffusionRequest, page_size: int) -> int:
    pages = 0
    for sequence in request.diffusion_kv_requests:
        pages += pages_for(sequence.prefix_len, page_size)
        pages += sum(pages_for(context.num_tokens, page_size) for context in sequence.contexts)
    return max(1, pages)


def useful_pages(needed: int, config: DiffusionConfig) -> int:
    """The pool has use for the prefixes of several usual requests, running or cached, each of `needed` pages."""
    return max(_CACHED_PREFIXES * needed, config.max_resident_requests)
