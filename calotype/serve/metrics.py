"""The engine's statistics and the server's own, for Prometheus."""

import itertools
from collections.abc import Iterator
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from calotype.serve.service import Service, State
from calotype.serve.store import Store

_HTTP_BUCKETS = (0.025, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
# By key of `stats()`: the metric's name and its meaning.
_GAUGES = {
    "running": ("requests_running", "Requests being computed."),
    "waiting": ("requests_waiting", "Requests in the queue."),
    "held_back": ("requests_held_back", "Requests that wait for their client to collect its results."),
    "held_bytes": ("held_bytes", "Queued inputs and uncollected results."),
    "held_descriptors": ("held_descriptors", "The descriptors of queued inputs and uncollected results."),
    "kv_pages_total": ("kv_pages", "K/V pages in the pool."),
    "kv_pages_in_use": ("kv_pages_in_use", "K/V pages that live requests hold."),
    "replicas_ready": ("replicas_ready", "Replicas that can take work."),
}
_COUNTERS = {
    "forward_passes": "Forward passes of the transformer.",
    "prefix_hit_tokens": "Tokens whose K/V came from the prefix cache.",
    "kv_pages_received": "K/V pages copied from another replica.",
    "preemptions": "Requests that gave way to others.",
    "restarts": "Restarts of a replica's workers.",
}


class Metrics(Collector):
    def __init__(self, service: Service, store: Store) -> None:
        self._service = service
        self._store = store
        self._state: State = "loading"
        self._stats: dict[str, Any] | None = None
        self._stored_bytes: int | None = None
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self._responses = Counter("calotype_http_responses", "Responses.", ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "calotype_http_seconds", "Time to a response's end.", ["route"], buckets=_HTTP_BUCKETS, registry=registry
        )

    def count_response(self, route: str, status: int, seconds: float) -> None:
        self._responses.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    async def render(self) -> bytes:
        """The engine's figures are left out while it cannot give them."""
        self._stored_bytes = await self._store.tidy()
        self._state, self._stats = await self._service.look()
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        states = GaugeMetricFamily("calotype_state", "1 for the state that /health reports.", labels=["state"])
        for state in get_args(State):
            states.add_metric([state], state == self._state)
        yield states
        if self._stored_bytes is not None:
            yield GaugeMetricFamily("calotype_stored_bytes", "Stored videos and pictures.", self._stored_bytes)
        if self._stats is not None:
            yield from _of_engine(self._stats)


def _of_engine(stats: dict[str, Any]) -> Iterator[Metric]:
    for key, (name, meaning) in _GAUGES.items():
        yield GaugeMetricFamily(f"calotype_{name}", meaning, stats[key])
    for key, meaning in _COUNTERS.items():
        yield CounterMetricFamily(f"calotype_{key}", meaning, stats[key])
    requests = CounterMetricFamily("calotype_requests", "Requests that have ended, of all clients.", labels=["outcome"])
    for outcome in ("completed", "aborted", "failed"):
        requests.add_metric([outcome], stats[outcome])
    batches = HistogramMetricFamily("calotype_batch_size", "Requests in a scheduler step.")
    batches.add_metric([], *_cumulative(stats["batch_size"]))
    stages = HistogramMetricFamily("calotype_stage_seconds", "Time of completed requests, by stage.", labels=["stage"])
    for stage, histogram in stats["stage_seconds"].items():
        stages.add_metric([stage], *_cumulative(histogram))
    yield from (requests, batches, stages)


def _cumulative(histogram: dict[str, Any]) -> tuple[list[tuple[str, float]], float]:
    bounds = [*(str(float(bound)) for bound in histogram["bounds"]), "+Inf"]
    return list(zip(bounds, itertools.accumulate(histogram["counts"]), strict=True)), histogram["sum"]
