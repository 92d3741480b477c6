"""The fourth step of a case: what its verdict means for this run. This is the table in docs/reference.md."""

from msgspec.structs import replace

from pytest_ortperf.domain.checks import Answer, NoBaseline, NoOldSide, State
from pytest_ortperf.domain.verdicts import Judgement, Outcome, Plan, Policy, Remedy, Verdict
from pytest_ortperf.judge.answers import verdict_of

_PASS = Outcome()
_WRITE = Outcome(write=True)
_FAIL = Outcome(failed=True)
_FAIL_UNTIL_UPDATED = Outcome(failed=True, remedy=Remedy.UPDATE)
_ACCEPT = Outcome(accepted=True, write=True)

# verdict: (normally, with --ort-update)
_TABLE = {
    Verdict.OK: (_PASS, _WRITE),
    Verdict.IMPROVED: (_PASS, _WRITE),
    Verdict.UNCHANGED: (_PASS, _WRITE),
    Verdict.INCONCLUSIVE: (_PASS, _WRITE),
    Verdict.NEW: (_WRITE, _WRITE),
    Verdict.REGRESSED: (_FAIL_UNTIL_UPDATED, _ACCEPT),
    Verdict.INCOMPARABLE: (_FAIL_UNTIL_UPDATED, _ACCEPT),
    Verdict.OVER_BUDGET: (_FAIL, _FAIL),
    Verdict.ERROR: (_FAIL, _FAIL),
    Verdict.SKIPPED: (_PASS, _PASS),
}


def decide(plan: Plan, judgement: Judgement, policy: Policy) -> Outcome:
    outcome = _when_blocking(plan, judgement, policy)
    if policy.report_only and outcome.failed and judgement.verdict is not Verdict.ERROR:
        return replace(outcome, failed=False, report_only=True)
    return outcome


def _when_blocking(plan: Plan, judgement: Judgement, policy: Policy) -> Outcome:
    verdict = judgement.verdict
    if verdict is Verdict.INCONCLUSIVE and isinstance(plan.why_not_compared, NoBaseline) and not policy.strict:
        verdict = Verdict.NEW  # an undecided budget doesn't make up for the missing baseline
    normally, with_update = _TABLE[verdict]
    if policy.update:
        return _as_the_base_would(plan, judgement, policy) if with_update.accepted else with_update
    outcome = normally
    if (verdict is Verdict.NEW and policy.in_ci) or (verdict is Verdict.INCONCLUSIVE and policy.strict):
        outcome = _FAIL_UNTIL_UPDATED
    if verdict in (Verdict.REGRESSED, Verdict.INCOMPARABLE) and policy.judged_by_base:
        outcome = _on_a_branch(plan, judgement, policy)
    return outcome if policy.uses_baselines else Outcome(failed=outcome.failed)


def _as_the_base_would(plan: Plan, judgement: Judgement, policy: Policy) -> Outcome:
    """An update says `accepted` only of what its pull request would then pass."""
    can_be_accepted = _can_be_accepted(plan, judgement)
    if policy.judged_by_base:
        return _ACCEPT if can_be_accepted else Outcome(failed=True, write=True, remedy=Remedy.DROP_THE_BASE)
    # Stored times took the place of an old side that wasn't found, and the pull request's runner may have none.
    rests_on_this_machine = plan.obstacle is not None and not plan.obstacle.is_lasting
    may_fail_there = rests_on_this_machine or not can_be_accepted
    return _WRITE if may_fail_there and policy.is_for_a_pull_request else _ACCEPT


def _on_a_branch(plan: Plan, judgement: Judgement, policy: Policy) -> Outcome:
    """The base is the judge. The branch's update is accepted only if it covers every check that didn't pass."""
    if not _can_be_accepted(plan, judgement):
        return Outcome(failed=True, remedy=Remedy.DROP_THE_BASE)
    if not policy.branch_updated:
        return _FAIL_UNTIL_UPDATED
    if any(answer.state is State.FAILED and not answer.is_accepted for answer in judgement.answers):
        return Outcome(failed=True, remedy=Remedy.ACCEPT_THIS_RUN)
    return Outcome(accepted=True)


def _can_be_accepted(plan: Plan, judgement: Judgement) -> bool:
    not_compared = [answer for answer in judgement.answers if verdict_of(answer, plan) is Verdict.INCOMPARABLE]
    return all(map(_can_be_excused, not_compared))


def _can_be_excused(answer: Answer) -> bool:
    """An old side that merely wasn't found might have shown any slowdown at all."""
    return isinstance(answer.reason, NoOldSide) and answer.reason.obstacle.is_lasting
