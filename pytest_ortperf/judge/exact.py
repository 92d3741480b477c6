"""Judging what needs no interval: budgets, a model's size, its outputs, and where its nodes run."""

from pytest_ortperf.domain import checks
from pytest_ortperf.domain.causes import moved_to_cpu
from pytest_ortperf.domain.checks import (
    Against,
    Answer,
    Check,
    GeneratorBehind,
    MachineBusy,
    MovedNodes,
    NotMeasurable,
    OutOfTime,
    OutputDifference,
    OutputDifferences,
    Ratio,
    State,
    not_made,
)
from pytest_ortperf.domain.evidence import BEYOND_NOISE, Evidence, Traffic, best_of, can_gate
from pytest_ortperf.domain.metrics import TAILS, Metric
from pytest_ortperf.domain.records import Placement
from pytest_ortperf.domain.verdicts import Plan

_MOST_RUNS = 5


def _answer(check: Check, found: Ratio | OutputDifference | MovedNodes, worsening: float) -> Answer:
    if worsening <= check.limit:
        return Answer(check, State.PASSED, found=found)
    is_accepted = check.accepted_limit is not None and worsening <= check.accepted_limit
    return Answer(check, State.FAILED, found=found, is_accepted=is_accepted)


def old_size(plan: Plan, evidence: Evidence) -> int | None:
    return next(filter(None, (replay.old_size_bytes for replay in evidence.replays.values())), plan.old_size_bytes)


def size_ratio(plan: Plan, evidence: Evidence) -> Ratio | None:
    before = old_size(plan, evidence)
    if not (plan.size_bytes and before):
        return None
    ratio = plan.size_bytes / before
    return Ratio(ratio, ratio, ratio)


def size(check: Check, plan: Plan, evidence: Evidence) -> Answer:
    ratio = size_ratio(plan, evidence)
    if ratio is None:
        return not_made(check, checks.NotStored() if plan.size_bytes else checks.NotMeasurable())
    return _answer(check, ratio, ratio.value - 1)


def outputs(check: Check, differences: OutputDifferences) -> Answer:
    difference = differences.get(check.metric)
    return _answer(check, difference, difference.amount) if difference else not_made(check, checks.NotMeasurable())


def replayed_outputs(check: Check, plan: Plan, evidence: Evidence) -> Answer:
    if not plan.is_on_the_same_work(check.against):
        return not_made(check, checks.OnlyInputsChanged())
    return outputs(check, evidence.replays[check.against].outputs)


def old_placement(plan: Plan, evidence: Evidence, against: Against) -> Placement | None:
    if against in evidence.replays:
        return evidence.replays[against].old_placement
    return plan.stored.placement if plan.stored else None


def placement(check: Check, old: Placement | None, new: Placement | None) -> Answer:
    if old is None or new is None:
        return not_made(check, checks.NotMeasurable() if new is None else checks.NotStored())
    moved = moved_to_cpu(old, new)
    return _answer(check, moved, moved.amount)


def _loads(check: Check, plan: Plan, evidence: Evidence) -> list[Traffic]:
    return [run.traffic for run in evidence.runs if run.traffic and check.metric in plan.under_load]


def _figure(check: Check, plan: Plan, evidence: Evidence) -> float | None:
    return plan.size_bytes if check.metric is Metric.SIZE else best_of(evidence.runs, check.metric)


def _times_over(check: Check, figure: float) -> float:
    return check.limit / figure if check.metric.more_is_better else figure / check.limit


def _out_of_time(check: Check, figure: float | None = None) -> Answer:
    return Answer(check, State.UNDECIDED, OutOfTime(), figure)


def budget(check: Check, plan: Plan, evidence: Evidence) -> Answer:
    figure = _figure(check, plan, evidence)
    if figure is None:
        return _out_of_time(check) if check.metric in TAILS else not_made(check, NotMeasurable())
    figure = float(figure)
    taken = evidence.taken_by_others(check.metric)

    loads = _loads(check, plan, evidence)
    if loads and not any(load.was_offered_in_time for load in loads):
        return Answer(check, State.UNDECIDED, GeneratorBehind(loads[0].per_s or 0), figure)
    if loads and not any(load.kept_up for load in loads):  # so its queue would grow past any budget
        is_far_behind = all(load.is_far_behind for load in loads)
        if taken and not is_far_behind:
            return Answer(check, State.UNDECIDED, MachineBusy(taken), figure)
        return Answer(check, State.FAILED, found=figure)

    times_over = _times_over(check, figure)
    if times_over <= 1:
        return Answer(check, State.PASSED, found=figure)
    is_a_tail_of_one_process = check.metric in TAILS and sum(can_gate(check.metric, run) for run in evidence.runs) == 1
    if is_a_tail_of_one_process and times_over <= BEYOND_NOISE:
        return _out_of_time(check, figure)
    if taken:
        return Answer(check, State.UNDECIDED, MachineBusy(taken), figure)
    return Answer(check, State.FAILED, found=figure)


def budgets_are_settled(plan: Plan, evidence: Evidence) -> bool:
    """The best run counts, so a budget that is broken gets further runs."""
    if not evidence.runs:
        return False
    budgets = plan.checks_against(Against.BUDGET)
    loads = [load for check in budgets for load in _loads(check, plan, evidence)]
    if loads and not any(load.kept_up for load in loads):
        return len(evidence.runs) >= 2
    times_over = {}
    for check in budgets:
        figure = _figure(check, plan, evidence)
        if figure and _times_over(check, figure) > 1:
            times_over[check.metric] = _times_over(check, figure)
    # A percentile that the last run had no time for will get none from another.
    if Metric.SIZE in times_over or not any(can_gate(metric, evidence.runs[-1]) for metric in times_over):
        return True
    is_far_over = any(
        times > BEYOND_NOISE and not evidence.taken_by_others(metric) for metric, times in times_over.items()
    )
    return len(evidence.runs) >= (2 if is_far_over else _MOST_RUNS)
