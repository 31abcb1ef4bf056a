"""Fill a server's queue with 48-megapixel uploads, and watch its memory and a small request from another caller.

Memory is that of all its processes together: their private pages, and the shared memory that any of them holds.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import statistics
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
from PIL import Image

from benchmarks.common import parser_with
from benchmarks.rig import Rig

_SMALL = json.dumps({"prompt": "a star", "size": "64x64", "num_inference_steps": 1, "priority": 1}).encode()


def memory_mib(server: psutil.Process) -> float:
    private = 0
    shared = {}
    for process in (server, *server.children(recursive=True)):
        info = process.memory_info()
        private += info.rss - info.shared
        for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(OSError):  # it has just been closed
                if "memfd:" in os.readlink(descriptor):
                    status = descriptor.stat()
                    shared[status.st_ino] = status.st_blocks * 512
    return (private + sum(shared.values())) / 2**20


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
            statuses[rig.upload(photo.getvalue(), prompt="a circle", num_inference_steps=1000)[0]] += 1

    with Rig(args.model, args.flags) as rig:
        server = psutil.Process(rig.server.pid)
        memory = [memory_mib(server)]
        answers = []
        for _ in range(args.uploads):
            threading.Thread(target=upload, daemon=True).start()
        taken_in = 0
        while taken_in < args.uploads:
            started = time.perf_counter()
            status, _ = rig.ask("/v1/images/generations", _SMALL)
            answers.append((time.perf_counter() - started, status))
            for _ in range(10):
                memory.append(memory_mib(server))
                time.sleep(0.1)
            stats = rig.client.stats()
            queued = stats["running"] + stats["waiting"]
            taken_in = queued + statuses.total()
    seconds = [duration for duration, _ in answers]
    print(
        f"{queued} uploads are queued and hold {stats['held_bytes'] / 2**20:.0f} MiB; the others got {dict(statuses)}"
    )
    print(f"memory: {memory[0]:.0f} MiB idle, {max(memory):.0f} at the peak, {memory[-1]:.0f} at the end")
    print(f"small requests: {dict(Counter(status for _, status in answers))}", end=" ")
    print(f"in {statistics.median(seconds):.2f} s at the median and {max(seconds):.2f} s at worst")
    return 0


if __name__ == "__main__":
    sys.exit(main())
