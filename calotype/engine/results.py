"""Taking over the memory of what workers report, and charging it to the client that has yet to collect it."""

import functools

from calotype.engine.budget import Budget
from calotype.engine.executor import Executor, WorkerProcess
from calotype.engine.output_processor import OutputProcessor
from calotype.engine.replica import Replica
from calotype.engine.router import RequestRouter
from calotype.errors import QueueFullError, describe, is_shortage
from calotype.ipc import messages
from calotype.ipc.messages import FromWorker, Reply
from calotype.outputs import DiffusionOutput, handles_of
from calotype.scheduler import DiffusionRequestStatus


class ResultAdopter:
    """If there is no room for a result, its request or call fails. The worker is not at fault, and runs on."""

    def __init__(self, executor: Executor, budget: Budget, outputs: OutputProcessor, router: RequestRouter) -> None:
        self._executor = executor
        self._budget = budget
        self._trackers = outputs.trackers
        self._router = router

    def adopt(self, replica: Replica, worker: WorkerProcess, message: FromWorker) -> None:
        """Put the engine's own handles in `message`. Raises `StaleHandleError` if the worker has died."""
        if isinstance(message, Reply):
            self._adopt_reply(worker, message)
        for request_id, output in messages.outputs_in(message).items():
            try:
                output.replace_handles(functools.partial(self._executor.adopt, worker))
                self._charge(request_id, output)
            except (OSError, QueueFullError) as error:
                if isinstance(error, OSError) and not is_shortage(error):
                    raise
                output.media = output.preview = None
                self._router.stop(replica, request_id, DiffusionRequestStatus.FINISHED_ERROR, _explain(error))

    def _adopt_reply(self, worker: WorkerProcess, reply: Reply) -> None:
        adopted = []
        for handle in reply.handles:  # all of them even after a failure, so that the worker lets go of each
            try:
                adopted.append(self._executor.adopt(worker, handle))
            except OSError as error:
                if not is_shortage(error):
                    raise
                reply.error = _explain(error)
        reply.handles = [] if reply.error else adopted

    def _charge(self, request_id: str, output: DiffusionOutput) -> None:
        tracker = self._trackers.get(request_id)
        client = tracker.request.client_id if tracker else None
        if client is None:  # the program that hosts the engine owns its results at once
            return
        if output.preview is not None and client in self._budget.backlogged_clients():
            output.preview = None
        for handle in handles_of(output):
            self._budget.check_result(client)
            self._budget.add_result(client, handle)


def _explain(error: Exception) -> str:
    return f"the engine has no room for the result: {describe(error)}"
