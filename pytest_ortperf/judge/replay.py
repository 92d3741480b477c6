"""Applying the rule to the checks of a replay.

`answer_replayed` gives a check its answer from the pairs so far. `next_pair` says whether another pair is worth its
time, and what it should measure. Both rest on the same decisions, so a replay never stops on one and reports another.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from pytest_ortperf.domain import checks
from pytest_ortperf.domain.checks import (
    Against,
    Answer,
    Check,
    FeedRatio,
    GeneratorBehind,
    NearTheLimit,
    NeitherKeepsUp,
    NoStallSeen,
    NotMeasurable,
    OutOfTime,
    Ratio,
    Reason,
    State,
    not_made,
)
from pytest_ortperf.domain.evidence import BothLoaded, Evidence, Focus, Quantity, Replay, as_a_rule, served_when_behind
from pytest_ortperf.domain.metrics import TAILS, Metric, TrackedChange
from pytest_ortperf.domain.statistics import Interval, Score
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.domain.verdicts import Plan
from pytest_ortperf.judge import rule, screening

LEAST_PAIRS = 2
# Smaller gains aren't called improvements: two builds of the same work can differ by this much.
_LEAST_IMPROVEMENT = 0.02
# Keeps a ratio within what a report is read with.
_LARGEST_LOG = 20.0
# A check that is near its limit goes on if so much more time would probably pass it, until it has had the second time.
# On recorded noise, stopping every such check left a quarter of harmless tests undecided.
_SECONDS_WORTH_A_PASS = 4.0
_MOST_SECONDS_FOR_A_PASS = 6.0
# A check that is likely to be over its limit gets so many times its time. On recorded noise of two threads in a
# crowd, that took the share of 10% slowdowns that failed from a third to four fifths.
_TIME_WHEN_LIKELY_SLOWER = 3
# A higher percentile is made of rare events, which a burst doesn't meet.
_SHOWN_BY_BURSTS = (Metric.MEDIAN, Metric.MEAN, Metric.P90)
_WORST_FIRST = (State.FAILED, State.UNDECIDED, State.PASSED)


class _Decided(NamedTuple):
    """The rule's decision on one quantity of one check."""

    check: Check
    quantity: Quantity
    limit: float
    """As a log, in the direction in which more is worse."""
    decision: rule.Decision
    is_from_bursts: bool = False

    @property
    def ratio(self) -> Ratio:
        shown = rule.shown_interval(self.decision, self.limit)
        return _ratio(shown.inverse() if self.quantity.metric.more_is_better else shown)


def _worse_upwards(metric: Metric, scores: Sequence[Score]) -> Sequence[Score]:
    """A rate's scores are turned round."""
    return [score.inverse() for score in scores] if metric.more_is_better else scores


def _ratio(logs: Interval) -> Ratio:
    return Ratio(*(rounded(math.exp(max(-_LARGEST_LOG, min(_LARGEST_LOG, log)))) for log in logs))


def limit_as_a_log(metric: Metric, tolerance: float) -> float:
    """In the direction in which more is worse."""
    if metric.more_is_better:
        return -math.log1p(-min(tolerance, 0.999))
    return math.log1p(tolerance)


def _decide(plan: Plan, replay: Replay, check: Check, tolerance: float) -> list[_Decided]:
    """One for each of the metric's quantities, the worst first. Only `feed` has several."""
    metric = check.metric
    limit = limit_as_a_log(metric, tolerance)
    quantities = [quantity for quantity in replay.shared_scores | replay.scores if quantity.metric is metric]
    checks_in_run = plan.cases_in_run * len(plan.checks) * len(quantities)
    decisions = []
    for quantity in quantities:
        shared = _worse_upwards(metric, replay.shared_scores.get(quantity, ()))
        own = _worse_upwards(metric, replay.scores.get(quantity, ()))
        decided = _Decided(
            check, quantity, limit, screening.decide_after_shared_pairs(shared, own, limit, checks_in_run)
        )
        decisions.append(_by_bursts(decided, replay) or decided)
    return sorted(decisions, key=lambda decided: (_WORST_FIRST.index(decided.decision.state), -decided.ratio.value))


def _by_bursts(decided: _Decided, replay: Replay) -> _Decided | None:
    """Latency at a rate can fail quickly, but it is too noisy to pass. Bursts can pass it, if it looks no worse."""
    decision = decided.decision
    is_open = decision.state is State.UNDECIDED and decided.quantity.metric in _SHOWN_BY_BURSTS
    if not (is_open and replay.from_bursts) or rule.interval(decision.scores).estimate > decided.limit:
        return None
    of_bursts = rule.decide(replay.from_bursts, decided.limit)
    return decided._replace(decision=of_bursts, is_from_bursts=True) if of_bursts.state is State.PASSED else None


