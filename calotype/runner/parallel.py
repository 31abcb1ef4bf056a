"""A replica's ranks as a grid of guidance x sequence x tensor, and the groups that derive from it."""

import contextlib
import datetime
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from calotype.config import DiffusionConfig
from calotype.ipc.tensors import dtype_name
from calotype.layers.attention import AttentionLayer

_NO_TIMEOUT = datetime.timedelta(days=7)  # the engine watches for hangs, and can act on them
_SHORT_VALUE = 56
_STRAGGLER_SECONDS = 3


class CollectiveError(RuntimeError):
    """A peer is gone or out of step. The replica cannot go on, and no request is to blame."""


class OutOfStepError(RuntimeError):
    """This rank left a forward that its peers are still inside."""


class Group:
    """Some ranks that exchange tensors. With a single rank every call is free."""

    def __init__(self, rank: int = 0, size: int = 1, group: Any = None) -> None:
        self.rank = rank
        self.size = size
        self._group = group
        self.calls = 0
        self._number = len(_groups)
        _groups.append(self)

    @contextlib.contextmanager
    def _collective(self) -> Iterator[None]:
        self.calls += 1
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise CollectiveError(f"lost contact with another rank: {error}") from error

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.size > 1 and torch.compiler.is_compiling():
            _traced_all_reduce(tensor, self._number)
        elif self.size > 1:
            with self._collective():
                dist.all_reduce(tensor, group=self._group)
        return tensor

    def exchange(self, tensor: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        """All-to-all along the first axis: `send[i]` entries go to rank i and `receive[i]` come from it."""
        received = tensor.new_empty(sum(receive), *tensor.shape[1:])
        with self._collective():
            dist.all_to_all_single(received, tensor.contiguous(), list(receive), list(send), group=self._group)
        return received

    def join(self, tensor: Tensor, lengths: Sequence[int]) -> Tensor:
        """Every rank's tensor, of `lengths[rank]` entries, concatenated on every rank."""
        if self.size == 1:
            return tensor
        return self.exchange(torch.cat([tensor] * self.size), [len(tensor)] * self.size, lengths)

    def broadcast(self, tensor: Tensor) -> Tensor:
        with self._collective():
            dist.broadcast(tensor, group=self._group, group_src=0)
        return tensor

    def gather_values(self, value: Any, patience: float | None = None) -> list[Any]:
        """Every rank's plain value, through the CPU. Short ones, the usual case, take a single round."""
        if self.size == 1:
            return [value]
        data = msgspec.msgpack.encode(value)
        heads = self._gather_bytes(len(data).to_bytes(8) + data[:_SHORT_VALUE], 8 + _SHORT_VALUE, patience)
        lengths = [int.from_bytes(head[:8]) for head in heads]
        bodies = [head[8:] for head in heads]
        if max(lengths) > _SHORT_VALUE:
            bodies = self._gather_bytes(data, max(lengths), None)
        return [msgspec.msgpack.decode(body[:length]) for body, length in zip(bodies, lengths, strict=True)]

    def first_fault(self, fault: Any) -> Any:
        """The fault of the lowest rank that has one, or None."""
        return next(filter(None, self.gather_values(fault)), None)

    def _gather_bytes(self, data: bytes, length: int, patience: float | None) -> list[bytes]:
        mine = torch.frombuffer(bytearray(data.ljust(length, b"\0")), dtype=torch.uint8)
        everyone = torch.empty(self.size, length, dtype=torch.uint8)
        with self._collective():
            work = dist.all_to_all_single(everyone, mine.repeat(self.size, 1), group=self._group, async_op=True)
            try:
                work.wait(datetime.timedelta(seconds=patience or 0))  # zero waits without limit
            except RuntimeError:
                if work.is_completed():
                    raise
                everyone = everyone[:0]
        if not len(everyone):
            raise OutOfStepError
        return [row.tobytes() for row in everyone.numpy()]


_groups: list[Group] = []


@torch.library.custom_op("calotype::all_reduce", mutates_args=("tensor",))
def _traced_all_reduce(tensor: Tensor, group: int) -> None:
    """How a compiled block reaches `Group.all_reduce`, which counts its calls and translates its errors."""
    _groups[group].all_reduce(tensor)


class RankGrid:
    """Replicas never talk through torch.distributed, so each has its own world and can restart alone."""

    def __init__(self, config: DiffusionConfig, rank: int, device: torch.device, store_path: str) -> None:
        self._shape = (config.cfg_parallel_size, config.sequence_parallel_size, config.tensor_parallel_size)
        self._device = device
        self.rank = rank % config.replica_size
        self.is_leader = self.rank == 0
        if config.replica_size > 1:
            store = dist.FileStore(store_path, config.replica_size)
            dist.init_process_group(
                "gloo", store=store, rank=self.rank, world_size=config.replica_size, timeout=_NO_TIMEOUT
            )
        backend = "nccl" if device.type == "cuda" else "gloo"
        self.guidance = self._along([0], backend)
        self.sequence = self._along([1], backend)
        self.tensor = self._along([2], backend)
        self.replica = self._along([0, 1, 2], backend)
        # Agreement has groups of its own, so that it can never be matched with a peer's unfinished forward.
        self._forward_control = self._along([1, 2], "gloo")
        self._guidance_control = self._along([0], "gloo")
        self.control = self._along([0, 1, 2], "gloo")

    def _along(self, axes: list[int], backend: str) -> Group:
        """This rank's group of those that differ only on `axes`. Every rank must create every group."""
        size = math.prod(self._shape[axis] for axis in axes)
        if size == 1:
            return Group()
        ranks = torch.arange(math.prod(self._shape)).view(self._shape).movedim(axes, list(range(-len(axes), 0)))
        groups = {
            tuple(members): dist.new_group(members, timeout=_NO_TIMEOUT, backend=backend)
            for members in ranks.reshape(-1, size).tolist()
        }
        members = next(members for members in groups if self.rank in members)
        return Group(members.index(self.rank), size, groups[members])

    def own_heads(self, layer: AttentionLayer) -> AttentionLayer:
        """Tensor ranks divide a layer's heads, and sequence ranks divide each of those shares again."""
        return layer.share(self.tensor.rank, self.tensor.size).share(self.sequence.rank, self.sequence.size)

    def share(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The leader's tensors, on every rank."""
        if self.replica.size == 1:
            return dict(tensors)
        described = {name: (dtype_name(t), list(t.shape)) for name, t in tensors.items()}
        shared = {}
        for name, (dtype, shape) in self.control.gather_values(described)[0].items():
            if self.is_leader:
                shared[name] = tensors[name].to(self._device).contiguous()
            else:
                shared[name] = torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)
            if shared[name].numel():
                self.replica.broadcast(shared[name])
        return shared

    def share_generators(self, generators: Sequence[torch.Generator]) -> None:
        """Put every rank's generators where the leader's draws have left its own."""
        if self.replica.size == 1:
            return
        for generator in generators:
            generator.set_state(self.control.broadcast(generator.get_state()))

    def agree_on_forward(self, fault: Any) -> Any:
        """The first fault of any rank, or None.

        Ranks that fail at the same point can all go on. One that fails alone, while its peers wait for it in a
        collective or have queued more of them, raises `OutOfStepError`.
        """
        if self.replica.size == 1:
            return fault
        progress = self.tensor.calls + self.sequence.calls
        reports = self._forward_control.gather_values([progress, fault], _STRAGGLER_SECONDS if fault else None)
        if any(other != progress for other, _ in reports):
            if fault:
                raise OutOfStepError
            raise CollectiveError("another rank left the forward early")
        fault = next((fault for _, fault in reports if fault), None)
        return self._guidance_control.first_fault(fault)
