"""The arguments of a trainer's rollout, and the size of the trajectory that it asks for."""

from typing import Any, NamedTuple

from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError
from calotype.inputs import arguments as checks
from calotype.inputs.arguments import Parameter
from calotype.request import DiffusionRequest, Rollout

_MOST_NOISE = 10


class TokenBytes(NamedTuple):
    """What one token takes, of latents and of an embedded prompt."""

    latents: int = 0
    text: int = 0


def rollout_parameters(config: DiffusionConfig) -> dict[str, Parameter]:
    def window(name: str, value: Any) -> list[int]:
        if not isinstance(value, list | tuple) or len(value) != 2:
            raise checks.refuse(name, value, "a pair (start, stop)")
        return checks.list_of(checks.integer(0, config.max_steps, "max_steps"), 2)(name, value)

    return {
        "noise_level": Parameter(checks.number(0, _MOST_NOISE)),
        "noisy_steps": Parameter(window),
        "return_trajectory": Parameter(checks.boolean),
    }


def plan_rollout(request: DiffusionRequest, token_bytes: TokenBytes) -> Rollout | None:
    """For a request that has the rest of its plan. None for an ordinary one."""
    sampling = request.sampling_params
    asked = sampling.extra_args
    noise_level = asked.get("noise_level", 0.0)
    returns_trajectory = asked.get("return_trajectory", False)
    steps = sampling.num_steps - sampling.step_index
    start, stop = asked.get("noisy_steps", (0, steps))
    if "noisy_steps" in asked and "noise_level" not in asked:
        raise InvalidRequestError("noisy_steps needs noise_level too")
    if not start < stop <= steps:
        raise InvalidRequestError(
            f"noisy_steps is ({start}, {stop}), and must have start < stop <= {steps}, the number of steps that run"
        )
    if noise_level and "scheduler" in asked:
        raise InvalidRequestError("noise_level brings its own sampler, so leave scheduler unset")
    repaint = request.plan.branches[0].target.repaint
    if noise_level and returns_trajectory and repaint is not None and repaint.keeps_unmasked:
        raise InvalidRequestError(
            "inpainting puts the picture back after every step, so its steps have no log-probabilities; "
            "leave out mask_image, noise_level or return_trajectory"
        )
    if not (noise_level or returns_trajectory):
        return None
    size = _trajectory_bytes(request, steps, token_bytes) if returns_trajectory else 0
    return Rollout(noise_level, (start, stop), returns_trajectory, size)


def _trajectory_bytes(request: DiffusionRequest, steps: int, token_bytes: TokenBytes) -> int:
    branches = request.plan.branches
    latent_tokens = len(request.sampling_params.seeds) * (steps + 1) * branches[0].target.length
    text_tokens = sum(branch.prompt.length for branch in branches if branch.prompt is not None)
    return latent_tokens * token_bytes.latents + text_tokens * token_bytes.text
