"""The schedule of flow-matching Euler solvers."""

from __future__ import annotations

from typing import Any

import numpy as np

from calotype.errors import InvalidRequestError
from calotype.request import DiffusionSamplingParams


def set_flow_timesteps(solver: Any, sampling: DiffusionSamplingParams, mu: float) -> None:
    """Evenly spaced sigmas, or the caller's own, shifted by `mu`."""
    steps = sampling.num_steps
    sigmas = sampling.sigmas if sampling.sigmas is not None else np.linspace(1.0, 1 / steps, steps)
    if solver.config.get("shift_terminal") and sigmas[-1] == 1:
        # Stretching a schedule that ends where it starts divides zero by zero. One step goes from 1 to 0.
        solver.register_to_config(shift_terminal=None)
    with np.errstate(divide="ignore", invalid="ignore"):
        solver.set_timesteps(sigmas=sigmas, mu=mu)
    if not solver.timesteps.isfinite().all():
        raise InvalidRequestError("these sigmas give no usable schedule; they should fall from 1 towards 0")