def _why_it_can_stop(decided: _Decided, plan: Plan, replay: Replay) -> Reason | None:
    """For a check that is undecided. Stopping gives no verdict, so it can't give a wrong one."""
    decision = decided.decision
    limit = decided.limit
    if plan.is_strict or decision.so_far is None:
        return None
    if decided.check.is_for_stalls:
        return NoStallSeen() if decision.so_far.estimate <= limit else None
    if decision.is_suspect or replay.more_work or replay.from_bursts:
        return None
    if rule.is_near(decision, limit) and not _may_pass_soon(decided, replay):
        return NearTheLimit()
    return OutOfTime() if rule.is_hopeless(decision, limit, replay.pairs_left) else None


def _may_pass_soon(decided: _Decided, replay: Replay) -> bool:
    """Most changes cost nothing, so half of an estimate is taken to be noise."""
    assert decided.decision.so_far is not None
    pairs = _SECONDS_WORTH_A_PASS * replay.pairs / replay.seconds if replay.seconds else math.inf
    change = max(0, decided.decision.so_far.estimate / 2)
    could_pass = rule.could_pass(decided.decision.scores, decided.limit, pairs, change)
    return could_pass and replay.seconds < _MOST_SECONDS_FOR_A_PASS


def answer_replayed(check: Check, plan: Plan, replay: Replay) -> Answer:
    decisions = _decide(plan, replay, check, check.limit)
    if not decisions and check.metric in TAILS:  # no pair had time for the calls that it needs
        return Answer(check, State.UNDECIDED, OutOfTime())
    if not decisions:
        return not_made(check, NotMeasurable())
    worst = decisions[0]
    state = worst.decision.state

    obstacle = _why_the_load_shows_nothing(replay)
    is_slower_anyway = isinstance(obstacle, NeitherKeepsUp) and state is State.FAILED
    if obstacle and check.metric in plan.under_load and not is_slower_anyway:
        return Answer(check, State.UNDECIDED, obstacle)
    if state is State.UNDECIDED:
        return Answer(check, state, _why_it_can_stop(worst, plan, replay) or OutOfTime(), worst.ratio)
    if state is State.FAILED:
        is_accepted = False
        if check.accepted_limit is not None:
            is_accepted = _decide(plan, replay, check, check.accepted_limit)[0].decision.state is not State.FAILED
        return Answer(check, state, found=worst.ratio, is_accepted=is_accepted)
    is_a_gain = not worst.is_from_bursts and rule.is_a_gain(worst.decision.scores, -_LEAST_IMPROVEMENT)
    return Answer(check, state, found=worst.ratio, is_improvement=is_a_gain, is_from_bursts=worst.is_from_bursts)


def _why_the_load_shows_nothing(replay: Replay) -> GeneratorBehind | NeitherKeepsUp | None:
    rates = [load.new.per_s for load in replay.loads if load.new.per_s]
    if not rates or all(map(_only_the_new_is_far_behind, replay.loads)):
        return None
    if as_a_rule([not (old.was_offered_in_time and new.was_offered_in_time) for old, new in replay.loads]):
        return GeneratorBehind(statistics.median(rates))
    old_served = served_when_behind([load.old for load in replay.loads])
    new_served = served_when_behind([load.new for load in replay.loads])
    return NeitherKeepsUp(statistics.median(rates), new_served) if old_served and new_served else None


def _only_the_new_is_far_behind(load: BothLoaded) -> bool:
    """Calls that are offered a little late can't explain that, since the old version was offered them the same way."""
    old, new = load
    return old.kept_up and not new.kept_up and new.is_far_behind


def feed_ratios(check: Check, plan: Plan, replay: Replay) -> list[FeedRatio]:
    """The worst first."""
    feeds = []
    for decided in _decide(plan, replay, check, check.limit):
        label = decided.quantity.feed
        if label is not None:
            new_ms = statistics.median(replay.feed_ms[label])
            feeds.append(FeedRatio(label, decided.ratio, decided.decision.state, new_ms))
    return feeds


def ratios(replay: Replay) -> dict[Metric, Ratio]:
    """Whether gated or not. Shared processes count only if the case had none of its own."""
    by_quantity = replay.shared_scores | replay.scores
    return {
        quantity.metric: _ratio(rule.interval(scores))
        for quantity, scores in by_quantity.items()
        if quantity.feed is None
    }


