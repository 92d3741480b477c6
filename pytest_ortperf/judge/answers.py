"""The third step of a case: one answer for every check, and the verdict that follows from them."""

from pytest_ortperf.domain import checks
from pytest_ortperf.domain.checks import Against, Answer, Check, Ratio, State, not_made
from pytest_ortperf.domain.evidence import Evidence
from pytest_ortperf.domain.metrics import OF_PARTS, Metric
from pytest_ortperf.domain.verdicts import Judgement, Method, Plan, Verdict
from pytest_ortperf.judge import exact, remarks, replay, stored, tracked

_WORST_FIRST = (
    *(Verdict.ERROR, Verdict.OVER_BUDGET, Verdict.REGRESSED, Verdict.INCOMPARABLE, Verdict.INCONCLUSIVE),
    *(Verdict.NEW, Verdict.OK, Verdict.IMPROVED, Verdict.UNCHANGED),
)


def judge(plan: Plan, evidence: Evidence) -> Judgement:
    answers = tuple(_answer(check, plan, evidence) for check in plan.checks)
    ratios = _ratios(plan, evidence, answers)

    def worst(against: Against | None) -> Verdict:
        """Of the answers against that; with None, of them all."""
        verdicts = [verdict_of(answer, plan) for answer in answers if against in (None, answer.check.against)]
        return min(filter(None, verdicts), key=_WORST_FIRST.index, default=Verdict.UNCHANGED)

    reported = min(ratios, key=lambda against: _WORST_FIRST.index(worst(against)), default=None)
    verdict = worst(None)
    feeds = {
        check.against: replay.feed_ratios(check, plan, evidence.replays[check.against])
        for check in plan.checks
        if check.metric is Metric.FEED and check.against in evidence.replays
    }
    notes = tuple(remarks.notes(plan, evidence, answers, ratios, verdict))
    return Judgement(verdict, answers, ratios, reported, notes, feeds)


def needs_another_run(plan: Plan, evidence: Evidence) -> bool:
    """Whether stored times or budgets need another process of today's side alone. Every case has one."""
    is_stored_open = plan.method is Method.STORED and not stored.is_settled(plan, evidence)
    return is_stored_open or not exact.budgets_are_settled(plan, evidence)


def _answer(check: Check, plan: Plan, evidence: Evidence) -> Answer:
    if check.against is Against.BUDGET:
        return exact.budget(check, plan, evidence)
    if check.against is Against.CPU:
        return exact.outputs(check, evidence.cpu_outputs)
    if check.against is not Against.STORED_TIMES and plan.why_not_compared:
        return not_made(check, plan.why_not_compared)
    if check.against in plan.not_run:
        return not_made(check, checks.NoOldSide(plan.not_run[check.against]))
    if check.metric is Metric.TRACKED:
        return tracked.answer(check, plan, evidence)
    if check.metric is Metric.SIZE:
        return exact.size(check, plan, evidence)
    if check.metric is Metric.PLACEMENT:
        return exact.placement(check, exact.old_placement(plan, evidence, check.against), evidence.placement)
    if check.against is Against.STORED_TIMES:
        return stored.answer(check, plan, evidence)
    if check.metric is Metric.OUTPUTS:
        return exact.replayed_outputs(check, plan, evidence)
    return replay.answer(check, plan, evidence.replays[check.against])


def verdict_of(answer: Answer, plan: Plan) -> Verdict | None:
    """What one answer makes of its case. None if it has no bearing on it."""
    check = answer.check
    match answer.state, answer.reason:
        case State.FAILED, _:
            return Verdict.OVER_BUDGET if check.against.is_absolute else Verdict.REGRESSED
        case State.UNDECIDED, checks.NoStallSeen():
            return None
        case State.UNDECIDED, _:
            return Verdict.INCONCLUSIVE
        # A case is `ok` only if its latency was compared. Keeping a budget doesn't make it so.
        case State.PASSED, _ if check.metric is Metric.MEDIAN and not check.against.is_absolute:
            return Verdict.IMPROVED if answer.is_improvement else Verdict.OK
        case State.PASSED, _:
            return None
        case _, checks.NoBaseline():
            return Verdict.NEW
        case _, checks.NothingChanged() | checks.OnlyInputsChanged() | checks.NotTrackedBefore():
            return None
        # The mean is always gated, and stored times can never show it. If that counted, no stored case could pass.
        case _, checks.NeedsReplay() if check.metric is Metric.MEAN:
            return None
        # These are gated where they can be. A note says when they couldn't.
        case _, checks.NeedsReplay() | checks.NotMeasurable() if check.is_default and check.metric in OF_PARTS:
            return None
        case _, checks.NeedsReplay() | checks.NotStored() | checks.NotMeasurable() if not check.against.is_absolute:
            return Verdict.INCOMPARABLE if plan.changes or plan.method is Method.REPLAY else None
        case _, checks.NoOldSide() | checks.NoStoredTimes():
            return Verdict.INCOMPARABLE
        case _:
            return Verdict.ERROR


def _ratios(plan: Plan, evidence: Evidence, answers: tuple[Answer, ...]) -> dict[Against, dict[Metric, Ratio]]:
    """A gated metric's is the one that decided its check."""
    ratios = {against: replay.ratios(found) for against, found in evidence.replays.items()}
    if plan.method is Method.STORED:
        ratios[Against.STORED_TIMES] = {}
    for answer in answers:
        if isinstance(answer.found, Ratio):
            ratios[answer.check.against][answer.check.metric] = answer.found
    if size := exact.size_ratio(plan, evidence):
        for by_metric in ratios.values():
            by_metric[Metric.SIZE] = size
    return ratios
