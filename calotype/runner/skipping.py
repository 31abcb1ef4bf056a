"""`quality="fast"`: a row whose first block changed little since its last full step reuses the other blocks' effect."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from calotype.layers.transformer import Transformer
from calotype.models.base.state import BlockEffects
from calotype.runner.forward_batch import ForwardBatchBuilder
from calotype.runner.parallel import Group
from calotype.runner.rows import Row

THRESHOLD = 0.2
"""The relative change in the first block's effect below which the other blocks are skipped."""
MAX_SKIPS_IN_A_ROW = 3


class BlockSkipper:
    """Decisions are made on whole rows, which every rank sees alike, so ranks never diverge."""

    def __init__(self, batches: ForwardBatchBuilder, group: Group) -> None:
        self._batches = batches
        self._group = group
        self._pending: list[tuple[Row, BlockEffects]] = []

    def discard(self) -> None:
        self._pending = []

    def commit(self) -> None:
        """Call once the forward has succeeded on all ranks."""
        for row, effects in self._pending:
            row.state.block_effects[row.branch, row.output] = effects
        self._pending = []

    def predict(self, rows: Sequence[Row], expert: str, transformer: Transformer) -> Tensor:
        """The prediction for the target tokens of all rows, exact for those that did not ask for speed."""
        with self._batches.build(rows, transformer) as batch:
            condition = transformer.condition(batch)
            embedded = transformer.embed(batch)
            hidden = transformer.run_blocks(embedded, condition, batch, range(1))
        layout = batch.layout
        target_lengths = [row.target_len for row in rows]
        before = self._group.join(batch.targets(embedded), layout.rank_targets).split(target_lengths)
        after = self._group.join(batch.targets(hidden), layout.rank_targets).split(target_lengths)
        firsts = [new - old for old, new in zip(before, after, strict=True)]

        finals = {}
        for number, effects in self._reusable(rows, firsts, expert).items():
            finals[number] = after[number] + effects.rest
            self._pending.append((rows[number], effects._replace(skips=effects.skips + 1)))

        if remaining := [number for number in range(len(rows)) if number not in finals]:
            by_row = self._group.join(hidden, layout.rank_tokens).split([row.attention.query_len for row in rows])
            hidden = torch.cat([by_row[number] for number in remaining])
            known_condition = None if finals else condition  # it goes by slots, which change with the rows
            computed = self._run_rest([rows[number] for number in remaining], hidden, known_condition, transformer)
            for number, final in zip(remaining, computed, strict=True):
                finals[number] = final
                if rows[number].state.sampling.quality == "fast" and len(final):
                    self._pending.append((rows[number], BlockEffects(expert, firsts[number], final - after[number])))

        own = torch.cat([finals[number] for number in range(len(rows))]).split(layout.rank_targets)[self._group.rank]
        return self._group.join(transformer.head(own, condition, batch), layout.rank_targets)

    def _run_rest(self, rows: list[Row], hidden: Tensor, condition: Any, transformer: Transformer) -> Sequence[Tensor]:
        """Each row's targets after the last block. `hidden` has all their tokens after the first."""
        with self._batches.build(rows, transformer) as batch:
            if condition is None:
                condition = transformer.condition(batch)
            own = hidden.split(batch.layout.rank_tokens)[self._group.rank]
            own = transformer.run_blocks(own, condition, batch, range(1, len(transformer.blocks)))
        return self._group.join(own, batch.layout.rank_targets).split([row.target_len for row in rows])

    def _reusable(self, rows: Sequence[Row], firsts: Sequence[Tensor], expert: str) -> dict[int, BlockEffects]:
        candidates = {}
        changes = []
        for number, row in enumerate(rows):
            effects = row.state.block_effects.get((row.branch, row.output))
            if effects is None or effects.expert != expert or effects.skips == MAX_SKIPS_IN_A_ROW:
                continue
            if not row.writes_pages and 0 < row.state.step_in_chunk < row.state.total_steps - 1:
                candidates[number] = effects
                change = (firsts[number] - effects.first).abs().mean(dtype=torch.float32)
                changes.append(change / effects.first.abs().mean())
        if not candidates:
            return {}
        is_small = (torch.stack(changes) < THRESHOLD).tolist()  # here the host waits for the device
        return dict(itertools.compress(candidates.items(), is_small))
