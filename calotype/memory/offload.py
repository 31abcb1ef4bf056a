"""Carrying out a placement. Weights only ever travel to the GPU, and are dropped there: an update goes to the host."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from calotype.memory.convoy import wait_for_convoy
from calotype.memory.host import pinned_copy
from calotype.memory.movable import Block, Matrix, Movable
from calotype.memory.plan import IN_TRANSIT, Placement, streamed_blocks


class Uploader:
    """Copies on a stream of its own, into memory that belongs to the stream that computes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)

    def rest(self, tensor: Tensor) -> Tensor:
        """The copy on the host from which a tensor will be uploaded."""
        return tensor if tensor.is_pinned() else pinned_copy(tensor)

    def start(self, sources: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        """The copies, which nothing may touch or free before `wait` has been called with the second result."""
        targets = [torch.empty_like(source, device=self.device) for source in sources]
        self._stream.wait_stream(torch.cuda.current_stream(self.device))  # queued kernels may still use that memory
        with torch.cuda.stream(self._stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        return targets, self._stream.record_event()

    def wait(self, arrival: Any) -> None:
        """It is the GPU that waits, and not the host."""
        torch.cuda.current_stream(self.device).wait_event(arrival)


class _Traveller:
    """A block that has a copy on the host. Its modules hold that copy, except from `enter` until `drop`."""

    def __init__(self, block: Block, uploader: Uploader) -> None:
        self._matrices = block.matrices
        self._uploader = uploader
        self._on_host = [uploader.rest(matrix.tensor) for matrix in block.matrices]
        self._on_gpu: list[Tensor] | None = None
        self._arrival: Any = None
        self.stays = False
        self.bind(self._on_host)

    @property
    def is_away(self) -> bool:
        return self._on_gpu is None

    def fetch(self) -> None:
        if self.is_away:
            with torch.inference_mode(False):  # or compiled blocks would see two kinds of weight
                self._on_gpu, self._arrival = self._uploader.start(self._on_host)

    def enter(self) -> None:
        if self._arrival is not None:
            assert self._on_gpu is not None
            self._uploader.wait(self._arrival)
            self._arrival = None
            self.bind(self._on_gpu)

    def drop(self) -> None:
        if self._on_gpu is not None:
            self.enter()  # a copy must not land in memory that has been given to something else
            self._on_gpu = None
            self.bind(self._on_host)

    def bind(self, tensors: Sequence[Tensor]) -> None:
        for matrix, tensor in zip(self._matrices, tensors, strict=True):
            matrix.bind(tensor)


class _Stack:
    """`travellers` has, by index, the blocks that have ever been offloaded. An expert runs again and again."""

    def __init__(self, blocks: Sequence[Block], number: int, *, is_expert: bool) -> None:
        self.blocks = blocks
        self.number = number
        self.is_expert = is_expert
        self.travellers: dict[int, _Traveller] = {}
        self.hooks: list[Any] = []

    def upcoming(self, index: int) -> list[_Traveller]:
        """Those that should be on the GPU, or on their way, while the block `index` runs."""
        order = [*range(index, len(self.blocks)), *range(index if self.is_expert else 0)]
        upcoming = []
        streamed = 0
        for traveller in filter(None, map(self.travellers.get, order)):
            streamed += not traveller.stays
            if streamed > IN_TRANSIT:
                break
            upcoming.append(traveller)
        return upcoming


class Offloader:
    """A hook on each block starts the next copies, so it works with any family's loop and around compiled blocks."""

    def __init__(self, movable: Movable, uploader: Uploader) -> None:
        self._uploader = uploader
        self._tables = movable.tables
        self._tables_on_host: list[Matrix] = []
        self._stacks = [
            _Stack(blocks, number, is_expert=number >= len(movable.encoders))
            for number, blocks in enumerate(movable.encoders + movable.experts)
        ]
        self._swaps_experts = False
        self._last_expert: _Stack | None = None
        self._in_transit: list[_Traveller] = []

    @torch.inference_mode(False)  # weights must stay ordinary tensors
    def apply(self, placement: Placement) -> None:
        """Free at once what the placement leaves no room for. Nothing is fetched yet."""
        self._swaps_experts = placement.swaps_experts
        if placement.offload != "none":
            self._move_tables_to_host()
        for stack in self._stacks:
            streamed = streamed_indices(placement, len(stack.blocks), is_expert=stack.is_expert)
            for index in resting_indices(placement, len(stack.blocks), is_expert=stack.is_expert):
                self._give_host_copy(stack, index)
            for index, traveller in stack.travellers.items():
                traveller.stays = index not in streamed
                if not traveller.stays or self._is_idle(stack):
                    traveller.drop()
        self._in_transit = []

    def fetch_those_that_stay(self) -> None:
        """Fetched during a forward, they would lie in the allocator's segments for activations, and split them."""
        stacks = [stack for stack in self._stacks if not self._is_idle(stack)]
        away = [own for stack in stacks for own in stack.travellers.values() if own.stays and own.is_away]
        if away:
            torch.cuda.empty_cache()
        with contextlib.suppress(torch.OutOfMemoryError):  # then the forward that needs them says so
            for traveller in away:
                traveller.fetch()

    def bytes_on_host(self) -> int:
        blocks = sum(stack.blocks[index].nbytes for stack in self._stacks for index in stack.travellers)
        return blocks + sum(table.tensor.nbytes for table in self._tables_on_host)

    def drop_all(self) -> None:
        """Whatever has a copy on the host leaves the GPU."""
        for stack in self._stacks:
            for traveller in stack.travellers.values():
                traveller.drop()

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """For moving the family: whatever has a copy on the host leaves the GPU, and is hidden meanwhile."""
        self.drop_all()
        matrices = list(self._tables_on_host)
        for stack in self._stacks:
            for index in stack.travellers:
                matrices += stack.blocks[index].matrices
        tensors = [matrix.tensor for matrix in matrices]
        try:
            for matrix in matrices:
                matrix.bind(None)
            yield
        finally:
            for matrix, tensor in zip(matrices, tensors, strict=True):
                matrix.bind(tensor)

    def _give_host_copy(self, stack: _Stack, index: int) -> None:
        if index not in stack.travellers:
            stack.travellers[index] = _Traveller(stack.blocks[index], self._uploader)
        if not stack.hooks:
            stack.hooks = [
                block.module.register_forward_pre_hook(functools.partial(self._before_block, stack, number))
                for number, block in enumerate(stack.blocks)
            ]

    def _is_idle(self, stack: _Stack) -> bool:
        return self._swaps_experts and stack.is_expert and stack is not self._last_expert

    def _before_block(self, stack: _Stack, index: int, *hook_arguments: object) -> None:
        wait_for_convoy((stack.number, index))
        if stack.is_expert and stack is not self._last_expert:
            self._change_expert(stack)
        upcoming = stack.upcoming(index)
        for traveller in self._in_transit:
            if traveller not in upcoming:
                traveller.drop()
        self._in_transit = [traveller for traveller in upcoming if not traveller.stays]
        for traveller in upcoming:
            traveller.fetch()
        if index in stack.travellers:
            stack.travellers[index].enter()

    def _change_expert(self, stack: _Stack) -> None:
        self._last_expert = stack
        for other in filter(self._is_idle, self._stacks):
            for traveller in other.travellers.values():
                traveller.drop()

    def _move_tables_to_host(self) -> None:
        """For good: a prompt needs only a few of their rows, which the host looks up."""
        device = self._uploader.device
        for table in self._tables[len(self._tables_on_host) :]:
            table.bind(self._uploader.rest(table.tensor))
            self._tables_on_host.append(table)
            for module in table.modules:
                module.register_forward_pre_hook(_ids_to_host)
                module.register_forward_hook(lambda module, ids, rows: rows.to(device))


def streamed_indices(placement: Placement, num_blocks: int, *, is_expert: bool) -> set[int]:
    """The blocks of a stack that are on the GPU only while they run."""
    if is_expert:
        return streamed_blocks(num_blocks, placement.streamed)
    return set() if placement.offload == "none" else set(range(num_blocks))


def resting_indices(placement: Placement, num_blocks: int, *, is_expert: bool) -> set[int]:
    """The blocks of a stack that need a copy on the host."""
    if is_expert and placement.swaps_experts:
        return set(range(num_blocks))
    return streamed_indices(placement, num_blocks, is_expert=is_expert)


def _ids_to_host(module: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (inputs[0].cpu(),)
