"""Running a stage so that a failure costs only its own requests, and all ranks of the replica agree on which."""

from collections.abc import Callable, Sequence

from calotype.models.base.state import DiffusionRequestState, consume_pipeline_stage_durations, merge_stage_durations
from calotype.runner import device as devices
from calotype.runner.background import BackgroundDecoder
from calotype.runner.faults import Fault
from calotype.runner.model_runner import DiffusionModelRunner
from calotype.runner.parallel import CollectiveError, OutOfStepError
from calotype.runner.requests import StepReport
from calotype.runner.rows import Predictions
from calotype.runner.timing import StageTimer

State = DiffusionRequestState


class ForwardFailedAloneError(RuntimeError):
    """Other ranks are stuck in the forward that failed here, so the replica must restart."""

    def __init__(self, fault: Fault, states: Sequence[State], about_weights: str) -> None:
        self.out_of_memory = fault.out_of_memory
        if fault.out_of_memory and len(states) > 1:  # each of them may well fit alone
            super().__init__(fault.message)
            self.blamed = []
        else:
            super().__init__(fault.output(states[0].sampling, about_weights).error)
            self.blamed = [state.request_id for state in states]


class StageGuard:
    def __init__(self, runner: DiffusionModelRunner, background: BackgroundDecoder) -> None:
        self._runner = runner
        self._background = background

    def each(
        self,
        states: Sequence[State],
        stage: str,
        work: Callable[[State], None],
        report: StepReport,
        *,
        repeatable: bool = False,
    ) -> list[State]:
        """Do `work` for each request. One that fails on any rank fails on all. Returns the others.

        If `repeatable` work runs out of memory, it is tried again with all the memory that can be freed.
        """
        if not states:
            return []
        faults: dict[str, Fault] = {}
        # A step's time counts in full for all that share it.
        groups = [states] if stage == "denoise" else [[state] for state in states]
        for timed in groups:
            timer = StageTimer(stage, self._runner.device)
            for state in timed:
                fault = self._attempt(work, state, stage)
                if fault is not None and fault.out_of_memory and repeatable:
                    fault = self._repeat(work, state, stage)
                if fault is not None:
                    faults[state.request_id] = fault
            self._charge([] if stage == "decode" else timed, timer)  # a decode times itself, on either thread
        for of_rank in reversed(self._runner.grid.control.gather_values(faults)):  # so the lowest rank's stands
            for request_id, fault in of_rank.items():
                faults[request_id] = Fault(*fault)
        if not faults:
            return list(states)
        for state in states:
            if state.request_id in faults:
                report.fail(state, faults[state.request_id])
        return [state for state in states if state.request_id not in faults]

    def forward(self, states: Sequence[State]) -> Predictions | Fault:
        """This rank's predictions or, if the forward failed on any rank, the fault."""
        fault = None
        timer = StageTimer("denoise", self._runner.device)
        try:
            predictions = self._runner.forward(states)
        except CollectiveError:
            raise
        except Exception as error:
            fault = Fault.of(error, "denoise", self._runner.rank)
        try:
            agreed = self._runner.grid.agree_on_forward(fault)
        except OutOfStepError:
            assert fault is not None
            about_weights = self._runner.residency.explain_shortage(states[0].request_id)
            raise ForwardFailedAloneError(fault, states, about_weights) from None
        if agreed is not None:
            return Fault(*agreed)
        self._charge(states, timer)
        return predictions

    def _attempt(self, work: Callable[[State], None], state: State, stage: str) -> Fault | None:
        try:
            work(state)
        except CollectiveError:
            raise
        except Exception as error:
            return Fault.of(error, stage, self._runner.rank)
        return None

    def _repeat(self, work: Callable[[State], None], state: State, stage: str) -> Fault | None:
        with self._background.paused():
            self._runner.family.clear_caches()
            devices.release_cached_memory(self._runner.device)
            fault = self._attempt(work, state, stage)
            while fault and fault.out_of_memory and self._runner.residency.give_way(state.request_id):
                fault = self._attempt(work, state, stage)
        return fault

    def _charge(self, states: Sequence[State], timer: StageTimer) -> None:
        """Charge a stage in full to each of `states`, with whatever finer stages the family recorded in it."""
        timer.charge(states)
        if finer := consume_pipeline_stage_durations(self._runner.family):
            for state in states:
                merge_stage_durations(state, finer)
