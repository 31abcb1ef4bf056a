"""A runner with faults that no CPU would notice, to show that the simulator does."""

from pathlib import Path

import torch

from tests.simgpu.runners import WithValues
from tests.support import PATIENCE, eventually


class PlantedRunner(WithValues):
    """A request's prompt names its fault."""

    def forward(self, states):
        predictions = super().forward(states)
        prediction = next(iter(predictions.values()))
        if states[0].prompt == "device mismatch":
            prediction.add_(torch.zeros(prediction.shape))
        if states[0].prompt == "host wait":
            prediction.max().item()
        return predictions

    def decode(self, state):
        """If the prompt is the path of a file, the decode holds 32 MiB for as long as that exists."""
        if state.prompt.startswith("/"):
            ballast = torch.empty(2**25, dtype=torch.uint8, device=self.device)
            eventually(lambda: not Path(state.prompt).exists(), PATIENCE)
            del ballast
        return super().decode(state)
