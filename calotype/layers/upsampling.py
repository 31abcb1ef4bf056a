"""A cheaper exact form of the upsampling step that VAE decoders share."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.layers.linear import frozen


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


def speed_up_vae(vae: Any, device: torch.device) -> Any:
    """`vae`, which is one of diffusers' picture VAEs, with the same results from less work on `device`."""
    for block in vae.decoder.up_blocks:
        if block.upsamplers is not None:
            block.upsamplers[0] = DoublingConv(block.upsamplers[0].conv)
    if device.type == "cpu":  # on a GPU, torch's group norm would undo this layout in every layer
        vae.to(memory_format=torch.channels_last)
    return vae
