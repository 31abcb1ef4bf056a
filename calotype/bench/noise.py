"""The spread of repeated figures, and whether a gain stands out of it."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, TypedDict

# Student's t for a two-sided 95% interval, by degrees of freedom. Between two rows, the wider interval applies.
_T_95 = {1: 12.71, 2: 4.31, 3: 3.19, 4: 2.78, 5: 2.58, 6: 2.45, 7: 2.37, 8: 2.31, 10: 2.23, 15: 2.14, 30: 2.05}
_LEAST_GAIN = 1.02  # repeats cannot show what drifts between turns, or differs between two starts of a process

RULE = (
    "A gain is level if it is under 2%, or if the 95% confidence interval of the repeats' paired ratios includes 1 "
    "(Student's t on their logarithms). So with few repeats, even a large gain may be level: that is, not shown. "
    "Brackets have the lowest and the highest ratio, and not that interval. One repeat gives no verdict."
)

Verdict = Literal["faster", "slower", "level"]


class Gain(TypedDict):
    """`gain` is the ratio of the medians, and `spread` has the lowest and highest ratio of a pair."""

    gain: float
    spread: list[float]
    verdict: Verdict | None


def spread(values: Sequence[float]) -> list[float]:
    return [min(values), max(values)]


def compare(numerators: Sequence[float], denominators: Sequence[float]) -> Gain:
    """Figures at the same index are of the same requests. A ratio above 1 is a gain."""
    ratios = [above / below for above, below in zip(numerators, denominators, strict=True)]
    gain = statistics.median(numerators) / statistics.median(denominators)
    return {"gain": gain, "spread": spread(ratios), "verdict": _verdict(gain, ratios)}


def _verdict(gain: float, ratios: Sequence[float]) -> Verdict | None:
    if len(ratios) < 2:
        return None
    logarithms = [math.log(ratio) for ratio in ratios]
    mean = statistics.fmean(logarithms)
    quantile = _T_95[max(freedom for freedom in _T_95 if freedom < len(ratios))]
    margin = quantile * statistics.stdev(logarithms) / math.sqrt(len(ratios))
    if mean > margin and gain >= _LEAST_GAIN:
        return "faster"
    if mean < -margin and gain <= 1 / _LEAST_GAIN:
        return "slower"
    return "level"
