"""Sleeping and profiling: what is switched on in all workers at once, and in any worker that starts meanwhile."""

from calotype.engine.replica import Replica
from calotype.engine.rpc import PendingRpc, RpcFuture, RpcQueue
from calotype.ipc.messages import Mode, Rpc
from calotype.logs import get_logger

logger = get_logger(__name__)


class ModeSwitch:
    """It alone changes `mode`. Used by the core's thread alone."""

    def __init__(self, mode: Mode, replicas: list[Replica], rpcs: RpcQueue) -> None:
        self._mode = mode
        self._replicas = replicas
        self._rpcs = rpcs
        self._num_sleeps = 0

    def sleep(self) -> RpcFuture:
        self._mode.asleep = True
        self._num_sleeps += 1
        for replica in self._replicas:
            replica.scheduler.allocator.reset_prefix_cache()
        return self._call(Rpc(0, "_sleep"), after_decodes=True, outlives_workers=True).future

    def wake_up(self) -> RpcFuture:
        num_sleeps = self._num_sleeps
        rpc = self._call(Rpc(0, "_wake_up"), outlives_workers=True)

        def on_awake(pools: RpcFuture) -> None:
            # A wake-up that ends late must not undo the next sleep.
            if pools.exception() is not None or self._num_sleeps != num_sleeps:
                return
            for replica in self._replicas:
                if replica in rpc.sent_to:
                    replica.on_wake_up(pools.result())
                elif replica.workers and self._mode.asleep:
                    logger.info("restarting replica %d: it started asleep while the others were waking", replica.index)
                    self._replicas[replica.index] = replica.replace()
            self._mode.asleep = False

        rpc.future.add_done_callback(on_awake)
        return rpc.future

    def start_profile(self, prefix: str) -> RpcFuture:
        def on_started(future: RpcFuture) -> None:
            if future.exception() is None:
                self._mode.profile_prefix = prefix

        future = self._call(Rpc(0, "_start_profile", [prefix])).future
        future.add_done_callback(on_started)
        return future

    def stop_profile(self) -> RpcFuture:
        def on_stopped(future: RpcFuture) -> None:
            self._mode.profile_prefix = None

        future = self._call(Rpc(0, "_stop_profile")).future
        future.add_done_callback(on_stopped)
        return future

    def _call(self, message: Rpc, *, after_decodes: bool = False, outlives_workers: bool = False) -> PendingRpc:
        rpc = PendingRpc(message, range(len(self._replicas)), after_decodes, outlives_workers)
        self._rpcs.add(rpc)
        return rpc
