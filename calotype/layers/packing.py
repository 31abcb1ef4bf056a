"""The forms in which a matrix is kept in fewer bits, and the ways into and out of them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from calotype.attention import fp8_ops


@dataclass(frozen=True)
class Format:
    """A row is codes of `dtype` times the row's scale or, with a `gguf_type`, a run of GGUF's blocks.

    Inputs are coded in groups of `group`, each of which takes `group_bytes`. With `is_rotated`, a group's values
    are its codes times a Hadamard matrix.
    """

    dtype: torch.dtype
    group: int = 1
    group_bytes: int = 1
    is_rotated: bool = False
    gguf_type: int | None = None

    def row_bytes(self, inputs: int) -> int:
        return inputs // self.group * self.group_bytes

    def widening_bytes(self, dtype: torch.dtype) -> int:
        """What `widen` holds at its peak, for each value."""
        if self.gguf_type is not None:
            return 10
        return dtype.itemsize * (2 if self.is_rotated else 1)


FP8 = Format(torch.float8_e4m3fn)
INT8 = Format(torch.int8)
_LARGEST_CODES = {FP8: fp8_ops.LARGEST, INT8: 127}


class Packed(NamedTuple):
    """`codes` is uint8 [rows, bytes], and `scales` float32 [rows, 1]. GGUF's blocks have their own, and ignore it."""

    format: Format
    codes: Tensor
    scales: Tensor

    def widen(self, dtype: torch.dtype) -> Tensor:
        """Every code is exact in 16 bits, so a value is rounded once, or twice if it is rotated."""
        form = self.format
        if form.gguf_type is not None:
            return _widen_gguf(self.codes, form.gguf_type, form.group, form.group_bytes).to(dtype)
        values = _cast(self.codes, form.dtype, dtype)
        if form.is_rotated:
            values = _rotate(values, form.group)
        return values.mul_(self.scales)


def joined(pieces: Sequence[Packed], dim: int) -> Packed:
    """Pieces of one matrix, below one another or side by side."""
    if len(pieces) == 1:
        return pieces[0]
    scales = torch.cat([piece.scales for piece in pieces]) if dim == 0 else pieces[0].scales
    return Packed(pieces[0].format, torch.cat([piece.codes for piece in pieces], dim), scales)


def quantise(values: Tensor, form: Format) -> Packed:
    """Float32 `values` as `FP8` or `INT8`. Each row's largest magnitude gets the largest code."""
    scales = values.abs().amax(1, keepdim=True).clamp_(min=fp8_ops.LEAST_PEAK) / _LARGEST_CODES[form]
    scaled = values / scales
    if form == INT8:
        scaled.round_()
    return Packed(form, scaled.to(form.dtype, memory_format=torch.contiguous_format).view(torch.uint8), scales)


def _cast(codes: Tensor, stored: torch.dtype, dtype: torch.dtype) -> Tensor:
    if torch.compiler.is_compiling() and stored.is_floating_point:
        return _cast_fp8(codes, stored, dtype)
    return codes.view(stored).to(dtype)


# These are operators of our own, so that the compiler does not look inside.


@torch.library.custom_op("calotype::cast_fp8", mutates_args=())
def _cast_fp8(codes: Tensor, stored: torch.dtype, dtype: torch.dtype) -> Tensor:
    """Triton has no E4M3 on a GPU without FP8 units."""
    return codes.view(stored).to(dtype)


@torch.library.custom_op("calotype::rotate", mutates_args=())
def _rotate(values: Tensor, group: int) -> Tensor:
    return (values.reshape(-1, group) @ _hadamard(group, values.dtype, values.device)).view(values.shape)


@torch.library.custom_op("calotype::widen_gguf", mutates_args=())
def _widen_gguf(codes: Tensor, gguf_type: int, group: int, group_bytes: int) -> Tensor:
    """By diffusers, whose functions run on the device. Those of the gguf package need numpy."""
    from diffusers.quantizers.gguf.utils import dequantize_functions

    blocks = codes.reshape(-1, group_bytes)
    with _KeptConstants():
        return dequantize_functions[gguf_type](blocks, group, group_bytes, torch.float32).reshape(len(codes), -1)


_cast_fp8.register_fake(lambda codes, stored, dtype: codes.new_empty(codes.shape, dtype=dtype))
_rotate.register_fake(lambda values, group: values.new_empty(values.shape))


@_widen_gguf.register_fake
def _(codes: Tensor, gguf_type: int, group: int, group_bytes: int) -> Tensor:
    return codes.new_empty(len(codes), codes.shape[1] // group_bytes * group, dtype=torch.float32)


class _KeptConstants(TorchFunctionMode):
    """diffusers uploads its shifts and tables in every call, and the host would wait for the GPU each time."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor:
            return _constant(tuple(args[0]), **kwargs)
        return func(*args, **(kwargs or {}))


@functools.cache
def _constant(values: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


@functools.cache
def _hadamard(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """ConvRot's matrix: a Kronecker power of the regular Hadamard matrix of order 4. It is its own inverse."""
    factor = (1 - 2 * torch.eye(4).flip(0)) / 2
    matrix = factor
    while len(matrix) < size:
        matrix = torch.kron(matrix, factor)
    return matrix.to(device, dtype)
