"""What a caller says about a forward: its rows, their spans, and where each row's pages are."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from calotype.scalars import is_integer

DiffusionKVIdentity = tuple[str, int | None, str | None]
"""`(request_id, sequence_id, None)` for a sequence, `(request_id, None, context_id)` for a context."""

Spans = tuple[tuple[int, int], ...]


def require_int(name: str, value: Any, minimum: int = 0) -> None:
    if not is_integer(value) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")


def require_name(name: str, value: object) -> None:
    if not isinstance(value, str) or not value:
        raise ValueError(f"{name} must be a non-empty string, not {value!r}")


@dataclass(frozen=True)
class DiffusionPagedAttentionRow:
    """`query_len` fresh tokens from `kv_start_pos` on, in a row of `seq_len` whose other tokens are in pages.

    `read_context_id` names the context that cross-attention layers read for this row, or one for each cache role.
    Fresh tokens inside the allocation are stored unless `store` is false. `num_zero_keys` all-zero keys and values
    join self-attention.
    """

    request_id: str
    query_len: int
    seq_len: int
    sequence_id: int | None = None
    context_id: str | None = None
    kv_start_pos: int = 0
    read_context_id: str | tuple[str, ...] | None = None
    store: bool = True
    num_zero_keys: int = 0

    def __post_init__(self) -> None:
        require_name("request_id", self.request_id)
        if (self.sequence_id is None) == (self.context_id is None):
            raise ValueError("a row needs exactly one of sequence_id and context_id")
        if self.context_id is None:
            require_int("sequence_id", self.sequence_id)
        else:
            require_name("context_id", self.context_id)
        for context_id in self.read_context_ids:
            require_name("read_context_id", context_id)
            if self.context_id is not None:
                raise ValueError("only a sequence row can have a read_context_id")
        require_int("query_len", self.query_len, 1)
        require_int("seq_len", self.seq_len, 1)
        require_int("kv_start_pos", self.kv_start_pos)
        require_int("num_zero_keys", self.num_zero_keys)
        if self.fresh_end > self.seq_len:
            raise ValueError(f"kv_start_pos + query_len is {self.fresh_end}, beyond seq_len {self.seq_len}")

    @property
    def identity(self) -> DiffusionKVIdentity:
        return (self.request_id, self.sequence_id, self.context_id)

    @property
    def read_context_ids(self) -> tuple[str, ...]:
        if self.read_context_id is None:
            return ()
        if isinstance(self.read_context_id, tuple):
            return self.read_context_id
        return (self.read_context_id,)

    @property
    def fresh_end(self) -> int:
        return self.kv_start_pos + self.query_len


@dataclass(frozen=True)
class DiffusionPagedAttentionRowBinding:
    """An identity's row in the block tables, its allocated tokens, and its pages in each cache group.

    Without `block_ids`, the pages are those of that row of the tables.
    """

    row_index: int
    max_seq_len: int
    block_ids: tuple[tuple[int, ...], ...] = ()


DiffusionKVRowResolver = Callable[[str, int | None, str | None], DiffusionPagedAttentionRowBinding]


@dataclass(frozen=True)
class FullAttentionSpans:
    """Per row, the half-open ranges of positions whose tokens all see each other. The rest is causal."""

    full_attn_spans: tuple[Spans, ...]

    def __post_init__(self) -> None:
        try:
            rows = tuple(tuple((start, end) for start, end in spans) for spans in self.full_attn_spans)
        except (TypeError, ValueError) as error:
            raise ValueError("full_attn_spans must hold a sequence of (start, end) pairs for each row") from error
        for spans in rows:
            previous_end = 0
            for start, end in spans:
                require_int("the start of a span", start)
                require_int("the end of a span", end)
                if not previous_end <= start < end:
                    raise ValueError(f"spans must be sorted, disjoint and non-empty, not {spans}")
                previous_end = end
        object.__setattr__(self, "full_attn_spans", rows)


@dataclass(frozen=True)
class DiffusionPagedAttentionMetadata:
    """The rows of a whole denoising loop: those of its first forward, and those of every later one."""

    prefill_rows: tuple[DiffusionPagedAttentionRow, ...]
    denoise_rows: tuple[DiffusionPagedAttentionRow, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "prefill_rows", tuple(self.prefill_rows))
        object.__setattr__(self, "denoise_rows", tuple(self.denoise_rows))
        if not self.prefill_rows or not self.denoise_rows:
            raise ValueError("prefill_rows and denoise_rows must not be empty")
        if [row.identity for row in self.prefill_rows] != [row.identity for row in self.denoise_rows]:
            raise ValueError("prefill_rows and denoise_rows must have the same identities in the same order")

    def rows_for_step(self, step_idx: int | None) -> tuple[DiffusionPagedAttentionRow, ...]:
        require_int("step_idx", step_idx)
        return self.denoise_rows if step_idx else self.prefill_rows
