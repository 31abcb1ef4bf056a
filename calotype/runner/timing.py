"""Charging the time of a stage to the requests that it served."""

import time
from collections.abc import Sequence

import torch

from calotype.models.base.state import DiffusionRequestState, TimedStage, merge_stage_durations


class StageTimer:
    """Starts when it is made. On a GPU the host runs ahead of the work, so there two events do the timing."""

    def __init__(self, stage: str, device: torch.device) -> None:
        self._stage = stage
        self._started = time.perf_counter()
        self._start_event = _record_event() if device.type == "cuda" else None

    def charge(self, states: Sequence[DiffusionRequestState]) -> None:
        """End the stage, and charge all of it to each of `states`. This never waits for the device."""
        if self._start_event is None:
            seconds = time.perf_counter() - self._started
            for state in states:
                state.stage_durations[self._stage] = state.stage_durations.get(self._stage, 0.0) + seconds
            return
        interval = TimedStage(self._stage, self._start_event, _record_event())
        for state in states:
            state.unread_timers.append(interval)


def read_timers(state: DiffusionRequestState) -> None:
    """Wait until the device has done a request's stages so far, and add their times to its durations."""
    if state.unread_timers:
        state.unread_timers[-1].end.synchronize()
    for stage, start, end in state.unread_timers:
        merge_stage_durations(state, {stage: start.elapsed_time(end) / 1000})
    state.unread_timers = []


def _record_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
