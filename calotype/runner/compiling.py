"""`compile=True`: each kind of block is compiled once, for any number of tokens and rows.

Whatever knows about rows, pages, ranks or LoRAs stays outside the graphs, behind a custom operator.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.fx.experimental import _config as shape_config

from calotype.attention.ops import Residual, settle
from calotype.layers.batch import Attention, ForwardBatch
from calotype.layers.linear import Linear, SideBySide
from calotype.layers.transformer import Transformer


class _RunningBlock(NamedTuple):
    """The forward's attention, and the block's attention layers and linear layers by their numbers."""

    attention: Attention
    attention_layers: list[str]
    linear_layers: list[Linear]


_running: list[_RunningBlock] = []


@torch.library.custom_op("calotype::attention", mutates_args=())
def _attention(layer: int, query: Tensor, key: Tensor | None = None, value: Tensor | None = None) -> Tensor:
    block = _running[-1]
    return block.attention(block.attention_layers[layer], query, key, value).contiguous()


@_attention.register_fake
def _(layer: int, query: Tensor, key: Tensor | None = None, value: Tensor | None = None) -> Tensor:
    return query.new_empty(query.shape)


@torch.library.custom_op("calotype::correct", mutates_args=("y",))
def _correct(layer: int, y: Tensor, x: list[Tensor]) -> None:
    Linear.correct(_running[-1].linear_layers[layer], y, x[0] if len(x) == 1 else SideBySide(*x))


class _TracedCorrection:
    """Stands in for a layer's `correct`, so that one graph serves with any LoRA and without."""

    def __init__(self, layer: Linear, number: int) -> None:
        self._plain = layer.correct
        self._number = number

    def __call__(self, y: Tensor, x: Tensor | SideBySide) -> None:
        if torch.compiler.is_compiling():
            _correct(self._number, y, list(x) if isinstance(x, SideBySide) else [x])
        else:
            self._plain(y, x)


def compile_blocks(transformer: Transformer) -> None:
    shape_config.backed_size_oblivious = True  # or a size of 0 or 1 gets a graph of its own
    # A quantised file may give each block other formats, and so a graph of its own.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    for block in transformer.blocks:
        block.forward = _CompiledForward(block, transformer.attention_layers)


class _CompiledForward:
    """A graph depends on every string that it reads, so while one runs the block's layers go by number."""

    def __init__(self, block: nn.Module, layers: Collection[str]) -> None:
        self._attributes = vars(block)
        self._names = {key: value for key, value in vars(block).items() if isinstance(value, str) and value in layers}
        self._numbers = {key: number for number, key in enumerate(self._names)}
        self._linear_layers = [layer for layer in block.modules() if isinstance(layer, Linear)]
        for number, layer in enumerate(self._linear_layers):
            vars(layer)["correct"] = _TracedCorrection(layer, number)
        self._plain = block.forward
        self._compiled = torch.compile(_settled, fullgraph=True, dynamic=False)

    def __call__(self, *inputs: Any) -> Any:
        (batch,) = (value for value in inputs if isinstance(value, ForwardBatch))
        traced = dataclasses.replace(batch, attention=cast(Attention, torch.ops.calotype.attention.default))
        _free_lengths([inputs, vars(batch.layout)])
        _running.append(_RunningBlock(batch.attention, list(self._names.values()), self._linear_layers))
        self._attributes.update(self._numbers)
        try:
            return self._compiled(self._plain, *(traced if value is batch else value for value in inputs))
        finally:
            self._attributes.update(self._names)
            _running.pop()


def _settled(forward: Callable[..., Any], *inputs: Any) -> Any:
    """A residual left for the next block would give that one another graph than the first."""
    hidden = forward(*inputs)
    if isinstance(hidden, dict):
        return {name: settle(stream) for name, stream in hidden.items()}
    return settle(hidden) if isinstance(hidden, Residual) else hidden


def _free_lengths(value: Any) -> None:
    """Every input's first axis counts tokens or slots. The other axes stay fixed, which gives better kernels."""
    if isinstance(value, Tensor):
        torch._dynamo.maybe_mark_dynamic(value, 0)
    elif isinstance(value, dict):
        _free_lengths(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            _free_lengths(item)
