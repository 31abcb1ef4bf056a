"""Muon for hidden matrices and Adam for the rest, in a loop that can resume."""

from __future__ import annotations

import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

MOMENTUM = 0.92
WARMUP_STEPS = 50
DECAY_SHARE = 0.7
SAVE_EVERY = 250
# Without instructions for it, bfloat16 is many times slower than float32.
HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()

# Takes the step's random stream and the share of training done; returns named terms to be summed.
Loss = Callable[[np.random.Generator, float], dict[str, torch.Tensor]]


@dataclass(frozen=True)
class Stage:
    name: str
    steps: int
    muon_rate: float
    adam_rate: float


def orthogonalise(matrices: torch.Tensor) -> torch.Tensor:
    """Push every singular value of a stack of wide matrices towards one (Newton-Schulz)."""
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.bfloat16() if HAS_BFLOAT16 else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


class Muon:
    """Nesterov momentum with orthogonalised updates, whose RMS is a fifth of the rate."""

    def __init__(self, matrices: Sequence[nn.Parameter]) -> None:
        self.matrices = matrices
        self.momenta = [torch.zeros_like(matrix) for matrix in matrices]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        # Equal shapes are orthogonalised together: one by one, the calls cost more than the arithmetic.
        groups = defaultdict(list)
        for matrix, momentum in zip(self.matrices, self.momenta, strict=True):
            assert matrix.grad is not None
            update = matrix.grad.lerp(momentum.lerp_(matrix.grad, 1 - MOMENTUM), MOMENTUM).flatten(1)
            groups[update.shape].append((matrix, update))
        for (rows, columns), members in groups.items():
            stack = torch.stack([update for _, update in members])
            stack = orthogonalise(stack) if rows <= columns else orthogonalise(stack.mT).mT
            for (matrix, _), update in zip(members, stack, strict=True):
                matrix.sub_(update.reshape(matrix.shape), alpha=0.2 * rate * max(rows, columns) ** 0.5)


def fit(stage: Stage, model: nn.Module, is_hidden: Callable[[str], bool], loss: Loss, work: Path, seed: int) -> None:
    """Train `model` in place, going on from the stage's file in `work` if there is one.

    Every step seeds itself, so a resumed run sees the same data as an unbroken one.
    """
    hidden = {name: p for name, p in model.named_parameters() if p.ndim > 1 and is_hidden(name)}
    muon = Muon(list(hidden.values()))
    adam = torch.optim.Adam(
        [p for name, p in model.named_parameters() if name not in hidden], betas=(0.9, 0.98), fused=True
    )
    path, done = work / f"{stage.name}.pt", 0
    if path.exists():
        saved = torch.load(path)
        if (saved["seed"], saved["steps"]) != (seed, stage.steps):
            raise SystemExit(f"{path} comes from a run with another seed or length; use another work folder")
        model.load_state_dict(saved["model"])
        adam.load_state_dict(saved["adam"])
        muon.momenta, done = saved["muon"], saved["done"]

    history: defaultdict[str, list[float]] = defaultdict(list)
    started = time.monotonic()
    for step in range(done + 1, stage.steps + 1):
        rng = np.random.default_rng([seed, zlib.crc32(stage.name.encode()), step])
        torch.manual_seed(int(rng.integers(2**62)))
        progress = (step - 1) / stage.steps
        terms = loss(rng, progress)
        model.zero_grad()
        torch.stack(list(terms.values())).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True, foreach=True)
        schedule = min(1.0, step / WARMUP_STEPS, (1 - progress) / DECAY_SHARE)
        adam.param_groups[0]["lr"] = stage.adam_rate * schedule
        adam.step()
        muon.step(stage.muon_rate * schedule)

        for name, term in terms.items():
            history[name].append(term.item())
        if step % SAVE_EVERY == 0 or step == stage.steps:
            state = {"model": model.state_dict(), "adam": adam.state_dict(), "muon": muon.momenta}
            torch.save(state | {"seed": seed, "steps": stage.steps, "done": step}, path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
            means = ", ".join(f"{name} {np.mean(values):.5f}" for name, values in sorted(history.items()))
            print(f"{stage.name} {step}/{stage.steps} after {time.monotonic() - started:.0f} s: {means}", flush=True)
            history.clear()
