"""Norms whose statistics span the ranks of tensor parallelism."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.models.layers import frozen
from calotype.models.weights import Weights


class AllHeadsNorm(nn.Module):
    """RMS norms over all heads at once, one for each of the checkpoint's `names`. They share one all-reduce."""

    def __init__(self, weights: Weights, names: Sequence[str], width: int, eps: float) -> None:
        super().__init__()
        self.gains = frozen(torch.stack([weights.sharded_vector(f"{name}.weight", width) for name in names]))
        self._group, self._width, self._eps = weights.group, width, eps

    def forward(self, *parts: Tensor) -> list[Tensor]:
        """Each part is [tokens, this rank's share of the width]."""
        pairs = list(zip(parts, self.gains.unbind(), strict=True))
        if self._group.size == 1:
            return [F.rms_norm(part, gain.shape, gain, self._eps) for part, gain in pairs]
        norms = torch.stack([torch.linalg.vector_norm(part, dim=1, dtype=torch.float32) for part in parts])
        scales = (self._group.all_reduce(norms.square()) / self._width + self._eps).rsqrt()
        return [(part * scales[index, :, None]).mul_(gain).to(part.dtype) for index, (part, gain) in enumerate(pairs)]
