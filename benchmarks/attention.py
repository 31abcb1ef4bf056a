"""The Triton attention kernel in TFLOP/s beside torch's best SDPA backend, then a sweep of its tiles.

The kernel reads the prefix from shuffled pages. SDPA is handed all keys already joined, which favours it.
Without a GPU the kernel runs in Triton's interpreter at small sizes: that checks this script and measures nothing.
"""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.common import median_seconds, parser_with
from calotype.attention.plan import AttentionMetadata, RowKeys, Segment
from calotype.attention.tiles import Tiles
from calotype.bench.report import table
from calotype.kv import pages_for

K = TypeVar("K")

_PAGE = 64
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

    def __init__(self, device: torch.device, heads: int, head_size: int, queries: int, prefix: int) -> None:
        self.device, self.head_size = device, head_size
        self.operations = 4 * heads * head_size * queries * (queries + prefix)
        noise = functools.partial(torch.randn, device=device, dtype=torch.bfloat16 if device.type == "cuda" else None)
        pages = torch.randperm(max(1, pages_for(prefix, _PAGE)))
        self.fresh, self.cache = noise(3, queries, heads, head_size), noise(len(pages), _PAGE, 2, heads, head_size)
        self.row = RowKeys(0, queries, prefix, prefix, 0, tuple(pages.tolist()))
        stored = self.cache[pages].flatten(0, 1)[:prefix].unbind(1)
        joined = [self.fresh[0], *(torch.cat(parts) for parts in zip(stored, self.fresh[1:], strict=True))]
        self.dense = [tensor.transpose(0, 1)[None] for tensor in joined]

    def kernel(self, tiles: Tiles | None = None) -> Callable[[], Tensor]:
        from calotype.attention.triton_backend import TritonBackend  # once TRITON_INTERPRET is settled

        impl = TritonBackend(self.device, self.head_size, tiles).create_impl(self.head_size**-0.5)
        whole = Segment(0, self.row.query_len, self.row.query_len, causal=False)
        block_table = torch.tensor([self.row.blocks], dtype=torch.int32, device=self.device)
        metadata = AttentionMetadata((self.row,), ((whole,),), block_table)
        return functools.partial(impl.attend, *self.fresh, self.cache, metadata)

    def sdpa(self, backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*self.dense)[0].transpose(0, 1)

    def error(self, output: Tensor) -> float:
        return (output - F.scaled_dot_product_attention(*self.dense)[0].transpose(0, 1)).abs().max().item()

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


def compare(case: Case, repeats: int) -> dict[str, Any]:
    kernel, others = case.kernel(), case.usable_sdpa()
    error = case.error(kernel())
    rates = case.rates({"triton": kernel} | others, repeats)
    best = max(others, key=rates.__getitem__)
    return (
        {"queries": case.row.query_len, "prefix": case.row.num_stored, "triton TFLOP/s": rates["triton"]}
        | {"SDPA TFLOP/s": rates[best], "SDPA backend": best, "share of SDPA": rates["triton"] / rates[best]}
        | {"error": error}
    )


def sweep(case: Case, shapes: list[Tiles], repeats: int) -> list[dict[str, Any]]:
    """Fastest first. Shapes that do not fit the GPU are left out."""
    from triton.runtime.errors import OutOfResources

    kernels, errors = {}, {}
    for tiles in shapes:
        kernel = case.kernel(tiles)
        try:
            errors[tiles], kernels[tiles] = case.error(kernel()), kernel
        except OutOfResources:
            continue
    rates = sorted(case.rates(kernels, repeats).items(), key=lambda item: -item[1])
    return [tiles._asdict() | {"TFLOP/s": rate, "error": errors[tiles]} for tiles, rate in rates]


def main() -> None:
    if torch.cuda.is_available():
        device, name, shapes = torch.device("cuda"), f"{torch.cuda.get_device_name()}, bfloat16", _SWEEP
        lengths = [1024, 2048, 4096, 8192, 16384, 32768]
        parser = parser_with(__doc__, queries=lengths, prefix=4096, heads=32, head_size=128, repeats=7)
    else:
        os.environ["TRITON_INTERPRET"] = "1"
        device, name, shapes = torch.device("cpu"), "Triton's interpreter, float32", _SWEEP[::7]
        parser = parser_with(__doc__, queries=[64, 160], prefix=100, heads=2, head_size=32, repeats=1)
    args = parser.parse_args()
    torch.manual_seed(0)
    case = functools.partial(Case, device, args.heads, args.head_size)
    print(f"{name}, {args.heads} heads of {args.head_size}\n")
    rows = [compare(case(queries, prefix), args.repeats) for prefix in (0, args.prefix) for queries in args.queries]
    print(table(rows), flush=True)
    middle = args.queries[(len(args.queries) - 1) // 2]
    print(f"Tiles at {middle} queries and a prefix of {args.prefix}\n")
    print(table(sweep(case(middle, args.prefix), shapes, args.repeats)))


if __name__ == "__main__":
    main()
