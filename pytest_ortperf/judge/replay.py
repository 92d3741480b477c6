"""Judging a replay, from the scores of its pairs. docs/method.md explains the rule."""

import math
import statistics
from collections.abc import Sequence

from pytest_ortperf.domain.checks import (
    Against,
    Answer,
    Check,
    FeedRatio,
    NotMeasurable,
    OutOfTime,
    Ratio,
    State,
    not_made,
)
from pytest_ortperf.domain.evidence import PairScore, Replay
from pytest_ortperf.domain.metrics import DECODING, GATEABLE, MEMORIES, TAILS, Metric
from pytest_ortperf.domain.statistics import LEAST_DEVIATION, Interval, moderated_interval, trimmed_interval
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.domain.verdicts import Plan

DEFAULT_MAX_TIME_S = 30.0
MOST_PAIRS = 100
# A slow model gets this many pairs even if they take longer than the default time.
_LEAST_PAIRS_BY_DEFAULT = 5
# A decoder's pair makes three comparisons. With this many, a model of 135M weights is judged within a minute.
_LEAST_PAIRS_OF_A_DECODER = 3

# The interval is computed again after every pair, and stopping on a lucky one would overstate its coverage.
# At 97% each time, the last one holds the true ratio in 95% of cases or more (tests/test_statistics.py).
_CONFIDENCE = 0.97
# One stall of the machine moves a mean a long way, so a mean must be far surer to fail a case.
_MEAN_CONFIDENCE = 0.999
# The chance that any one of a case's shapes and branches fails by luck, at each look. They share it.
_CHANCE_FOR_ALL_FEEDS = 0.01
# After this many pairs, a mean that isn't even likely to be slower stops holding its case open.
_PAIRS_TO_CLEAR_THE_MEAN = 10
_LIKELY = 0.9
# The deviation of a pair's score that remains when its turns agree perfectly. It comes from where each
# process happens to lie in memory, and is 1% to 2% between two processes of one model.
_PROCESS_BIAS = 0.015
# Where a pair's own error is known, it and that bias give the pair's variance. That counts as much as this many
# further pairs. Between processes of the same code, the bias was 0.5% to 1.6% (benchmarks/pipelines.py).
_PRIOR_FREEDOM = 6
# From this many pairs on, their own scatter is the better guide, and an outlier among them is trimmed.
_PAIRS_TO_TRIM = 7
# One process in a few may be much slower than the others. Two such in a row must not fail a case,
# unless both were slower by more than this ratio. It is a judgement, and was not measured.
_LEAST_PAIRS_TO_FAIL = 3
_FAILS_ON_TWO_PAIRS = math.log(2.5)
# Every further pair is another chance of an unlucky interval. So a failure ends a replay early only at this confidence.
# At the usual one, a noisy model of the same cost failed a tolerance of 1% after seven pairs.
_CONFIDENCE_TO_FAIL_EARLY = 0.995
# Smaller gains than this aren't called improvements.
_LEAST_IMPROVEMENT = 0.02
# These are measured once in each process, so how well the turns agreed says nothing about them.
_NOT_FROM_TURNS = (Metric.LOAD, Metric.FIRST_RUN, *MEMORIES)
# Keeps the bounds of an interval from one or two pairs finite.
_LARGEST_LOG = 20.0


def _weight(pair: PairScore) -> float:
    """Weigh a pair by how well its turns agreed: noisy pairs count for less.

    This is the inverse of the score's variance. A score averages over turns, so its own error is about half
    of their spread.
    """
    return 1 / ((pair.spread / 2) ** 2 + _PROCESS_BIAS**2)


def _errors_are_known(pairs: Sequence[PairScore]) -> bool:
    return all(pair.error is not None for pair in pairs)


