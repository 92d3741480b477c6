"""Judging a test whose first pairs ran in processes that it shared with other tests.

Another test may have left something behind there, so shared pairs can pass a check but never fail it. They take the
place of the rule's first stage. A suspect then gets one more chance in shared pairs, and only its own can fail it.

In shared processes, the order of the sides is also the order of the tests, and one test may hide another's slowdown.
So a difference between the two orders counts as noise, and isn't averaged away.
"""

from collections.abc import Sequence

from pytest_ortperf.domain.checks import State
from pytest_ortperf.domain.statistics import Score
from pytest_ortperf.judge import rule

# The second chance spends this much of the second stage's chance of a wrong pass.
_PASSES_ON_ITS_SECOND_CHANCE = 0.04


def decide_after_shared_pairs(
    shared: Sequence[Score], own: Sequence[Score], limit: float, checks_in_run: int = 1
) -> rule.Decision:
    if not shared:
        return rule.decide(own, limit, checks_in_run)
    first = rule.first_stage(shared, limit, order_is_noise=True)
    is_suspect = first.state is State.FAILED
    if first.state is State.PASSED or not (is_suspect or own):
        return first

    chance_to_pass = rule.PASSES_AT_THE_LIMIT
    again = _second_chance(shared, first, limit)
    if again is not None:
        if again.state is State.PASSED:
            return again._replace(is_suspect=True)
        if not own:
            pairs_to_go = again.pairs_to_go or 1
            return rule.Decision(State.UNDECIDED, shared, is_suspect=True, pairs_to_go=pairs_to_go, so_far=again.so_far)
        chance_to_pass -= _PASSES_ON_ITS_SECOND_CHANCE

    second = rule.second_stage(own, limit, checks_in_run, chance_to_pass)
    if second.state is State.UNDECIDED:
        second = second._replace(scores=own or shared)
    return second._replace(is_suspect=is_suspect)


def has_lost_its_second_chance(shared: Sequence[Score], limit: float) -> bool:
    """If so, no further shared pair can change anything."""
    again = _second_chance(shared, rule.first_stage(shared, limit, order_is_noise=True), limit)
    return again is not None and again.state is not State.PASSED and not again.pairs_to_go


def _second_chance(shared: Sequence[Score], first: rule.Decision, limit: float) -> rule.Decision | None:
    """None unless the first stage made it a suspect, and more shared pairs followed."""
    later = shared[len(first.scores) :]
    if first.state is not State.FAILED or not later:
        return None
    return rule.first_stage(later, limit, _PASSES_ON_ITS_SECOND_CHANCE, order_is_noise=True)
