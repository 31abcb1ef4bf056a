"""Things that callers ask of the busy loop besides requests. Each runs on its thread and answers a future."""

from __future__ import annotations

import os
from concurrent.futures import Future
from typing import Any

from calotype.engine.loop import BusyLoop
from calotype.engine.replica import Health
from calotype.engine.stats import Stats
from calotype.errors import CalotypeError
from calotype.ipc.messages import Rpc


def stats(loop: BusyLoop, future: Future[dict[str, Any]]) -> None:
    schedulers = [replica.scheduler for replica in loop.replicas]
    workers = [w for replica in loop.replicas if replica.health is not Health.DOWN for w in replica.workers]
    now = {
        "engine_pid": os.getpid(),
        "worker_pids": [worker.process.pid for worker in workers],
        "replicas_ready": sum(replica.health is Health.READY for replica in loop.replicas),
        "asleep": loop.desk.asleep,
        "running": sum(scheduler.num_running for scheduler in schedulers),
        "waiting": sum(scheduler.num_waiting for scheduler in schedulers),
        "kv_pages_total": sum(pool.num_pages for scheduler in schedulers for pool in scheduler.allocator.pools),
        "kv_pages_in_use": sum(scheduler.allocator.num_held for scheduler in schedulers),
        "kv_pages_received": sum(scheduler.loads.pages_received for scheduler in schedulers),
        "prefix_hit_tokens": sum(scheduler.prefix_hit_tokens for scheduler in schedulers),
        "preemptions": sum(scheduler.preemptions for scheduler in schedulers),
    }
    loaded = loop.loaded.result()
    setup = {
        "device": loaded.device,
        "dtype": loaded.dtype,
        "attention_backend": loaded.attention_backend,
        "attention_timings_ms": dict(loaded.attention_timings),
        "fused_chains": loaded.fused_chains,
    }
    if future.set_running_or_notify_cancel():
        future.set_result(now | setup | loop.desk.stats.as_dict())


def call(loop: BusyLoop, message: Rpc, future: Future[list[Any]]) -> None:
    loop.calls.add(message, future, loop.replicas)


def latents(loop: BusyLoop, request_id: str, future: Future[list[Any]]) -> None:
    ticket = loop.tickets.get(request_id)
    holders = [] if ticket is None or ticket.replica is None else [loop.replicas[ticket.replica]]
    loop.calls.add(Rpc(0, "_latents", [request_id]), future, holders)


def forget_history(loop: BusyLoop, future: Future[list[Any]]) -> None:
    """Leave no trace of the engine's own requests in counters or caches."""
    loop.desk.stats = Stats()
    for replica in loop.replicas:
        replica.scheduler.prefix_hit_tokens = replica.scheduler.preemptions = replica.scheduler.loads.pages_received = 0
    _forget_pages(loop)
    call(loop, Rpc(0, "_clear_caches"), future)


def sleep(loop: BusyLoop, future: Future[list[Any]]) -> None:
    if any(replica.scheduler.has_requests() or replica.scheduler.allocator.num_held for replica in loop.replicas):
        if future.set_running_or_notify_cancel():
            future.set_exception(CalotypeError("cannot sleep while requests are running; wait for them or abort them"))
        return
    loop.desk.asleep = True
    loop.desk.sleeps += 1
    _forget_pages(loop)
    call(loop, Rpc(0, "_sleep"), future)


def wake_up(loop: BusyLoop, future: Future[list[Any]]) -> None:
    sleeps = loop.desk.sleeps

    def resume(done: Future[list[Any]]) -> None:
        if not done.cancelled() and done.exception() is None and loop.desk.sleeps == sleeps:
            for worker in (worker for replica in loop.replicas for worker in replica.workers):
                worker.pool = done.result()[worker.rank]
            loop.desk.asleep = False

    future.add_done_callback(resume)
    call(loop, Rpc(0, "_wake_up"), future)


def _forget_pages(loop: BusyLoop) -> None:
    for replica in loop.replicas:
        replica.scheduler.allocator.forget_content()
