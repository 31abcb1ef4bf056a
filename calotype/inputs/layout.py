"""Derives what the scheduler needs, which is lengths and page hashes, from a request's segments."""

import itertools
from collections.abc import Sequence

from calotype.inputs.hashing import Block, digest, page_hashes
from calotype.inputs.planner import Layout
from calotype.kv import DiffusionKVRequest, KVContext
from calotype.request import Chunk
from calotype.segments import Branch, Picture, SegmentSpec, Text


def lay_out_branches(branches: Sequence[Branch], page_size: int, salt: object) -> Layout:
    sequences = []
    for number, branch in enumerate(branches):
        contexts = []
        for context in branch.contexts:
            hashes = _hash_pages(branch, [context.segment], page_size, (salt, context.role))
            contexts.append(KVContext(context.id(number), context.role, context.segment.length, hashes))
        rows = [_measure(segments) for segments in branch.chunks or [branch.segments]]
        prefix_len = max(row.history_len for row in rows)
        target_len = max(row.target_len for row in rows)
        stored = [segment for segment in branch.segments if segment.stored]
        hashes = _hash_pages(branch, stored, page_size, salt)
        sequences.append(DiffusionKVRequest(number, prefix_len, target_len, hashes, tuple(contexts)))

    layout = Layout(sequences, _encode_tokens(branches), branches=tuple(branches))
    layout.chunks = tuple(map(_measure, branches[0].chunks))
    if repaint := branches[0].target.repaint:
        layout.first_step = repaint.first_step
        layout.encode_tokens += repaint.picture.length
    return layout


def _measure(segments: Sequence[SegmentSpec]) -> Chunk:
    stored = sum(segment.length for segment in segments if segment.stored)
    fresh = sum(segment.length for segment in segments if not segment.stored)
    return Chunk(stored, fresh)


def _hash_pages(branch: Branch, segments: Sequence[SegmentSpec], page_size: int, salt: object) -> tuple[bytes, ...]:
    """Empty if the content of any segment has no name, which keeps the pages private."""
    if not all(_content(branch, segment) for segment in segments):
        return ()
    parts: list[Sequence[int] | Block] = []
    for number, neighbours in itertools.groupby(segments, lambda segment: segment.span):
        span = list(neighbours)
        if number is None and all(isinstance(segment, Text) and segment.ids for segment in span):
            parts += [segment.ids for segment in span if isinstance(segment, Text)]
        else:  # each of these tokens depends on all the others
            key = digest(span, [_content(branch, segment) for segment in span])
            parts.append(Block(key, sum(segment.length for segment in span)))
    return page_hashes(parts, page_size, salt)


def _content(branch: Branch, segment: SegmentSpec) -> object:
    """What a segment's features are made from, or something false if that cannot be named."""
    if isinstance(segment, Picture):
        return segment.key
    if not isinstance(segment, Text) or branch.prompt is None or branch.prompt.given:
        return None
    if branch.prompt.sees_pictures:
        return branch.prompt, branch.pictures
    return branch.prompt


def _encode_tokens(branches: Sequence[Branch]) -> int:
    """A text that is not tokenised yet counts one token for each character."""
    tokens = sum(picture.length for picture in branches[0].pictures)
    for branch in branches:
        if branch.prompt is not None:
            tokens += min(len(branch.prompt.ids or branch.prompt.text), branch.prompt.length)
    return tokens
