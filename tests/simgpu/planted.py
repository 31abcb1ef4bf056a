"""A runner with faults that no CPU would notice, to show that the simulator does."""

import torch

from tests.simgpu.runners import WithValues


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
