"""The engine's own record of a request. It outlives replicas, so the request can run again."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from calotype.engine.streams import OutputStream
from calotype.outputs import DiffusionOutput
from calotype.request import DiffusionRequest


@dataclass(eq=False)
class Ticket:
    """`request` owns the input handles. A ticket `pinned` to a replica is one of the engine's own."""

    request: DiffusionRequest
    preprocess_seconds: float = 0.0
    pinned: int | None = None
    stream: OutputStream = field(default_factory=OutputStream)
    accepted_at: float = field(default_factory=time.monotonic)
    started_at: float | None = None
    replica: int | None = None
    result: DiffusionOutput | None = None
    done: bool = False
    is_abandoned: bool = False

    workers_lost: int = 0  # while it ran alone
    needs_room: bool = False  # it has run out of memory once

    # A request that runs again repeats its steps and chunks. The caller sees each once.
    chunks_decoded: int = 0
    chunks_sent: int = 0
    steps_sent: int = 0
    total_steps: int = 0

    def __post_init__(self) -> None:
        self.total_steps = self.request.total_steps

    def start(self) -> None:
        if self.started_at is None:
            self.started_at = time.monotonic()
            if self.request.emit_request_lifecycle:
                self.stream.put(DiffusionOutput(finished=False, started=True, total_steps=self.total_steps))

    def wait(self) -> DiffusionOutput:
        """Block until the terminal output, dropping those before it."""
        while not (output := self.stream.get()).finished:
            pass
        return output

    def step_at(self, step_index: int) -> int:
        sampling = self.request.sampling_params
        return self.chunks_decoded * sampling.num_steps + step_index - sampling.step_index

    def report(self, step: int, output: DiffusionOutput | None) -> None:
        """Pass on progress, with the chunk or preview that `output` may hold."""
        if output is not None and output.media is not None:
            self.chunks_decoded += 1
            if self.chunks_decoded <= self.chunks_sent:
                return
            self.chunks_sent += 1
        elif step <= self.steps_sent or not (self.request.emit_progress or (output and output.preview)):
            return
        output = output or DiffusionOutput(finished=False)
        output.finished, output.step, output.total_steps = False, step, self.total_steps
        self.steps_sent = step
        self.stream.put(output)

    def finish(self, output: DiffusionOutput) -> None:
        now, sampling = time.monotonic(), self.request.sampling_params
        output.finished, output.total_steps = True, self.total_steps
        output.step = self.total_steps if output.media is not None else self.steps_sent
        output.seeds, output.settings = sampling.seeds, sampling.arguments()
        if self.request.loras:
            output.settings["lora"] = [[lora.path, lora.scale] for lora in self.request.loras]
        started_at = self.started_at or now
        output.stage_durations |= {
            "preprocess": self.preprocess_seconds,
            "queue": started_at - self.accepted_at,
            "execution": now - started_at,
        }
        self.request.inputs, self.result, self.done = {}, None, True
        self.stream.put(output)
