"""The VAE of FLUX.1, FLUX.2 and Z-Image, whose norms are group norms."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from calotype.vae.layers import Attention, DoublingConv, GroupNorm, Half, Residual, halving

CLASSES = ("AutoencoderKL", "AutoencoderKLFlux2")


def recognises(vae: Any) -> bool:
    if type(vae).__name__ not in CLASSES:
        return False
    config = vae.config
    blocks = {*config.down_block_types, *config.up_block_types}
    return config.act_fn in ("silu", "swish") and blocks == {"DownEncoderBlock2D", "UpDecoderBlock2D"}


def replace_halves(vae: Any) -> None:
    vae.encoder = Half(vae.encoder, _encoding(vae.encoder), GroupNorm(vae.encoder.conv_norm_out))
    vae.decoder = Half(vae.decoder, _decoding(vae.decoder), GroupNorm(vae.decoder.conv_norm_out))


def _encoding(stock: Any) -> Iterator[nn.Module]:
    for block in stock.down_blocks:
        yield from map(_residual, block.resnets)
        if block.downsamplers is not None:
            yield from halving(block.downsamplers[0].conv)
    yield from _middle(stock.mid_block)


def _decoding(stock: Any) -> Iterator[nn.Module]:
    yield from _middle(stock.mid_block)
    for block in stock.up_blocks:
        yield from map(_residual, block.resnets)
        if block.upsamplers is not None:
            yield DoublingConv(block.upsamplers[0].conv)


def _middle(stock: Any) -> Iterator[nn.Module]:
    yield _residual(stock.resnets[0])
    if (attention := stock.attentions[0]) is not None:
        projections = (attention.to_q, attention.to_k, attention.to_v)
        yield Attention(GroupNorm(attention.group_norm, silu=False), projections, attention.to_out[0])
    yield _residual(stock.resnets[1])


def _residual(stock: Any) -> Residual:
    return Residual(stock, GroupNorm)
