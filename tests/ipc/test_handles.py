"""Tensors by handle, between real processes."""

import os
import subprocess
import sys
import tracemalloc

import msgspec
import numpy as np
import pytest
import torch

from calotype import ipc
from calotype.ipc import memfd
from tests.support import picture, shared_memory_of

READER = """
import sys, msgspec
from calotype import ipc
value = ipc.read(msgspec.json.decode(sys.argv[1], type=ipc.TensorHandle))
print(getattr(value, "device", "cpu"), value.tolist(), "torch" in sys.modules)
"""


def read_elsewhere(handle):
    command = [sys.executable, "-c", READER, msgspec.json.encode(handle).decode()]
    return subprocess.check_output(command, text=True).strip()


@pytest.mark.parametrize(
    "value",
    [
        np.arange(24.0).reshape(2, 3, 4).transpose(2, 0, 1)[::2],
        np.arange(4, dtype=">i4"),
        np.zeros((0, 3), np.uint8),
        np.array(True),
        torch.arange(12.0).view(3, 4).T.to(torch.bfloat16),
        torch.ones(2, requires_grad=True),
        torch.empty(0, 2),
        torch.tensor(3),
    ],
    ids=lambda value: f"{value.dtype}{tuple(value.shape)}",
)
def test_round_trip(value):
    copy = ipc.read(ipc.export(value))
    assert (type(copy), copy.shape, copy.tolist()) == (type(value), value.shape, value.tolist())


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize("size", [(5, 7), (300, 701), (70_000, 2)], ids=["one strip", "several", "a row each"])
def test_pictures_come_back_as_pictures(size, mode):
    assert ipc.read(ipc.export(picture(0, *size, mode))) == picture(0, *size, mode)


def test_a_picture_is_exported_without_a_whole_copy():
    large = picture(0, 2000, 2000)
    tracemalloc.start()
    try:
        handle = ipc.export(large)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < handle.nbytes / 10


def test_another_process_reads_an_array_without_torch():
    handle = ipc.export(np.arange(3))
    assert read_elsewhere(handle) == "cpu [0, 1, 2] False"


def test_memory_lives_exactly_as_long_as_an_owner():
    before = len(shared_memory_of(os.getpid()))
    handle = ipc.export(np.arange(3))
    in_a_message = msgspec.msgpack.decode(msgspec.msgpack.encode(handle), type=ipc.TensorHandle)
    adopted = memfd.adopt(in_a_message)
    del handle
    successor = ipc.export(np.arange(3) + 10)
    assert successor.memfd.fd == in_a_message.memfd.fd
    with pytest.raises(memfd.StaleHandleError):
        ipc.read(in_a_message)
    assert ipc.read(adopted).tolist() == [0, 1, 2]
    del adopted, successor
    assert len(shared_memory_of(os.getpid())) == before


def test_exported_memory_is_sealed():
    handle = ipc.export(np.arange(3))
    with pytest.raises(PermissionError):
        os.write(handle.memfd.fd, b"x")
    for size in (1, 1000):
        with pytest.raises(PermissionError):
            os.ftruncate(handle.memfd.fd, size)
