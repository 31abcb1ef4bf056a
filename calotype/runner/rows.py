"""The rows of a forward: one for each guidance branch of each output of each request."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from calotype.attention import DiffusionPagedAttentionRow
from calotype.kv import SequenceAllocation
from calotype.layers.batch import Segment
from calotype.models.base.family import NativeFamily
from calotype.models.base.state import DiffusionRequestState

Predictions = dict[tuple[str, int], Tensor]
"""By request id and guidance branch, each [outputs, tokens, width]."""


@dataclass(slots=True)
class Row:
    """`segments` start at position `origin`. The forward computes the tokens of them that `attention` names."""

    state: DiffusionRequestState
    branch: int
    output: int
    attention: DiffusionPagedAttentionRow
    segments: list[Segment]
    origin: int
    writes_pages: bool
    target_len: int = field(init=False)

    def __post_init__(self) -> None:
        self.target_len = sum([segment.positions.shape[0] for segment in self.segments if segment.target])


def rows_of(family: NativeFamily, state: DiffusionRequestState, sequence: SequenceAllocation) -> list[Row]:
    """Outputs share a sequence's prefix, which the first of them writes. A chunked request has a sequence for each."""
    number = sequence.sequence_id
    owner, branch = divmod(number, state.plan.num_branches)
    prefix_len, target_len = lengths_now(state, sequence)
    start = state.stored[number]
    if start >= prefix_len and branch >= family.active_branches(state):
        return []  # a stopped branch still runs if it has pages to write, because the scheduler counts on them
    contexts = family.context_id(state, branch) or sequence.context_ids or None
    prefix = family.prefix_segments(state, branch, owner) if start < prefix_len else []

    rows = []
    is_chunked = bool(state.plan.chunks)
    if is_chunked and prefix:  # the history must not see the target's zero keys, so it gets a row of its own
        history = _attention_row(state.request_id, number, 0, prefix_len, contexts, store=True, zero_keys=0)
        rows.append(Row(state, branch, owner, history, prefix, origin=0, writes_pages=True))
        start = prefix_len
        prefix = []

    end = prefix_len + target_len
    zero_keys = family.zero_keys(target_len)
    outputs = [owner] if is_chunked else range(_num_outputs(state))
    for output in outputs:
        attention = _attention_row(state.request_id, number, start, end, contexts, not is_chunked, zero_keys)
        segments = prefix + family.step_segments(state, branch, output)
        rows.append(Row(state, branch, output, attention, segments, 0 if prefix else prefix_len, bool(prefix)))
        start = prefix_len
        prefix = []
    return rows


@functools.lru_cache(4096)
def _attention_row(
    request_id: str,
    sequence_id: int,
    start: int,
    end: int,
    contexts: str | tuple[str, ...] | None,
    store: bool,
    zero_keys: int,
) -> DiffusionPagedAttentionRow:
    """A request has the same rows step after step. As the same objects they are checked once, and compare at once."""
    return DiffusionPagedAttentionRow(
        request_id,
        query_len=end - start,
        seq_len=end,
        sequence_id=sequence_id,
        kv_start_pos=start,
        read_context_id=contexts,
        store=store,
        num_zero_keys=zero_keys,
    )


def lengths_now(state: DiffusionRequestState, sequence: SequenceAllocation) -> tuple[int, int]:
    """The stored and the fresh tokens of a sequence at this step."""
    if not state.plan.chunks:
        return sequence.prefix_len, sequence.target_len
    chunk = state.plan.chunks[state.chunk_index]
    return chunk.history_len, chunk.target_len


def split_predictions(rows: Sequence[Row], targets: Tensor) -> Predictions:
    """`targets` has the predictions of `rows`, which are ordered by request, then branch, then output."""
    firsts = [row for row in rows if row.output == 0 and row.target_len]
    sizes = [_num_outputs(row.state) * row.target_len for row in firsts]
    predictions = {}
    for row, size, part in zip(firsts, sizes, targets[None].split_with_sizes(sizes, dim=1), strict=True):
        if size > row.target_len:
            part = part.view(-1, row.target_len, part.shape[-1])
        predictions[row.state.request_id, row.branch] = part
    return predictions


def _num_outputs(state: DiffusionRequestState) -> int:
    return state.sampling.num_outputs_per_prompt or 1
