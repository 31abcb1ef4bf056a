"""What `calotype.ipc.cuda` asks of torch. No simulator has CUDA IPC, so torch's private calls are mocked here."""

import dataclasses
from pathlib import Path
from unittest import mock

import pytest
import torch

from calotype.handle import CudaAddress, TensorHandle
from calotype.ipc import cuda

ON_GPU_1 = TensorHandle("key", "torch", "uint8", (8,), cuda=CudaAddress("GPU-1", b"memory", 8, 0, b"event", True))


@pytest.fixture
def open_storage(monkeypatch):
    """Three GPUs, of which the last is no peer of the others."""
    opened = mock.Mock(return_value=torch.arange(8, dtype=torch.uint8).untyped_storage())
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared_cuda", opened)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda reader, owner: 2 not in (reader, owner))
    monkeypatch.setattr(cuda, "_uuid", lambda index: f"GPU-{index}")
    return opened


def test_another_gpus_memory_is_mapped_without_a_context_on_that_gpu(open_storage):
    assert cuda.attach(ON_GPU_1, torch.device("cuda", 0)).tolist() == list(range(8))
    cuda.attach(ON_GPU_1)
    assert [call.args[0] for call in open_storage.call_args_list] == [0, 1]
    with pytest.raises(RuntimeError, match="cuda:2 has no peer access to cuda:1"):
        cuda.attach(ON_GPU_1, torch.device("cuda", 2))


def test_torchs_counter_file_is_removed(open_storage, monkeypatch, tmp_path):
    counter = Path("/dev/shm", f"calotype-test-{tmp_path.name}")
    counter.touch()
    shared = (1, b"memory", 8, 0, f"/{counter.name}".encode(), 0, b"event", True)
    monkeypatch.setattr(torch.UntypedStorage, "_share_cuda_", lambda storage: shared)
    monkeypatch.setattr(torch.UntypedStorage, "_release_ipc_counter_cuda", mock.Mock())
    handle = cuda.export(torch.zeros(8, dtype=torch.uint8))
    cuda.remove_counter_files()
    assert dataclasses.replace(handle, key="key") == ON_GPU_1
    assert not counter.exists()
