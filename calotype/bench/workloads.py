"""The workloads: which requests arrive, and when."""

import dataclasses
import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from PIL import Image

POISSON_LOAD = 0.8


@dataclass(frozen=True)
class Request:
    """Plain values, so that it can be sent to a peer. `arrival` is seconds into the run.

    `references` and `first_frame` are the seeds of pictures.
    """

    seed: int
    arguments: dict[str, Any]
    references: tuple[int, ...] = ()
    arrival: float = 0.0
    is_timed: bool = True
    first_frame: int | None = None

    def call(self) -> dict[str, Any]:
        """The pipeline's arguments."""
        if self.first_frame is not None:
            return self.arguments | {"image": _picture(self.first_frame, self.arguments["width"])}
        if not self.references:
            return self.arguments
        return self.arguments | {"image": [_picture(seed, self.arguments["width"]) for seed in self.references]}


def _picture(seed: int, side: int) -> Image.Image:
    blotches = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    return Image.fromarray(blotches).resize((side, side), Image.Resampling.BICUBIC)


def sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.perf_counter()))


PeerOrder = list[Request] | Request | Literal["sleep", "wake_up"]
"""A list is served, and a lone request has its FLOPs counted."""


@dataclass(frozen=True)
class Flops:
    products: int
    attention: int


@dataclass(frozen=True)
class PeerReply:
    """When each of a line of requests finished. The outputs are in the peer's file."""

    finished: list[float]
    peak_gpu_mb: float
    gpu: str | None
    compiled_graphs: int


@dataclass(frozen=True)
class Overrides:
    """`scale` multiplies every side. The others replace the workloads' own values."""

    scale: float = 1.0
    sizes: Sequence[int] = ()
    steps: int | None = None
    frames: int | None = None
    requests: int | None = None
    repeats: int | None = None


@dataclass(frozen=True)
class Workload:
    """Each call of `draw` gives the same work with new prompts, seeds and references, so that no run warms the next."""

    name: str
    draw: Callable[[], list[Request]]
    repeats: int


class Workloads:
    """`accepted` names the model's arguments, and `defaults` are its checkpoint's. `animates` is for image-to-video."""

    def __init__(
        self, overrides: Overrides, accepted: Sequence[str], defaults: dict[str, Any], *, animates: bool = False
    ) -> None:
        self._animates = animates
        self._overrides = overrides
        self._accepted = accepted
        self._defaults = defaults
        self._serials = itertools.count(1)

    def request(self, side: int, steps: int, references: tuple[int, ...] = ()) -> Request:
        # The serial comes first, so that no page of text is shared, and has one length, so that nothing recompiles.
        serial = next(self._serials)
        arguments = self._defaults | {"prompt": f"{serial:05} red foxes in the snow", "output_type": "np"}
        arguments |= {"height": side, "width": side, "num_inference_steps": steps}
        if "output_resolution" in self._accepted:
            arguments["output_resolution"] = side
        frames = self._overrides.frames or 17
        if "num_frames" in self._accepted:
            arguments["num_frames"] = frames
        if "chunk_partition" in self._accepted:
            arguments["chunk_partition"] = _chunks(frames)
        if "negative_prompt" in self._accepted and ("num_frames" in arguments or "negative_prompt" in arguments):
            arguments["negative_prompt"] = f"{serial:05} blurred"  # the default one would be a cache hit
        return Request(serial, arguments, references, first_frame=serial if self._animates else None)

    def first(self) -> Request:
        """The request that ends a start-up."""
        return self._scaled(128, 4)

    def _side(self, side: int) -> int:
        return max(64, 32 * round(side * self._overrides.scale / 32))

    def _steps(self, steps: int) -> int:
        return self._overrides.steps or steps

    def _scaled(self, side: int, steps: int, references: tuple[int, ...] = ()) -> Request:
        return self.request(self._side(side), self._steps(steps), references)

    def build(self, name: str, seconds_for: Callable[[Callable[[], Request]], float]) -> Iterator[Workload]:
        """`seconds_for` measures the reference's time for a kind of request, which sets the arrivals."""
        count = self._overrides.requests
        repeats = self._overrides.repeats
        if name in ("single", "video"):
            usual = (256, 512) if name == "single" else (128,)
            for side in self._overrides.sizes or dict.fromkeys(map(self._side, usual)):
                yield Workload(f"{name}-{side}", self._alone(side), repeats or 5)
        elif name == "small":
            yield Workload(name, lambda: [self._scaled(64, 8) for _ in range(count or 32)], repeats or 3)
        elif name == "edits":
            yield Workload(name, lambda: self._edits(count or 8), repeats or 3)
        elif name == "overtake":
            delay = seconds_for(lambda: self.request(self._side(512), max(2, self._steps(40) // 10)))
            yield Workload(name, lambda: self._overtake(delay), repeats or 3)
        else:
            small = seconds_for(lambda: self._scaled(128, 4))
            large = seconds_for(lambda: self._scaled(384, 20))
            yield Workload(name, lambda: self._poisson(count or 40, small, large), repeats or 1)

    def _alone(self, side: int) -> Callable[[], list[Request]]:
        return lambda: [self.request(side, self._steps(8))]

    def _edits(self, count: int) -> list[Request]:
        references = tuple(itertools.islice(self._serials, 3))
        return [self._scaled(256, 4, references) for _ in range(count)]

    def _overtake(self, delay: float) -> list[Request]:
        long = dataclasses.replace(self._scaled(512, 40), is_timed=False)
        short = dataclasses.replace(self._scaled(128, 4), arrival=delay)
        return [long, short]

    def _poisson(self, count: int, small_seconds: float, large_seconds: float) -> list[Request]:
        """Given their number, Poisson arrivals are uniform. So the mix and the load are exact even in a short run."""
        chance = random.Random(0)
        large = round(0.2 * count)
        kinds = chance.sample([(384, 20), (128, 4)], count, counts=[large, count - large])
        duration = (large * large_seconds + (count - large) * small_seconds) / POISSON_LOAD
        arrivals = sorted(chance.uniform(0, duration) for _ in kinds)
        return [dataclasses.replace(self._scaled(*kind), arrival=at) for kind, at in zip(kinds, arrivals, strict=True)]


def _chunks(frames: int) -> list[int]:
    """Latent frames as the published AnyFlow divides its 81 frames: one, then three at a time."""
    rest = (frames - 1) // 4
    return [1, *(min(3, rest - start) for start in range(0, rest, 3))]


def warm_up(requests: Sequence[Request]) -> list[Request]:
    """Two steps of up to two requests of each size, all at once."""
    by_size: dict[int, list[Request]] = {}
    for request in requests:
        brief = dataclasses.replace(request, arguments=request.arguments | {"num_inference_steps": 2}, arrival=0.0)
        by_size.setdefault(request.arguments["width"], []).append(brief)
    return [request for alike in by_size.values() for request in alike[:2]]
