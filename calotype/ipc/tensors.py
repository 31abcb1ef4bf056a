"""Arrays, pictures and torch tensors into handles and back, over whichever transport suits them."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from calotype.handle import ITEM_BYTES, TensorHandle
from calotype.ipc import memfd

if TYPE_CHECKING:
    import torch

_STRIP_PIXELS = 2**16


def is_tensor(value: Any) -> bool:
    """Without importing torch."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == sys.modules["torch"].strided


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def named_tensors(pairs: Iterable[Any]) -> dict[str, torch.Tensor]:
    """A caller's tensors or arrays as torch tensors, not copied. Raises `ValueError` for one that cannot be sent."""
    import torch

    tensors = {}
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError("its tensors need their names, as from state_dict() or named_parameters()")
        name, value = pair
        if not isinstance(name, str) or name in tensors:
            raise ValueError(f"each name must be a string and stand once, unlike {name!r}")
        if isinstance(value, np.ndarray) and value.dtype.name in ITEM_BYTES:
            value = torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), ["C", "W"]))
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_meta or not is_dense(value):
            raise ValueError(f"{name} must be a whole, dense tensor that has values, not this {type(value).__name__}")
        if dtype_name(value) not in ITEM_BYTES:
            raise ValueError(f"{name} is of type {dtype_name(value)}; use one of {', '.join(ITEM_BYTES)}")
        tensors[name] = value.detach()
    return tensors


def export(value: np.ndarray | Image.Image | torch.Tensor) -> TensorHandle:
    """A handle to a copy of `value`, which lives as long as the handle. Pictures are RGB or RGBA.

    A CUDA tensor stays on its GPU where CUDA IPC works, and goes through host memory elsewhere.
    """
    if isinstance(value, Image.Image):
        picture = value if value.mode in ("RGB", "RGBA") else value.convert("RGBA")
        shape = (picture.height, picture.width, len(picture.getbands()))
        return memfd.create("picture", "uint8", shape, _strips(picture))
    if isinstance(value, np.ndarray):
        native = value.astype(value.dtype.newbyteorder("="), order="C", copy=False)
        return memfd.create("numpy", native.dtype.name, native.shape, [_flat_bytes(native).data])

    import torch

    from calotype.ipc import cuda

    tensor = value.detach()
    if tensor.is_cuda and tensor.numel() and cuda.works(tensor.device):
        return cuda.export(tensor.clone(memory_format=torch.contiguous_format))
    content = tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return memfd.create("torch", dtype_name(tensor), tuple(tensor.shape), [content.data])


def read(handle: TensorHandle) -> Any:
    """A private copy of what was exported: an array, a PIL picture or a torch tensor."""
    if handle.kind == "torch":
        return read_tensor(handle)
    array = read_array(handle)
    return Image.fromarray(array) if handle.kind == "picture" else array


def read_array(handle: TensorHandle) -> np.ndarray:
    array = np.empty(handle.shape, handle.dtype)
    memfd.read_into(handle, _flat_bytes(array))
    return array


def read_tensor(handle: TensorHandle) -> torch.Tensor:
    """A private copy of any handle as a torch tensor, on the device where it was."""
    import torch

    if handle.cuda is not None:
        tensor = attach_tensor(handle).clone()
        torch.cuda.current_stream(tensor.device).synchronize()  # the owner may free it once we return
        return tensor
    tensor = torch.empty(handle.shape, dtype=getattr(torch, handle.dtype))
    memfd.read_into(handle, tensor.reshape(-1).view(torch.uint8).numpy())
    return tensor


def attach_tensor(handle: TensorHandle, *, writable: bool = False, device: torch.device | None = None) -> torch.Tensor:
    """The owner's live memory, not a copy. `device` is the GPU that will read it, if it is another GPU's."""
    import torch

    if handle.cuda is not None:
        from calotype.ipc import cuda

        return cuda.attach(handle, device)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch has no read-only tensors
        flat = torch.frombuffer(memfd.attach(handle, writable=writable), dtype=getattr(torch, handle.dtype))
    return flat.view(handle.shape)


def _strips(picture: Image.Image) -> Iterator[bytes]:
    """Pillow holds the GIL while it packs pixels, so a large picture in one piece would stall every other thread."""
    rows = max(1, _STRIP_PIXELS // max(1, picture.width))
    for top in range(0, picture.height, rows):
        yield picture.crop((0, top, picture.width, min(top + rows, picture.height))).tobytes()


def _flat_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
