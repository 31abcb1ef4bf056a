"""`quality="fast"`: a row whose first block changed little since its last full step reuses the other blocks' effect."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from calotype.models.layers import Transformer
from calotype.runner.activation import Activate
from calotype.runner.packing import Packer, Row
from calotype.runner.parallel import Group

THRESHOLD = 0.2
"""The relative change in the first block's effect below which the other blocks are skipped."""
MAX_SKIPS_IN_A_ROW = 3


@dataclass(frozen=True)
class _Memory:
    """What the first block and the rest added to a row's target tokens at its last full step."""

    transformer: Transformer
    first: Tensor
    rest: Tensor
    skips: int = 0


class BlockSkipper:
    """Decisions are made on whole rows, which every rank sees alike, so ranks never diverge."""

    def __init__(self, packer: Packer, group: Group) -> None:
        self._packer, self._group = packer, group
        self._pending: list[tuple[Row, _Memory]] = []

    def discard(self) -> None:
        self._pending = []

    def commit(self) -> None:
        for row, memory in self._pending:
            row.state.extra[_key(row)] = memory
        self._pending = []

    def predict(self, rows: Sequence[Row], transformer: Transformer, activate: Activate) -> Tensor:
        """The prediction for the target tokens of all rows, exact for those that did not ask for speed."""
        with activate(tuple(row.attention for row in rows)) as adapter:
            batch, packing = self._packer.pack(rows, transformer, adapter)
            condition, embedded = transformer.condition(batch), transformer.embed(batch)
            hidden = transformer.run_blocks(embedded, condition, batch, range(1))
        target_lengths = [row.target_len for row in rows]
        before, after = (
            self._group.join(batch.targets(tokens), packing.target_lengths).split(target_lengths)
            for tokens in (embedded, hidden)
        )
        firsts = [new - old for old, new in zip(before, after, strict=True)]
        reused = self._reusable(rows, firsts, transformer)
        finals = {number: after[number] + memory.rest for number, memory in reused.items()}
        self._pending = [(rows[n], dataclasses.replace(memory, skips=memory.skips + 1)) for n, memory in reused.items()]

        if remaining := [number for number in range(len(rows)) if number not in reused]:
            by_row = self._group.join(hidden, packing.lengths).split([row.attention.query_len for row in rows])
            with activate(tuple(rows[number].attention for number in remaining)) as adapter:
                rest, rest_packing = self._packer.pack([rows[number] for number in remaining], transformer, adapter)
                hidden = torch.cat([by_row[number] for number in remaining]).split(rest_packing.lengths)[
                    self._group.rank
                ]
                blocks = range(1, len(transformer.blocks))
                hidden = transformer.run_blocks(
                    hidden, transformer.condition(rest) if reused else condition, rest, blocks
                )
            computed = self._group.join(hidden, rest_packing.target_lengths)
            for number, final in zip(remaining, computed.split([target_lengths[n] for n in remaining]), strict=True):
                finals[number] = final
                if rows[number].state.sampling.quality == "fast" and len(final):
                    self._pending.append((rows[number], _Memory(transformer, firsts[number], final - after[number])))

        own = torch.cat([finals[number] for number in range(len(rows))]).split(packing.target_lengths)[self._group.rank]
        return self._group.join(transformer.head(own, condition, batch), packing.target_lengths)

    def _reusable(self, rows: Sequence[Row], firsts: Sequence[Tensor], transformer: Transformer) -> dict[int, _Memory]:
        candidates = {}
        for number, row in enumerate(rows):
            memory: _Memory | None = row.state.extra.get(_key(row))
            if memory is None or memory.transformer is not transformer or memory.skips == MAX_SKIPS_IN_A_ROW:
                continue
            if not row.writes_pages and 0 < row.state.step_in_chunk < row.state.total_steps - 1:
                candidates[number] = memory
        if not candidates:
            return {}
        changes = torch.stack(
            [
                (firsts[n] - m.first).abs().mean(dtype=torch.float32) / m.first.abs().mean()
                for n, m in candidates.items()
            ]
        )
        small = (changes < THRESHOLD).tolist()  # the one point of a step at which the host waits for the device
        return {number: memory for (number, memory), skip in zip(candidates.items(), small, strict=True) if skip}


def _key(row: Row) -> str:
    return f"skipping {row.branch} {row.output}"
