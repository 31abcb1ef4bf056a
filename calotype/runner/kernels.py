"""Choosing a worker's attention backend, fused chains and products, for its model and device."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch

from calotype.attention import AttentionBackend, fp8_checks, fp8_ops, ops, select_backend, tuning
from calotype.attention.samples import AttentionShape
from calotype.attention.selection import fastest_backend
from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError
from calotype.inputs.checkpoint import Checkpoint
from calotype.inputs.own_requests import own_sampling
from calotype.inputs.planner import Planner
from calotype.ipc import tensors
from calotype.layers.attention import AttentionLayer
from calotype.loader.quantiser import Quantiser
from calotype.request import RESERVED_ID_PREFIX, DiffusionRequest
from calotype.vae import checks as vae_checks

_LONGEST_TIMED_ROW = 16_384  # no kernel's rate changes beyond this, and longer rows only delay the start


@dataclass(frozen=True)
class Kernels:
    """`timings` has each candidate's milliseconds, if the backend was chosen by measuring."""

    attention: AttentionBackend
    fused_chains: bool
    timings: dict[str, float] = field(default_factory=dict)


def choose_kernels(
    config: DiffusionConfig,
    planner_class: type[Planner],
    checkpoint: Checkpoint,
    layers: Collection[AttentionLayer],
    device: torch.device,
    dtype: torch.dtype,
) -> Kernels:
    """`layers` have only this rank's heads. It also switches the chains on or off, for the whole process."""
    widest = max(layers, key=lambda layer: layer.head_size)
    if device.type == "cpu":
        backend = select_backend(config.attention_backend, device, dtype, widest.head_size)
        interprets = config.fused_chains and backend.name != "torch"  # whoever asks for Triton on a CPU is testing it
        ops.use_triton(interprets)
        return Kernels(backend, fused_chains=interprets)

    shape = AttentionShape(widest.num_heads, widest.head_size, dtype, config.page_size)
    fused_chains = config.fused_chains and tuning.use_checked_chains(shape, device)
    if config.fused_chains and checkpoint.has("vae"):
        vae_checks.use_checked_chains(checkpoint.index["vae"][1], device, dtype)
    if config.attention_backend != "auto":
        return Kernels(select_backend(config.attention_backend, device, dtype, widest.head_size), fused_chains)
    rows = _usual_rows(planner_class(checkpoint, config))
    backend, timings = fastest_backend(replace(shape, rows=rows), device)
    return Kernels(backend, fused_chains, timings)


def choose_quantiser(config: DiffusionConfig, device: torch.device, dtype: torch.dtype) -> Quantiser:
    """Also switches the FP8 chains on or off, for the whole process."""
    has_fp8_products = config.quantization == "fp8" and fp8_checks.has_fp8_products(device, dtype)
    if has_fp8_products and config.fused_chains:
        if device.type == "cuda":
            fp8_checks.use_checked_chains(device, dtype)
        else:
            fp8_ops.use_triton(config.attention_backend not in ("auto", "torch"))
    return Quantiser.of(config, has_fp8_products)


def _usual_rows(planner: Planner) -> tuple[tuple[int, int], ...]:
    """The (stored, fresh) tokens of a request of the default size and, if references are stored, of an edit."""
    sampling = own_sampling(planner, planner.heavy_arguments())
    try:
        request = DiffusionRequest(f"{RESERVED_ID_PREFIX}usual", "warm-up", sampling)
        planned = planner.without_limits().plan(request, tensors.read_array)
    except InvalidRequestError:  # the family needs more than a prompt
        return AttentionShape.rows
    sequence = planned.diffusion_kv_requests[0]
    stored = min(sequence.prefix_len, _LONGEST_TIMED_ROW)
    fresh = min(sequence.target_len, _LONGEST_TIMED_ROW)
    if planner.support_image_input and planner.stores_kv:
        return (stored, fresh), (stored + fresh, fresh)
    return ((stored, fresh),)
