"""Replaying a steady forward as a CUDA graph, where launching its kernels would take longer than running them."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from torch import Tensor

from calotype.attention.plan import AttentionMetadata
from calotype.layers.batch import Attention, ForwardBatch
from calotype.layers.linear import Linear
from calotype.layers.transformer import Transformer
from calotype.models.base.family import NativeFamily
from calotype.runner.packed_attention import PackedAttention
from calotype.runner.rows import Row

# A linear layer and the kernels around it take the host about 0.15 ms. An H100 takes twice that for these.
_HOST_BOUND_FLOPS = 2.5e11
_MOST_TOKENS = 8192  # beyond this, attention alone keeps the GPU busy


class StepGraphs:
    """For a rank that computes its forwards alone."""

    def __init__(self, family: NativeFamily) -> None:
        self._family = family
        self._most_tokens = {expert: _host_bound_tokens(family[expert]) for expert in family.transformers}

    def suits(self, rows: Sequence[Row], batch: ForwardBatch, expert: str) -> bool:
        is_small = batch.layout.rank_tokens[0] <= self._most_tokens[expert]
        return is_small and not any(row.writes_pages for row in rows)

    def run(self, batch: ForwardBatch, expert: str) -> Tensor:
        """Whatever tells one prompt from another is a tensor among the inputs."""
        attention = cast(PackedAttention, batch.attention)
        layers = attention.adapter.layers
        numbers: dict[AttentionMetadata, int] = {}
        number_of = {}
        for name in self._family[expert].attention_layers:
            number_of[name] = numbers.setdefault(attention.prepared(name), len(numbers))

        def forward(inputs: tuple[ForwardBatch, list[AttentionMetadata]]) -> Tensor:
            own_batch, metadata = inputs

            def attend(name: str, query: Tensor, key: Tensor | None = None, value: Tensor | None = None) -> Tensor:
                layer = layers[name]
                return layer.impl.attend(query, key, value, layer.bound_cache(), metadata[number_of[name]])

            return self._family.denoise_step(replace(own_batch, attention=cast(Attention, attend)), expert)

        inputs = (replace(batch, attention=cast(Any, None)), [metadata.for_replay() for metadata in numbers])
        key = (self._family.lora_cache.mix_number, *number_of.values())
        return self._family.graphs.run(expert, key, forward, inputs)


def _host_bound_tokens(transformer: Transformer) -> int:
    if not transformer.replays:
        return 0
    layers = [layer for layer in transformer.modules() if isinstance(layer, Linear)]
    flops_a_token = 2 * statistics.fmean(layer.in_features * layer.out_features for layer in layers)
    return min(_MOST_TOKENS, int(_HOST_BOUND_FLOPS / flops_a_token))
