"""The matrix-rate limit: the least time in which a device could do a request's matrix work."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from calotype.bench.noise import spread
from calotype.bench.workloads import Flops, Request

COUNTED = (
    "The share of the limit is the time that the request's counted FLOPs would take at the best rate of a large matrix "
    "product in this run, over the request's whole time. Counted are the matrix products, convolutions and attention "
    "(as if unmasked) of stock diffusers' denoiser, so a contender that skips some of them can pass 1. The encoders "
    "and the VAE take time and are not counted."
)


class Units(NamedTuple):
    """What a contender computes with: the dtypes of its products and of its attention, and how many devices."""

    products: str
    attention: str
    devices: int = 1


class Limit:
    """For one workload. `count` runs a request on a peer, and `rate` times a large product of a dtype."""

    def __init__(
        self, units: Mapping[str, Units], count: Callable[[Request], Flops], rate: Callable[[str], float]
    ) -> None:
        self._units = units
        self._count = count
        self._rate = rate
        self._flops = Flops(0, 0)
        self._rates: dict[str, list[float]] = defaultdict(list)

    def count(self, request: Request) -> None:
        self._flops = self._count(request)

    def sample(self) -> None:
        """Called once a repeat, so that the rate is that of the same minutes as the requests."""
        for dtype in sorted({dtype for own in self._units.values() for dtype in (own.products, own.attention)}):
            self._rates[dtype].append(self._rate(dtype))

    def least_seconds(self, contender: str) -> float:
        units = self._units[contender]
        products = self._flops.products / max(self._rates[units.products])
        attention = self._flops.attention / max(self._rates[units.attention])
        return (products + attention) / units.devices

    def figures(self) -> dict[str, Any]:
        rates = {dtype: {"best": max(own), "spread": spread(own)} for dtype, own in self._rates.items()}
        return {"product_flops": self._flops.products, "attention_flops": self._flops.attention, "flops_per_s": rates}
