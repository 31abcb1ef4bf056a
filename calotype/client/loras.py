"""The argument `lora` as the engine needs it: files by absolute paths, and tensors as the bytes of a file."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from calotype.errors import InvalidRequestError
from calotype.ipc.tensors import is_tensor, named_tensors
from calotype.request import IN_MEMORY
from calotype.scalars import is_number


def prepare_loras(value: Any, inputs: dict[str, Any]) -> Any:
    """Each dict of tensors goes into `inputs`, under a name that stands for its content and takes a path's place."""
    if isinstance(value, list | tuple):
        return [prepare_loras(item, inputs) for item in value]
    if isinstance(value, Mapping) and "path" in value:
        return {**value, "path": prepare_loras(value["path"], inputs)}
    if isinstance(value, Mapping) and any(isinstance(item, np.ndarray) or is_tensor(item) for item in value.values()):
        content = _as_safetensors(value)
        name = IN_MEMORY + hashlib.sha256(content).hexdigest()[:32]
        inputs[name] = np.frombuffer(content, np.uint8)
        return name
    if isinstance(value, str | os.PathLike) and os.path.exists(value):
        return os.path.abspath(value)  # the engine may have another working directory
    return value


def _as_safetensors(given: Mapping[str, Any]) -> bytes:
    """An alpha may be a plain number."""
    import safetensors.torch

    try:
        tensors = named_tensors((name, np.array(own) if is_number(own) else own) for name, own in given.items())
    except ValueError as error:
        raise InvalidRequestError(f"lora cannot be sent: {error}") from error
    # Copies, because safetensors refuses tensors that share their memory.
    return safetensors.torch.save({name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()})
