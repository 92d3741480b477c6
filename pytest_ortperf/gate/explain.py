"""Part of the last step of a case: finding why it got slower. This changes no verdict."""

import time
from collections.abc import Mapping

from pytest_ortperf.domain.changes import changes_the_work
from pytest_ortperf.domain.checks import Against, State
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.explanations import Explanation, Question
from pytest_ortperf.domain.metrics import DECODING, Metric
from pytest_ortperf.domain.verdicts import Judgement, Plan
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.targets.target import Comparable

# Explaining may take as long as measuring did, and this much more.
_EXTRA_S = 30.0


def explain(
    target: Comparable,
    key: str,
    plan: Plan,
    judgement: Judgement,
    old_sides: Mapping[Against, Subject],
    measuring_s: float,
) -> Explanation:
    """A slowdown on the same work is explained first, since a change of inputs explains itself."""
    failed = {answer.check.against for answer in judgement.answers if answer.state is State.FAILED}
    against = Against.SAME_WORK if Against.SAME_WORK in failed else Against.OLD_SIDE
    label, ratio = _what_to_explain(target.subject, judgement, against) if old_sides else (None, 1.0)
    question = Question(
        key=key,
        changes=[change for change in plan.changes if against is Against.OLD_SIDE or not changes_the_work(change)],
        ratio=ratio,
        label=label,
        not_after=time.monotonic() + measuring_s + _EXTRA_S,
    )
    try:
        return target.explain(old_sides.get(against), question)
    except (OrtperfError, TimeoutError):
        if time.monotonic() < question.not_after:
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
