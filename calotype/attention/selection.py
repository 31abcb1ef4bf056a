"""Choosing the attention backend for a device."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from calotype.attention.interface import AttentionBackend, Writes
from calotype.attention.plan import AttentionMetadata, RowKeys, Segment
from calotype.attention.torch_backend import TorchBackend
from calotype.errors import InvalidRequestError, describe

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def select_backend(name: str, device: torch.device | str, dtype: torch.dtype, head_size: int) -> AttentionBackend:
    """The backend called `name`. "auto" is torch on a CPU and, on a GPU, Triton if it agrees with torch there."""
    target = torch.device(device)

    def load_triton() -> AttentionBackend:
        # Triton reads TRITON_INTERPRET when it is imported, and a CPU worker that uses torch never needs it.
        from calotype.attention.triton_backend import TritonBackend

        return TritonBackend(target, head_size)

    if name == "triton":
        return load_triton()
    if name == "auto" and target.type == "cuda":
        return checked_or_torch(load_triton, target, dtype, head_size)
    if name in ("auto", "torch"):
        return TorchBackend()
    raise InvalidRequestError(f"attention_backend must be one of auto, triton, torch, not {name!r}")


def checked_or_torch(
    load: Callable[[], AttentionBackend], device: torch.device, dtype: torch.dtype, head_size: int
) -> AttentionBackend:
    """The backend that `load` returns if it agrees with torch on a sample batch; otherwise torch, with a warning."""
    reference = TorchBackend()
    expected = _attend_sample(reference, device, dtype, head_size)
    try:
        candidate = load()
        error = (_attend_sample(candidate, device, dtype, head_size) - expected).abs().max().item()
    except Exception as failure:  # a missing compiler or an unknown GPU fails in many ways
        problem = f"failed ({describe(failure)})"
    else:
        if error <= _TOLERANCE[dtype]:
            return candidate
        problem = f"differs from torch by {error:.3g}"
    warnings.warn(f"Triton attention {problem}; using the torch backend", RuntimeWarning, stacklevel=2)
    return reference


def _attend_sample(backend: AttentionBackend, device: torch.device, dtype: torch.dtype, head_size: int) -> Tensor:
    """One row stores a prefix under a piecewise mask and another reads it, which enters every loop of the kernel."""
    page, prefix, target, blocks = 64, 300, 150, (4, 1, 5, 0, 3)
    rows = (RowKeys(0, prefix, 0, 0, 0, blocks), RowKeys(prefix, target, prefix, prefix, 3, blocks))
    segments = (
        (Segment(0, 20, 20, True), Segment(20, 170, 170, False), Segment(170, prefix, prefix, True)),
        (Segment(0, target, target, False),),
    )
    table = torch.tensor([blocks, blocks], dtype=torch.int32, device=device)
    tokens = torch.arange(prefix, device=device)
    writes = Writes(tokens, table[0].long()[tokens // page] * page + tokens % page)
    noise = torch.randn(prefix + target, 8, head_size, generator=torch.Generator().manual_seed(0), device="cpu")
    query, key, value = noise.to(device, dtype).split((4, 2, 2), dim=1)
    cache = torch.full((6, page, 2, 2, head_size), torch.nan, dtype=dtype, device=device)
    impl = backend.create_impl(head_size**-0.5)
    impl.store(key, value, cache, writes)
    return impl.attend(query, key, value, cache, AttentionMetadata(rows, segments, table)).float()
