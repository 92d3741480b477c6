"""Judging absolute limits. Noise only makes a figure worse, so the best of several processes counts."""

from pytest_ortperf.domain.checks import Against, Answer, Check, MachineBusy, NotMeasurable, OutOfTime, State, not_made
from pytest_ortperf.domain.evidence import Evidence, best_of, can_gate, usual_contention
from pytest_ortperf.domain.metrics import TAILS, Metric
from pytest_ortperf.domain.verdicts import Plan

_MOST_RUNS = 5
# Noise slows a shared machine up to twofold. Two processes that are this many times over a budget settle it.
_BEYOND_NOISE = 3.0


def _figure(check: Check, plan: Plan, evidence: Evidence) -> float | None:
    return plan.size_bytes if check.metric is Metric.SIZE else best_of(evidence.runs, check.metric)


def _times_over(check: Check, figure: float) -> float:
    return check.limit / figure if check.metric.more_is_better else figure / check.limit


def _out_of_time(check: Check, figure: float | None = None) -> Answer:
    return Answer(check, State.UNDECIDED, OutOfTime(), figure)


def answer(check: Check, plan: Plan, evidence: Evidence) -> Answer:
    if (figure := _figure(check, plan, evidence)) is None:
        return _out_of_time(check) if check.metric in TAILS else not_made(check, NotMeasurable())
    is_one_process = check.metric in TAILS and sum(can_gate(check.metric, run) for run in evidence.runs) == 1
    if is_one_process and 1 < _times_over(check, figure) <= _BEYOND_NOISE:
        return _out_of_time(check, float(figure))
    if 1 < _times_over(check, figure) <= (busy := usual_contention(evidence.runs)).delay(check.metric):
        return Answer(check, State.UNDECIDED, MachineBusy(busy.share), float(figure))
    return Answer(check, State.FAILED if _times_over(check, figure) > 1 else State.PASSED, found=float(figure))


def is_settled(plan: Plan, evidence: Evidence) -> bool:
    if not evidence.runs:
        return False
    over = {
        check.metric: times
        for check in plan.checks_against(Against.BUDGET)
        if (figure := _figure(check, plan, evidence)) and (times := _times_over(check, figure)) > 1
    }
    # A percentile that the last run had no time for will get none from another.
    if Metric.SIZE in over or not any(can_gate(metric, evidence.runs[-1]) for metric in over):
        return True
    busy = usual_contention(evidence.runs)
    is_far_over = any(times > _BEYOND_NOISE * busy.delay(metric) for metric, times in over.items())
    return len(evidence.runs) >= (2 if is_far_over else _MOST_RUNS)
