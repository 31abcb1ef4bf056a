"""The planner of a model that does nothing. It is apart from the family because the engine loads no torch."""

from __future__ import annotations

from typing import Any

from calotype.inputs.arguments import Parameter
from calotype.inputs.call import Call
from calotype.inputs.planner import Layout, Planner
from calotype.kv import DiffusionKVRequest


class IdlePlanner(Planner):
    family = "benchmarks.idle_family.IdleFamily"

    def parameters(self) -> dict[str, Parameter]:
        return self.schedule_parameters(steps=4)

    def lay_out(self, call: Call) -> Layout:
        return Layout([DiffusionKVRequest(0, prefix_len=0, target_len=1)])

    def sharded_counts(self) -> tuple[int, tuple[int, ...]]:
        return 1, ()

    def warmup_arguments(self) -> dict[str, Any]:
        return {}
