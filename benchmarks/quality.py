"""`quality="fast"` against "exact" on the demo model: time, the checker's pass rates, and PSNR between the two."""

from __future__ import annotations

import math
import random
import statistics
import time

import numpy as np
from PIL import Image

import calotype
from benchmarks.common import parser_with
from calotype.bench.harness import turns
from calotype.bench.report import table
from training.checker import check
from training.scenes import SIZE, TRAINED, Scene


def psnr(picture: Image.Image, reference: Image.Image) -> float:
    ours, exact = (np.asarray(one.convert("RGB"), np.float64) for one in (picture, reference))
    error = np.mean((ours - exact) ** 2)
    return 10 * math.log10(255**2 / error) if error else math.inf


def main() -> None:
    parser = parser_with(__doc__, pictures=100, steps=24, size=SIZE, threads=1)
    parser.add_argument("--model", default="demo", help="default: %(default)s")
    args = parser.parse_args()
    scenes = [Scene(*words) for words in random.Random(0).choices(TRAINED, k=args.pictures)]
    pictures: dict[str, list[Image.Image]] = {"exact": [], "fast": []}
    seconds: dict[str, list[float]] = {quality: [] for quality in pictures}
    call = {"num_inference_steps": args.steps, "height": args.size, "width": args.size}
    # Without caches, so that the second to draw a prompt does not profit from the first.
    with calotype.Client(
        args.model, num_threads=args.threads, enable_prefix_caching=False, encoder_cache_mb=0
    ) as client:
        for quality in pictures:
            client.generate("warm-up", quality=quality, **call)
        for seed, scene in enumerate(scenes):
            for quality in turns(pictures, seed):
                started = time.perf_counter()
                pictures[quality] += client.generate(scene.prompt, seed=seed, quality=quality, **call).images
                seconds[quality].append(time.perf_counter() - started)
    rows = []
    for quality, own in pictures.items():
        verdicts = [check(one, s.shape, s.colour, s.background) for one, s in zip(own, scenes, strict=True)]
        ratios = list(map(psnr, own, pictures["exact"]))
        rows.append(
            {
                "quality": quality,
                "s a picture": statistics.median(seconds[quality]),
                "gain": statistics.median(seconds["exact"]) / statistics.median(seconds[quality]),
                "colours %": 100 * statistics.fmean(verdict.colours_right for verdict in verdicts),
                "shape %": 100 * statistics.fmean(verdict.shape_right for verdict in verdicts),
                "passed %": 100 * statistics.fmean(verdict.passed for verdict in verdicts),
                "median PSNR": statistics.median(ratios),
                "lowest PSNR": min(ratios),
            }
        )
    print(f"{args.pictures} pictures of {args.steps} steps\n\n{table(rows)}")


if __name__ == "__main__":
    main()
