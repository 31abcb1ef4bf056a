"""What trainers do, with stock diffusers: recompute log-probabilities, and change weights."""

import functools
import math
from unittest import mock

import torch

from tests.support import load_stock, oracle

TOLERANCE = 1e-4
NOISY = {"noise_level": 0.7, "return_trajectory": True}
OWN_ARGUMENTS = ("noise_level", "noisy_steps", "return_trajectory", "priority")


def step_distribution(latents, velocity, sigmas, step, noise_level):
    """Written apart from the package's sampler, in float64."""
    sigma, following = float(sigmas[step]), float(sigmas[step + 1])
    d = following - sigma
    s = noise_level * math.sqrt(sigma / (1 - (float(sigmas[1]) if sigma == 1 else sigma)))
    x, v = latents.double(), velocity.double()
    mean = x * (1 + s**2 * d / (2 * sigma)) + v * d * (1 + s**2 * (1 - sigma) / (2 * sigma))
    return mean, s * math.sqrt(-d)


def stock_velocities(pipeline, call, trajectory, output):
    """What the stock pipeline hands its solver at each step, if the solver answers with the trajectory's latents."""
    path = trajectory.latents[output].cpu()
    steps = len(path) - 1
    velocities = torch.full_like(path[1:], math.nan)
    calls = []

    def step(velocity, timestep, latents, *args, **kwargs):
        index = len(calls) % steps
        is_chunk = type(pipeline).__name__.startswith("AnyFlow")  # which has frames before channels
        if is_chunk:
            start = sum(calls[: len(calls) - index : steps])
            where = (slice(None), slice(start, start + latents.shape[1]))
            velocity, latents = velocity.transpose(1, 2), latents.transpose(1, 2)
        else:
            where = ()
        calls.append(latents.shape[2])
        assert math.isclose(timestep, trajectory.timesteps[index], abs_tol=1e-3)
        assert latents.shape[1:] == path[index][where].shape
        assert (latents[0] - path[index][where]).abs().max() < TOLERANCE, "it starts from other latents"
        velocities[index][where] = velocity[0]
        following = path[index + 1][where][None]
        return (following.transpose(1, 2) if is_chunk else following,)

    stock_call = {name: value for name, value in call.items() if name not in OWN_ARGUMENTS and value is not None}
    stock_call = {name: value for name, value in stock_call.items() if not name.endswith("_per_prompt")}
    with mock.patch.object(pipeline.scheduler, "step", step):
        picture = oracle(pipeline, **stock_call | {"seed": call["seed"] + output})
    return velocities, picture


def assert_trajectory_matches(result, pipeline, call):
    """Its log-probabilities, its steps without noise, and the picture at its end."""
    trajectory = result.trajectory
    steps = len(trajectory.timesteps)
    window = range(*call.get("noisy_steps", (0, steps)))
    assert trajectory.log_probs.shape == (len(result.seeds), steps) and trajectory.sigmas.shape == (steps + 1,)
    for output, path in enumerate(trajectory.latents.cpu()):
        velocities, picture = stock_velocities(pipeline, call, trajectory, output)
        shown = result.images if result.frames is None else result.frames
        assert abs(torch.as_tensor(shown[output]).cpu().numpy() - picture[0]).max() < 1e-3
        for step, log_prob in enumerate(trajectory.log_probs[output].tolist()):
            level = call["noise_level"] if step in window else 0
            mean, deviation = step_distribution(path[step], velocities[step], trajectory.sigmas, step, level)
            if step not in window:
                assert log_prob == 0 and (path[step + 1] - mean).abs().max() < 1e-3
                continue
            expected = torch.distributions.Normal(mean, deviation).log_prob(path[step + 1].double()).mean()
            assert abs(log_prob - expected) < TOLERANCE
            assert 0.8 < ((path[step + 1] - mean) / deviation).std() < 1.2


def nudge(model, seed, names=None):
    """Change some or all of a stock model's weights clearly, in place. Returns those."""
    generator = torch.Generator().manual_seed(seed)
    changed = {}
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if names is None or names in name:
                scale = 0.2 * parameter.abs().mean() + 0.002
                changed[name] = parameter.add_(scale * torch.randn(parameter.shape, generator=generator)).detach()
    assert changed
    return changed


@functools.cache
def trained(model, seed, component="transformer", names=None):
    """A stock pipeline with other weights in one component, and those weights. Nobody may modify either."""
    pipeline = load_stock(model)
    return pipeline, nudge(pipeline.components[component], seed, names)
