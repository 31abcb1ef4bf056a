"""Derives what the scheduler needs, which is lengths and page hashes, from a request's segments."""

import itertools
from collections.abc import Sequence

from msgspec.structs import replace

from calotype.inputs.hashing import Block, digest, page_hashes
from calotype.inputs.planner import Layout
from calotype.kv import DiffusionKVRequest, KVContext
from calotype.request import Chunk
from calotype.segments import Branch, Picture, SegmentSpec, Text


def lay_out_branches(branches: Sequence[Branch], page_size: int, salt: object) -> Layout:
    _check_picture_names(branches)
    sequences = []
    for number, branch in enumerate(branches):
        contexts = []
        for context in branch.contexts:
            hashes = _hash_pages(branch, [context.segment], page_size, (salt, branch.salt, context.role))
            contexts.append(KVContext(context.id(number), context.role, context.segment.length, hashes))
        rows = [_measure(segments) for segments in branch.chunks or [branch.segments]]
        prefix_len = max(row.history_len for row in rows)
        target_len = max(row.target_len for row in rows)
        stored = [segment for segment in branch.segments if segment.stored]
        # A prefix is modulated by the pooled prompt and reads the contexts, so it is shared only if they can be.
        hashes = ()
        if all(context.block_hashes for context in contexts) and not (branch.pooled and branch.pooled.given):
            read = [context.block_hashes[-1] for context in contexts]
            hashes = _hash_pages(branch, stored, page_size, (salt, branch.salt, branch.pooled, read))
        sequences.append(DiffusionKVRequest(number, prefix_len, target_len, hashes, tuple(contexts)))

    layout = Layout(sequences, _encode_tokens(branches), branches=tuple(branches))
    layout.chunks = tuple(map(_measure, branches[0].chunks))
    if repaint := branches[0].target.repaint:
        layout.first_step = repaint.first_step
        layout.encode_tokens += repaint.picture.length
    if branches[0].target.keyframes:
        layout.encode_tokens += branches[0].target.length
    return layout


def _measure(segments: Sequence[SegmentSpec]) -> Chunk:
    stored = sum(segment.length for segment in segments if segment.stored)
    fresh = sum(segment.length for segment in segments if not segment.stored)
    return Chunk(stored, fresh)


def _hash_pages(branch: Branch, segments: Sequence[SegmentSpec], page_size: int, salt: object) -> tuple[bytes, ...]:
    """Empty if the content of any segment has no name, which keeps the pages private."""
    if not all(map(branch.content_of, segments)):
        return ()
    parts: list[Sequence[int] | Block] = []
    for _, neighbours in itertools.groupby(segments, lambda segment: segment.span):
        span = list(neighbours)
        causal = [segment for segment in span if isinstance(segment, Text) and segment.span is None and segment.ids]
        if len(causal) < len(span):  # each of these tokens depends on all the others
            key = digest(span, list(map(branch.content_of, span)))
            parts.append(Block(key, sum(segment.length for segment in span)))
            continue
        for text in causal:  # its first token also stands for all that is not its ids
            manner = replace(text, ids=(), length=0), branch.prompt and branch.prompt.layers
            parts += [Block(digest(manner, text.ids[0]), 1), text.ids[1:]]
    return page_hashes(parts, page_size, salt)


def _check_picture_names(branches: Sequence[Branch]) -> None:
    """Workers encode each name once, so two pictures under one name would silently both be the first."""
    known: dict[str, object] = {}
    for branch in branches:
        for segment in (*branch.segments, *(context.segment for context in branch.contexts)):
            if isinstance(segment, Picture):
                content = (segment.key, segment.size, segment.shape)
                if known.setdefault(segment.name, content) != content:
                    raise ValueError(f"two different pictures both have index {segment.index} of {segment.argument}")


def _encode_tokens(branches: Sequence[Branch]) -> int:
    """A text that is not tokenised yet counts one token for each character."""
    tokens = sum(picture.length for picture in branches[0].pictures)
    for branch in branches:
        if branch.prompt is not None:
            tokens += min(len(branch.prompt.ids or branch.prompt.text), branch.prompt.length)
    return tokens
