"""Choosing the attention backend for a device."""

import functools

import torch

from calotype.attention import tuning
from calotype.attention.interface import AttentionBackend
from calotype.attention.samples import AttentionShape
from calotype.attention.tiles import TMA_HEAD_SIZES
from calotype.attention.torch_backend import TorchBackend
from calotype.config import CHOICES
from calotype.errors import InvalidRequestError


def select_backend(name: str, device: torch.device | str, dtype: torch.dtype, head_size: int) -> AttentionBackend:
    """The backend called `name`. "auto" is torch on a CPU and, on a GPU, the one that measures fastest there."""
    if name not in CHOICES["attention_backend"]:
        known = ", ".join(CHOICES["attention_backend"])
        raise InvalidRequestError(f"attention_backend must be one of {known}, not {name!r}")
    target = torch.device(device)
    if name == "auto" and target.type == "cuda":
        backend, _ = fastest_backend(AttentionShape(heads=32, head_size=head_size, dtype=dtype), target)
        return backend
    return _build("torch" if name == "auto" else name, target, head_size)


def fastest_backend(shape: AttentionShape, device: torch.device) -> tuple[AttentionBackend, dict[str, float]]:
    """The backend that "auto" takes on a GPU, and the milliseconds of each candidate.

    torch comes last: cuDNN plans anew for each length of the keys that it gathers, which no timing of one shows.
    """
    names = ["cudnn", "triton", "triton-tma", "torch"]
    has_tma = torch.cuda.get_device_capability(device) >= (9, 0)
    if not has_tma or shape.head_size not in TMA_HEAD_SIZES:
        names.remove("triton-tma")
    candidates = {name: functools.partial(_build, name, device, shape.head_size) for name in names}
    return tuning.fastest(candidates, shape, device)


def _build(name: str, device: torch.device, head_size: int) -> AttentionBackend:
    if name == "torch":
        return TorchBackend()
    # Triton reads TRITON_INTERPRET when it is imported, and a CPU worker that uses torch never needs it.
    from calotype.attention.cudnn_backend import CudnnBackend
    from calotype.attention.triton_backend import TritonBackend

    triton = TritonBackend(device, head_size, tma=name == "triton-tma")
    return CudnnBackend(triton) if name == "cudnn" else triton
