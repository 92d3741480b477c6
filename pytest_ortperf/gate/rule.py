"""When a replay stops, and with which verdict. Pure: scores go in, a decision comes out."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, get_args

from pytest_ortperf.domain.intervals import Interval, trimmed_interval
from pytest_ortperf.domain.metrics import METRICS
from pytest_ortperf.domain.results import Comparison, Verdict
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.measure.scores import SPREAD

# The interval is looked at after every pair. At 97% for each look, the last one holds 95% of the time or more.
_CONFIDENCE = 0.97
_MEAN_CONFIDENCE = 0.999
_LEAST_DEVIATION = 0.007
_PROCESS_BIAS = 0.015
_NOT_FROM_TURNS = ("load", "first_run", "memory")
_WANTED_HALF_WIDTH = 0.03
_POLISH_S = 4.0
_POLISH_PAIRS = 5
_PLAINLY_DIFFERENT = math.log(1.5)
_LEAST_IMPROVEMENT = 0.02
_PAIRS_TO_CLEAR_THE_MEAN = 10
_LARGEST_LOG = 20.0
DEFAULT_MAX_TIME_S = 30.0
_LEAST_PAIRS_BY_DEFAULT = 5
MOST_PAIRS = 100


class Decision(NamedTuple):
    verdict: Verdict
    comparisons: dict[str, Comparison]
    finished: bool


def worst(verdicts: Sequence[Verdict]) -> Verdict:
    return min(verdicts, key=get_args(Verdict).index)


def comparison(interval: Interval, tolerance: float | None = None, verdict: Verdict | None = None) -> Comparison:
    ratio, low, high = (rounded(math.exp(max(-_LARGEST_LOG, min(_LARGEST_LOG, value)))) for value in interval)
    return Comparison(ratio, low, high, tolerance, verdict)


def _weight(pair: Mapping[str, float]) -> float:
    """A pair that met a storm says little. Its spread shows that, and says nothing of which side was faster."""
    return 1 / (pair.get(SPREAD, 0) ** 2 / 4 + _PROCESS_BIAS**2)


def _judge(name: str, scores: Sequence[float], weights: Sequence[float] | None, tolerance: float) -> Verdict:
    """`inconclusive` until the evidence is in."""
    limit = math.log1p(tolerance)
    if METRICS[name].more_is_better:
        scores, limit = [-score for score in scores], -math.log1p(-min(tolerance, 0.999))
    if name == "mean":
        # One stall of the machine moves a mean a long way. So it must be surer to fail a case,
        # and it holds a case open only while it points at a slowdown.
        mean = trimmed_interval(scores, _MEAN_CONFIDENCE, _LEAST_DEVIATION, weights)
        if mean.low > limit:
            return "regressed"
        is_noise = len(scores) >= _PAIRS_TO_CLEAR_THE_MEAN and trimmed_interval(scores, 0.9, 0, weights).low <= 0
        return "ok" if mean.estimate <= limit or is_noise else "inconclusive"
    interval = trimmed_interval(scores, _CONFIDENCE, _LEAST_DEVIATION, weights)
    if interval.low > limit:
        return "regressed"
    if interval.high > limit:
        return "inconclusive"
    return "improved" if interval.high < -_LEAST_IMPROVEMENT else "ok"


def decide(
    pairs: Sequence[Mapping[str, float]],
    tolerances: Mapping[str, float],
    elapsed_s: float,
    max_time_s: float | None,
) -> Decision:
    """`pairs` holds each pair's log ratios, by metric."""
    comparisons, intervals = {}, {}
    verdicts: dict[str, Verdict] = {}
    for name in METRICS:
        if scores := [pair[name] for pair in pairs if name in pair]:
            weights = None if name in _NOT_FROM_TURNS else [_weight(pair) for pair in pairs if name in pair]
            intervals[name] = trimmed_interval(scores, _CONFIDENCE, _LEAST_DEVIATION, weights)
            if name in tolerances:
                verdicts[name] = _judge(name, scores, weights, tolerances[name])
            comparisons[name] = comparison(intervals[name], tolerances.get(name), verdicts.get(name))
    # Only latency makes a case `improved`.
    verdict = worst([own if name == "median" or own != "improved" else "ok" for name, own in verdicts.items()])
    median = intervals["median"]
    is_rough = median.half_width > _WANTED_HALF_WIDTH * max(1, abs(median.estimate) / _PLAINLY_DIFFERENT * 10 - 9)
    out_of_time = (
        elapsed_s >= max_time_s
        if max_time_s
        else elapsed_s >= DEFAULT_MAX_TIME_S and len(pairs) >= _LEAST_PAIRS_BY_DEFAULT
    )
    is_open = verdict == "inconclusive" or (is_rough and elapsed_s < _POLISH_S and len(pairs) < _POLISH_PAIRS)
    return Decision(verdict, comparisons, len(pairs) >= 2 and (not is_open or out_of_time or len(pairs) >= MOST_PAIRS))
