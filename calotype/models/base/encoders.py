"""Language models as text encoders."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from calotype.attention.plan import upload
from calotype.models.base.family import Family
from calotype.segments import Prompt

_MOST_REPLAYED_TOKENS = 1024  # beyond this the GPU is the bound, and not the host
_PADDING_STEP = 64


def keep_layers(model: Any, depth: int) -> Any:
    """The language model without the layers that come after its hidden state number `depth`."""
    if len(model.layers) > depth:
        del model.layers[depth:]
        model.norm = nn.Identity()  # it belongs to the last layer's state alone
    return model


def run_encoder(family: Family, key: Hashable, encode: Callable[..., Tensor], *tokens: Tensor) -> Tensor:
    """`encode` of ids and whatever goes with them, each [1, tokens] and on the CPU. On a GPU it is a CUDA graph.

    `key` tells this `encode` from the family's others.
    """
    inputs = [upload(tensor, family.device) for tensor in tokens]
    if not family.graphs.replays_encoders() or tokens[0].shape[1] > _MOST_REPLAYED_TOKENS:
        return encode(*inputs)
    loras = family.lora_cache.mix_number if family.lora_cache.of_encoders else 0
    return family.graphs.run("text encoder", (key, loras), lambda own: encode(*own), inputs)


def encode_unpadded(family: Family, key: Hashable, encode: Callable[..., Tensor], ids: Sequence[int]) -> Tensor:
    """As `run_encoder`, for `encode(ids, mask)` and a text of any length. Masked padding lets lengths share a graph."""
    padding = 0
    if family.graphs.replays_encoders():
        # There is always some, or transformers would drop the mask and take another kernel outside a graph than in it.
        padding = _PADDING_STEP - len(ids) % _PADDING_STEP
    mask = torch.tensor([[1] * len(ids) + [0] * padding])
    return run_encoder(family, key, encode, torch.tensor([[*ids, *[0] * padding]]), mask)[: len(ids)]


def last_states(family: Family, model: Any, ids: Sequence[int]) -> Tensor:
    """[tokens, width], from the family's only encoder of unpadded text."""

    def encode(ids: Tensor, mask: Tensor) -> Tensor:
        return model(input_ids=ids, attention_mask=mask, use_cache=False).last_hidden_state[0]

    return encode_unpadded(family, "last", encode, ids)


def ids_and_mask(prompt: Prompt) -> tuple[Tensor, Tensor]:
    """Of a prompt that its planner has tokenised and padded."""
    ids = torch.tensor([prompt.ids])
    mask = torch.zeros_like(ids)
    mask[:, slice(*prompt.kept)] = 1
    return ids, mask


def joined_states(model: Any, layers: Sequence[int], ids: Tensor, mask: Tensor, **inputs: Tensor) -> Tensor:
    """[tokens, width]: some hidden states of one text, side by side."""
    states = model(input_ids=ids, attention_mask=mask, **inputs, output_hidden_states=True, use_cache=False)
    return torch.cat([states.hidden_states[layer][0] for layer in layers], dim=1)
