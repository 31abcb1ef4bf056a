"""A request's tensors on their way to the device."""

import torch
from torch import Tensor

from calotype.attention.plan import upload

_MOST_PINNED_BYTES = 2**26  # torch keeps what it has pinned, which for a video would be gigabytes


def to_device(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """As `tensor.to`, but the host does not wait for the steps that a GPU has queued."""
    if tensor.is_cpu and device.type == "cuda" and tensor.nbytes <= _MOST_PINNED_BYTES:
        tensor = upload(tensor.contiguous(), device)
    return tensor.to(device, dtype)
