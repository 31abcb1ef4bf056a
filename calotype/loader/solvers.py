"""Driving diffusers' solvers, whose methods and signatures differ."""

import functools
import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calotype.errors import InvalidRequestError
from calotype.request import DiffusionSamplingParams


def begin_at(solver: Any, step_index: int) -> None:
    """A solver that cannot be told its first step finds it by the timestep."""
    if hasattr(solver, "set_begin_index"):
        solver.set_begin_index(step_index)


def take_step(
    solver: Any, prediction: Tensor, timestep: Tensor | None, latents: Tensor | None, generators: list[torch.Generator]
) -> Tensor:
    """The next latents. A stochastic solver draws each output's noise from that output's generator."""
    if _draws_noise(solver.__class__):
        return solver.step(prediction, timestep, latents, generator=generators, return_dict=False)[0]
    return solver.step(prediction, timestep, latents, return_dict=False)[0]


@functools.cache
def _draws_noise(solver_class: Any) -> bool:
    return "generator" in inspect.signature(solver_class.step).parameters


def shift_by_tokens(solver: Any, tokens: int) -> float:
    """The `mu` of a flow schedule whose shift grows in a straight line with the size of the picture."""
    config = solver.config
    slope = (config.max_shift - config.base_shift) / (config.max_image_seq_len - config.base_image_seq_len)
    return config.base_shift + slope * (tokens - config.base_image_seq_len)


def set_flow_timesteps(solver: Any, sampling: DiffusionSamplingParams, mu: float) -> None:
    """Evenly spaced sigmas, or the caller's own, shifted by `mu`."""
    steps = sampling.num_steps
    sigmas = sampling.sigmas or np.linspace(1.0, 1 / steps, steps)
    if solver.config.get("shift_terminal") and sigmas[-1] == 1:
        # Stretching a schedule that ends where it starts divides zero by zero. One step goes from 1 to 0.
        solver.register_to_config(shift_terminal=None)
    with np.errstate(divide="ignore", invalid="ignore"):
        solver.set_timesteps(sigmas=sigmas, mu=mu)
    if not solver.timesteps.isfinite().all():
        raise InvalidRequestError("these sigmas give no usable schedule; they should fall from 1 towards 0")
