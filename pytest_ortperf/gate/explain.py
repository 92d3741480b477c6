"""Part of the last step of a case: why it got slower. This changes no verdict."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from pytest_ortperf.domain.causes import CodeExplanation, Explanation, Question
from pytest_ortperf.domain.changes import changes_the_work
from pytest_ortperf.domain.checks import Against, Answer, State
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.metrics import DECODING, Metric
from pytest_ortperf.domain.verdicts import Judgement
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.gate.gather import Judged, needs_of_a_pair
from pytest_ortperf.gate.proof import Failure, prove
from pytest_ortperf.gate.proof_search import NotProved
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.targets.target import Comparable

# Explaining may take as long as measuring did, and this much more.
_EXTRA_S = 30.0


def explain(machine: Machine, target: Comparable, key: str, judged: Judged) -> Explanation:
    """Turn the judgement into a question for the target. For code, go on to prove which lines are the cause."""
    plan = judged.plan
    judgement = judged.judgement
    old_sides = judged.old_sides
    # A slowdown on the same work is explained first, since a change of inputs explains itself.
    if judgement.failed(Against.SAME_WORK):
        against = Against.SAME_WORK
        changes = [change for change in plan.changes if not changes_the_work(change)]
    else:
        against = Against.OLD_SIDE
        changes = list(plan.changes)

    if not old_sides:
        topic = _Topic(1.0)
    elif target.recipe.code:
        topic = _topic_for_code(judgement, against)
    else:
        topic = _topic_for_a_model(target.subject, judgement, against)

    seconds = judged.seconds + _EXTRA_S
    not_after = machine.now() + seconds
    question = Question(
        key=key,
        changes=changes,
        ratio=topic.times_worse,
        metric=topic.metric,
        label=topic.label,
        is_under_load=topic.metric is Metric.THROUGHPUT or topic.metric in plan.under_load,
        time_left_s=lambda: not_after - machine.now(),
    )
    answer = _most_telling(judgement.failed(against))
    if not (target.recipe.code and answer and against in old_sides):
        return _profile(target, old_sides.get(against), question, seconds)

    try:
        explanation = _profile(target, old_sides[against], question, seconds)
    except (OrtperfError, OSError) as error:
        why_not = f"failed: {error}"
        explanation = CodeExplanation(
            cause=None, parts=[], sessions={}, functions=[], model=None, why_no_profile=why_not
        )
    assert isinstance(explanation, CodeExplanation)
    needs = needs_of_a_pair(plan, against, judged.gathering.needs)
    replay = judged.gathering.evidence.replays[against]
    failure = Failure(answer, old_sides[against], changes, needs, replay, judged.seconds)
    try:
        return msgspec.structs.replace(explanation, proof=prove(machine, target, failure, explanation))
    except NotProved as why:  # what the profile found stands without it
        return msgspec.structs.replace(explanation, why_no_proof=str(why))


def _profile(target: Comparable, old: Subject | None, question: Question, seconds: float) -> Explanation:
    try:
        return target.explain(old, question)
    except (OrtperfError, TimeoutError):
        if question.time_left_s() > 0:
            raise
        raise OrtperfError(f"it was stopped at its limit of {seconds:.0f} s") from None


def _most_telling(failed: Sequence[Answer]) -> Answer | None:
    """A measured figure comes before one that a single look shows, such as a size."""
    return min(failed, key=lambda answer: (not answer.check.is_measured, answer.telling_rank), default=None)


class _Topic(NamedTuple):
    times_worse: float
    metric: Metric = Metric.MEDIAN
    label: str | None = None
    """Of a part or a feed. None for the usual calls."""


def _times_worse(judgement: Judgement, against: Against, metric: Metric) -> float:
    ratio = judgement.ratios[against][metric].value
    return 1 / ratio if metric.more_is_better else ratio


def _topic_for_a_model(subject: Subject, judgement: Judgement, against: Against) -> _Topic:
    """A profile shows only the time of calls. The usual ones come first, and then the part or feed that lost most."""
    failed = {answer.check.metric for answer in judgement.failed(against)}
    slower = []
    for part in subject.parts:
        if part.metric in DECODING and part.metric in failed:
            slower.append(_Topic(_times_worse(judgement, against, part.metric), label=part.label))
    for feed in judgement.feeds.get(against, ()):
        if feed.state is State.FAILED:
            slower.append(_Topic(feed.ratio.value, label=feed.label))
    if Metric.MEDIAN in failed or not slower:
        return _Topic(_times_worse(judgement, against, Metric.MEDIAN))
    return max(slower, key=lambda topic: topic.times_worse)


def _topic_for_code(judgement: Judgement, against: Against) -> _Topic:
    """The failed metric that tells most. If none has failed, the median."""
    answer = _most_telling(judgement.failed(against))
    if answer and not answer.check.is_measured:  # no profile shows why
        return _Topic(1.0)
    metric = answer.check.metric if answer else Metric.MEDIAN
    return _Topic(_times_worse(judgement, against, metric), metric)
