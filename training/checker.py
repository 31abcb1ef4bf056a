"""Judges a picture against what was asked, from its pixels alone. Needs only numpy and Pillow."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from training.scenes import COLOURS, SHAPES, coverage

GOOD_IOU = 0.8
TOLERANCE = 45.0  # RGB distance; the closest two colours are 82 apart
SMALLEST_SHAPE = 0.02  # as a share of the picture
LEAST_PURITY = 0.9

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Reading:
    """What a picture shows. A field is None when nothing known is found."""

    shape: str | None  # the nearest template
    colour: str | None
    background: str | None
    iou: float  # with the nearest template
    purity: float  # share of pixels that are near one of the two colours
    x: float = math.nan  # the template's centre and radius, in pixels
    y: float = math.nan
    radius: float = math.nan


@dataclass(frozen=True)
class Verdict:
    colours_right: bool
    shape_right: bool
    iou: float
    seen: Reading

    @property
    def passed(self) -> bool:
        return self.colours_right and self.shape_right and self.iou >= GOOD_IOU


def check(picture: Image.Image, shape: str, colour: str, background: str) -> Verdict:
    """Whether `picture` shows one upright `shape` of `colour` on a plain `background`."""
    for word, known in ((shape, SHAPES), (colour, COLOURS), (background, COLOURS)):
        if word not in known:
            raise ValueError(f"unknown word {word!r}; choose from {', '.join(known)}")
    seen = read(picture)
    colours_right = (seen.colour, seen.background) == (colour, background) and seen.purity >= LEAST_PURITY
    return Verdict(colours_right, seen.shape == shape, seen.iou, seen)


def read(picture: Image.Image) -> Reading:
    """Describe `picture` without knowing what was asked. Alpha is ignored."""
    pixels = np.asarray(picture.convert("RGB"), dtype=np.float32)
    back = np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), axis=0)
    from_back = np.linalg.norm(pixels - back, axis=-1)
    if (from_back > TOLERANCE).mean() < SMALLEST_SHAPE:
        return Reading(None, None, _name(back), iou=0.0, purity=float((from_back <= TOLERANCE).mean()))
    front = np.median(pixels[from_back > TOLERANCE], axis=0)
    from_front = np.linalg.norm(pixels - front, axis=-1)
    purity = float((np.minimum(from_back, from_front) <= TOLERANCE).mean())
    mask = from_front < from_back
    if not mask.any():
        return Reading(None, None, _name(back), iou=0.0, purity=purity)
    iou, x, y, radius, shape = max((*_fit(mask, shape), shape) for shape in SHAPES)
    return Reading(shape, _name(front), _name(back), iou, purity, x, y, radius)


def _name(rgb: NDArray[np.floating]) -> str | None:
    distance, name = min((math.dist(rgb, value), name) for name, value in COLOURS.items())
    return name if distance <= TOLERANCE else None


@cache
def _unit_area(shape: str) -> float:
    return float(np.asarray(coverage(shape, 128, 128, 100, (256, 256))).sum()) / 255 / 100**2


def _fit(mask: Mask, shape: str) -> tuple[float, float, float, float]:
    """The IoU, centre and radius of the template with the mask's own centroid and area."""
    rows, columns = np.nonzero(mask)
    x, y = float(columns.mean()) + 0.5, float(rows.mean()) + 0.5
    radius = math.sqrt(len(rows) / _unit_area(shape))
    template = np.asarray(coverage(shape, x, y, radius, (mask.shape[1], mask.shape[0]))) > 127
    return float((mask & template).sum() / (mask | template).sum()), x, y, radius
