"""A client's part in `update_weights`: describe the source, and copy its tensors once the engine has made room."""

import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import msgspec

from calotype.client.arguments import to_plain
from calotype.client.connection import Connection
from calotype.errors import InvalidRequestError
from calotype.handle import TensorHandle
from calotype.ipc.messages import BeginUpdate, CommitUpdate, WithdrawUpdate
from calotype.ipc.tensors import named_tensors
from calotype.weight_update import WeightUpdate

WeightSource = Mapping[str, Any] | Iterable[tuple[str, Any]] | str | os.PathLike[str]


class OutgoingUpdate:
    """Call `begin`, `write` with its answer, and `commit`. Leaving the block before that withdraws the update."""

    def __init__(self, connection: Connection, source: WeightSource, component: str) -> None:
        if not isinstance(component, str):
            raise InvalidRequestError(f"component must be a name such as 'transformer', not {component!r}")
        self._connection = connection
        self._id = uuid.uuid4().hex
        if isinstance(source, str | os.PathLike):
            path = to_plain("source", os.path.abspath(os.path.expanduser(source)))
            self._update = WeightUpdate(component, path=path)
        else:
            from calotype.ipc import weights  # which needs torch

            self._tensors = _tensors_of(source)
            if name := weights.first_with_nan(self._tensors):
                raise InvalidRequestError(f"source has NaN in {name}")
            self._update = WeightUpdate(component, weights.describe(self._tensors))

    def __enter__(self) -> "OutgoingUpdate":
        return self

    def __exit__(self, *exception: object) -> None:
        self._connection.post(WithdrawUpdate(self._id))

    def begin(self) -> Future[Any]:
        return self._connection.call(BeginUpdate(0, self._id, self._update))

    def write(self, memory: dict[str, Any] | None) -> None:
        if memory is not None:
            from calotype.ipc import weights

            weights.write(self._tensors, self._update.tensors, msgspec.convert(memory, TensorHandle))

    def commit(self) -> Future[int]:
        """From here on the update cannot be withdrawn."""
        return self._connection.call(CommitUpdate(0, self._id))

    @property
    def lends_tensors(self) -> bool:
        """Whether workers read the caller's own memory. Then even an interrupted caller must wait for the commit."""
        return any(sent.on_gpu is not None for sent in self._update.tensors.values())


def _tensors_of(source: Any) -> dict[str, Any]:
    try:
        tensors = named_tensors(source.items() if isinstance(source, Mapping) else source)
    except TypeError as error:
        forms = "a dict of tensors such as a model's state_dict(), or a path"
        raise InvalidRequestError(f"source must be {forms}, not {type(source).__name__}") from error
    except ValueError as error:
        raise InvalidRequestError(f"source cannot be sent: {error}") from error
    if not tensors:
        raise InvalidRequestError("source holds no tensors")
    if isinstance(source, Iterator):
        _refuse_reused_buffers(tensors)
    return tensors


def _refuse_reused_buffers(tensors: Mapping[str, Any]) -> None:
    """Nothing is copied until all are checked, by when a generator would have overwritten the earlier ones."""
    first_at: dict[int, str] = {}
    for name, tensor in tensors.items():
        if tensor.numel() and (first := first_at.setdefault(tensor.data_ptr(), name)) != name:
            raise InvalidRequestError(
                f"source yields {first} and {name} in the same memory; yield copies or, if they are tied, pass a dict"
            )
