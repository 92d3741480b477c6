"""Judging absolute limits. Noise only makes a figure worse, so the best of several processes counts."""

from pytest_ortperf.domain.checks import Against, Answer, Check, NotMeasurable, State, not_made
from pytest_ortperf.domain.evidence import Evidence, best_of
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.verdicts import Plan

_MOST_RUNS = 5
# Noise slows a shared machine up to twofold. Two processes that are this many times over a budget settle it.
_BEYOND_NOISE = 3.0


def _figure(check: Check, plan: Plan, evidence: Evidence) -> float | None:
    return plan.size_bytes if check.metric is Metric.SIZE else best_of(evidence.runs, check.metric)


def _times_over(check: Check, figure: float) -> float:
    return check.limit / figure if check.metric.more_is_better else figure / check.limit


def answer(check: Check, plan: Plan, evidence: Evidence) -> Answer:
    if (figure := _figure(check, plan, evidence)) is None:
        return not_made(check, NotMeasurable())
    return Answer(check, State.FAILED if _times_over(check, figure) > 1 else State.PASSED, found=float(figure))


def is_settled(plan: Plan, evidence: Evidence) -> bool:
    if not evidence.runs:
        return False
    over = {
        check.metric: times
        for check in plan.checks_against(Against.BUDGET)
        if (figure := _figure(check, plan, evidence)) and (times := _times_over(check, figure)) > 1
    }
    if not over or Metric.SIZE in over:
        return True
    return len(evidence.runs) >= (2 if max(over.values()) > _BEYOND_NOISE else _MOST_RUNS)
