"""The one rule that decides whether a quantity is within its limit. docs/method.md states it and its promise.

Each pair of processes gives one score: the log of new over old. The rule looks at the scores only after certain numbers
of pairs, and spends a part of its chance of error at each look. `decide` is the whole of it. The functions after that
help a caller to choose whether more pairs are worth their time.

A larger score is a worse one here. benchmarks/simulate.py tries the constants on recorded noise.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytest_ortperf.domain.checks import State
from pytest_ortperf.domain.statistics import (
    Interval,
    Score,
    interval_of_two_groups,
    moderated_interval,
    with_outliers_pulled_in,
)

# These four are promises, and the rest follows from them. Each is the chance of one kind of wrong answer.
_RUN_FAILS_UNCHANGED = 0.01
_FAILS_AT_THE_LIMIT = 0.05
PASSES_AT_THE_LIMIT = 0.05  # in each of the two stages
_IMPROVES_UNCHANGED = 0.005  # in each of the two stages
# The expected deviations count as this many pairs. It is low because real processes have heavier tails than a normal
# distribution. With it, recorded noise keeps the promises, and most harmless cases still pass on two pairs.
_PRIOR_FREEDOM = 4
_PAIRS_TO_SEE_THE_ORDER = 4
# Two unlucky processes look like an effect of the order. So with fewer pairs, all scatter counts against a failure.
_PAIRS_TO_TRUST_THE_ORDER = 14
# Beside a busy neighbour, about one process in a hundred was 20% to 100% slower throughout. One such pair would keep a
# check undecided for dozens of others. So one score in so many, at each end, counts as this far from the next at most.
_PAIRS_FOR_AN_OUTLIER = 6
_OUTLYING_DEVIATIONS = 3
LARGE = math.log(1.4)
"""A slowdown this far beyond its limit isn't left undecided for lack of time. It is halfway to twice as slow."""
# Two threads on a crowded machine gave a deviation of 30%. After six such pairs, twice as slow is four standard errors
# from looking unlikely. Without this bound, a harmless case with far more noise would never end.
_PAIRS_TO_SEE_A_LARGE_ONE = 6
_LIKELY = 0.2
# An upper bound is near its limit within this share of that limit, and within this much. At a limit of 5% that is 8%.
# On recorded noise, stopping there misses under 1% of slowdowns of 10%.
_NEAR = 0.6
_NEAR_AT_MOST = 0.1
# No amount of time decides a change that is exactly at its limit. At a limit of 5%, this share puts "well over" at 6%.
_WELL_OVER = 0.2
# A check that is too noisy to pass still goes on until a slowdown so far beyond its limit is ruled out.
_RULED_OUT_IN_NOISE = math.log(1.2)


class Look(NamedTuple):
    pairs: int
    passing: float
    """This look's share of the chance of a wrong pass."""
    failing: float


# Each column adds up to 1. Passing spends early, since most cases are harmless and can end at two pairs. Failing
# spends next to nothing on two pairs, since both may have had an unlucky process. One pair can only raise suspicion.
LOOKS = (
    Look(1, 0, 0),
    Look(2, 0.40, 0.001),
    Look(3, 0.20, 0.15),
    Look(4, 0.10, 0.249),
    Look(6, 0.10, 0.20),
    Look(9, 0.05, 0.10),
    Look(14, 0.05, 0.10),
    Look(21, 0.04, 0.10),
    Look(32, 0.02, 0.04),
    Look(48, 0.02, 0.03),
    Look(72, 0.02, 0.03),
)


class Decision(NamedTuple):
    state: State
    scores: Sequence[Score]
    """Those that it rests on. While it is undecided, these are all that there are."""
    is_suspect: bool = False
    pairs_to_go: int = 0
    """Until the next look. It is 0 once no further pair could change the state."""
    so_far: Interval | None = None
    """Of an undecided one: what its stage has shown. None until that has had a look which could pass it.

    It is the 95% interval. If that is within the limit, it reaches as far as the stricter one that didn't pass.
    """


