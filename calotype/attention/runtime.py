"""Keeping the right batch active through a denoising loop that runs inside one call."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from calotype.attention.adapter import DiffusionPagedAttentionAdapter
from calotype.attention.rows import DiffusionPagedAttentionMetadata


class DiffusionPagedAttentionRuntime:
    """Prepares the prefill rows and the denoise rows, each when the loop first needs them."""

    def __init__(self, adapter: DiffusionPagedAttentionAdapter, metadata: DiffusionPagedAttentionMetadata) -> None:
        self.adapter = adapter
        self.metadata = metadata
        self._activation = ExitStack()
        self._in_prefill: bool | None = None
        self._closed = False

    def ensure_active(self, step_idx: int | None) -> DiffusionPagedAttentionAdapter:
        if self._closed:
            raise RuntimeError("this paged attention runtime is closed")
        rows = self.metadata.rows_for_step(step_idx)
        if self._in_prefill != (step_idx == 0):
            self._in_prefill = None
            self._activation.close()
            self._activation.enter_context(self.adapter.activate(self.adapter.prepare_batch(rows)))
            self._in_prefill = step_idx == 0
        return self.adapter

    def close(self) -> None:
        self._closed = True
        self._activation.close()

    @contextmanager
    def activate(self) -> Iterator[DiffusionPagedAttentionRuntime]:
        try:
            yield self
        finally:
            self.close()
