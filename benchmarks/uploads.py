"""Fill a server's queue with 48-megapixel uploads, and watch its memory and a small request from another caller.

Memory is that of all its processes together: their private pages, and the shared memory that any of them holds.
"""

from __future__ import annotations

import contextlib
import io
import json
import statistics
import sys
import threading
import time
from collections import Counter, defaultdict

import psutil
from PIL import Image

from benchmarks.common import memory_mib, parser_with
from benchmarks.rig import Rig

_SMALL = json.dumps({"prompt": "a star", "size": "64x64", "num_inference_steps": 1, "priority": 1}).encode()


class Watch:
    """Another caller, who sends a small request each second and notes the server's memory in between."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._server = psutil.Process(rig.server.pid)
        self._answers: dict[str, list[tuple[int, float]]] = defaultdict(list)
        self._memory = [memory_mib(self._server)]

    def ask(self, phase: str) -> None:
        started = time.perf_counter()
        status, _ = self._rig.ask("/v1/images/generations", _SMALL)
        self._answers[phase].append((status, time.perf_counter() - started))
        for _ in range(10):
            self._memory.append(memory_mib(self._server))
            time.sleep(0.1)

    def report(self) -> None:
        memory = self._memory
        print(f"memory: {memory[0]:.0f} MiB idle, {max(memory):.0f} at the peak, {memory[-1]:.0f} at the end")
        for phase, answers in self._answers.items():
            statuses, seconds = zip(*answers, strict=True)
            times = f"{statistics.median(seconds):.2f} s at the median and {max(seconds):.2f} s at worst"
            print(f"small requests {phase}: {dict(Counter(statuses))} in {times}")


def main() -> int:
    parser = parser_with(__doc__, uploads=1100)
    parser.add_argument("--model", default="demo", help="default: %(default)s")
    parser.add_argument("--flags", default="", help="further flags for `calotype serve`")
    args = parser.parse_args()
    photo = io.BytesIO()
    Image.linear_gradient("L").resize((8000, 6000)).save(photo, "PNG")
    statuses: Counter[int] = Counter()

    def upload() -> None:
        with contextlib.suppress(OSError):  # the server is ended while they wait
            status, _ = rig.upload(photo.getvalue(), prompt="a circle", num_inference_steps=1000, n=4)
            statuses[status] += 1

    def queued() -> int:
        stats = rig.client.stats()
        return stats["running"] + stats["waiting"]

    with Rig(args.model, args.flags) as rig:
        watch = Watch(rig)
        for _ in range(args.uploads):
            threading.Thread(target=upload, daemon=True).start()
        watch.ask("right behind the uploads")
        while queued() + statuses.total() < args.uploads:
            watch.ask("while they are decoded")
        held = rig.client.stats()["held_bytes"] / 2**20
        print(f"{queued()} uploads are queued and hold {held:.0f} MiB; the others got {dict(statuses)}")
        for _ in range(30):
            watch.ask("once they are queued")
    watch.report()
    return 0


if __name__ == "__main__":
    sys.exit(main())