def interval(scores: Sequence[Score], chance: float = 0.025, order_is_noise: bool = False) -> Interval:
    """By default, the 95% interval that reports show.

    Every other pair has the other order. For a model of 20 MB, the order alone gave +14% and -14% in turn. So once each
    order has had two pairs, they are averaged, and their difference isn't taken for noise.
    """
    scores = with_outliers_pulled_in(scores, len(scores) // _PAIRS_FOR_AN_OUTLIER, _OUTLYING_DEVIATIONS)
    if len(scores) >= _PAIRS_TO_SEE_THE_ORDER and not order_is_noise:
        return interval_of_two_groups([scores[::2], scores[1::2]], chance, _PRIOR_FREEDOM)
    return moderated_interval(scores, chance, _PRIOR_FREEDOM)


def decide(scores: Sequence[Score], limit: float, checks_in_run: int = 1) -> Decision:
    """The first stage passes a check, or makes it a suspect. The second stage judges a suspect on fresh pairs."""
    first = first_stage(scores, limit)
    if first.state is not State.FAILED:
        return first
    second = second_stage(scores[len(first.scores) :], limit, checks_in_run)
    if second.state is State.UNDECIDED:
        second = second._replace(scores=scores)
    return second._replace(is_suspect=True)


def first_stage(
    scores: Sequence[Score], limit: float, chance_to_pass: float = PASSES_AT_THE_LIMIT, order_is_noise: bool = False
) -> Decision:
    """Here, failing means only that the estimate is over the limit."""
    return _stage(scores, limit, chance_to_pass, lambda used, look: interval(used).estimate > limit, order_is_noise)


def second_stage(
    scores: Sequence[Score], limit: float, checks_in_run: int, chance_to_pass: float = PASSES_AT_THE_LIMIT
) -> Decision:
    return _stage(scores, limit, chance_to_pass, lambda used, look: _fails(used, limit, look, checks_in_run))


def _stage(
    scores: Sequence[Score],
    limit: float,
    chance_to_pass: float,
    is_over: Callable[[Sequence[Score], Look], bool],
    order_is_noise: bool = False,
) -> Decision:
    bound = math.inf
    pairs_to_go = 0
    for look in LOOKS:
        used = scores[: look.pairs]
        if len(used) < look.pairs:
            pairs_to_go = look.pairs - len(used)
            break
        bound = interval(used, chance_to_pass * look.passing, order_is_noise).high
        if bound <= limit:
            return Decision(State.PASSED, used)
        if is_over(used, look):
            return Decision(State.FAILED, used)
    so_far = interval(scores, order_is_noise=order_is_noise) if bound < math.inf else None
    if so_far and so_far.high <= limit:
        so_far = so_far._replace(high=bound)
    return Decision(State.UNDECIDED, scores, pairs_to_go=pairs_to_go, so_far=so_far)


def shown_interval(decision: Decision, limit: float) -> Interval:
    """It agrees with the state, so an undecided check's is never wholly within the limit."""
    found = decision.so_far or interval(decision.scores)
    return found._replace(high=max(found.high, limit)) if decision.state is State.UNDECIDED else found


def is_near(decision: Decision, limit: float) -> bool:
    """Whether it looks within its limit, and can't be far over it."""
    last = decision.so_far
    return last is not None and last.estimate <= limit and last.high <= limit + min(limit * _NEAR, _NEAR_AT_MOST)


def is_hopeless(decision: Decision, limit: float, pairs_left: float) -> bool:
    """Whether it looks within its limit, and is too noisy to pass in the time left even if nothing has changed."""
    last = decision.so_far
    if last is None or last.estimate > limit or last.high > limit + _RULED_OUT_IN_NOISE:
        return False
    return not could_pass(decision.scores, limit, pairs_left, change=0)


def could_pass(scores: Sequence[Score], limit: float, pairs_left: float, change: float) -> bool:
    """Whether so many more pairs would pass it, if they were as precise as these and all showed that change."""
    deviation = statistics.fmean(score.deviation**-2 for score in scores) ** -0.5
    for look in LOOKS:
        if len(scores) < look.pairs <= len(scores) + pairs_left:
            foreseen = interval([Score(change, deviation)] * look.pairs, PASSES_AT_THE_LIMIT * look.passing)
            if foreseen.high <= limit:
                return True
    return False


def _fails(scores: Sequence[Score], limit: float, look: Look, checks_in_run: int) -> bool:
    """It must be over its limit; and it must be worse at all, at a level that all the checks of the run share."""
    is_over = interval(scores, _FAILS_AT_THE_LIMIT * look.failing).low > limit
    chance = _RUN_FAILS_UNCHANGED / checks_in_run * look.failing
    if len(scores) < _PAIRS_TO_TRUST_THE_ORDER:
        return is_over and moderated_interval(scores, chance, _PRIOR_FREEDOM).low > 0
    return is_over and interval(scores, chance).low > 0


def is_a_gain(scores: Sequence[Score], limit: float) -> bool:
    """Whether the scores of one look are surely under a limit, which is one of improvement."""
    share = next((look.passing for look in LOOKS if look.pairs == len(scores)), 0)
    return interval(scores, _IMPROVES_UNCHANGED * share).high < limit


def decide_a_gain(scores: Sequence[Score], limit: float) -> Decision:
    """For the tuner, which keeps what it has unless a gain is sure. It gives up once the scores look over the limit."""
    for look in LOOKS:
        used = scores[: look.pairs]
        if len(used) < look.pairs:
            return Decision(State.UNDECIDED, scores, pairs_to_go=look.pairs - len(used))
        if is_a_gain(used, limit):
            return Decision(State.PASSED, used)
        if look.passing and looks_over(used, limit):
            break
    return Decision(State.UNDECIDED, scores)


def looks_over(scores: Sequence[Score], limit: float) -> bool:
    """Whether the interval that reports show lies over the limit. That is not yet a failure."""
    return interval(scores).low > limit


def is_well_over(decision: Decision, limit: float) -> bool:
    """Whether the estimate is so far over the limit that more time may fail it."""
    found = decision.so_far or interval(decision.scores)
    return found.estimate > limit + min(limit * _WELL_OVER, _NEAR_AT_MOST)


def may_be_large(scores: Sequence[Score], limit: float) -> bool:
    """Whether a large slowdown is still possible. After the first few pairs, a slowdown must also be likely."""
    is_likely = len(scores) < _PAIRS_TO_SEE_A_LARGE_ONE or interval(scores, _LIKELY).low > limit
    return is_likely and interval(scores).high > limit + LARGE
