"""Score a checkpoint with the pixel checker: python -m training.evaluate [CHECKPOINT]"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

import calotype
from training.checker import GOOD_IOU, Verdict, check
from training.scenes import HELD_OUT, SHAPES, SIZE, TRAINED, Scene, article, combinations, draw, pick, random_scene

EDIT_PROMPTS: dict[str, Callable[[Scene], str]] = {
    "colour": lambda scene: f"make it {scene.colour}",
    "background": lambda scene: f"make the background {scene.background}",
    "shape": lambda scene: f"make it {article(scene.shape)}",
}
PLACE_TOLERANCE = 3.0  # pixels by which an edit may move the centre or change the radius

Generate = Callable[[str, int, Image.Image | None], Image.Image]


class Result(NamedTuple):
    asked: Scene
    picture: Image.Image
    verdict: Verdict


def _judge(asked: Scene, picture: Image.Image) -> Result:
    return Result(asked, picture, check(picture, asked.shape, asked.colour, asked.background))


def score_pictures(generate: Generate, seeds: range) -> list[Result]:
    """The shapes take turns, and every fifth picture asks for a held-out combination."""
    results = []
    for seed in seeds:
        options = [c for c in combinations(held_out=seed % 5 == 0) if c[0] == SHAPES[seed % len(SHAPES)]]
        asked = Scene(*pick(np.random.default_rng(seed), options))
        results.append(_judge(asked, generate(asked.prompt, seed, None)))
    return results


def score_edits(generate: Generate, seeds: range, field: str) -> list[tuple[Image.Image, Result]]:
    """References and their edits. A reference is a true drawing for odd seeds, and a generated one for even."""
    pairs = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        old = random_scene(rng)
        reference = draw(old)
        if seed % 2 == 0:
            _, reference, verdict = _judge(old, generate(old.prompt, seed + 10**9, None))
            old = replace(old, x=verdict.seen.x, y=verdict.seen.y, radius=verdict.seen.radius)
        scenes = [Scene(*c, old.x, old.y, old.radius) for c in TRAINED + combinations(held_out=True)]
        changes = [s for s in scenes if [f for f in EDIT_PROMPTS if getattr(s, f) != getattr(old, f)] == [field]]
        asked = pick(rng, changes)
        pairs.append((reference, _judge(asked, generate(EDIT_PROMPTS[field](asked), seed, reference))))
    return pairs


def _in_place(result: Result) -> bool:
    asked, seen = result.asked, result.verdict.seen
    moved, grown = math.hypot(asked.x - seen.x, asked.y - seen.y), abs(asked.radius - seen.radius)
    return moved <= PLACE_TOLERANCE and grown <= PLACE_TOLERANCE


def report(label: str, results: Sequence[Result], edits: bool = False) -> None:
    if not results:
        return
    verdicts = [result.verdict for result in results]
    ious = [verdict.iou for verdict in verdicts]
    print(
        f"{label:<16} n {len(results):>3}  colours {sum(v.colours_right for v in verdicts):>3}"
        f"  shape {sum(v.shape_right for v in verdicts):>3}  IoU>={GOOD_IOU} {sum(i >= GOOD_IOU for i in ious):>3}"
        f"  all three {sum(v.passed for v in verdicts):>3}  mean IoU {np.mean(ious):.3f}  lowest {min(ious):.3f}"
        + (f"  in place {sum(map(_in_place, results)):>3}" if edits else ""),
        flush=True,
    )


def contact_sheet(pictures: Sequence[Image.Image], columns: int = 10, gap: int = 4) -> Image.Image:
    pitch = pictures[0].width + gap
    sheet = Image.new("RGB", (columns * pitch + gap, math.ceil(len(pictures) / columns) * pitch + gap), "grey")
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (gap + index % columns * pitch, gap + index // columns * pitch))
    return sheet


def drawing_with(client: calotype.Client, **arguments: object) -> Generate:
    return lambda prompt, seed, reference: client.generate(prompt, seed=seed, image=reference, **arguments).images[0]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m training.evaluate", description="Score a demo checkpoint.")
    parser.add_argument("checkpoint", nargs="?", default="demo")
    parser.add_argument("--pictures", type=int, default=200)
    parser.add_argument("--edits", type=int, default=40, help="of each kind (default: 40)")
    parser.add_argument("--first-seed", type=int, default=10000)
    parser.add_argument("--steps", type=int, help="default: the checkpoint's")
    parser.add_argument("--guidance", type=float, help="default: the checkpoint's")
    parser.add_argument("--size", type=int, default=SIZE, help=f"edits are scored only at {SIZE}")
    parser.add_argument("--sheet", type=Path, default=Path("out/scores.png"), help="the first pictures and edits")
    args = parser.parse_args()
    if args.pictures < 1:
        parser.error("--pictures must be at least 1")
    settings = {"num_inference_steps": args.steps, "true_cfg_scale": args.guidance, "output_resolution": args.size}
    with calotype.Client(args.checkpoint) as client:
        generate = drawing_with(client, **settings)
        results = score_pictures(generate, range(args.first_seed, args.first_seed + args.pictures))
        report("all", results)
        report("trained", [r for r in results if (r.asked.shape, r.asked.colour) not in HELD_OUT])
        report("held out", [r for r in results if (r.asked.shape, r.asked.colour) in HELD_OUT])
        for shape in SHAPES:
            report(shape, [r for r in results if r.asked.shape == shape])
        shown = [result.picture for result in results[:60]]
        for index, field in enumerate(EDIT_PROMPTS if args.size == SIZE else ()):
            first = args.first_seed + args.pictures + index * args.edits
            pairs = score_edits(generate, range(first, first + args.edits), field)
            report(f"edit {field}", [result for _, result in pairs], edits=True)
            shown += [picture for reference, result in pairs[:5] for picture in (reference, result.picture)]
    args.sheet.parent.mkdir(parents=True, exist_ok=True)
    contact_sheet(shown).save(args.sheet)
    print(f"wrote {args.sheet}")


if __name__ == "__main__":
    main()
