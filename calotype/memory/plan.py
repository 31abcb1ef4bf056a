"""The memory plan: the least offload with which weights, pool and work fit a budget. All sizes are bytes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

GIB = 2**30
HOST_MARGIN = GIB
"""Of host memory, what offload leaves for results and everything else."""
IN_TRANSIT = 2
"""Of the blocks that are streamed, the GPU holds the one that runs and the next."""


@dataclass(frozen=True)
class Footprint:
    """One rank's weights. A stack is the sizes of some blocks that run one after another.

    `fixed` stays on the GPU whatever the plan, and `tables` are the encoders' token embeddings. Unless it
    `is_divisible`, an expert streams all its blocks or none, and cannot wait on the host while another runs.
    """

    fixed: int
    tables: int
    encoders: Sequence[Sequence[int]]
    experts: Sequence[Sequence[int]]
    is_divisible: bool = True

    @property
    def encoder_bytes(self) -> int:
        return self.tables + sum(map(sum, self.encoders))

    @property
    def block_bytes(self) -> int:
        return sum(map(sum, self.experts))

    @property
    def total(self) -> int:
        return self.fixed + self.encoder_bytes + self.block_bytes

    @property
    def num_blocks(self) -> int:
        return max(map(len, self.experts), default=0)


@dataclass(frozen=True)
class Placement:
    """`offload` is "none", "encoders" or "blocks". With the last, `streamed` of each expert's blocks move every step.

    `on_gpu` counts the weights in transit too. With `swaps_experts`, only the one that runs has blocks on the GPU.
    """

    offload: str
    streamed: int
    swaps_experts: bool
    on_gpu: int
    on_host: int


@dataclass(frozen=True)
class MemoryPlan:
    placement: Placement
    pool: int
    work: int
    budget: int

    @property
    def peak(self) -> int:
        return self.placement.on_gpu + self.pool + self.work

    @property
    def fits(self) -> bool:
        return self.peak <= self.budget


def plan_memory(footprint: Footprint, offload: str, budget: int, pool: int, work: int) -> MemoryPlan:
    """The first placement that the option `offload` allows and that fits. If none fits, the one that comes nearest."""
    plans = []
    for placement in placements(footprint, offload):
        plans.append(MemoryPlan(placement, pool, work, budget))
        if plans[-1].fits:
            break
    return min(plans, key=lambda plan: plan.peak)


def placements(footprint: Footprint, offload: str) -> Iterator[Placement]:
    """Those that the option `offload` allows, from the fastest on."""
    if offload in ("auto", "none"):
        yield Placement("none", 0, False, footprint.total, 0)
    if offload in ("auto", "encoders"):
        yield _offloaded(footprint, 0)
    if offload == "auto" and footprint.is_divisible:
        for streamed in range(IN_TRANSIT + 1, footprint.num_blocks):
            yield _offloaded(footprint, streamed)
    if offload in ("auto", "blocks"):
        yield _offloaded(footprint, footprint.num_blocks)


def streamed_blocks(num_blocks: int, count: int) -> set[int]:
    """Spread evenly, so that the others' arithmetic hides the copies. A larger count only adds to the set."""
    return set(sorted(range(num_blocks), key=lambda index: f"{index:016b}"[::-1])[:count])


def _offloaded(footprint: Footprint, count: int) -> Placement:
    swaps_experts = footprint.is_divisible and len(footprint.experts) > 1
    moving = [[blocks[index] for index in streamed_blocks(len(blocks), count)] for blocks in footprint.experts]
    staying = [sum(blocks) - sum(own) for blocks, own in zip(footprint.experts, moving, strict=True)]
    in_transit = max((sum(sorted(stack)[-IN_TRANSIT:]) for stack in (*footprint.encoders, *moving)), default=0)
    on_gpu = footprint.fixed + in_transit + (max(staying) if swaps_experts else sum(staying))
    on_host = footprint.encoder_bytes + (footprint.block_bytes if swaps_experts else sum(map(sum, moving)))
    return Placement("blocks" if count else "encoders", count, swaps_experts, on_gpu, on_host)
