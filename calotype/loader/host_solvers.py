"""diffusers' solvers that would make the host wait for the GPU at every step, in forms that do not.

They copy their sigmas to the latents' device and work out coefficients there. But each of their updates is a
weighted sum of tensors. So the stock code runs on the host with unit vectors in the tensors' place, which yields
the weights, and only the sum is left for the device.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from diffusers import FlowMapEulerDiscreteScheduler, UniPCMultistepScheduler
from diffusers.schedulers.scheduling_flow_map_euler_discrete import FlowMapEulerDiscreteSchedulerOutput
from torch import Tensor


class UniPC(UniPCMultistepScheduler):
    model_outputs: list[Tensor | None]

    def multistep_uni_p_bh_update(self, model_output: Tensor, *, sample: Tensor, order: int) -> Tensor:
        stock = super().multistep_uni_p_bh_update
        return self._update([sample], order, lambda unit: stock(None, sample=unit, order=order))

    def multistep_uni_c_bh_update(
        self, this_model_output: Tensor, *, last_sample: Tensor, this_sample: Tensor, order: int
    ) -> Tensor:
        stock = super().multistep_uni_c_bh_update

        def correct(last: Tensor, output: Tensor) -> Tensor:
            return stock(output, last_sample=last, this_sample=last, order=order)  # it reads only this one's device

        return self._update([last_sample, this_model_output], order, correct)

    def _update(self, arguments: list[Tensor], order: int, update: Callable[..., Tensor]) -> Tensor:
        """`update` is linear in its arguments and in the last `order` outputs of the model."""
        history = self.model_outputs
        terms = arguments + [output for output in history[-order:] if output is not None]
        units = _unit_vectors(len(terms))
        self.model_outputs = [*units[len(arguments) :]]
        try:
            weights = update(*units[: len(arguments)])
        finally:
            self.model_outputs = history
        return _weighted_sum(weights, terms)


class FlowMapEuler(FlowMapEulerDiscreteScheduler):
    def step(
        self, model_output: Tensor, timestep: Any, sample: Tensor, r_timestep: Any = None, return_dict: bool = True
    ) -> Any:
        unit_sample, unit_output = _unit_vectors(2)
        (weights,) = super().step(unit_output, timestep, unit_sample, r_timestep, return_dict=False)
        stepped = _weighted_sum(weights, [sample, model_output]).to(model_output.dtype)
        return FlowMapEulerDiscreteSchedulerOutput(stepped) if return_dict else (stepped,)


WITHOUT_WAITS: dict[type, Any] = {UniPCMultistepScheduler: UniPC, FlowMapEulerDiscreteScheduler: FlowMapEuler}


def _unit_vectors(count: int) -> Sequence[Tensor]:
    """Each is [1, count], like a batch of one sample."""
    return torch.eye(count, dtype=torch.float64).split(1)


def _weighted_sum(weights: Tensor, terms: Sequence[Tensor]) -> Tensor:
    """Summed in float32, and returned in the first term's dtype."""
    first_weight, *other_weights = weights[0].tolist()
    total = terms[0].float() * first_weight
    for weight, term in zip(other_weights, terms[1:], strict=True):
        total.add_(term, alpha=weight)
    return total.to(terms[0].dtype)
