"""Where requests meet replicas: placing them, passing on what comes back, and running them again after a crash."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Iterable, Sequence

from calotype.engine import routing
from calotype.engine.replica import Health, Replica
from calotype.engine.stats import Stats
from calotype.engine.ticket import Ticket
from calotype.errors import GenerationError, InvalidRequestError
from calotype.ipc.messages import DecodeDone, StepDone, StepProgress
from calotype.outputs import DiffusionOutput
from calotype.scheduler import DiffusionRequestStatus as Status

logger = logging.getLogger(__name__)

_WORKERS_A_REQUEST_MAY_KILL = 2


class Desk:
    """Used by the busy loop's thread alone. `tickets` is shared with intake, which only adds to it."""

    def __init__(self, replicas: Sequence[Replica], tickets: dict[str, Ticket]) -> None:
        self.replicas, self.tickets = replicas, tickets
        self.stats = Stats()
        self.asleep = False
        self.sleeps = 0  # so that a wake-up that ends late cannot undo the next sleep
        self._suspects: set[Ticket] = set()  # were running when a worker was lost, and now run alone

    def has_suspect(self, replica: Replica) -> bool:
        return bool(self._suspects) and any(ticket.replica == replica.index for ticket in self._suspects)

    def place(self, ticket: Ticket, replica: Replica | None = None) -> None:
        request = ticket.request
        if self.asleep:
            self.end(ticket, DiffusionOutput.from_error(InvalidRequestError("the engine is asleep; call wake_up()")))
            return
        if ticket.pinned is not None:
            replica = self.replicas[ticket.pinned]
        replica = replica or routing.choose_replica(self.replicas, request)
        request.kv_sender_info = routing.choose_sender(self.replicas, replica, request)
        try:
            replica.scheduler.add_request(request, alone=ticket in self._suspects, needs_room=ticket.needs_room)
        except (ValueError, TypeError) as error:
            self.end(ticket, DiffusionOutput.from_error(InvalidRequestError(str(error))))
            return
        ticket.replica, ticket.chunks_decoded = replica.index, 0
        self._answer(replica, replica.scheduler.take_due())

    def rebalance(self) -> None:
        """An idle replica takes over a request that is still waiting on the busiest one."""
        for idle in self.replicas:
            if idle.health is Health.READY and not idle.scheduler.has_requests():
                others = [
                    r for r in self.replicas if r.scheduler.num_waiting and (r.is_busy or r.health is not Health.READY)
                ]
                busiest = max(others, key=lambda replica: replica.scheduler.backlog, default=None)
                if busiest is not None and (request := busiest.scheduler.give_away_waiting()):
                    self.place(self.tickets[request.request_id], idle)

    def abort(self, tickets: Iterable[Ticket]) -> None:
        for ticket in tickets:
            ticket.is_abandoned = True
            if not ticket.done and ticket.replica is not None:
                replica = self.replicas[ticket.replica]
                replica.scheduler.finish_requests(ticket.request.request_id, Status.FINISHED_ABORTED)
                cycle = replica.running_cycle
                if cycle is not None and not any(self._is_live(replica, id_) for id_ in cycle.scheduled_request_ids):
                    replica.cancel_running_cycle()
                self._answer(replica, replica.scheduler.take_due())

    def account(self, replica: Replica, done: StepDone) -> None:
        output, scheduler = replica.in_flight.popleft(), replica.scheduler
        if output.step_id != done.step_id:
            raise RuntimeError(f"cycle {done.step_id} was answered before cycle {output.step_id}")
        if done.forwards:
            replica.last_cycle_seconds, replica.failures, replica.fruitless_starts = done.seconds, 0, 0
            self.stats.forward_passes += done.forwards
            self.stats.batch_size.add(output.num_scheduled_reqs)
        for entry in done.output.runner_outputs:
            ticket = self.tickets[entry.request_id]
            if entry.finished:
                ticket.result = ticket.result or entry.result
            elif (entry.result or ticket.request.emit_progress) and self._is_live(replica, entry.request_id):
                ticket.report(ticket.step_at(entry.step_index or 0), entry.result)
        replica.decoding |= {id_: time.monotonic() for id_ in done.decoding if self._is_live(replica, id_)}
        self._answer(replica, scheduler.update_from_output(output, done.output, done.loads))
        scheduler.release_pages(done.decoding)

    def account_progress(self, replica: Replica, progress: StepProgress) -> None:
        if self._is_live(replica, progress.request_id):
            ticket = self.tickets[progress.request_id]
            ticket.total_steps = progress.output.total_steps or ticket.total_steps
            ticket.report(progress.output.step, progress.output)

    def account_decode(self, replica: Replica, decoded: DecodeDone) -> None:
        replica.decoding = dict.fromkeys(replica.decoding, time.monotonic())  # the others were waiting for this one
        if replica.scheduler.update_from_decode(decoded.step_id, decoded.output):
            self.tickets[decoded.output.request_id].result = decoded.output.result
            self._answer(replica, replica.scheduler.take_due())

    def evacuate(
        self, replica: Replica, suspects: Collection[str], blamed: Collection[str], cause: str, out_of_memory: bool
    ) -> None:
        """Run a failed replica's requests again. `suspects` were running; those `blamed` are known to be at fault."""
        orphans = replica.scheduler.give_away_all()
        replica.scheduler.initialize(replica.scheduler.capacity)
        for request, status in orphans:
            ticket = self.tickets[request.request_id]
            if request.request_id in suspects:
                self._suspects.add(ticket)
                ticket.workers_lost += len(suspects) == 1
            if status is Status.FINISHED_ABORTED:
                self.end(ticket, DiffusionOutput(aborted=True))
            elif ticket.result is not None:
                self.end(ticket, ticket.result)
            elif request.request_id in blamed:
                if not (out_of_memory and self._retry_with_room(replica, ticket)):
                    self.end(ticket, DiffusionOutput.from_error(GenerationError(cause)))
            elif ticket.workers_lost >= _WORKERS_A_REQUEST_MAY_KILL:
                error = GenerationError(f"this request has twice stopped a worker while running alone: {cause}")
                self.end(ticket, DiffusionOutput.from_error(error))
            else:
                self.place(ticket)

    def end(self, ticket: Ticket, output: DiffusionOutput) -> None:
        request_id = ticket.request.request_id
        del self.tickets[request_id]
        self._suspects.discard(ticket)
        ticket.finish(output)
        outcome = self.stats.count_request(output)
        seconds = time.monotonic() - ticket.accepted_at
        logger.info(
            "request %s %s after %.2f s%s", request_id, outcome, seconds, f": {output.error}" * bool(output.error)
        )

    def _retry_with_room(self, replica: Replica, ticket: Ticket) -> bool:
        """Run a request that ran out of memory once more, if the pool has memory to give it."""
        if ticket.needs_room or ticket.is_abandoned or not replica.scheduler.can_make_room_for(ticket.request):
            return False
        logger.info("request %s is short of memory, so the K/V pool shrinks while it runs", ticket.request.request_id)
        ticket.needs_room = True
        ticket.result = None
        self.place(ticket)
        return True

    def _is_live(self, replica: Replica, request_id: str) -> bool:
        state = replica.scheduler.get_request_state(request_id)
        return state is not None and not state.is_finished()

    def _answer(self, replica: Replica, due: Iterable[str]) -> None:
        for request_id in due:
            state, ticket = replica.scheduler.pop_request_state(request_id), self.tickets[request_id]
            replica.decoding.pop(request_id, None)
            ran_out = state.status is Status.FINISHED_ERROR and ticket.result and ticket.result.out_of_memory
            if ran_out and self._retry_with_room(replica, ticket):
                continue
            if state.status is Status.FINISHED_COMPLETED:
                self.end(ticket, ticket.result or DiffusionOutput())
            else:
                aborted = state.status is Status.FINISHED_ABORTED
                self.end(ticket, DiffusionOutput(aborted=aborted, error=state.error, error_type=state.error_type))
