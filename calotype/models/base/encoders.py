"""Language models as text encoders."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from calotype.attention.plan import upload
from calotype.models.base.family import Family
from calotype.segments import Prompt

Encode = Callable[[Tensor, Tensor], Tensor]

_MOST_REPLAYED_TOKENS = 1024  # beyond this the GPU is the bound, and not the host
_PADDING_STEP = 64


def keep_layers(model: Any, depth: int) -> Any:
    """The language model without the layers that come after its hidden state number `depth`."""
    if len(model.layers) > depth:
        del model.layers[depth:]
        model.norm = nn.Identity()  # it belongs to the last layer's state alone
    return model


def run_encoder(family: Family, key: Hashable, encode: Encode, ids: Tensor, mask: Tensor) -> Tensor:
    """`encode(ids, mask)`, as a CUDA graph where that pays. Both are [1, tokens] and on the CPU.

    `key` tells this `encode` from the family's others.
    """
    inputs = [upload(ids, family.device), upload(mask, family.device)]
    # transformers drops a mask of all ones, but not while recording, so a graph would have other kernels.
    if not _replays(family, ids.shape[1]) or mask.all():
        return encode(*inputs)
    loras = family.lora_cache.mix_number if family.lora_cache.of_encoders else 0
    return family.graphs.run("text encoder", (key, loras), lambda own: encode(*own), inputs)


def encode_unpadded(family: Family, key: Hashable, encode: Encode, ids: Sequence[int]) -> Tensor:
    """As `run_encoder`, for a text of any length. Masked padding lets many lengths share a graph."""
    padding = _PADDING_STEP - len(ids) % _PADDING_STEP
    if not _replays(family, len(ids) + padding):
        padding = 0
    mask = torch.tensor([[1] * len(ids) + [0] * padding])
    return run_encoder(family, key, encode, torch.tensor([[*ids, *[0] * padding]]), mask)[: len(ids)]


def _replays(family: Family, tokens: int) -> bool:
    return tokens <= _MOST_REPLAYED_TOKENS and family.graphs.replays_encoders()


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
