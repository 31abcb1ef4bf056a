"""Telling a shortage of memory from other failures."""

import torch


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator and CUDA's libraries raise a plain RuntimeError."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(s in str(error) for s in ("out of memory", "allocate memory"))
