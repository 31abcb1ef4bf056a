"""The worker's record of which pages each installed sequence or context holds."""

import heapq

BlockIds = tuple[tuple[int, ...], ...]
"""One list of pages per cache group."""


class BlockTables:
    """Rows of page ids, kept on the host. A batch uploads only its own rows, as wide as its longest."""

    def __init__(self, max_num_rows: int, max_model_len: int, block_size: int) -> None:
        self.max_num_rows = max_num_rows
        self.max_model_len = max_model_len
        self.block_size = block_size
        self._rows: dict[int, BlockIds] = {}
        self._free_rows = list(range(max_num_rows))  # a heap

    @property
    def num_free_rows(self) -> int:
        return len(self._free_rows)

    def __getitem__(self, row_index: int) -> BlockIds:
        return self._rows[row_index]

    def add_row(self, block_ids: BlockIds) -> int:
        """Write the lowest free row and return its index."""
        row_index = heapq.heappop(self._free_rows)
        self._rows[row_index] = block_ids
        return row_index

    def clear_row(self, row_index: int) -> None:
        del self._rows[row_index]
        heapq.heappush(self._free_rows, row_index)
