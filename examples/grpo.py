"""A few rounds of GRPO on the bundled model: python examples/grpo.py

The prompt names no colour, so the model draws any. The reward is how blue the picture is. Calotype makes the
rollouts, and diffusers and peft train a LoRA on them, which goes back to the engine as tensors.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import QwenImage21Transformer2DModel
from peft import LoraConfig, get_peft_model_state_dict
from torch import Tensor

import calotype

PROMPT = "a circle"
SIDE = 128
# Without guidance, a step is one forward.
CALL: dict[str, Any] = {
    "height": SIDE,
    "width": SIDE,
    "num_inference_steps": 8,
    "true_cfg_scale": 1,
    "output_type": "np",
}
NOISE_LEVEL = 0.7
NOISY_STEPS = (0, 3)  # the colours are settled early
ROUNDS = 20
GROUP = 32
CLIP = 1e-3
FRESH_SEEDS = range(1_000_000, 1_000_128)


def reward(result: calotype.Result) -> float:
    """From -1 to 1."""
    red, green, blue = result.images[0].mean(axis=(0, 1))[:3]
    return float(blue - (red + green) / 2)


def log_probs(transformer: Any, trajectory: Any, latents: Tensor, step: int) -> Tensor:
    """Of each rollout's `step`, under the transformer's present weights. The rollouts share `trajectory`'s prompt."""
    x, following = latents[:, step], latents[:, step + 1]
    count, tokens, _ = x.shape
    text = trajectory.prompt_embeds.expand(count, -1, -1)
    velocity = transformer(
        x,
        timestep=trajectory.timesteps[step].expand(count) / 1000,
        encoder_hidden_states=text,
        img_shapes=[[(1, SIDE // 16, SIDE // 16)]] * count,
        img_mask=(torch.arange(text.shape[1] + tokens // 4) >= text.shape[1]).expand(count, -1),
        return_dict=False,
    )[0][:, -tokens:]
    sigma, next_sigma = trajectory.sigmas[step : step + 2].tolist()
    d = next_sigma - sigma
    s = NOISE_LEVEL * math.sqrt(sigma / (1 - (sigma if sigma < 1 else next_sigma)))
    mean = x * (1 + s**2 * d / (2 * sigma)) + velocity * d * (1 + s**2 * (1 - sigma) / (2 * sigma))
    return torch.distributions.Normal(mean, s * math.sqrt(-d)).log_prob(following).mean(dim=(1, 2))


def train(transformer: Any, optimiser: torch.optim.Optimizer, results: list[Any]) -> None:
    """One step towards the rollouts that did better than their group."""
    rewards = torch.tensor([reward(result) for result in results])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    latents = torch.cat([result.trajectory.latents for result in results])
    sampled = torch.cat([result.trajectory.log_probs for result in results])
    for step in range(*NOISY_STEPS):
        ratio = (log_probs(transformer, results[0].trajectory, latents, step) - sampled[:, step]).exp()
        loss = -torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
        loss.backward()
    optimiser.step()
    optimiser.zero_grad()


def main() -> None:
    torch.manual_seed(0)
    folder = Path(calotype.__file__).parent / "demo" / "transformer"
    transformer: Any = QwenImage21Transformer2DModel.from_pretrained(folder).requires_grad_(False)
    transformer.add_adapter(LoraConfig(r=8, lora_alpha=8, target_modules="all-linear", init_lora_weights="gaussian"))
    optimiser = torch.optim.Adam([weight for weight in transformer.parameters() if weight.requires_grad], lr=1e-3)

    with calotype.Client("demo", device="cpu") as client:

        def generate(seeds: range, **arguments: Any) -> list[calotype.Result]:
            lora = get_peft_model_state_dict(transformer)
            return client.generate([PROMPT] * len(seeds), seed=seeds, lora=lora, **CALL, **arguments)

        def report(label: str, results: list[calotype.Result]) -> None:
            print(f"{label}: mean reward {np.mean([reward(result) for result in results]):.3f}", flush=True)

        report("before training, on fresh seeds", generate(FRESH_SEEDS))
        for number in range(ROUNDS):
            seeds = range(number * GROUP, (number + 1) * GROUP)
            results = generate(seeds, noise_level=NOISE_LEVEL, noisy_steps=NOISY_STEPS, return_trajectory=True)
            report(f"round {number + 1}", results)
            train(transformer, optimiser, results)
        report("after training, on fresh seeds", generate(FRESH_SEEDS))


if __name__ == "__main__":
    main()
