"""The tensors of a weight update on their way. Those in host memory share one handle, and so one descriptor."""

from collections.abc import Mapping

import torch
from torch import Tensor

from calotype.handle import TensorHandle
from calotype.ipc import cuda, memfd
from calotype.ipc.tensors import attach_tensor, dtype_name
from calotype.weight_update import SentTensor, WeightUpdate

_ALIGNMENT = 64


def first_with_nan(tensors: Mapping[str, Tensor]) -> str | None:
    """It first waits for all streams of their GPUs, since any may still be writing them."""
    for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
        torch.cuda.synchronize(device)
    return next((name for name, tensor in tensors.items() if tensor.numel() and tensor.amax().isnan()), None)


def describe(tensors: Mapping[str, Tensor]) -> dict[str, SentTensor]:
    """Nothing is copied yet. A CUDA tensor is shared as it is, for as long as its description lives."""
    described = {}
    offset = 0
    for name, tensor in tensors.items():
        if tensor.is_cuda and tensor.numel() and cuda.works(tensor.device):
            handle = cuda.export(_alias(tensor.contiguous()))
            described[name] = SentTensor(handle.dtype, handle.shape, on_gpu=handle)
        else:
            described[name] = SentTensor(dtype_name(tensor), tuple(tensor.shape), offset)
            offset += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    return described


def write(tensors: Mapping[str, Tensor], described: Mapping[str, SentTensor], memory: TensorHandle) -> None:
    content = torch.frombuffer(memfd.attach_for_filling(memory), dtype=torch.uint8)
    for name, sent in described.items():
        if sent.on_gpu is None:
            _view(content, sent).copy_(tensors[name])


def attach(update: WeightUpdate) -> dict[str, Tensor]:
    """Views, not copies. Until the update has its memory, those in host memory are on the meta device."""
    if update.memory is None:
        content = torch.empty(update.host_bytes, dtype=torch.uint8, device="meta")
    else:
        content = attach_tensor(update.memory)
    return {
        name: _view(content, sent) if sent.on_gpu is None else attach_tensor(sent.on_gpu)
        for name, sent in update.tensors.items()
    }


def _alias(tensor: Tensor) -> Tensor:
    """The same memory in a storage of its own. Torch keeps a record of each sharing for as long as a storage lives."""
    return tensor.new_empty(0).set_(tensor.untyped_storage()[:], tensor.storage_offset(), tensor.shape, tensor.stride())


def _view(content: Tensor, sent: SentTensor) -> Tensor:
    return content[sent.span].view(getattr(torch, sent.dtype)).view(sent.shape)
