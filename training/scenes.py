"""The pictures that the demo model knows: one upright shape on a plain background."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageDraw

T = TypeVar("T")

SIZE = 128
COLOURS = {
    "red": (220, 45, 45),
    "orange": (245, 140, 30),
    "yellow": (245, 220, 50),
    "green": (45, 170, 75),
    "blue": (45, 95, 220),
    "purple": (145, 60, 185),
    "white": (242, 242, 242),
    "black": (24, 24, 28),
}
SHAPES = ("circle", "square", "triangle", "star")
# No training stage sees these (shape, colour) pairs, in a picture or in a prompt.
HELD_OUT = (("circle", "purple"), ("square", "orange"), ("triangle", "white"), ("star", "blue"))
RADII = (0.24 * SIZE, 0.36 * SIZE)


class Outline(NamedTuple):
    """A polygon whose corners alternate between tips and valleys."""

    tips: int
    reach: float  # of a tip, in radii
    valley: float  # as a share of the reach
    turn: float  # of the first tip, clockwise from straight up


OUTLINES = {
    "square": Outline(4, 1.2, math.cos(math.pi / 4), math.pi / 4),
    "triangle": Outline(3, 1.15, math.cos(math.pi / 3), 0.0),
    "star": Outline(5, 1.15, 0.46, 0.0),
}


@dataclass(frozen=True)
class Scene:
    """Centre and radius are in pixels."""

    shape: str
    colour: str
    background: str
    x: float = SIZE / 2
    y: float = SIZE / 2
    radius: float = 0.3 * SIZE

    @property
    def prompt(self) -> str:
        return f"{article(self.colour)} {self.shape} on {article(self.background)} background"


def article(word: str) -> str:
    return f"an {word}" if word[0] in "aeiou" else f"a {word}"


def pick(rng: np.random.Generator, options: Sequence[T]) -> T:
    return options[int(rng.integers(len(options)))]


def combinations(held_out: bool) -> list[tuple[str, str, str]]:
    """Every (shape, colour, background) on one side of the training split."""
    return [
        (shape, colour, background)
        for shape in SHAPES
        for colour in COLOURS
        for background in COLOURS
        if colour != background and ((shape, colour) in HELD_OUT) == held_out
    ]


TRAINED = combinations(held_out=False)


def random_scene(rng: np.random.Generator, options: Sequence[tuple[str, str, str]] = TRAINED) -> Scene:
    """One of `options`, at a random size and wholly inside the picture."""
    radius = rng.uniform(*RADII)
    margin = 1.15 * radius + 2
    x, y = rng.uniform(margin, SIZE - margin, 2)
    return Scene(*pick(rng, options), x, y, radius)


def coverage(shape: str, x: float, y: float, radius: float, size: tuple[int, int], oversample: int = 4) -> Image.Image:
    """A greyscale mask of the shape, antialiased unless `oversample` is 1."""
    mask = Image.new("L", (size[0] * oversample, size[1] * oversample))
    if shape == "circle":
        corners = [(radius, math.tau * i / 96) for i in range(96)]
    else:
        tips, reach, valley, turn = OUTLINES[shape]
        corners = [(radius * reach * (valley if i % 2 else 1), turn + math.pi * i / tips) for i in range(2 * tips)]
    points = [((x + r * math.sin(a)) * oversample, (y - r * math.cos(a)) * oversample) for r, a in corners]
    ImageDraw.Draw(mask).polygon(points, fill=255)
    return mask.reduce(oversample)


def draw(scene: Scene) -> Image.Image:
    picture = Image.new("RGB", (SIZE, SIZE), COLOURS[scene.background])
    picture.paste(COLOURS[scene.colour], mask=coverage(scene.shape, scene.x, scene.y, scene.radius, picture.size))
    return picture
