"""Language models as text encoders."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from calotype.segments import Prompt


def keep_layers(model: Any, depth: int) -> Any:
    """The language model without the layers that come after its hidden state number `depth`."""
    if len(model.layers) > depth:
        del model.layers[depth:]
        model.norm = nn.Identity()  # it belongs to the last layer's state alone
    return model


def ids_and_mask(prompt: Prompt, device: torch.device) -> tuple[Tensor, Tensor]:
    """Of a prompt that its planner has tokenised and padded."""
    ids = torch.tensor([prompt.ids], device=device)
    mask = torch.zeros_like(ids)
    mask[:, slice(*prompt.kept)] = 1
    return ids, mask


def joined_states(model: Any, layers: Sequence[int], **inputs: Tensor) -> Tensor:
    """[tokens, width]: some hidden states of one text, side by side."""
    states = model(**inputs, output_hidden_states=True, use_cache=False).hidden_states
    return torch.cat([states[layer][0] for layer in layers], dim=1)
