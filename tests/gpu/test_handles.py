"""CUDA tensors by handle, between real processes."""

import pytest
import torch

from calotype import ipc
from calotype.ipc import cuda
from tests.ipc.test_handles import read_elsewhere

pytestmark = pytest.mark.gpu


def test_cuda_ipc_between_processes():
    assert cuda.works(torch.device("cuda", 0))
    before = torch.cuda.memory_allocated()
    handle = ipc.export(torch.arange(6, device="cuda", dtype=torch.bfloat16).view(2, 3).T)
    assert handle.cuda is not None
    for _ in range(2):
        assert read_elsewhere(handle) == "cuda:0 [[0.0, 3.0], [1.0, 4.0], [2.0, 5.0]] True"
    assert ipc.read(handle).tolist() == [[0, 3], [1, 4], [2, 5]]
    del handle
    assert torch.cuda.memory_allocated() == before
