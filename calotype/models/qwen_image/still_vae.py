"""Runs the Qwen-Image VAE's encoder and decoder on one frame, channels last, without its video bookkeeping.

The weights, tiling and patching stay those of diffusers. Its own layers copy every activation for a next frame
that never comes, and change the memory layout round every convolution.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.layers.linear import frozen
from calotype.layers.upsampling import DoublingConv


def specialise(vae: Any) -> Any:
    """`vae` with its two halves replaced, if it has the published architecture."""
    if vae.config.is_residual:
        vae.encoder = _Half(vae.encoder, [*map(_Down, vae.encoder.down_blocks), *_middle(vae.encoder.mid_block)])
        vae.decoder = _Half(vae.decoder, [*_middle(vae.decoder.mid_block), *map(_Up, vae.decoder.up_blocks)])
    return vae


class _Conv(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.weight = frozen(stock.weight.contiguous(memory_format=torch.channels_last))
        self.bias = stock.bias
        stock.weight = None  # so that no more than one layer is ever held twice

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight, self.bias, padding=self.weight.shape[-1] // 2)


class _NormAndSiLU(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.gain = frozen(stock.gamma.flatten())

    def forward(self, x: Tensor) -> Tensor:
        pixels = x.permute(0, 2, 3, 1)
        channels = len(self.gain)
        if x.dtype == torch.float32 and not x.is_cuda:  # torch has no fused RMS norm for CPUs
            lengths = torch.linalg.vector_norm(pixels, dim=-1, keepdim=True).clamp_(min=1e-12)
            normed = (pixels * lengths.reciprocal_().mul_(channels**0.5)).mul_(self.gain)
        else:
            normed = F.rms_norm(pixels, (channels,), self.gain, 1e-24 / channels)
        return F.silu(normed, inplace=True).permute(0, 3, 1, 2)


class _Residual(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _NormAndSiLU(stock.norm1), _Conv(stock.conv1), _NormAndSiLU(stock.norm2), _Conv(stock.conv2)
        )
        self.shortcut = nn.Identity() if stock.in_dim == stock.out_dim else _Conv(stock.conv_shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x))


class _AsOneFrame(nn.Module):
    """A stock layer that is too cheap to be worth rewriting."""

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self.stock = stock

    def forward(self, x: Tensor) -> Tensor:
        return self.stock(x.unsqueeze(2)).squeeze(2).contiguous(memory_format=torch.channels_last)


def _middle(stock: Any) -> list[nn.Module]:
    return [_Residual(stock.resnets[0]), _AsOneFrame(stock.attentions[0]), _Residual(stock.resnets[1])]


class _Down(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        halving = stock.downsampler.resample if stock.downsampler is not None else ()
        self.body = nn.Sequential(*map(_Residual, stock.resnets), *halving)
        self.shortcut = _AsOneFrame(stock.avg_shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x))


class _Up(nn.Module):
    sources: Tensor | None
    """The input channel that the shortcut copies to each (row, column, channel) of a doubled pixel."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.body = nn.Sequential(*map(_Residual, stock.resnets))
        sources = None
        if stock.upsampler is not None:
            conv = stock.upsampler.resample[1]
            self.body.append(DoublingConv(conv))
            numbers = torch.arange(stock.in_dim, device=conv.weight.device).view(1, -1, 1, 1, 1)
            sources = stock.avg_shortcut(numbers, first_chunk=True)[0, :, 0].permute(1, 2, 0).flatten()
        self.register_buffer("sources", sources)

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x)
        if self.sources is not None:
            count, channels, height, width = x.shape
            copies = x.permute(0, 2, 3, 1).reshape(-1, channels).index_select(1, self.sources)
            doubled = y.permute(0, 2, 3, 1).unflatten(2, (width, 2)).unflatten(1, (height, 2))
            doubled.add_(copies.view(count, height, width, 2, 2, -1).transpose(2, 3))
        return y


class _Half(nn.Module):
    def __init__(self, stock: Any, blocks: list[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.Sequential(_Conv(stock.conv_in), *blocks, _NormAndSiLU(stock.norm_out), _Conv(stock.conv_out))

    def forward(self, frame: Tensor, **frame_caches: Any) -> Tensor:
        return self.layers(frame.squeeze(2).contiguous(memory_format=torch.channels_last)).contiguous().unsqueeze(2)
