"""What a change of batch costs the host: packing the rows, their position tables, and planning their attention.

The request is a guided Wan video of 1280x720x81, on the simulated GPU. The simulator takes far longer over a call to
the device than a real launch does, so those calls are counted and their time is given apart.
"""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.common import parser_with
from benchmarks.simulated import simulated_engine
from calotype.bench.report import table
from calotype.models import DiffusionRequestState
from calotype.runner import collective
from tests.simgpu import dispatch, published
from tests.simgpu.runners import ShapesOnly


class DeviceCalls:
    """Stands in for the simulator's `dispatch`, and times the calls that give a tensor on the device."""

    def __init__(self) -> None:
        self.count = 0
        self.seconds = 0.0
        self._dispatch = dispatch.dispatch

    def __call__(self, *arguments: Any) -> Any:
        count, seconds = self.count, self.seconds  # one call may be made of others
        started = time.perf_counter()
        result = self._dispatch(*arguments)
        if isinstance(result, dispatch.SimTensor):
            self.count = count + 1
            self.seconds = seconds + time.perf_counter() - started
        return result


class TimingRunner(ShapesOnly):
    """Prepares the next forward several times."""

    _repeats = 0

    @collective
    def set_repeats(self, repeats: int) -> None:
        self._repeats = repeats

    @collective
    def samples(self) -> dict[str, list[dict[str, float]]]:
        return self._samples

    def forward(self, states: Sequence[DiffusionRequestState]) -> Any:
        self._samples: dict[str, list[dict[str, float]]] = {"its first step": [], "another comes or goes": []}
        for _ in range(self._repeats):
            states[0].position_tables.clear()
            for samples in self._samples.values():
                samples.append(self._prepare_anew(states))
        return super().forward(states)

    def _prepare_anew(self, states: Sequence[DiffusionRequestState]) -> dict[str, float]:
        transformer = self.native["transformer"]
        self.batch_builder.forget()
        self.kv_backend.get_paged_attention_adapter().invalidate_prepared_batches()
        with mock.patch.object(dispatch, "dispatch", DeviceCalls()) as device:
            started = time.perf_counter()
            with self.batch_builder.build(self.batch_builder.rows(states), transformer) as batch:
                for layer in transformer.attention_layers:
                    batch.attention.prepared(layer)
            host = time.perf_counter() - started - device.seconds
        return {"host ms": 1000 * host, "device calls": device.count, "simulator ms": 1000 * device.seconds}


def main() -> None:
    args = parser_with(__doc__, repeats=21).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = published.write_published("wan-1.3b", Path(scratch, "wan"))
        with simulated_engine(folder, diffusion_model_runner_cls="benchmarks.batch_change.TimingRunner") as client:
            client.collective_rpc("set_repeats", args=(args.repeats,))
            client.generate("a fox", height=720, width=1280, num_inference_steps=1, output_type="latent")
            (samples,) = client.collective_rpc("samples")
    rows = []
    for when, own in samples.items():
        medians = {name: statistics.median(sample[name] for sample in own) for name in own[0]}
        host = [sample["host ms"] for sample in own]
        rows.append({"when": when} | medians | {"least host ms": min(host), "most host ms": max(host)})
    print(table(rows))


if __name__ == "__main__":
    main()
