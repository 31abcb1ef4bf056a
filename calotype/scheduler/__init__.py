"""Who runs next and in which pages. Integers in, integers out: no torch, no I/O, no knowledge of models."""

from calotype.kv import DiffusionKVMetadata, DiffusionKVRequest
from calotype.scheduler.keys import RequestBatchSamplingParamsKey, StepBatchSamplingParamsKey
from calotype.scheduler.modes import RequestScheduler, StepScheduler
from calotype.scheduler.scheduler import BaseScheduler
from calotype.scheduler.state import Capacity, DiffusionRequestStatus, SchedulerRequestState
from calotype.scheduler_output import (
    CachedRequestData,
    DiffusionSchedulerOutput,
    KVConnectorMetadata,
    KVPrefetchJob,
    NewRequestData,
    validate_new_request_data_identity,
)

__all__ = [
    "BaseScheduler",
    "CachedRequestData",
    "Capacity",
    "DiffusionKVMetadata",
    "DiffusionKVRequest",
    "DiffusionRequestStatus",
    "DiffusionSchedulerOutput",
    "KVConnectorMetadata",
    "KVPrefetchJob",
    "NewRequestData",
    "RequestBatchSamplingParamsKey",
    "RequestScheduler",
    "SchedulerRequestState",
    "StepBatchSamplingParamsKey",
    "StepScheduler",
    "validate_new_request_data_identity",
]
