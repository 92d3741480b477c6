"""Quantiles, robust means and confidence intervals. Pure functions, with no randomness."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Score(NamedTuple):
    """What one pair of processes showed of one quantity."""

    value: float
    """The log of the new side's figure over the old side's."""
    deviation: float
    """How far from the truth it is expected to be, as a standard deviation."""

    def inverse(self) -> "Score":
        """Of the inverse ratio, as a rate is to the time of one item."""
        return Score(-self.value, self.deviation)


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float

    def inverse(self) -> "Interval":
        """Of the inverse ratio. The ends change places."""
        return Interval(-self.estimate, -self.high, -self.low)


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


def moderated_interval(scores: Sequence[Score], chance: float, prior_freedom: int) -> Interval:
    """The weighted mean, with Smyth's moderated t-interval (2004). Each end is wrong with this `chance`.

    The stated deviations count as much as `prior_freedom` further scores would. So two scores that agree give a usable
    interval, and scores that scatter more than was stated widen it. With no prior, it is Student's interval.
    """
    weights = [score.deviation**-2 for score in scores]
    estimate = statistics.fmean([score.value for score in scores], weights)
    scatter = sum(((score.value - estimate) / score.deviation) ** 2 for score in scores)
    freedom = prior_freedom + len(scores) - 1
    error = math.sqrt((prior_freedom + scatter) / freedom / sum(weights))
    return _around(estimate, error, chance, freedom)


def interval_of_two_groups(groups: Sequence[Sequence[Score]], chance: float, prior_freedom: int) -> Interval:
    """As above, for the middle between two groups' means. That they differ from each other doesn't widen it."""
    means, variances, scatter = [], [], 0.0
    for scores in groups:
        weights = [score.deviation**-2 for score in scores]
        means.append(statistics.fmean([score.value for score in scores], weights))
        variances.append(1 / sum(weights))
        scatter += sum(((score.value - means[-1]) / score.deviation) ** 2 for score in scores)
    freedom = prior_freedom + sum(map(len, groups)) - 2
    error = math.sqrt((prior_freedom + scatter) / freedom * sum(variances)) / 2
    return _around(statistics.fmean(means), error, chance, freedom)


def with_outliers_pulled_in(scores: Sequence[Score], count: int, deviations: float) -> Sequence[Score]:
    """The `count` lowest and highest lie no further from the others than so many of their own deviations."""
    ordered = sorted(score.value for score in scores)
    low, high = ordered[count], ordered[-1 - count]
    return [
        Score(max(low - deviations * deviation, min(high + deviations * deviation, value)), deviation)
        for value, deviation in scores
    ]


def _around(estimate: float, error: float, chance: float, freedom: int) -> Interval:
    margin = t_multiplier(1 - 2 * chance, freedom) * error if chance else math.inf
    return Interval(estimate, estimate - margin, estimate + margin)


def have_one_sign(differences: Sequence[float], confidence: float) -> bool:
    """Whether their mean surely differs from zero. The outer eighths are pulled in, so that no stall hides that."""
    ordered, cut = sorted(differences), (len(differences) + 1) // 8
    scores = [Score(max(ordered[cut], min(ordered[-1 - cut], value)), 1) for value in ordered]
    if len(scores) < 2:
        return False
    found = moderated_interval(scores, (1 - confidence) / 2, prior_freedom=0)
    return found.low > 0 or found.high < 0


def quantile(ordered: Sequence[float], share: float) -> float:
    """With linear interpolation, as numpy's default."""
    position = share * (len(ordered) - 1)
    below = int(position)
    return ordered[below] + (ordered[min(below + 1, len(ordered) - 1)] - ordered[below]) * (position - below)


def middle_mean(values: Sequence[float]) -> float:
    """The mean of the middle half, or interquartile mean."""
    ordered, cut = sorted(values), len(values) // 4
    return statistics.fmean(ordered[cut : len(ordered) - cut])
