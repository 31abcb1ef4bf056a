"""The plan's arithmetic, and what it makes of models of published dimensions."""

import weakref

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

from calotype.memory.convoy import run_in_convoy, wait_for_convoy
from calotype.memory.movable import Block, Matrix, Movable
from calotype.memory.offload import Offloader
from calotype.memory.plan import Footprint, plan_memory, streamed_blocks
from calotype.memory.work import peak_bytes_of

ONE = Footprint(fixed=10, tables=5, encoders=[[4] * 10], experts=[[8] * 10])
TWO = Footprint(fixed=10, tables=5, encoders=[[4] * 10], experts=[[8] * 10] * 2)


@pytest.mark.parametrize(
    ("footprint", "budget", "expected"),
    [
        (ONE, 155, ("none", 0, 135, 0)),
        (ONE, 154, ("encoders", 0, 98, 45)),
        (ONE, 118, ("encoders", 0, 98, 45)),
        (ONE, 117, ("blocks", 3, 82, 69)),
        (ONE, 101, ("blocks", 4, 74, 77)),
        (ONE, 0, ("blocks", 10, 26, 125)),
        (TWO, 235, ("none", 0, 215, 0)),
        (TWO, 234, ("encoders", 0, 98, 205)),
        (TWO, 101, ("blocks", 4, 74, 205)),
    ],
)
def test_auto_takes_the_least_that_fits(footprint, budget, expected):
    plan = plan_memory(footprint, "auto", budget, pool=5, work=15)
    placement = plan.placement
    assert (placement.offload, placement.streamed, placement.on_gpu, placement.on_host) == expected
    assert plan.fits == (budget > 0)


@pytest.mark.parametrize(("offload", "streamed"), [("none", 0), ("encoders", 0), ("blocks", 10)])
def test_a_named_mode_holds_whatever_the_budget(offload, streamed):
    for budget in (0, 1000):
        placement = plan_memory(ONE, offload, budget, 0, 0).placement
        assert (placement.offload, placement.streamed) == (offload, streamed)


class CountingUploader:
    device = torch.device("cpu")

    def __init__(self):
        self.peak = 0
        self._copies = weakref.WeakValueDictionary()

    def rest(self, tensor):
        return tensor.detach()

    def start(self, sources):
        copies = [source.clone() for source in sources]
        self._copies |= {id(copy): copy for copy in copies}
        self.peak = max(self.peak, sum(copy.nbytes for copy in self._copies.values()))
        return copies, "arrival"

    def wait(self, arrival):
        pass


def stack_of(sizes):
    layers = [nn.Linear(1, size, bias=False) for size in sizes]
    return [Block(layer, (Matrix((layer,), "weight"),)) for layer in layers]


sizes = st.lists(st.integers(1, 50), min_size=1, max_size=12)


@given(sizes, sizes, st.integers(0, 2000))
def test_the_offloader_holds_no_more_than_the_placement_counts(encoder, blocks, budget):
    """With two experts every block has a copy on the host, so whatever is on the GPU has been uploaded."""
    movable = Movable([], [stack_of(encoder)], [stack_of(blocks), stack_of(blocks)])
    stacks = movable.encoders + movable.experts
    footprint = movable.footprint(nn.ModuleList(block.module for stack in stacks for block in stack))
    placement = plan_memory(footprint, "auto", min(budget, footprint.total - 1), 0, 0).placement
    assume(placement.offload != "none")
    uploader = CountingUploader()
    Offloader(movable, uploader).apply(placement)
    for number in (0, 1, 1, 0, 2, 2, 1):
        for block in stacks[number]:
            block.module(torch.ones(1))
    assert 0 < uploader.peak <= placement.on_gpu


def test_streamed_blocks_are_spread_and_only_added_to():
    assert streamed_blocks(32, 4) == {0, 8, 16, 24}
    assert all(streamed_blocks(57, count) < streamed_blocks(57, count + 1) for count in range(57))


def test_a_convoy_passes_each_place_once_and_survives_a_failure():
    visits = []

    def travel(name, places):
        for place in places:
            wait_for_convoy((place,))
            visits.append(f"{name}{place}")
        if name == "b":
            raise ValueError

    run_in_convoy([lambda: travel("a", [1, 2]), lambda: travel("b", [0, 1]), lambda: travel("c", [1, 2])])
    travel("d", [0])
    assert visits == ["b0", "a1", "b1", "c1", "a2", "c2", "d0"]


def test_a_peak_counts_live_results_and_neither_inputs_nor_views():
    given = torch.empty(1000, device="meta")

    def call():
        given.view(10, -1).add_(1)
        for _ in range(3):
            (given + 1).double()

    assert peak_bytes_of(call) == 4000 + 8000
