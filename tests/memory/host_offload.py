"""Offload from one part of host memory to another, because the simulated GPU cannot run compiled blocks."""

import torch

from calotype.memory.offload import Offloader
from calotype.memory.plan import placements
from calotype.runner import collective
from calotype.runner.forecast import movable_in
from tests.support.runner import SteeredRunner


class LateCopies:
    """A copy has its values only once it has been waited for."""

    device = torch.device("cpu")
    count = 0

    def rest(self, tensor):
        return tensor.detach()

    def start(self, sources):
        targets = [torch.zeros_like(source) for source in sources]
        return targets, (targets, sources)

    def wait(self, arrival):
        self.count += 1
        for target, source in zip(*arrival, strict=True):
            target.copy_(source)


class OffloadingRunner(SteeredRunner):
    def load_model(self, checkpoint, announce):
        loaded = super().load_model(checkpoint, announce)
        movable = movable_in(self.family)
        (placement,) = placements(movable.footprint(self.family), "blocks")
        self._copies = LateCopies()
        Offloader(movable, self._copies).apply(placement)
        return loaded

    @collective
    def copies(self):
        return self._copies.count