def _interval(
    metric: Metric, pairs: Sequence[PairScore], confidence: float, least_deviation: float = LEAST_DEVIATION
) -> Interval:
    """Of the metric's log ratio."""
    if metric in DECODING:
        own = [pair.decoding[metric] for pair in pairs if metric in pair.decoding]
        time = _interval(Metric.MEDIAN, own, confidence, least_deviation)
        return Interval(-time.estimate, -time.high, -time.low) if metric.more_is_better else time
    having = [pair for pair in pairs if metric in pair.log_ratios]
    if metric is Metric.MEDIAN and len(having) < _PAIRS_TO_TRIM and _errors_are_known(having):
        variances = [(pair.error or 0) ** 2 + _PROCESS_BIAS**2 for pair in having]
        return moderated_interval([pair.log_ratios[metric] for pair in having], variances, confidence, _PRIOR_FREEDOM)
    weights = None if metric in _NOT_FROM_TURNS else [_weight(pair) for pair in having]
    return trimmed_interval([pair.log_ratios[metric] for pair in having], confidence, least_deviation, weights)


def _was_measured(metric: Metric, pairs: Sequence[PairScore]) -> bool:
    return any(pair.feeds if metric is Metric.FEED else metric in (*pair.log_ratios, *pair.decoding) for pair in pairs)


def _by_feed(pairs: Sequence[PairScore]) -> dict[str, list[PairScore]]:
    """Each shape and each branch, as if it were a case of its own."""
    found: dict[str, list[PairScore]] = {}
    for pair in pairs:
        for label, own in pair.feeds.items():
            found.setdefault(label, []).append(own)
    return found


def feed_ratios(pairs: Sequence[PairScore], tolerance: float) -> list[FeedRatio]:
    """The worst first."""
    feeds, limit = _by_feed(pairs), math.log1p(tolerance)
    confidence = 1 - _CHANCE_FOR_ALL_FEEDS / max(1, len(feeds))
    found = [
        FeedRatio(
            label, _ratio(Metric.MEDIAN, own), _state_when_noisy(Metric.MEDIAN, own, limit, confidence), _new_ms(own)
        )
        for label, own in feeds.items()
    ]
    return sorted(found, key=lambda one: (one.state is not State.FAILED, one.state is State.PASSED, -one.ratio.value))


def _new_ms(pairs: Sequence[PairScore]) -> float | None:
    times = [pair.new_ms for pair in pairs if pair.new_ms]
    return statistics.median(times) if times else None


def _ratio(metric: Metric, pairs: Sequence[PairScore]) -> Ratio:
    if metric is Metric.FEED:
        return max(_ratio(Metric.MEDIAN, own) for own in _by_feed(pairs).values())
    logs = _interval(metric, pairs, _CONFIDENCE)
    return Ratio(*(rounded(math.exp(max(-_LARGEST_LOG, min(_LARGEST_LOG, value)))) for value in logs))


def ratios(pairs: Sequence[PairScore]) -> dict[Metric, Ratio]:
    return {metric: _ratio(metric, pairs) for metric in GATEABLE if _was_measured(metric, pairs)}


def _state(metric: Metric, pairs: Sequence[PairScore], tolerance: float) -> State:
    if metric is Metric.MEAN:
        return _state_when_noisy(metric, pairs, math.log1p(tolerance), _MEAN_CONFIDENCE)
    if metric is Metric.FEED:
        return feed_ratios(pairs, tolerance)[0].state
    interval = _interval(metric, pairs, _CONFIDENCE)
    if metric.more_is_better:
        least, most, limit = -interval.high, -interval.low, -math.log1p(-min(tolerance, 0.999))
    else:
        least, most, limit = interval.low, interval.high, math.log1p(tolerance)
    return State.FAILED if least > limit else State.UNDECIDED if most > limit else State.PASSED


def _state_when_noisy(metric: Metric, pairs: Sequence[PairScore], limit: float, confidence: float) -> State:
    """A mean, or one feed of many, is too noisy to prove a pass. It is undecided only while it points at a slowdown."""
    found = _interval(metric, pairs, confidence)
    if found.low > limit:
        return State.FAILED
    is_noise = len(pairs) >= _PAIRS_TO_CLEAR_THE_MEAN and _interval(metric, pairs, _LIKELY, 0).low <= 0
    return State.PASSED if found.estimate <= limit or is_noise else State.UNDECIDED