def next_pair(plan: Plan, replay: Replay, against: Against) -> Focus | None:
    """What another pair should measure. None if the replay needs none, or has no time for one."""
    at_limits: list[_Decided] = []
    at_accepted_limits: list[_Decided] = []
    for check in plan.checks_against(against):
        at_limits += _decide(plan, replay, check, check.limit)
        at_accepted_limits += _decide(plan, replay, check, check.accepted_limit or check.limit)
    undecided = [decided for decided in (*at_limits, *at_accepted_limits) if decided.decision.pairs_to_go]

    obstacle = _why_the_load_shows_nothing(replay)
    if obstacle:
        is_worth_it = isinstance(obstacle, NeitherKeepsUp) and any(map(_looks_over, undecided))
    elif any(decided.decision.state is State.FAILED for decided in at_accepted_limits):
        # The case has failed. It goes on only so that a slower typical call isn't reported as something else.
        is_worth_it = any(decided.quantity.metric is Metric.MEDIAN and _looks_over(decided) for decided in undecided)
    else:
        is_worth_it = any(_is_worth_more_pairs(decided, plan, replay) for decided in undecided)
    if replay.pairs >= LEAST_PAIRS and not (is_worth_it or _tracks_an_open_figure(plan, replay, against)):
        return None

    measured = {decided.quantity.metric for decided in at_limits}
    still_open = {decided.quantity.metric for decided in undecided}
    suspects = {decided.quantity.metric for decided in undecided if decided.decision.is_suspect}
    if replay.has_stalls:
        suspects.add(Metric.MEAN)
    return Focus(settled=measured - still_open, suspects=suspects)


def _tracks_an_open_figure(plan: Plan, replay: Replay, against: Against) -> bool:
    """Whether a figure that the test reports is undecided, and has time for another pair."""
    most_pairs = 2 * rule.LOOKS[-1].pairs  # for the rule's two stages
    if replay.pairs_left < 1 or replay.pairs >= most_pairs:
        return False
    tracked = [check for check in plan.checks_against(against) if check.track]
    return any(_replayed_tracked(check, plan, replay).state is State.UNDECIDED for check in tracked)


def _is_worth_more_pairs(decided: _Decided, plan: Plan, replay: Replay) -> bool:
    decision = decided.decision
    pairs_left = replay.pairs_left
    if _why_it_can_stop(decided, plan, replay):
        return False
    if replay.more_work or (decision.is_suspect and rule.is_well_over(decision, decided.limit)):
        pairs_left += replay.pairs_in_its_time * (_TIME_WHEN_LIKELY_SLOWER - 1)
    has_time = decision.pairs_to_go <= pairs_left
    return has_time or _looks_over(decided) or rule.may_be_large(decision.scores, decided.limit)


def needs_own_processes(plan: Plan, replay: Replay, against: Against) -> bool:
    """Whether shared processes have shown all that they can. One stall puts a mean over, so it gets a second chance."""
    for check in plan.checks_against(against):
        for decided in _decide(plan, replay, check, check.limit):
            shared = _worse_upwards(check.metric, replay.shared_scores[decided.quantity])
            if screening.has_lost_its_second_chance(shared, decided.limit):
                return True
            if check.metric is not Metric.MEAN and _looks_over(decided):
                return True
    return False


def _looks_over(decided: _Decided) -> bool:
    return rule.looks_over(decided.decision.scores, decided.limit)


# Judging a figure that the test reports. One that never varies is held against its limit exactly.


# 0.95 to 0.9405 is a fall of 1%, though floating point makes it a little more.
_ROUNDING = 1e-9


def answer_tracked(check: Check, plan: Plan, evidence: Evidence) -> Answer:
    assert check.name is not None
    if check.against is not Against.STORED_TIMES:
        return _replayed_tracked(check, plan, evidence.replays[check.against])
    # One stored figure doesn't show how much it varies. So with nothing changed, a difference is taken for that.
    if not plan.changes:
        return not_made(check, checks.NothingChanged())
    old = plan.stored.tracked.get(check.name) if plan.stored and plan.stored.tracked else None
    if old is None:
        return not_made(check, checks.NotTrackedBefore())
    return _judge_tracked(check, plan, [TrackedChange(old, evidence.tracked[check.name])])


def _replayed_tracked(check: Check, plan: Plan, replay: Replay) -> Answer:
    pairs = replay.tracked.get(check.name or "")
    return _judge_tracked(check, plan, pairs) if pairs else not_made(check, checks.NotTrackedBefore())


def _judge_tracked(check: Check, plan: Plan, pairs: Sequence[TrackedChange]) -> Answer:
    assert check.track is not None
    limit = check.limit + _ROUNDING
    if len(set(pairs)) == 1:
        change = pairs[0]
        state = State.FAILED if check.track.worsening(*change) > limit else State.PASSED
    else:
        olds = [pair.old for pair in pairs]
        news = [pair.new for pair in pairs]
        change = TrackedChange(statistics.fmean(olds), statistics.fmean(news))
        scale = abs(change.old) or abs(change.new) or 1.0
        deviation = (statistics.variance(olds) + statistics.variance(news)) ** 0.5 / scale
        sign = -1 if check.track.less_is_worse else 1
        scores = [Score(sign * (new - old) / scale, deviation) for old, new in pairs]
        state = rule.decide(scores, limit, plan.cases_in_run * len(plan.checks)).state

    if state is State.UNDECIDED:
        return Answer(check, state, checks.OutOfTime(), change)
    is_accepted = False
    if state is State.FAILED and check.accepted_value is not None:
        is_accepted = check.track.worsening(check.accepted_value, change.new) <= limit
    return Answer(check, state, found=change, is_accepted=is_accepted)
