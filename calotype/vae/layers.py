"""The layers of which the picture VAEs are rebuilt. Each takes and gives [n, channels, height, width], channels last.

They take over the weights of stock layers, which are of no use afterwards.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.layers.linear import frozen
from calotype.vae import ops


class _Convolution(nn.Module):
    bias: Tensor | None

    def convolve(self, x: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.convolve(x, self.bias)

    def deferring_bias(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The result, and the `offset` that it still lacks. On a GPU, torch adds a bias in a pass of its own."""
        if ops.is_fused():
            return self.convolve(x, None), self.bias
        return self(x), None


class Conv(_Convolution):
    """A convolution that keeps the size. Of a causal 3D one, only the last slice sees the first frame."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        weight = stock.weight[:, :, -1] if stock.weight.ndim == 5 else stock.weight
        self.weight = frozen(weight.clone(memory_format=torch.channels_last))
        self.bias = stock.bias
        self.padding = weight.shape[-1] // 2
        stock.weight = None  # so that no more than one layer is ever held twice

    def convolve(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.conv2d(x, self.weight, bias, padding=self.padding)


class DoublingConv(_Convolution):
    """Nearest-neighbour doubling and a padded 3x3 convolution, as one transposed 4x4 convolution.

    Taps that would read copies of one pixel are added up beforehand, which leaves 16 products of 36.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        taps = conv.weight.float().flip(2, 3).transpose(0, 1)
        summed = sum(F.pad(taps, (left, 1 - left, top, 1 - top)) for left in (0, 1) for top in (0, 1))
        self.weight = frozen(torch.as_tensor(summed).to(conv.weight.dtype, memory_format=torch.channels_last))
        self.bias = conv.bias

    def convolve(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.conv_transpose2d(x, self.weight, bias, stride=2, padding=1)


class GroupNorm(nn.Module):
    def __init__(self, stock: nn.GroupNorm, *, silu: bool = True) -> None:
        super().__init__()
        self.weight = stock.weight
        self.bias = stock.bias
        self.groups = stock.num_groups
        self.eps = stock.eps
        self.silu = silu

    def forward(self, x: Tensor, offset: Tensor | None = None) -> Tensor:
        return ops.group_norm(x, offset, self.groups, self.weight, self.bias, self.eps, self.silu)


class RMSNorm(nn.Module):
    def __init__(self, stock: Any, *, silu: bool = True) -> None:
        super().__init__()
        self.weight = frozen(stock.gamma.flatten())
        self.silu = silu

    def forward(self, x: Tensor, offset: Tensor | None = None) -> Tensor:
        return ops.rms_norm(x, offset, self.weight, self.silu)


class Residual(nn.Module):
    """Twice a norm, SiLU and a convolution. The shortcut's bias joins that of the second convolution."""

    def __init__(self, stock: Any, norm: type[GroupNorm | RMSNorm]) -> None:
        super().__init__()
        self.norm1 = norm(stock.norm1)
        self.conv1 = Conv(stock.conv1)
        self.norm2 = norm(stock.norm2)
        self.conv2 = Conv(stock.conv2)
        self.shortcut: nn.Module = nn.Identity()
        if isinstance(stock.conv_shortcut, nn.Conv2d | nn.Conv3d):
            shortcut = Conv(stock.conv_shortcut)
            self.conv2.bias = frozen(stock.conv2.bias + stock.conv_shortcut.bias)
            shortcut.bias = None
            self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.norm2(*self.conv1.deferring_bias(self.norm1(x)))
        hidden, offset = self.conv2.deferring_bias(hidden)
        return ops.add_residual(hidden, offset, self.shortcut(x))


class Attention(nn.Module):
    """One head over all pixels. `projections` give Q, K and V. They and `output` are linear or 1x1 convolutions."""

    def __init__(self, norm: nn.Module, projections: Sequence[Any], output: Any) -> None:
        super().__init__()
        self.norm = norm
        self.qkv_weight = frozen(torch.cat([layer.weight.flatten(1) for layer in projections]))
        self.qkv_bias = frozen(torch.cat([layer.bias for layer in projections]))
        self.output_weight = frozen(output.weight.flatten(1))
        self.output_bias = output.bias

    def forward(self, x: Tensor) -> Tensor:
        count, channels, height, width = x.shape
        tokens = self.norm(x).permute(0, 2, 3, 1).reshape(count, 1, -1, channels)
        query, key, value = F.linear(tokens, self.qkv_weight, self.qkv_bias).chunk(3, dim=-1)
        attended = F.scaled_dot_product_attention(query, key, value).reshape(count, height, width, channels)
        return F.linear(attended, self.output_weight, self.output_bias).permute(0, 3, 1, 2).add_(x)


def halving(conv: nn.Conv2d) -> list[nn.Module]:
    """A strided convolution that is padded below and on the right."""
    conv.weight = frozen(ops.channels_last(conv.weight))
    return [nn.ZeroPad2d((0, 1, 0, 1)), conv]


class Half(nn.Module):
    """An encoder or a decoder. Its layers are one flat list, because a nested one would hold on to its input."""

    def __init__(self, stock: Any, blocks: Iterable[nn.Module], last_norm: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(Conv(stock.conv_in), *blocks, last_norm, Conv(stock.conv_out))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(ops.channels_last(x))