def answer(check: Check, pairs: Sequence[PairScore]) -> Answer:
    metric = check.metric
    if not _was_measured(metric, pairs):
        return Answer(check, State.UNDECIDED, OutOfTime()) if metric in TAILS else not_made(check, NotMeasurable())
    state = _state(metric, pairs, check.limit)
    ratio = feed_ratios(pairs, check.limit)[0].ratio if metric is Metric.FEED else _ratio(metric, pairs)
    assert ratio.low and ratio.high
    least_gain = math.log(ratio.low if metric.more_is_better else 1 / ratio.high)
    return Answer(
        check,
        state,
        reason=OutOfTime() if state is State.UNDECIDED else None,
        found=ratio,
        is_improvement=state is State.PASSED and least_gain > _LEAST_IMPROVEMENT,
        is_allowed=(
            state is State.FAILED
            and check.allowance is not None
            and _state(metric, pairs, check.allowance) is not State.FAILED
        ),
    )


def settled_parts(checks: Sequence[Check], pairs: Sequence[PairScore]) -> set[Metric]:
    """A decoder's metrics that have passed, and need no further pair."""
    timed = (check for check in checks if check.metric in DECODING and _was_measured(check.metric, pairs))
    return {one.metric for one in timed if len(pairs) > 1 and _state(one.metric, pairs, one.limit) is State.PASSED}


def is_settled(plan: Plan, replay: Replay, against: Against) -> bool:
    pairs = replay.pairs
    if len(pairs) < 2:
        return False
    if len(pairs) >= MOST_PAIRS or _is_out_of_time(plan, replay):
        return True
    checks = [check for check in plan.checks_against(against) if _was_measured(check.metric, pairs)]
    at_limits = {_state(check.metric, pairs, check.limit) for check in checks}
    at_allowances = {_state(check.metric, pairs, check.allowance or check.limit) for check in checks}
    if State.FAILED not in at_allowances and State.UNDECIDED in at_limits | at_allowances:
        return False
    if State.FAILED not in at_limits and any(_a_feed_is_in_doubt(check, pairs) for check in checks):
        return False
    if _fails_only_narrowly(checks, pairs):
        return False
    if State.FAILED not in at_limits or len(pairs) >= _LEAST_PAIRS_TO_FAIL:
        return True
    # A slow process would have slowed its usual calls along with a decoder's prompt.
    is_only_decoding = bool(pairs[0].decoding) and all(
        _state(one.metric, pairs, one.limit) is State.PASSED for one in checks if one.metric not in DECODING
    )
    return is_only_decoding or all(pair.log_ratios[Metric.MEDIAN] > _FAILS_ON_TWO_PAIRS for pair in pairs)


def _fails_only_narrowly(checks: Sequence[Check], pairs: Sequence[PairScore]) -> bool:
    """Whether the median has failed, but not surely enough to stop while there is time for more pairs."""
    least = _interval(Metric.MEDIAN, pairs, _CONFIDENCE_TO_FAIL_EARLY).low
    return any(
        _state(check.metric, pairs, check.limit) is State.FAILED and least <= math.log1p(check.limit)
        for check in checks
        if check.metric is Metric.MEDIAN
    )


def _a_feed_is_in_doubt(check: Check, pairs: Sequence[PairScore]) -> bool:
    """A feed passes on its estimate, which a few pairs give only roughly. More are taken while it may be wrong."""
    if check.metric is not Metric.FEED or len(pairs) >= _PAIRS_TO_CLEAR_THE_MEAN:
        return False
    highs = (_interval(Metric.MEDIAN, own, _LIKELY).high for own in _by_feed(pairs).values())
    return max(highs) > math.log1p(check.limit)


def _is_out_of_time(plan: Plan, replay: Replay) -> bool:
    if plan.max_time_s:
        replays = 2 if plan.checks_against(Against.SAME_WORK) else 1
        return replay.elapsed_s >= plan.max_time_s / replays
    least = _LEAST_PAIRS_OF_A_DECODER if replay.pairs[0].decoding else _LEAST_PAIRS_BY_DEFAULT
    return replay.elapsed_s >= DEFAULT_MAX_TIME_S and len(replay.pairs) >= least
