"""The runs of tokens that a forward computes: each rank's share of them, and the indices that pick them out."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from calotype.attention.plan import joined_ranges, upload
from calotype.runner.rows import Row


class Piece(NamedTuple):
    """Tokens `start` to `stop` of a segment. Rows and segments are numbered through the whole forward."""

    row: int
    segment: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


def fresh_pieces(rows: Sequence[Row]) -> list[Piece]:
    """Whatever of each segment is not in pages."""
    pieces = []
    numbers = itertools.count()
    for index, row in enumerate(rows):
        position = row.origin
        for segment, number in zip(row.segments, numbers, strict=False):
            length = len(segment.positions)
            stored = max(0, row.attention.kv_start_pos - position)
            if stored < length:
                pieces.append(Piece(index, number, stored, length))
            position += length
        if position != row.attention.seq_len:
            raise ValueError(f"the family gives {position} tokens where its planner stated {row.attention.seq_len}")
    return pieces


def divide(pieces: Sequence[Piece], rank_tokens: Sequence[int]) -> list[list[Piece]]:
    """Each rank's share of every piece. Empty shares are kept, so that all ranks see the same streams."""
    by_rank = []
    for first, last in itertools.pairwise(itertools.accumulate(rank_tokens, initial=0)):
        share = []
        offset = 0
        for piece in pieces:
            start = piece.start + min(max(first - offset, 0), piece.length)
            stop = piece.start + min(max(last - offset, 0), piece.length)
            share.append(piece._replace(start=start, stop=stop))
            offset += piece.length
        by_rank.append(share)
    return by_rank


def count_tokens(pieces: Sequence[Piece], counts: Sequence[bool]) -> int:
    """The tokens of those `pieces` whose segment `counts`."""
    return sum(piece.length for piece in pieces if counts[piece.segment])


class TokenIndices:
    """For the tokens of `pieces`. Unless `one_form`, an index that would change nothing is None, and is never made.

    `slots` has each segment's modulation slot.
    """

    def __init__(self, pieces: Sequence[Piece], slots: Sequence[int], device: torch.device, *, one_form: bool) -> None:
        self._pieces = pieces
        self._ranges = _ranges(pieces)
        self._slots = slots
        self._device = device
        self._one_form = one_form

    def tokens(self, pieces: Sequence[Piece]) -> Tensor:
        return joined_ranges([self._ranges[piece] for piece in pieces], self._device)

    def selection(self, pieces: Sequence[Piece]) -> Tensor | range | None:
        """As `tokens`, but neighbours are a range, which needs no copy."""
        ranges = [self._ranges[piece] for piece in pieces if piece.length]
        if self._one_form or not ranges or any(one.stop != other.start for one, other in itertools.pairwise(ranges)):
            return self.tokens(pieces)
        joined = range(ranges[0].start, ranges[-1].stop)
        return None if len(joined) == sum(piece.length for piece in self._pieces) else joined

    def slots(self, pieces: Sequence[Piece]) -> Tensor | None:
        if not self._one_form and not any(self._slots):
            return None
        slots = np.array([self._slots[piece.segment] for piece in pieces], np.int64)
        return upload(slots.repeat([piece.length for piece in pieces]), self._device)

    def merge_order(self, shuffled: Sequence[Piece]) -> Tensor | None:
        """Where each token is when the pieces are `shuffled`."""
        ranges = _ranges(shuffled)
        if not self._one_form and all(ranges[piece] == self._ranges[piece] for piece in shuffled):
            return None
        return joined_ranges([ranges[piece] for piece in self._pieces], self._device)


def _ranges(pieces: Sequence[Piece]) -> dict[Piece, range]:
    """Of the tokens of pieces that follow one another."""
    bounds = itertools.accumulate((piece.length for piece in pieces), initial=0)
    return dict(zip(pieces, itertools.starmap(range, itertools.pairwise(bounds)), strict=True))
