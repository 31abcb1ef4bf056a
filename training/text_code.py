"""The text embeddings, fixed in advance so that the text encoder and the transformer can be trained apart.

The three tokens that open the user's turn each get a marker, the five that close the template carry
the prompt's meaning, and everything in between gets one neutral marker. The shape has tokens of its
own, ahead of the colours: from tokens that hold both, the transformer memorises the pairs it has seen.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from training.scenes import COLOURS, SHAPES

WIDTH = 64
OPENING = 3
CLOSING = 5
COLOUR_TOKENS = 3  # the last of the closing ones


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
    for_shape, for_colours = code[-CLOSING:-COLOUR_TOKENS], code[-COLOUR_TOKENS:]
    for_shape[:, OPENING + 1] = for_colours[:, OPENING + 2] = 1
    first = OPENING + 3
    fields = ((for_shape, SHAPES), (for_colours, tuple(COLOURS)), (for_colours, tuple(COLOURS)))
    for value, (rows, words) in zip(meaning, fields, strict=True):
        rows[:, first + (len(words) if value is None else words.index(value))] = 1
        first += len(words) + 1
    return code
