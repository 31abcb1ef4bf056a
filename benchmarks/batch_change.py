"""What a change of batch costs the host: packing the rows, their position tables, and planning their attention.

The request is a guided Wan video of 1280x720x81, on the simulated GPU so that the device's part is not in the time.
The simulator's own work is, so these are upper bounds.
"""

from __future__ import annotations

import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.common import parser_with
from benchmarks.simulated import simulated_engine
from calotype.bench.report import table
from calotype.runner import collective
from tests.simgpu import published
from tests.simgpu.runners import ShapesOnly


class TimingRunner(ShapesOnly):
    """Repeats the preparation of each forward, and keeps the last one's times."""

    repeats = 0

    @collective
    def set_repeats(self, repeats: int) -> None:
        self.repeats = repeats

    @collective
    def milliseconds(self) -> dict[str, list[float]]:
        return self._samples

    def forward(self, states):
        self._samples: dict[str, list[float]] = {"the request is new": [], "others come or go": []}
        for _ in range(self.repeats):
            states[0].position_tables.clear()
            for samples in self._samples.values():
                self.batch_builder.forget()
                self.kv_backend.get_paged_attention_adapter().invalidate_prepared_batches()
                started = time.perf_counter()
                self._prepare(states)
                samples.append(1000 * (time.perf_counter() - started))
        return super().forward(states)

    def _prepare(self, states) -> None:
        transformer = self.native["transformer"]
        with self.batch_builder.build(self.batch_builder.rows(states), transformer) as batch:
            for layer in transformer.attention_layers:
                batch.attention.prepared(layer)


def main() -> None:
    args = parser_with(__doc__, repeats=21).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = published.write_published("wan-1.3b", Path(scratch, "wan"))
        with simulated_engine(folder, diffusion_model_runner_cls="benchmarks.batch_change.TimingRunner") as client:
            client.collective_rpc("set_repeats", args=(args.repeats,))
            client.generate("a fox", height=720, width=1280, num_inference_steps=1, output_type="latent")
            (samples,) = client.collective_rpc("milliseconds")
    rows = [
        {"when": name, "median ms": statistics.median(own), "least": min(own), "most": max(own)}
        for name, own in samples.items()
    ]
    print(table(rows))


if __name__ == "__main__":
    main()
