"""cuDNN's rule for the memory layout of a convolution's result, which the meta device does not follow."""

import torch
from torch._prims_common import suggest_memory_format


def as_in_cudnn(func, args, result):
    """A 2D convolution's `result` has its channels last if its input or its weight has."""
    is_convolution = func.overloadpacket is torch.ops.aten.convolution
    if is_convolution and torch.channels_last in map(suggest_memory_format, args[:2]):
        return result.contiguous(memory_format=torch.channels_last)
    return result
