"""The worker's side of `tests.support.faults`."""

import json
import os
import signal
import time
import weakref
from pathlib import Path

import torch

from calotype.runner import DiffusionModelRunner, collective
from tests.support.runners import MeasuringRunner


class FaultyRunner(DiffusionModelRunner):
    ballast = weakref.WeakSet()  # noqa: RUF012
    is_spoilt = False

    def check_device(self):
        if self.is_spoilt:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def load_model(self, checkpoint, announce):
        self._enter("load", [])
        return super().load_model(checkpoint, announce)

    def encode(self, state, inputs):
        self._enter("encode", [state])
        return super().encode(state, inputs)

    def forward(self, states):
        self._enter("step", states)
        return super().forward(states)

    def decode(self, state):
        self._enter("decode", [state])
        return super().decode(state)

    def generate(self, states, inputs, on_step):
        def step(done, total):
            self._enter("step", states)
            on_step(done, total)

        self._enter("generate", states)
        return super().generate(states, inputs, step)

    @collective
    def held(self):
        """The requests that this rank has state for, and the tensors that failed stages still keep alive."""
        return {"states": len(self.states), "ballast": len(self.ballast)}

    @collective
    def die(self):
        os._exit(7)

    def _enter(self, stage, states):
        folder, prompts = Path(self.od_config.profile_dir), [state.prompt for state in states]
        _append(folder / "log", json.dumps({"stage": stage, "prompts": prompts, "rank": self.rank}))
        for path in folder.glob("*.order"):
            try:
                order = json.loads(path.read_text())
            except FileNotFoundError:
                continue
            if order["stage"] != stage or order["rank"] not in (None, self.rank):
                continue
            if order["prompt"] not in (None, *prompts) or 0 < len(states) <= order["above"]:
                continue
            turn = _append(path.with_suffix(".seen"), "") - order["after"]
            if turn > 0 and (order["times"] is None or turn <= order["times"]):
                _append(path.with_suffix(".struck"), str(os.getpid()))
                self._obey(order["action"], path, states)

    def _obey(self, action, order, states):
        match action:
            case "raise":
                raise RuntimeError("injected fault")
            case "spoil the device":
                self.is_spoilt = True
                self.check_device()
            case "raise surrogate":
                raise RuntimeError("injected fault in the file \udcff")
            case "run out of memory":
                ballast = torch.ones(1024)
                self.ballast.add(ballast)
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB")
            case "exit":
                os._exit(7)
            case "hang":
                time.sleep(3600)
            case "ignore SIGTERM":
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
            case "wait":
                while order.exists():
                    time.sleep(0.01)
            case "spoil":
                states[0].latents = states[0].latents * torch.inf
            case _:
                raise NotImplementedError(action)


class FaultyMeasuringRunner(FaultyRunner, MeasuringRunner):
    pass


def _append(path, line):
    """Returns the size of the file."""
    with path.open("a") as file:
        file.write(line + "\n")
        return file.tell()
