"""The stochastic sampler of Flow-GRPO, whose every noisy step is a draw from a Gaussian."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from calotype.errors import InvalidRequestError
from calotype.inputs.hashing import digest
from calotype.models.base.uploads import to_device

_NEARLY_ONE = 1 - 1e-5  # UniPC starts just below 1, for the sake of its logarithms
_USUAL_DEVIATIONS = 5  # times the noise level


def step_generator(seed: int, chunk: int = 0) -> torch.Generator:
    """Apart from the seed's own stream, with which a caller may have drawn the `latents` that it passes."""
    return torch.Generator("cpu").manual_seed(int.from_bytes(digest("noisy steps", seed, chunk)[:8]))


class NoisyEuler:
    """Takes the place of a `solver` whose schedule is set. Outside `noisy_steps` it is plain Euler."""

    def __init__(
        self,
        solver: Any,
        noise_level: float,
        noisy_steps: range,
        generators: Sequence[torch.Generator],
        warn: Callable[[str], None],
    ) -> None:
        self.config = solver.config
        self.timesteps = solver.timesteps
        self.sigmas = solver.sigmas.clone()
        if self.sigmas[0] > _NEARLY_ONE:
            self.sigmas[0] = 1
        self._sigmas: list[float] = self.sigmas.tolist()
        self._noise_level = noise_level
        self._noisy_steps = noisy_steps
        self._generators = generators
        self._index = 0
        if any(self._sigmas[index + 1] >= self._sigmas[index] for index in noisy_steps):
            raise InvalidRequestError("noise_level needs sigmas that fall at every one of the noisy_steps")
        noisiest = max(noisy_steps, key=self._deviation)
        if self._deviation(noisiest) > _USUAL_DEVIATIONS * noise_level:
            warn(
                f"the step from sigma {self._sigmas[noisiest]:.5f} adds noise of deviation "
                f"{self._deviation(noisiest):.1f}, which drowns the latents; start noisy_steps after it"
            )

    def set_begin_index(self, index: int) -> None:
        self._index = index

    def step(self, velocity: Tensor, timestep: Any, latents: Tensor, return_dict: bool) -> tuple[Tensor]:
        """As a solver of diffusers is called. Each output's noise is drawn on the CPU, so the seed alone fixes it."""
        stepped = self._mean(self._index, latents, velocity)
        if self._index in self._noisy_steps:
            noise = torch.stack([torch.randn(latents.shape[1:], generator=own) for own in self._generators])
            stepped.add_(to_device(noise, latents.device), alpha=self._deviation(self._index))
        self._index += 1
        return (stepped.to(latents.dtype),)

    def log_prob(self, index: int, latents: Tensor, velocity: Tensor, stepped: Tensor) -> Tensor | None:
        """For each output, averaged over its elements. None for a step without noise."""
        if index not in self._noisy_steps:
            return None
        deviation = self._deviation(index)
        squared_error = (stepped.float() - self._mean(index, latents, velocity)).square().flatten(1).mean(1)
        return -squared_error / (2 * deviation**2) - math.log(deviation * math.sqrt(2 * math.pi))

    def _mean(self, index: int, latents: Tensor, velocity: Tensor) -> Tensor:
        sigma = self._sigmas[index]
        step = self._sigmas[index + 1] - sigma
        drift = self._diffusion(index) ** 2 / (2 * sigma) if index in self._noisy_steps else 0.0
        return (latents.float() * (1 + drift * step)).add_(velocity, alpha=step * (1 + drift * (1 - sigma)))

    def _deviation(self, index: int) -> float:
        return self._diffusion(index) * math.sqrt(self._sigmas[index] - self._sigmas[index + 1])

    def _diffusion(self, index: int) -> float:
        """It would be infinite at sigma 1, so there the next sigma stands in the denominator."""
        sigma = self._sigmas[index]
        below_one = sigma if sigma < 1 else self._sigmas[index + 1]
        return self._noise_level * math.sqrt(sigma / (1 - below_one))
