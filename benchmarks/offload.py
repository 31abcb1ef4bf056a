"""A 1024 px Qwen-Image 2.1 step with blocks offloaded, beside its copies alone and its arithmetic alone.

Without a GPU only the arithmetic runs, at a small size, which checks this script and measures nothing.
"""

from __future__ import annotations

import statistics
import time
from typing import Any

import torch

import calotype
from calotype.bench.models import open_model
from calotype.bench.report import table
from calotype.memory.host import pinned_empty
from calotype.memory.plan import GIB

_SMALL_BUDGET = 14 * GIB  # which leaves some blocks on the GPU
_FEW_STEPS = 2
_MANY_STEPS = 8


def compare() -> list[dict[str, Any]]:
    """A row for each of two placements. Times are in milliseconds."""
    if not torch.cuda.is_available():
        _measure("bench:qwen-image-2.1", side=64)
        return []
    rate = _upload_rate()
    free, total = torch.cuda.mem_get_info()
    arithmetic, _, _ = _measure(offload="encoders")
    rows = []
    for options in ({"offload": "blocks"}, {"gpu_memory_utilization": (total - free + _SMALL_BUDGET) / total}):
        step, blocks, moved = _measure(**options)
        copies = 1000 * moved / rate
        times = {
            "step": step,
            "copies": copies,
            "arithmetic": arithmetic,
            "of the slower": step / max(copies, arithmetic),
        }
        rows.append({"streamed blocks": blocks} | times)
    return rows


def _measure(model: str = "random:qwen-image-2.1", side: int = 1024, **options: Any) -> tuple[float, int, float]:
    """A step's milliseconds, and the blocks and bytes that it streams."""
    with open_model(model, options) as (checkpoint, options), calotype.Client(checkpoint.path, **options) as client:

        def seconds(steps: int) -> float:
            started = time.perf_counter()
            client.generate("a red fox", height=side, width=side, num_inference_steps=steps, output_type="latent")
            return time.perf_counter() - started

        seconds(_FEW_STEPS)
        extra = statistics.median(seconds(_MANY_STEPS) - seconds(_FEW_STEPS) for _ in range(3))
        streamed = client.stats()["memory_plan"].get("streamed_blocks", 0)
        block_bytes = (
            client.collective_rpc("weight_bytes")[0]["blocks"] / checkpoint.config("transformer")["num_layers"]
        )
    return 1000 * extra / (_MANY_STEPS - _FEW_STEPS), streamed, streamed * block_bytes


def _upload_rate() -> float:
    """Bytes a second, from pinned memory to an idle GPU."""
    source = pinned_empty(torch.Size([GIB // 2]), torch.uint8).zero_()
    times = []
    for _ in range(6):
        started = time.perf_counter()
        source.cuda()
        times.append(time.perf_counter() - started)
    torch.cuda.empty_cache()
    return source.nbytes / min(times)


if __name__ == "__main__":
    rows = compare()
    print(table(rows) if rows else "there is no GPU, so nothing was measured")
