"""Quantiles, robust means and confidence intervals. Pure functions, with no randomness."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

# The share that is cut from each end. It drops one outlier on either side from seven values on.
_TRIM = 0.15
_ROUNDING = 1e-9
# Values that scatter this many times as much as was stated contradict it. For two, that is chance once in 80.
_CONTRADICTING = 2.5
LEAST_DEVIATION = 0.007
"""Of a log ratio between two processes. Even on a quiet machine, runs of one model differ by about this much."""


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


def trimmed_interval(
    values: Sequence[float], confidence: float, least_deviation: float = 0.0, weights: Sequence[float] | None = None
) -> Interval:
    """The trimmed mean, with Tukey and McLaughlin's interval from the winsorised variance.

    With weights, the count is Kish's effective sample size. A few values can agree by luck, so their
    deviation counts as `least_deviation` at least.
    """
    if len(values) < 2:
        return Interval(values[0], -math.inf, math.inf)
    weights = weights or [1.0] * len(values)
    # No value outweighs the third heaviest, so that one or two never decide alone.
    cap = sorted(weights, reverse=True)[:3][-1]
    total = sum(min(weight, cap) for weight in weights)
    ordered = sorted((value, min(weight, cap) / total) for value, weight in zip(values, weights, strict=True))
    concentration = sum(share**2 for _, share in ordered)
    count = 1 / concentration
    cut = int(count * _TRIM + _ROUNDING) / count
    kept, below = [], 0.0
    for value, share in ordered:
        if (inside := min(below + share, 1 - cut) - max(below, cut)) > _ROUNDING:
            kept.append((value, inside))
        below += share
    estimate = sum(value * share for value, share in kept) / sum(share for _, share in kept)
    winsorised = [(max(kept[0][0], min(kept[-1][0], value)), share) for value, share in ordered]
    centre = sum(value * share for value, share in winsorised)
    variance = sum((share * (value - centre)) ** 2 for value, share in winsorised) / concentration * count / (count - 1)
    deviation = max(math.sqrt(variance) / (1 - 2 * cut), least_deviation)
    margin = t_multiplier(confidence, max(1, round(count * (1 - 2 * cut)) - 1)) * deviation / math.sqrt(count)
    return Interval(estimate, estimate - margin, estimate + margin)


def moderated_interval(
    values: Sequence[float], variances: Sequence[float], confidence: float, prior_freedom: int
) -> Interval:
    """The weighted mean of values whose variances are roughly known, with Smyth's moderated t-interval (2004).

    The stated variances count as much as `prior_freedom` further values would. So two or three values that agree
    give a usable interval, and values that scatter more than was stated widen it. If they scatter far more, the
    statement was wrong, and the interval is Student's.
    """
    weights = [1 / variance for variance in variances]
    estimate = statistics.fmean(values, weights)
    scatter = sum(weight * (value - estimate) ** 2 for value, weight in zip(values, weights, strict=True))
    if len(values) > 1 and scatter > _CONTRADICTING**2 * (len(values) - 1):
        prior_freedom = 0
    freedom = prior_freedom + len(values) - 1
    margin = t_multiplier(confidence, freedom) * math.sqrt((prior_freedom + scatter) / freedom / sum(weights))
    return Interval(estimate, estimate - margin, estimate + margin)


def quantile(ordered: Sequence[float], share: float) -> float:
    """With linear interpolation, as numpy's default."""
    position = share * (len(ordered) - 1)
    below = int(position)
    return ordered[below] + (ordered[min(below + 1, len(ordered) - 1)] - ordered[below]) * (position - below)


def middle_mean(values: Sequence[float]) -> float:
    """The mean of the middle half, or interquartile mean."""
    ordered, cut = sorted(values), len(values) // 4
    return statistics.fmean(ordered[cut : len(ordered) - cut])
