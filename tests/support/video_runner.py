"""A runner that records its work, and that a test can stop at a chosen chunk."""

import contextlib
import time
from collections import defaultdict
from pathlib import Path

import torch

from calotype.runner import DiffusionModelRunner, collective


class GatedRunner(DiffusionModelRunner):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.log = defaultdict(list)
        self.gate = None
        self.short_of_memory = set()

    def encode(self, state, inputs):
        encoded = super().encode(state, inputs)
        self.log["encoded"].append([state.prompt, sorted(encoded)])
        return encoded

    def forward(self, states):
        if self.gate is not None and any(state.chunk_index == self.gate[0] for state in states):
            folder, self.gate = Path(self.gate[1]), None
            with contextlib.suppress(FileNotFoundError):  # the gate has already opened
                (folder / "reached").touch()
            while folder.exists():
                time.sleep(0.01)
        self.log["forwards"].append([state.prompt for state in states])
        return super().forward(states)

    def decode(self, state):
        decoded = super().decode(state)
        self.log["decodes"].append(state.chunk_index)
        if state.chunk_index in self.short_of_memory:
            self.short_of_memory.remove(state.chunk_index)
            raise torch.OutOfMemoryError("after the VAE has run")
        return decoded

    @collective
    def stop_at(self, chunk, folder):
        """The next forward of this chunk waits until `folder` is gone."""
        self.gate = (chunk, folder)

    @collective
    def run_out_of_memory(self, chunk):
        self.short_of_memory.add(chunk)

    @collective
    def take_log(self):
        log, self.log = self.log, defaultdict(list)
        return dict(log)
