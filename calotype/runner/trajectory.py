"""A rollout's trajectory, which stays on the leader's device until the request ends."""

import torch
from torch import Tensor

from calotype.models.base.family import NativeFamily
from calotype.models.base.noisy_euler import NoisyEuler
from calotype.models.base.state import DiffusionRequestState, Transition


def step_and_record(family: NativeFamily, state: DiffusionRequestState, prediction: Tensor) -> None:
    """A step without noise has a log-probability of 0."""
    index = state.step_index
    before = state.latents
    family.step_scheduler(state, prediction)
    assert before is not None and state.latents is not None
    log_prob = None
    if isinstance(state.scheduler, NoisyEuler):
        log_prob = state.scheduler.log_prob(index, before, prediction, state.latents)
    if log_prob is None:
        log_prob = before.new_zeros(len(before), dtype=torch.float32)
    state.transitions.append(Transition(before, state.latents, log_prob))


def trajectory_of(family: NativeFamily, state: DiffusionRequestState) -> dict[str, Tensor]:
    """The fields of the client's `Trajectory`. A video's chunks lie side by side, as if they had stepped together."""
    first_step = state.sampling.step_index
    steps = state.total_steps - first_step
    by_step = [state.transitions[step::steps] for step in range(steps)]

    def latents_of(chunks: list[Tensor]) -> Tensor:
        return family.latents_between_steps(state, torch.cat(chunks, dim=1))

    latents = [latents_of([chunk.before for chunk in by_step[0]])]
    latents += [latents_of([chunk.after for chunk in chunks]) for chunks in by_step]
    return {
        "latents": torch.stack(latents, dim=1),
        "log_probs": torch.stack([_log_prob_of(chunks) for chunks in by_step], dim=1),
        "sigmas": state.scheduler.sigmas[first_step:],
        "timesteps": state.scheduler.timesteps[first_step:],
        **state.embeddings,
    }


def _log_prob_of(chunks: list[Transition]) -> Tensor:
    """The average over the elements of all chunks."""
    tokens = sum(chunk.after.shape[1] for chunk in chunks)
    return torch.stack([chunk.log_prob * (chunk.after.shape[1] / tokens) for chunk in chunks]).sum(0)
