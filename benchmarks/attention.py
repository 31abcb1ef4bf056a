"""Each attention backend in TFLOP/s beside torch's best SDPA backend, then a sweep of the Triton kernel's tiles.

The backends read the prefix from shuffled pages. SDPA is handed all keys already joined, which favours it.
Without a GPU the kernel runs in Triton's interpreter at small sizes: that checks this script and measures nothing.
"""

from __future__ import annotations

import argparse
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.common import median_seconds, parser_with
from calotype.attention import select_backend
from calotype.attention.samples import AttentionSample, AttentionShape
from calotype.attention.selection import fastest_backend
from calotype.attention.tiles import Tiles
from calotype.bench.report import table

K = TypeVar("K")

_SDPA_BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
_SWEEP = [
    Tiles(queries, keys, warps, stages)
    for queries, warps in ((64, 4), (128, 8), (256, 8))
    for keys in (32, 64, 128)
    for stages in (2, 3)
    if queries * keys <= 128 * 128
]


class Case:
    """One row of `queries` fresh tokens that see each other and `prefix` stored ones."""

    def __init__(self, shape: AttentionShape, device: torch.device, queries: int, prefix: int) -> None:
        self.device = device
        self.operations = 4 * shape.heads * shape.head_size * queries * (queries + prefix)
        self.sample = AttentionSample.of_a_step(shape, device, prefix, queries)
        query, *fresh = self.sample.fresh
        key, value = (torch.cat(parts) for parts in zip(self.sample.stored, fresh, strict=True))
        self.dense = [tensor.transpose(0, 1)[None] for tensor in (query.contiguous(), key, value)]

    def error(self, output: Tensor) -> float:
        return (output - F.scaled_dot_product_attention(*self.dense)[0].transpose(0, 1)).abs().max().item()

    def sdpa(self, backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*self.dense)

    def usable_sdpa(self) -> dict[str, Callable[[], Tensor]]:
        usable: dict[str, Callable[[], Tensor]] = {}
        for backend in _SDPA_BACKENDS:
            try:
                with warnings.catch_warnings(action="ignore"):
                    self.sdpa(backend)
            except RuntimeError:  # it has no kernel for this device or shape
                continue
            usable[backend.name.lower()] = functools.partial(self.sdpa, backend)
        return usable

    def rates(self, runs: Mapping[K, Callable[[], Tensor]], repeats: int) -> dict[K, float]:
        """TFLOP/s. On a GPU a sample is some 20 ms of launches, which hides the wait at its end."""
        launches = min(200, max(1, 10**13 // self.operations)) if self.device.type == "cuda" else 1

        def sample(run: Callable[[], Tensor]) -> None:
            for _ in range(launches):
                run()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)

        seconds = median_seconds({name: functools.partial(sample, run) for name, run in runs.items()}, repeats)
        return {name: launches * self.operations / own / 1e12 for name, own in seconds.items()}


def compare(args: argparse.Namespace) -> list[dict[str, Any]]:
    """A row for each length. The share is that of the backend that "auto" takes for a model like Qwen-Image 2.1."""
    device, shape = _device_and_shape(args)
    if device.type == "cuda":
        backend, timings = fastest_backend(shape, device)
        chosen = backend.name
        names = list(timings)
    else:
        chosen = "torch"
        names = ["cudnn", "triton", "triton-tma", "torch"]
    backends = {name: select_backend(name, device, shape.dtype, shape.head_size) for name in names}
    rows = []
    for prefix in (0, args.prefix):
        for queries in args.queries:
            case = Case(shape, device, queries, prefix)
            ours = {name: case.sample.prepare(backend) for name, backend in backends.items()}
            error = max(case.error(run()) for run in ours.values())
            others = case.usable_sdpa()
            rates = case.rates(ours | others, args.repeats)
            best = max(others, key=rates.__getitem__)
            row = {"queries": queries, "prefix": prefix} | {name: rates[name] for name in ours}
            row |= {"best SDPA": rates[best], "which is": best}
            row |= {"auto": chosen, "share of SDPA": rates[chosen] / rates[best], "error": error}
            rows.append(row)
    return rows


def sweep(args: argparse.Namespace) -> list[dict[str, Any]]:
    """At the middle length, fastest first. Tiles that do not fit the GPU are left out."""
    from triton.runtime.errors import OutOfResources  # Triton is imported once TRITON_INTERPRET is settled

    from calotype.attention.triton_backend import TritonBackend

    device, shape = _device_and_shape(args)
    case = Case(shape, device, args.queries[(len(args.queries) - 1) // 2], args.prefix)
    runs, errors = {}, {}
    for tiles in _SWEEP if device.type == "cuda" else _SWEEP[::7]:
        run = case.sample.prepare(TritonBackend(device, shape.head_size, tiles))
        try:
            errors[tiles] = case.error(run())
        except OutOfResources:
            continue
        runs[tiles] = run
    rates = sorted(case.rates(runs, args.repeats).items(), key=lambda item: -item[1])
    return [tiles._asdict() | {"TFLOP/s": rate, "error": errors[tiles]} for tiles, rate in rates]


def _device_and_shape(args: argparse.Namespace) -> tuple[torch.device, AttentionShape]:
    if not torch.cuda.is_available():
        return torch.device("cpu"), AttentionShape(args.heads, args.head_size, torch.float32)
    rows = ((32, 4096), (4128, 4096))
    return torch.device("cuda", 0), AttentionShape(args.heads, args.head_size, torch.bfloat16, rows=rows)


def set_up(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    """Parse the flags, whose defaults suit the device, and turn on the interpreter if there is no GPU."""
    if torch.cuda.is_available():
        lengths = [1024, 4096, 16384, 32768]
        parser = parser_with(__doc__, queries=lengths, prefix=4096, heads=32, head_size=128, repeats=7)
    else:
        os.environ["TRITON_INTERPRET"] = "1"
        parser = parser_with(__doc__, queries=[64, 160], prefix=100, heads=2, head_size=32, repeats=1)
    return parser.parse_args(arguments)


def main() -> None:
    args = set_up()
    on_gpu = torch.cuda.is_available()
    device = f"{torch.cuda.get_device_name()}, bfloat16" if on_gpu else "Triton's interpreter, float32"
    print(f"{device}, {args.heads} heads of {args.head_size}, in TFLOP/s\n")
    print(table(compare(args)), flush=True)
    print(f"Triton's tiles, with a prefix of {args.prefix}\n")
    print(table(sweep(args)))


if __name__ == "__main__":
    main()
