"""Which replica runs each request, and whether a request that did not succeed runs again."""

from collections.abc import Collection, Iterable, Sequence

from calotype.engine.output_processor import OutputProcessor, RequestTracker
from calotype.engine.replica import Health, Replica
from calotype.engine.weight_gate import WeightGate
from calotype.errors import GenerationError, InvalidRequestError
from calotype.ipc.messages import Mode
from calotype.logs import get_logger
from calotype.outputs import DiffusionOutput
from calotype.request import DiffusionRequest
from calotype.scheduler import DiffusionRequestStatus as Status
from calotype.scheduler.kv_transfer import PinnedBlocks
from calotype.scheduler_output import SenderInfo

logger = get_logger(__name__)


class RequestRouter:
    """Used by the core's thread alone."""

    def __init__(self, replicas: Sequence[Replica], outputs: OutputProcessor, mode: Mode) -> None:
        self._mode = mode
        self._replicas = replicas
        self._outputs = outputs
        self._trackers = outputs.trackers
        self.gate = WeightGate(replicas, outputs.trackers)

        # What has happened to unfinished requests, which decides whether and how they run again.
        self._aborted: set[RequestTracker] = set()
        self._needs_room: set[RequestTracker] = set()  # they have run out of memory once
        self._suspects: dict[RequestTracker, int] = {}  # they were running in a crash: how often they were alone

        self._backlogged: set[int | None] = set()  # the clients that are not collecting their results
        self._held_back: dict[RequestTracker, None] = {}  # their requests, which are on no replica; oldest first

    @property
    def num_held_back(self) -> int:
        return len(self._held_back)

    def has_suspect(self, replica: Replica) -> bool:
        return bool(self._suspects) and any(tracker.replica == replica.index for tracker in self._suspects)

    def place(self, tracker: RequestTracker, replica: Replica | None = None) -> None:
        """Queue a request on `replica`, or else on the best one. A suspect will run alone."""
        if self._mode.asleep:
            self._fail(tracker, InvalidRequestError("the engine is asleep; call wake_up()"))
            return
        request = tracker.request
        if request.client_id in self._backlogged:
            tracker.on_placed(None)
            self._held_back[tracker] = None
            return
        if not self.gate.admits(tracker):
            tracker.on_placed(None)
            self.gate.waiting[tracker] = None
            return
        if tracker.has_sent_chunks and tracker.weights_version != self.gate.version:
            self._fail(tracker, GenerationError("the request had to start again, and the weights have changed since"))
            return
        tracker.weights_version = self.gate.version
        if tracker.pinned is not None:
            replica = self._replicas[tracker.pinned]
        replica = replica or self._choose_replica(request)
        request.kv_sender_info = self._choose_sender(replica, request)
        try:
            replica.scheduler.add_request(
                request, alone=tracker in self._suspects, needs_room=tracker in self._needs_room
            )
        except (ValueError, TypeError) as error:
            self._fail(tracker, InvalidRequestError(str(error)))
            return
        tracker.on_placed(replica.index)
        self.finish(replica, replica.scheduler.pop_finished())  # it may be too large for this replica

    def _choose_replica(self, request: DiffusionRequest) -> Replica:
        """The one with the least work ahead, counting the prefix that it would have to get."""
        usable = [replica for replica in self._replicas if replica.is_ready]
        if not usable:
            usable = [replica for replica in self._replicas if replica.health is not Health.GIVEN_UP]
        if len(usable) == 1:
            return usable[0]
        return min(usable, key=lambda replica: replica.scheduler.backlog + replica.uncached_tokens(request))

    def _choose_sender(self, receiver: Replica, request: DiffusionRequest) -> SenderInfo | None:
        """How to reach the replica that holds more of the request's prefix than `receiver` does, if any."""
        if len(self._replicas) == 1:
            return None
        senders = [replica for replica in self._replicas if replica.sender_info]
        best = min([receiver, *senders], key=lambda replica: replica.uncached_tokens(request))
        return None if best is receiver else best.sender_info

    def pin_on_sender(self, sender_info: SenderInfo, hashes: Sequence[bytes]) -> PinnedBlocks | None:
        """Pin pages on the chosen sender, unless it has restarted or slept since it was chosen."""
        sender = self._replicas[sender_info["replica"]]
        if sender.sender_info != sender_info:
            return None
        return sender.scheduler.allocator.pin(hashes)

    def rebalance(self) -> None:
        """An idle replica takes over a request that is still waiting on the busiest one."""
        for idle in self._replicas:
            if not idle.is_ready or idle.scheduler.has_requests():
                continue
            occupied = [replica for replica in self._replicas if replica.is_occupied]
            queues = [replica.scheduler for replica in occupied if replica.scheduler.num_waiting]
            busiest = max(queues, key=lambda scheduler: scheduler.backlog, default=None)
            if busiest and (request := busiest.give_away_waiting()):
                self.place(self._trackers[request.request_id], idle)

    def hold_back(self, clients: set[int | None]) -> None:
        """Start no request of these clients. Those of any others that were held back are queued again, once awake."""
        if clients == self._backlogged or self._mode.asleep:
            return
        self._backlogged = clients
        for tracker in list(self._trackers.values()):
            if tracker.request.client_id not in clients:
                if tracker in self._held_back:
                    del self._held_back[tracker]
                    self.place(tracker)
            elif tracker.replica is not None:
                scheduler = self._replicas[tracker.replica].scheduler
                if scheduler.give_away(tracker.request_id):
                    self.place(tracker)

    def open_gate(self) -> None:
        for tracker in self.gate.open():
            self.place(tracker)

    def abort(self, trackers: Iterable[RequestTracker]) -> None:
        for tracker in trackers:
            if tracker in self._held_back or tracker in self.gate.waiting:
                self._end(tracker, DiffusionOutput(aborted=True))
            elif not tracker.done and tracker.replica is not None:
                self._aborted.add(tracker)
                self.stop(self._replicas[tracker.replica], tracker.request_id, Status.FINISHED_ABORTED)

    def stop(self, replica: Replica, request_id: str, status: Status, error: str | None = None) -> None:
        replica.stop_request(request_id, status, error)
        self.finish(replica, replica.scheduler.pop_finished())

    def finish(self, replica: Replica, request_ids: Iterable[str]) -> None:
        """End the requests that the replica's scheduler has reported as finished."""
        for request_id in request_ids:
            state = replica.scheduler.pop_request_state(request_id)
            tracker = self._trackers[request_id]
            result = tracker.result or DiffusionOutput()
            if state.status is Status.FINISHED_COMPLETED:
                self._end(tracker, result)
            elif state.status is Status.FINISHED_ABORTED:
                self._end(tracker, DiffusionOutput(aborted=True))
            else:
                self._retry_or_end(replica, tracker, state.error, state.error_type, result.out_of_memory)

    def requeue(
        self, replica: Replica, running: Collection[str], blamed: Collection[str], cause: str, out_of_memory: bool
    ) -> None:
        """Run a failed replica's requests again, except for those `blamed`, which are known to be at fault."""
        orphans = replica.scheduler.give_away_all()
        replica.scheduler.initialize(replica.scheduler.capacity)
        for request, status in orphans:
            tracker = self._trackers[request.request_id]
            if request.request_id in running:
                self._suspects.setdefault(tracker, 0)
                if len(running) == 1:
                    self._suspects[tracker] += 1
            if status is Status.FINISHED_ABORTED:
                self._end(tracker, DiffusionOutput(aborted=True))
            elif tracker.result is not None:
                self._end(tracker, tracker.result)
            elif request.request_id in blamed:
                self._retry_or_end(replica, tracker, cause, "GenerationError", out_of_memory)
            elif self._suspects.get(tracker) == 2:
                message = f"this request has twice stopped a worker while running alone: {cause}"
                self._fail(tracker, GenerationError(message))
            else:
                self.place(tracker)

    def _retry_or_end(
        self, replica: Replica, tracker: RequestTracker, error: str | None, error_type: str | None, out_of_memory: bool
    ) -> None:
        """Every failed run comes here. One that ran out of memory gets a second, if the pool has memory to give up."""
        may_retry = out_of_memory and tracker not in self._needs_room and tracker not in self._aborted
        if may_retry and replica.scheduler.allocator.can_make_room_for(tracker.request.diffusion_kv_requests):
            logger.info("request %s is short of memory, so the K/V pool shrinks while it runs", tracker.request_id)
            self._needs_room.add(tracker)
            self.place(tracker)
        else:
            self._end(tracker, DiffusionOutput(error=error, error_type=error_type, out_of_memory=out_of_memory))

    def _fail(self, tracker: RequestTracker, error: Exception) -> None:
        self._end(tracker, DiffusionOutput.from_error(error))

    def _end(self, tracker: RequestTracker, output: DiffusionOutput) -> None:
        self._aborted.discard(tracker)
        self._needs_room.discard(tracker)
        self._suspects.pop(tracker, None)
        self._held_back.pop(tracker, None)
        self.gate.waiting.pop(tracker, None)
        self._outputs.finish(tracker, output)

    def fail_all(self, error: Exception) -> None:
        for tracker in list(self._trackers.values()):
            self._fail(tracker, error)
