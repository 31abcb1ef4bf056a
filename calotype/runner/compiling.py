"""`compile=True`: each kind of block is compiled once, for any number of tokens and rows.

Whatever knows about rows, pages or ranks stays outside the graphs, behind a custom operator.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.fx.experimental import _config as shape_config

from calotype.layers.batch import Attention, ForwardBatch
from calotype.layers.transformer import Transformer

_running: list[tuple[Attention, list[str]]] = []
"""While a compiled block runs: the forward's attention, and the names of that block's layers."""


@torch.library.custom_op("calotype::attention", mutates_args=())
def _attention(layer: int, query: Tensor, key: Tensor | None = None, value: Tensor | None = None) -> Tensor:
    attention, names = _running[-1]
    return attention(names[layer], query, key, value).contiguous()


@_attention.register_fake
def _(layer: int, query: Tensor, key: Tensor | None = None, value: Tensor | None = None) -> Tensor:
    return query.new_empty(query.shape)


def compile_blocks(transformer: Transformer, is_adapted: Callable[[], bool]) -> None:
    """Blocks run uncompiled while `is_adapted()`, because every LoRA would need graphs of its own."""
    shape_config.backed_size_oblivious = True  # or a size of 0 or 1 gets a graph of its own
    # A quantised file may give each block other formats, and so a graph of its own.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    for block in transformer.blocks:
        block.forward = _CompiledForward(block, transformer.attention_layers, is_adapted)


class _CompiledForward:
    """A graph depends on every string that it reads, so while one runs the block's layers go by number."""

    def __init__(self, block: nn.Module, layers: Collection[str], is_adapted: Callable[[], bool]) -> None:
        self._attributes = vars(block)
        self._is_adapted = is_adapted
        self._names = {key: value for key, value in vars(block).items() if isinstance(value, str) and value in layers}
        self._numbers = {key: number for number, key in enumerate(self._names)}
        self._plain = block.forward
        self._compiled = torch.compile(block.forward, fullgraph=True, dynamic=False)

    def __call__(self, *inputs: Any) -> Any:
        if self._is_adapted():
            return self._plain(*inputs)
        (batch,) = (value for value in inputs if isinstance(value, ForwardBatch))
        traced = dataclasses.replace(batch, attention=cast(Attention, torch.ops.calotype.attention.default))
        _free_lengths([inputs, vars(batch.layout)])
        _running.append((batch.attention, list(self._names.values())))
        self._attributes.update(self._numbers)
        try:
            return self._compiled(*(traced if value is batch else value for value in inputs))
        finally:
            self._attributes.update(self._names)
            _running.pop()


def _free_lengths(value: Any) -> None:
    """Every input's first axis counts tokens or slots. The other axes stay fixed, which gives better kernels."""
    if isinstance(value, Tensor):
        torch._dynamo.maybe_mark_dynamic(value, 0)
    elif isinstance(value, dict):
        _free_lengths(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            _free_lengths(item)
