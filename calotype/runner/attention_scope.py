"""An attention scope makes a forward's rows the batch that its attention layers see. There is one for each mode."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from calotype.attention import (
    DiffusionPagedAttentionAdapter,
    DiffusionPagedAttentionMetadata,
    DiffusionPagedAttentionRow,
    DiffusionPagedAttentionRuntime,
    PreparedDiffusionPagedAttentionBatch,
)
from calotype.runner.kv_backend import DiffusionKVModelRunnerBackend

Rows = tuple[DiffusionPagedAttentionRow, ...]
AttentionScope = Callable[[Rows], AbstractContextManager[DiffusionPagedAttentionAdapter]]


class StepScope:
    """For step mode: the prepared batch is kept for as long as it is valid and the rows stay the same."""

    def __init__(self, backend: DiffusionKVModelRunnerBackend) -> None:
        self._backend = backend
        self._batch: PreparedDiffusionPagedAttentionBatch | None = None

    def __call__(self, rows: Rows) -> AbstractContextManager[DiffusionPagedAttentionAdapter]:
        adapter = self._backend.get_paged_attention_adapter()
        if self._batch is None or not adapter.is_valid(self._batch) or self._batch.rows != rows:
            self._batch = adapter.prepare_batch(rows)
        return adapter.activate(self._batch)


class LoopScope(contextlib.ExitStack):
    """For a whole-request loop: one runtime serves the first step's rows and then those of all later steps."""

    def __init__(self, backend: DiffusionKVModelRunnerBackend) -> None:
        super().__init__()
        self._backend = backend
        self._runtime: DiffusionPagedAttentionRuntime | None = None

    @contextlib.contextmanager
    def __call__(self, rows: Rows) -> Iterator[DiffusionPagedAttentionAdapter]:
        if self._runtime is not None and rows == self._runtime.metadata.denoise_rows:
            yield self._runtime.ensure_active(1)
            return
        self.close()  # a request has ended, a chunk has begun or an expert has taken over
        metadata = DiffusionPagedAttentionMetadata(rows, self._later_rows(rows))
        self._runtime, scope = self._backend.activate_paged_attention_metadata(metadata)
        self.enter_context(scope)
        yield self._runtime.ensure_active(0)

    def _later_rows(self, rows: Sequence[DiffusionPagedAttentionRow]) -> Rows:
        later = []
        for row in rows:
            stored = self._backend.get_paged_attention_adapter().resolve_row(*row.identity).max_seq_len
            if row.store and row.kv_start_pos < stored < row.seq_len:
                row = dataclasses.replace(row, kv_start_pos=stored, query_len=row.seq_len - stored)
            later.append(row)
        return tuple(later)
