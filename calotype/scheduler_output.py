"""What the scheduler tells a replica's workers to do in one scheduler step."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypedDict

from calotype.kv import DiffusionKVMetadata
from calotype.request import DiffusionRequest
from calotype.segments import Prompt

SenderInfo = dict[str, Any]
"""How the workers of one replica reach the pages of another."""


class _RequestRecord(Protocol):
    request_id: str
    req: DiffusionRequest


@dataclass
class NewRequestData:
    """A request that the workers do not know yet, or that returns to them with new pages."""

    request_id: str
    req: DiffusionRequest
    diffusion_kv_metadata: DiffusionKVMetadata | None = None

    @classmethod
    def from_state(
        cls, state: _RequestRecord, *, diffusion_kv_metadata: DiffusionKVMetadata | None = None
    ) -> NewRequestData:
        return cls(state.request_id, state.req, diffusion_kv_metadata)


def validate_new_request_data_identity(new_req: NewRequestData) -> None:
    """Refuse an envelope whose parts belong to different requests."""
    ids = {new_req.request_id, new_req.req.request_id}
    if new_req.diffusion_kv_metadata is not None:
        ids.add(new_req.diffusion_kv_metadata.request_id)
    if len(ids) > 1:
        raise ValueError(f"a new request's envelope, request and pages bear different ids: {sorted(ids)}")


@dataclass
class CachedRequestData:
    """Requests whose state and pages the workers already hold."""

    request_ids: list[str]

    @classmethod
    def make_empty(cls) -> CachedRequestData:
        return cls([])


class KVPrefetchJob(TypedDict):
    """The waiting request whose pages are being fetched, so that workers can open its sender early."""

    request_id: str
    kv_sender_info: SenderInfo


@dataclass(frozen=True)
class KVLoad:
    """Copy `source_pages` of another replica into `target_pages`, for one sequence or context.

    From `deadline` on, which is a `time.monotonic()`, the source pages may hold something else.
    """

    load_id: str
    kv_sender_info: SenderInfo
    source_group: int
    target_group: int
    source_pages: tuple[int, ...]
    target_pages: tuple[int, ...]
    deadline: float


def kv_load_id(allocation_generation: int, position: int) -> str:
    """The id of the load for the `position`-th of an allocation's sequences and then contexts."""
    return f"load-{allocation_generation}-{position}"


@dataclass
class KVConnectorMetadata:
    """The loads that start now. It is present but empty when there is only something to retire or watch."""

    loads: list[KVLoad] = field(default_factory=list)


@dataclass
class DiffusionSchedulerOutput:
    """One scheduler step. Workers drop finished and preempted ids, start and await loads, then run the forward.

    With `kv_pool_pages`, no request holds a page any more, and an empty pool of that size comes before the loads.
    """

    step_id: int
    scheduled_new_reqs: list[NewRequestData]
    scheduled_cached_reqs: CachedRequestData
    finished_req_ids: set[str]
    num_running_reqs: int
    num_waiting_reqs: int
    preempted_req_ids: set[str] = field(default_factory=set)

    kv_connector_metadata: KVConnectorMetadata | None = None
    kv_transfer_request_ids: set[str] = field(default_factory=set)
    kv_required_request_ids: set[str] | None = None
    kv_finished_request_ids: set[str] = field(default_factory=set)
    kv_prefetch_connector_metadata: KVConnectorMetadata | None = None
    kv_prefetch_request_ids: set[str] = field(default_factory=set)
    kv_prefetch_job: KVPrefetchJob | None = None
    kv_poll_only: bool = False
    kv_pool_pages: int | None = None
    upcoming_prompts: tuple[Prompt, ...] = ()
    """Of waiting requests. An offloaded encoder reads them while it is on the GPU for the new ones."""

    @cached_property
    def scheduled_request_ids(self) -> list[str]:
        """New ids, then cached ones. Whoever edits either list must `del` this memo."""
        return [new.request_id for new in self.scheduled_new_reqs] + self.scheduled_cached_reqs.request_ids

    @property
    def num_scheduled_reqs(self) -> int:
        return len(self.scheduled_request_ids)

    @property
    def awaited_load_ids(self) -> set[str]:
        required = self.kv_required_request_ids
        return self.kv_transfer_request_ids if required is None else required

    @property
    def has_sync_kv_loads(self) -> bool:
        return bool(self.awaited_load_ids)

    @property
    def is_empty(self) -> bool:
        """Nothing to compute, load or collect. There may still be finished ids to drop."""
        return not (
            self.scheduled_request_ids
            or self.kv_connector_metadata is not None
            or self.kv_prefetch_connector_metadata is not None
            or self.kv_required_request_ids
            or self.kv_poll_only
        )
