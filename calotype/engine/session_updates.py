"""One client's weight updates, from its `BeginUpdate` until it commits, withdraws or leaves."""

import asyncio
import dataclasses
import functools
from typing import Any

from calotype.engine.engine import DiffusionEngine
from calotype.engine.updates import PendingUpdate
from calotype.ipc.threads import on_own_thread
from calotype.weight_update import WeightUpdate


class SessionUpdates:
    def __init__(self) -> None:
        self._open: dict[str, PendingUpdate] = {}

    async def begin(self, engine: DiffusionEngine, update_id: str, update: WeightUpdate) -> dict[str, Any] | None:
        """The memory to write to, as plain values: a handle in a reply would be read and copied."""
        self._open[update_id] = pending = PendingUpdate(update)
        await on_own_thread(functools.partial(engine._update_weights, pending))
        memory = await asyncio.wrap_future(pending.memory)
        return None if memory is None else dataclasses.asdict(memory)

    async def commit(self, update_id: str) -> int:
        pending = self._open.pop(update_id)
        pending.decision.set_result(True)
        return await asyncio.wrap_future(pending.version)

    def withdraw(self, update_id: str) -> None:
        if pending := self._open.pop(update_id, None):
            pending.decision.set_result(False)

    def withdraw_all(self) -> None:
        for update_id in list(self._open):
            self.withdraw(update_id)
