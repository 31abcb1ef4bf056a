"""A tensor's address, small enough for a message. `calotype.ipc` makes and reads these."""

import math
from dataclasses import dataclass, replace
from typing import Literal

ITEM_BYTES = {
    "bool": 1,
    "uint8": 1,
    "int8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "bfloat16": 2,
    "float16": 2,
    "float32": 4,
    "float64": 8,
}

HandleKind = Literal["picture", "numpy", "torch"]


@dataclass(frozen=True)
class MemfdAddress:
    """An open descriptor of the owner. Numbers are reused, so readers also check the inode."""

    pid: int
    fd: int
    inode: int

    @property
    def path(self) -> str:
        return f"/proc/{self.pid}/fd/{self.fd}"


@dataclass(frozen=True)
class CudaAddress:
    """A CUDA IPC allocation. The GPU goes by UUID because indices depend on CUDA_VISIBLE_DEVICES."""

    gpu_uuid: str
    memory: bytes
    size: int
    offset: int
    event: bytes
    event_sync: bool


@dataclass(frozen=True)
class TensorHandle:
    """A contiguous tensor in host memory (`memfd`) or on a GPU (`cuda`).

    The memory lives as long as the owner holds the object that `export` or `adopt` gave it.
    Copies that travel in messages own nothing. `kind` is what a reader should rebuild.
    """

    key: str
    kind: HandleKind
    dtype: str
    shape: tuple[int, ...]
    memfd: MemfdAddress | None = None
    cuda: CudaAddress | None = None

    def __post_init__(self) -> None:
        if (self.memfd is None) == (self.cuda is None):
            raise ValueError("a tensor handle needs exactly one transport")
        if self.dtype not in ITEM_BYTES:
            raise ValueError(f"tensors of type {self.dtype} cannot be sent; use one of {', '.join(ITEM_BYTES)}")
        if any(length < 0 for length in self.shape):
            raise ValueError(f"impossible tensor shape {self.shape}")

    @property
    def nbytes(self) -> int:
        return count_bytes(self.dtype, self.shape)

    def borrowed(self) -> "TensorHandle":
        """A copy that does not keep the memory alive."""
        return replace(self)


def count_bytes(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * ITEM_BYTES[dtype]
