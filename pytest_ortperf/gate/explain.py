"""Part of the last step of a case: finding why it got slower. This changes no verdict."""

import time
from collections.abc import Mapping

from pytest_ortperf.domain.changes import changes_the_work
from pytest_ortperf.domain.checks import Against, State
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.explanations import Explanation, Question
from pytest_ortperf.domain.metrics import Metric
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
    question = Question(
        key=key,
        changes=[change for change in plan.changes if against is Against.OLD_SIDE or not changes_the_work(change)],
        ratio=judgement.ratios[against][Metric.MEDIAN].value if old_sides else 1.0,
        not_after=time.monotonic() + measuring_s + _EXTRA_S,
    )
    try:
        return target.explain(old_sides.get(against), question)
    except (OrtperfError, TimeoutError):
        if time.monotonic() < question.not_after:
            raise
        raise OrtperfError(f"it was stopped at its limit of {measuring_s + _EXTRA_S:.0f} s") from None
