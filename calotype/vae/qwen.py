"""The VAEs of Qwen-Image 1 and 2.1 on one frame, without their video bookkeeping.

The stock layers copy every activation for a next frame that never comes. Those of Qwen-Image 1 also convolve two
frames of zeros beside the picture.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.vae import ops
from calotype.vae.layers import Attention, DoublingConv, Half, Residual, RMSNorm, halving

CLASSES = ("AutoencoderKLQwenImage", "AutoencoderKLQwenImage21")


def recognises(vae: Any) -> bool:
    return type(vae).__name__ in CLASSES and not vae.config.attn_scales


def replace_halves(vae: Any) -> None:
    has_shortcuts = vae.config.get("is_residual", False)
    vae.encoder = _OneFrame(vae.encoder, _encoding(vae.encoder, has_shortcuts), RMSNorm(vae.encoder.norm_out))
    vae.decoder = _OneFrame(vae.decoder, _decoding(vae.decoder, has_shortcuts), RMSNorm(vae.decoder.norm_out))


def _encoding(stock: Any, has_shortcuts: bool) -> Iterator[nn.Module]:
    for block in stock.down_blocks:
        if has_shortcuts:
            yield _Down(block)
        elif hasattr(block, "resample"):
            yield from halving(block.resample[1])
        else:
            yield _residual(block)
    yield from _middle(stock.mid_block)


def _decoding(stock: Any, has_shortcuts: bool) -> Iterator[nn.Module]:
    yield from _middle(stock.mid_block)
    for block in stock.up_blocks:
        if has_shortcuts and block.upsampler is not None:
            yield _Up(block)
            continue
        yield from map(_residual, block.resnets)
        if not has_shortcuts and block.upsamplers is not None:
            yield DoublingConv(block.upsamplers[0].resample[1])


def _middle(stock: Any) -> Iterator[nn.Module]:
    attention = stock.attentions[0]
    yield _residual(stock.resnets[0])
    yield Attention(RMSNorm(attention.norm, silu=False), [attention.to_qkv], attention.proj)
    yield _residual(stock.resnets[1])


def _residual(stock: Any) -> Residual:
    return Residual(stock, RMSNorm)


class _Down(nn.Module):
    """Its shortcut averages runs of a patch's values, which are ordered by channel, frame, row and column."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.body = nn.Sequential(*map(_residual, stock.resnets))
        if stock.downsampler is not None:
            self.body.extend(halving(stock.downsampler.resample[1]))
        shortcut = stock.avg_shortcut
        self.side = shortcut.factor_s
        self.pooling: nn.Module = nn.Identity()
        if self.side > 1 and shortcut.group_size % self.side**2 == 0:  # no run ends within a channel's square
            self.pooling = nn.AvgPool2d(self.side)
            self.side = 1
        self.zeros = (shortcut.factor_t - 1) * self.side**2  # for the frames before the picture

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x)
        pixels = self.pooling(x).permute(0, 2, 3, 1)
        patches = pixels.unfold(1, self.side, self.side).unfold(2, self.side, self.side).flatten(4)
        if self.zeros:
            patches = F.pad(patches, (self.zeros, 0))
        return y.add_(patches.flatten(3).unflatten(3, (y.shape[1], -1)).mean(4).permute(0, 3, 1, 2))


class _Up(nn.Module):
    sources: Tensor
    """The input channel that the shortcut copies to each (row, column, channel) of a doubled pixel."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        conv = stock.upsampler.resample[1]
        self.body = nn.Sequential(*map(_residual, stock.resnets))
        self.doubling = DoublingConv(conv)
        numbers = torch.arange(stock.in_dim, device=conv.weight.device).view(1, -1, 1, 1, 1)
        sources = stock.avg_shortcut(numbers, first_chunk=True)[0, :, 0].permute(1, 2, 0).flatten()
        self.register_buffer("sources", sources.int())

    def forward(self, x: Tensor) -> Tensor:
        return ops.add_doubled(*self.doubling.deferring_bias(self.body(x)), x, self.sources)


class _OneFrame(Half):
    def forward(self, x: Tensor, **frame_caches: Any) -> Tensor:
        return super().forward(x.squeeze(2)).unsqueeze(2)
