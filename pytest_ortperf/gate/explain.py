"""Part of the last step of a case: finding why it got slower. This changes no verdict."""

from collections.abc import Mapping

from pytest_ortperf.domain.changes import changes_the_work
from pytest_ortperf.domain.checks import Against, State
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.explanations import Explanation, Question
from pytest_ortperf.domain.metrics import DECODING, Metric
from pytest_ortperf.domain.verdicts import Judgement, Plan
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.targets.target import Comparable

# Explaining may take as long as measuring did, and this much more.
_EXTRA_S = 30.0


def explain(
    machine: Machine,
    target: Comparable,
    key: str,
    plan: Plan,
    judgement: Judgement,
    old_sides: Mapping[Against, Subject],
    measuring_s: float,
    needs: Needs = Needs(),  # noqa: B008 (it is immutable)
) -> Explanation:
    """A slowdown on the same work is explained first, since a change of inputs explains itself.

    `needs` are those that the case was measured with.
    """
    failed = {answer.check.against for answer in judgement.answers if answer.state is State.FAILED}
    against = Against.SAME_WORK if Against.SAME_WORK in failed else Against.OLD_SIDE
    label, ratio = _what_to_explain(target.subject, judgement, against) if old_sides else (None, 1.0)
    metric = Metric.MEDIAN
    if old_sides and not target.subject.only_computes:
        metric, ratio = _failed_metric(judgement, against)
    is_loaded = metric in plan.under_load or metric is Metric.THROUGHPUT
    not_after = machine.now() + measuring_s + _EXTRA_S
    question = Question(
        key=key,
        changes=[change for change in plan.changes if against is Against.OLD_SIDE or not changes_the_work(change)],
        ratio=ratio,
        metric=metric,
        per_s=needs.schedule.per_s if needs.schedule and metric in plan.under_load else None,
        callers=needs.caller_count(target.subject)
        if is_loaded and (needs.callers or metric is Metric.THROUGHPUT)
        else None,
        label=label,
        time_left_s=lambda: not_after - machine.now(),
    )
    try:
        return target.explain(old_sides.get(against), question)
    except (OrtperfError, TimeoutError):
        if question.time_left_s() > 0:
            raise
        raise OrtperfError(f"it was stopped at its limit of {measuring_s + _EXTRA_S:.0f} s") from None


def _what_to_explain(subject: Subject, judgement: Judgement, against: Against) -> tuple[str | None, float]:
    """The label of a part or a feed, and the ratio of its time. If the usual calls got slower, they come first."""
    ratios = judgement.ratios[against]
    failed = {
        one.check.metric for one in judgement.answers if one.state is State.FAILED and one.check.against is against
    }
    found = [
        (part.label, ratios[part.metric].value ** (-1 if part.metric.more_is_better else 1))
        for part in subject.parts
        if part.metric in failed.intersection(DECODING)
    ]
    found += [(one.label, one.ratio.value) for one in judgement.feeds.get(against, ()) if one.state is State.FAILED]
    if Metric.MEDIAN in failed or not found:
        return None, ratios[Metric.MEDIAN].value
    return max(found, key=lambda one: one[1])


def _failed_metric(judgement: Judgement, against: Against) -> tuple[Metric, float]:
    """For code: the one that tells most, and how many times worse it is. If none that is timed failed, the median."""
    ratios = judgement.ratios[against]
    failed = [
        one
        for one in judgement.answers
        if one.state is State.FAILED and one.check.against is against and one.check.is_measured
    ]
    metric = min(failed, key=lambda one: one.telling_rank).check.metric if failed else Metric.MEDIAN
    return metric, ratios[metric].value ** (-1 if metric.more_is_better else 1)
