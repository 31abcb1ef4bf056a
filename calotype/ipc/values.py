"""The arguments and results of collective calls: plain values, with tensors anywhere in their lists and dicts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec.msgpack import Ext

from calotype.handle import TensorHandle
from calotype.ipc import tensors

_PLACEHOLDER = 1  # msgpack's extension type for the index of a handle


def pack(value: Any) -> tuple[Any, list[TensorHandle]]:
    """`value` with a placeholder for each tensor, array or handle, and the handles. Tensors and arrays are copied."""
    handles: list[TensorHandle] = []
    placeholders: dict[int, Ext] = {}  # by identity, so that what stands twice travels once

    def replace(leaf: Any) -> Any:
        if not isinstance(leaf, TensorHandle | np.ndarray) and not tensors.is_tensor(leaf):
            return leaf
        if id(leaf) not in placeholders:
            placeholders[id(leaf)] = Ext(_PLACEHOLDER, len(handles).to_bytes(4))
            handles.append(leaf if isinstance(leaf, TensorHandle) else tensors.export(leaf))
        return placeholders[id(leaf)]

    try:
        return _map_leaves(value, replace), handles
    except (RuntimeError, TypeError) as error:  # a sparse tensor, an array of objects, or a list that holds itself
        raise ValueError(f"only plain values and dense tensors can be sent: {error}") from error


def unpack(plain: Any, items: Sequence[Any]) -> Any:
    """The inverse of `pack`. `items` has what is to stand for each handle."""

    def replace(leaf: Any) -> Any:
        is_placeholder = isinstance(leaf, Ext) and leaf.code == _PLACEHOLDER
        return items[int.from_bytes(leaf.data)] if is_placeholder else leaf

    return _map_leaves(plain, replace) if items else plain


def _map_leaves(value: Any, replace: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_map_leaves(item, replace) for item in value]
    if isinstance(value, dict):
        return {key: _map_leaves(item, replace) for key, item in value.items()}
    return replace(value)
