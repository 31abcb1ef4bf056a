"""A runner that holds a real GPU to what the simulated one checks."""

import contextlib

import torch

from calotype.runner import DiffusionModelRunner, collective
from calotype.runner.device import free_bytes, margin_bytes


@contextlib.contextmanager
def refusing_to_wait():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class StrictRunner(DiffusionModelRunner):
    def load_model(self, checkpoint, announce):
        loaded = super().load_model(checkpoint, announce)
        self.family.step_scheduler = refusing_to_wait()(self.family.step_scheduler)
        return loaded

    def forward(self, states):
        with refusing_to_wait() if states[0].step_index > 1 else contextlib.nullcontext():
            return super().forward(states)

    @collective
    def leave_room(self, room_bytes):
        """Fill the GPU until only this is left beyond the margin."""
        torch.cuda.empty_cache()
        size = free_bytes(self.device) - margin_bytes(self.device) - room_bytes
        self.ballast = torch.empty(size, dtype=torch.uint8, device=self.device)


class CountingRunner(DiffusionModelRunner):
    def load_model(self, checkpoint, announce):
        self._replays = 0
        replay = torch.cuda.CUDAGraph.replay

        def count(graph):
            self._replays += 1
            replay(graph)

        torch.cuda.CUDAGraph.replay = count
        return super().load_model(checkpoint, announce)

    @collective
    def replays(self):
        return {"count": self._replays, "failed": sorted(self.family.graphs._failed)}
