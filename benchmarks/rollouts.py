"""A trainer's two costs: a group of rollouts beside diffusers, and a full update beside a plain copy of the weights."""

from __future__ import annotations

import math
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

import calotype
from benchmarks.common import median_seconds, memory_mib, parser_with
from calotype.bench import checkpoints
from calotype.bench.models import open_model
from calotype.bench.report import table
from calotype.bench.stock import load_pipeline
from calotype.models.base.noisy_euler import step_generator

_PROMPT = "a red circle on a blue background"
_NOISE_LEVEL = 0.7
_MIB = 2**20


def stock_rollout(pipeline: Any, seed: int, call: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The latents and log-probabilities of a pipeline whose solver has been replaced, as trainers do it."""
    generator = step_generator(seed)
    path = []
    log_probs: list[Tensor] = []

    def step(velocity: Tensor, timestep: Tensor, x: Tensor, return_dict: bool) -> tuple[Tensor]:
        sigma, following = pipeline.scheduler.sigmas[len(path) : len(path) + 2].tolist()
        d = following - sigma
        s = _NOISE_LEVEL * math.sqrt(sigma / (1 - (sigma if sigma < 1 else following)))
        mean = x * (1 + s**2 * d / (2 * sigma)) + velocity * (d * (1 + s**2 * (1 - sigma) / (2 * sigma)))
        deviation = s * math.sqrt(-d)
        noise = torch.randn(x.shape, generator=generator)
        path.append(mean + deviation * noise)
        log_probs.append(-noise.square().mean() / 2 - math.log(deviation * math.sqrt(2 * math.pi)))
        return (path[-1],)

    pipeline.scheduler.step = step
    pipeline(_PROMPT, generator=torch.Generator().manual_seed(seed), **call)
    return torch.cat(path), torch.stack(log_probs)


def measure_rollouts(model: str, group: int, steps: int, repeats: int) -> dict[str, Any]:
    call = {"height": 64, "width": 64, "num_inference_steps": steps, "true_cfg_scale": 1.0, "output_type": "np"}
    with open_model(model, {}) as (checkpoint, _), calotype.Client(checkpoint.path, device="cpu") as client:
        pipeline = load_pipeline(checkpoint.path, dtype=torch.float32)
        pipeline.set_progress_bar_config(disable=True)

        def ours() -> list[Any]:
            rollout = {"noise_level": _NOISE_LEVEL, "return_trajectory": True}
            return client.generate([_PROMPT] * group, seed=range(group), **rollout, **call)

        def stock() -> list[tuple[Tensor, Tensor]]:
            return [stock_rollout(pipeline, seed, call) for seed in range(group)]

        for result, (latents, log_probs) in zip(ours(), stock(), strict=True):
            torch.testing.assert_close(result.trajectory.latents[0, 1:], latents, atol=1e-3, rtol=0)
            torch.testing.assert_close(result.trajectory.log_probs[0], log_probs, atol=1e-4, rtol=0)
        seconds = median_seconds({"ours": ours, "stock": stock}, repeats)
    speed_up = seconds["stock"] / seconds["ours"]
    return {"model": model, "diffusers s": seconds["stock"], "Calotype s": seconds["ours"], "sooner by": speed_up}


def peak_mib(work: Callable[[], object]) -> float:
    """Of this process, the engine and its worker together."""
    peak = 0.0
    with ThreadPoolExecutor(1) as thread:
        done = thread.submit(work)
        while not done.done():
            peak = max(peak, memory_mib(psutil.Process()))
            time.sleep(0.002)
        done.result()
    return max(peak, memory_mib(psutil.Process()))


def measure_updates(layers: int, repeats: int) -> list[dict[str, Any]]:
    """Both kinds of copy are timed: into new memory, as a first update must, and over an earlier copy."""
    pipeline: Any = checkpoints.BUILDERS["qwen-image-2.1"](0, "bench")
    transformer = type(pipeline.transformer).from_config(pipeline.transformer.config, num_layers=layers)
    pipeline.register_modules(transformer=transformer)
    weights = transformer.state_dict()
    copies = {name: tensor.clone() for name, tensor in weights.items()}
    size = sum(tensor.nbytes for tensor in weights.values()) / _MIB
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.save(pipeline, Path(folder))
        with calotype.Client(folder, device="cpu") as client:
            resting = memory_mib(psutil.Process())
            extra = max(peak_mib(lambda: client.update_weights(weights)) for _ in range(3)) - resting
            runs: dict[str, Callable[[], object]] = {
                "plain copy": lambda: {name: tensor.clone() for name, tensor in weights.items()},
                "plain copy over an earlier one": lambda: [copies[name].copy_(weights[name]) for name in weights],
                "update from a folder": lambda: client.update_weights(folder),
                "first update": lambda: client.update_weights(weights),
                "later update": lambda: client.update_weights(weights),
            }
            samples = [_seconds_of_each(runs) for _ in range(repeats)]  # in this order, since a folder frees the copy
    print(f"{size:.0f} MiB of weights; at its peak, an update holds {extra / size:.2f} copies of them\n")
    medians = {name: statistics.median(own[name] for own in samples) for name in runs}
    return [{"work": name, "s": own, "plain copies": own / medians["plain copy"]} for name, own in medians.items()]


def _seconds_of_each(runs: dict[str, Callable[[], object]]) -> dict[str, float]:
    seconds = {}
    for name, run in runs.items():
        started = time.perf_counter()
        result = run()
        seconds[name] = time.perf_counter() - started
        del result  # only now, because freeing a copy is no part of making it
    return seconds


def main() -> None:
    parser = parser_with(__doc__, group=16, steps=10, layers=48, repeats=7)
    parser.add_argument("--models", nargs="+", default=["demo", "bench:qwen-image-2.1"], help="default: %(default)s")
    args = parser.parse_args()
    print(table([measure_rollouts(model, args.group, args.steps, args.repeats) for model in args.models]), end="\n\n")
    print(table(measure_updates(args.layers, args.repeats)))


if __name__ == "__main__":
    main()
