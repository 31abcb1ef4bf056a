"""The solvers that never wait for the device, against the stock ones."""

import pytest
import torch
from diffusers import FlowMapEulerDiscreteScheduler, UniPCMultistepScheduler

from calotype.loader.host_solvers import WITHOUT_WAITS

FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}


@pytest.mark.parametrize("steps", [1, 2, 7, 50])
@pytest.mark.parametrize(
    ("stock", "config"),
    [
        (UniPCMultistepScheduler, FLOW),
        (UniPCMultistepScheduler, FLOW | {"solver_order": 1}),
        (UniPCMultistepScheduler, FLOW | {"solver_order": 3, "disable_corrector": [1]}),
        (UniPCMultistepScheduler, {"predict_x0": False, "solver_type": "bh1", "final_sigmas_type": "sigma_min"}),
        (UniPCMultistepScheduler, {"thresholding": True}),
        (FlowMapEulerDiscreteScheduler, {"shift": 5.0}),
    ],
)
def test_every_step_is_the_stock_solvers(stock, config, steps):
    def trajectory(solver):
        solver.set_timesteps(steps)
        latents = [torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))]
        for timestep in solver.timesteps:
            prediction = torch.sin(latents[-1] + timestep / 300)
            latents.append(solver.step(prediction, timestep, latents[-1]).prev_sample)
        return torch.stack(latents)

    torch.testing.assert_close(
        trajectory(WITHOUT_WAITS[stock](**config)), trajectory(stock(**config)), rtol=1e-4, atol=1e-5
    )
