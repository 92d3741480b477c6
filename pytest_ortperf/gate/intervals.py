"""Confidence intervals. Pure functions, with no randomness."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_TRIM = 0.15


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float

    @property
    def half_width(self) -> float:
        return (self.high - self.low) / 2


def _t_coverage(t: float, freedom: int) -> float:
    """P(|T| < t), by the finite series for whole degrees of freedom (Abramowitz and Stegun, 26.7.3-4)."""
    angle = math.atan(t / math.sqrt(freedom))
    odd = freedom % 2
    term, series = math.cos(angle) if odd else 1.0, 0.0
    for step in range(odd, freedom - 1, 2):
        series += term
        term *= (step + 1) / (step + 2) * math.cos(angle) ** 2
    series *= math.sin(angle)
    return (angle + series) * 2 / math.pi if odd else series


@functools.cache
def t_multiplier(confidence: float, freedom: int) -> float:
    """Student's t for a two-sided interval."""
    low, high = 0.0, 1e5
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _t_coverage(middle, freedom) < confidence else (low, middle)
    return high


def trimmed_interval(values: Sequence[float], confidence: float, least_deviation: float = 0.0) -> Interval:
    """The trimmed mean, with Tukey and McLaughlin's interval from the winsorised variance.

    A few values can agree by luck, so their deviation counts as `least_deviation` at least.
    """
    ordered, count = sorted(values), len(values)
    if count < 2:
        return Interval(ordered[0], -math.inf, math.inf)
    cut = int(count * _TRIM)
    kept = ordered[cut : count - cut]
    winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
    centre = statistics.fmean(winsorised)
    deviation = math.sqrt(sum((value - centre) ** 2 for value in winsorised) / (count - 1)) * count / len(kept)
    margin = t_multiplier(confidence, len(kept) - 1) * max(deviation, least_deviation) / math.sqrt(count)
    estimate = statistics.fmean(kept)
    return Interval(estimate, estimate - margin, estimate + margin)
