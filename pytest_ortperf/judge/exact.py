"""Judging what has no noise: a model's size, its outputs, and where its nodes run."""

from pytest_ortperf.domain import checks
from pytest_ortperf.domain.checks import Against, Answer, Check, MovedNodes, Ratio, State, not_made
from pytest_ortperf.domain.evidence import Evidence, OutputDifference
from pytest_ortperf.domain.placement import moved_to_cpu
from pytest_ortperf.domain.records import Placement
from pytest_ortperf.domain.verdicts import Plan


def _answer(check: Check, found: Ratio | OutputDifference | MovedNodes, worsening: float) -> Answer:
    if worsening <= check.limit:
        return Answer(check, State.PASSED, found=found)
    is_allowed = check.allowance is not None and worsening <= check.allowance
    return Answer(check, State.FAILED, found=found, is_allowed=is_allowed)


def size_ratio(plan: Plan) -> Ratio | None:
    if not (plan.size_bytes and plan.old_size_bytes):
        return None
    ratio = plan.size_bytes / plan.old_size_bytes
    return Ratio(ratio, ratio, ratio)


def size(check: Check, plan: Plan) -> Answer:
    ratio = size_ratio(plan)
    if ratio is None:
        return not_made(check, checks.NotStored() if plan.size_bytes else checks.NotMeasurable())
    return _answer(check, ratio, ratio.value - 1)


def outputs(check: Check, difference: OutputDifference | None) -> Answer:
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
