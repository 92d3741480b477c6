"""Part of the last step of a case: finding why it got slower. This changes no verdict."""

from collections.abc import Mapping

from pytest_ortperf.domain.changes import changes_the_work
from pytest_ortperf.domain.checks import Against, State
from pytest_ortperf.domain.explanations import Explanation
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.verdicts import Judgement, Plan
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.targets.target import Target


def explain(
    target: Target, key: str, plan: Plan, judgement: Judgement, old_sides: Mapping[Against, Subject]
) -> Explanation | None:
    """A slowdown on the same work is explained first, since a change of inputs explains itself."""
    if not old_sides:
        return target.explain(key, None, plan.changes, 1.0)
    failed = {answer.check.against for answer in judgement.answers if answer.state is State.FAILED}
    against = Against.SAME_WORK if Against.SAME_WORK in failed else Against.OLD_SIDE
    changes = [change for change in plan.changes if against is Against.OLD_SIDE or not changes_the_work(change)]
    return target.explain(key, old_sides[against], changes, judgement.ratios[against][Metric.MEDIAN].value)
