"""The text embeddings, fixed in advance so that the text encoder and the transformer can be trained apart.

The three tokens that open the user's turn each get a marker, the five that close the template each
get the prompt's meaning, and everything in between gets one neutral marker.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from training.scenes import COLOURS, SHAPES

WIDTH = 64
OPENING = 3
CLOSING = 5


class Meaning(NamedTuple):
    """What a prompt asks for. A picture is free in the fields left out; an edit keeps them."""

    shape: str | None = None
    colour: str | None = None
    background: str | None = None


def embeddings(meaning: Meaning, between: int) -> torch.Tensor:
    """(tokens, width) for a prompt with `between` tokens from the opening to the closing ones."""
    code = torch.zeros(OPENING + between + CLOSING, WIDTH)
    code[:OPENING, :OPENING] = torch.eye(OPENING)
    code[OPENING:-CLOSING, OPENING] = 1
    code[-CLOSING:, OPENING + 1] = 1
    first = OPENING + 2
    for value, words in zip(meaning, (SHAPES, list(COLOURS), list(COLOURS)), strict=True):
        code[-CLOSING:, first + (len(words) if value is None else words.index(value))] = 1
        first += len(words) + 1
    return code
