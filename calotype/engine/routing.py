"""Which replica a request goes to, and which one lends it a prefix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from calotype.engine.replica import Health, Replica
from calotype.request import DiffusionRequest
from calotype.scheduler.loads import Loan, lend


def choose_replica(replicas: Sequence[Replica], request: DiffusionRequest) -> Replica:
    """The one with the least work ahead, counting the prefix that it would have to get."""
    usable = [replica for replica in replicas if replica.health is Health.READY]
    usable = usable or [replica for replica in replicas if replica.health is not Health.GIVEN_UP]
    if len(usable) == 1:
        return usable[0]
    return min(usable, key=lambda replica: replica.scheduler.backlog + _missing_tokens(replica, request))


def choose_sender(replicas: Sequence[Replica], receiver: Replica, request: DiffusionRequest) -> dict[str, Any] | None:
    """The replica that holds more of the request's prefix than `receiver` does, if any."""
    if len(replicas) == 1:
        return None
    candidates = [receiver, *(replica for replica in replicas if replica.sender_info is not None)]
    best = min(candidates, key=lambda replica: _missing_tokens(replica, request))
    return None if best is receiver else best.sender_info


def borrow(replicas: Sequence[Replica], sender: dict[str, Any], hashes: Sequence[bytes]) -> Loan | None:
    """Pin pages on `sender`, unless it has restarted or slept since it was chosen."""
    replica = replicas[sender["replica"]]
    return lend(replica.scheduler.allocator, hashes) if replica.sender_info == sender else None


def _missing_tokens(replica: Replica, request: DiffusionRequest) -> int:
    allocator = replica.scheduler.allocator
    return allocator.tokens_to_write(allocator.lay_out(request.diffusion_kv_requests))
