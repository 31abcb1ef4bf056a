"""A cheaper exact form of the upsampling step that VAE decoders share."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.models.layers import frozen


class DoublingConv(nn.Module):
    """Nearest-neighbour doubling and a padded 3x3 convolution, as one transposed 4x4 convolution.

    Taps that would read copies of one pixel are added up beforehand, which leaves 16 products of 36.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        taps = conv.weight.float().flip(2, 3).transpose(0, 1)
        summed = sum(F.pad(taps, (left, 1 - left, top, 1 - top)) for left in (0, 1) for top in (0, 1))
        self.weight = frozen(torch.as_tensor(summed).to(conv.weight.dtype, memory_format=torch.channels_last))
        self.bias = conv.bias

    def forward(self, x: Tensor, output_size: None = None) -> Tensor:
        return F.conv_transpose2d(x, self.weight, self.bias, stride=2, padding=1)
