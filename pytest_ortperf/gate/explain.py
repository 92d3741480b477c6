"""Part of the last step of a case: why it got slower, and in which commits. This changes no verdict."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from pytest_ortperf.domain.causes import CodeExplanation, Explanation, Question
from pytest_ortperf.domain.changes import changes_the_work
from pytest_ortperf.domain.checks import Against, Answer, Ratio, State
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.metrics import DECODING, Metric
from pytest_ortperf.domain.results import CommitShare
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.domain.verdicts import Judgement, Plan
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.gate.gather import needs_of_a_pair
from pytest_ortperf.gate.opening import Opened
from pytest_ortperf.gate.project import Project
from pytest_ortperf.gate.proof import NotProved, Slowdown, prove
from pytest_ortperf.judge.replay import limit_as_a_log, ratios
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.pairs import Pairs
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.targets.target import Comparable, Recorded
from pytest_ortperf.versions.version import Version

# Explaining may take as long as measuring did, and this much more.
_EXTRA_S = 30.0
# Proving the cause may take so many times as long as measuring did, and as much more.
_PROVING_TIMES = 2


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
    """Turn the judgement into a question for the target. `needs` are those that the case was measured with."""
    # A slowdown on the same work is explained first, since a change of inputs explains itself.
    if _failed(judgement, Against.SAME_WORK):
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

    is_under_load = topic.metric in plan.under_load
    has_callers = topic.metric is Metric.THROUGHPUT or (is_under_load and needs.callers)
    not_after = machine.now() + measuring_s + _EXTRA_S
    question = Question(
        key=key,
        changes=changes,
        ratio=topic.times_worse,
        metric=topic.metric,
        label=topic.label,
        per_s=needs.schedule.per_s if needs.schedule and is_under_load else None,
        callers=needs.caller_count(target.subject) if has_callers else None,
        time_left_s=lambda: not_after - machine.now(),
    )
    try:
        explanation = target.explain(old_sides.get(against), question)
    except (OrtperfError, TimeoutError):
        if question.time_left_s() > 0:
            raise
        raise OrtperfError(f"it was stopped at its limit of {measuring_s + _EXTRA_S:.0f} s") from None

    timed = [answer.check for answer in _failed(judgement, against) if answer.check.metric is topic.metric]
    if not (timed and against in old_sides and isinstance(explanation, CodeExplanation)):
        return explanation
    old = old_sides[against]
    slowdown = Slowdown(math.log(topic.times_worse), limit_as_a_log(topic.metric, timed[0].limit))
    of_a_pair = dataclasses.replace(needs_of_a_pair(plan, against, needs), metrics=[topic.metric], draws_a_curve=False)
    seconds = _PROVING_TIMES * measuring_s + _EXTRA_S
    try:
        undoable = target.undoable(old, question)
        if undoable is None:
            return explanation
        proof = prove(machine, undoable, old, of_a_pair, slowdown, explanation.functions, seconds)
    except (NotProved, OrtperfError, OSError) as why:  # what the profile found stands without it
        return msgspec.structs.replace(explanation, why_no_proof=str(why))
    return msgspec.structs.replace(explanation, proof=proof)


class _Topic(NamedTuple):
    times_worse: float
    metric: Metric = Metric.MEDIAN
    label: str | None = None
    """Of a part or a feed. None for the usual calls."""


def _failed(judgement: Judgement, against: Against) -> list[Answer]:
    return [answer for answer in judgement.answers if answer.state is State.FAILED and answer.check.against is against]


def _times_worse(judgement: Judgement, against: Against, metric: Metric) -> float:
    ratio = judgement.ratios[against][metric].value
    return 1 / ratio if metric.more_is_better else ratio


def _topic_for_a_model(subject: Subject, judgement: Judgement, against: Against) -> _Topic:
    """A profile shows only the time of calls. The usual ones come first, and then the part or feed that lost most."""
    failed = {answer.check.metric for answer in _failed(judgement, against)}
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
    """The failed metric that tells most. If none that is timed has failed, the median."""
    failed = [answer for answer in _failed(judgement, against) if answer.check.is_measured]
    metric = min(failed, key=lambda answer: answer.telling_rank).check.metric if failed else Metric.MEDIAN
    return _Topic(_times_worse(judgement, against, metric), metric)


# Which commits a slowdown since the baseline came from.


# A longer history is measured in so many stretches, and a stretch with this share of the slowdown is divided again.
_MOST_STRETCHES = 8
_WORTH_DIVIDING = 0.2
# Three pairs give a ratio to about one percent. Two are enough to tell main's part from the rest.
_PAIRS = 3
_PAIRS_FOR_MAIN = 2
_LEAST_SHARE = 0.05


def commits_behind(project: Project, opened: Opened, recorded: Recorded, judgement: Judgement) -> list[CommitShare]:
    """With a limit on drift, each commit that has a share. Otherwise only what was already on the main branch."""
    failed = [answer for answer in _failed(judgement, Against.OLD_SIDE) if isinstance(answer.found, Ratio)]
    if not failed or not project.versions.work_tree.is_in_git:
        return []
    worst = min(failed, key=lambda answer: answer.telling_rank)
    assert isinstance(worst.found, Ratio)
    history = _History(project, opened, recorded, worst.check.metric, worst.found.value)
    return list(history.on_main() if opened.job.case.rules.drift is None else history.each_commit())


class _History:
    """Divides a slowdown among the commits since the baseline, by replaying the two ends of each stretch of them.

    A stretch's share is the log of its ratio over the log of the whole slowdown, so that the shares add up.
    """

    def __init__(self, project: Project, opened: Opened, recorded: Recorded, metric: Metric, ratio: float) -> None:
        self._project = project
        self._target = opened.target
        self._whole = math.log(ratio)
        self._metric = Metric.MEDIAN if metric is Metric.FEED else metric
        self._needs = Needs([self._metric], opened.job.case.rules.callers)
        self._repository = project.versions.history.repository
        self._versions = self._versions_since(recorded)
        self._main = self._repository.main_branch()
        names = [self._main, f"{self._repository.remote()}/{self._main}"] if self._main else []
        self._tips_of_main = [commit for commit in map(self._repository.commit, names) if commit]

    def _versions_since(self, recorded: Recorded) -> list[Version]:
        """The baseline's, and then each commit that may matter."""
        if recorded.record.recipe.code:
            first = self._project.codebase.version_of(recorded)
        else:
            first = Version(commit=recorded.brought_by())
        # Edits that were recorded are committed later. Until then, commits lack what the baseline has.
        brought_by = recorded.brought_by() if first.recorded else None
        since = f"{brought_by}^" if brought_by else first.commit
        if not (first.commit and since and self._repository.commit(since)):
            return [first]
        return [first, *self._project.versions.between(since, "HEAD", self._target.files_that_matter)[1:]]

    def _is_on_main(self, version: Version) -> bool:
        return any(self._repository.is_ancestor(version.commit, tip) for tip in self._tips_of_main if version.commit)

    def on_main(self) -> Iterator[CommitShare]:
        first, *later = self._versions
        merged = list(itertools.takewhile(self._is_on_main, later))
        if not merged:
            return
        has_changed_since = self._target.between(merged[-1], Version()).changes
        log = self._log_ratio(first, merged[-1], _PAIRS_FOR_MAIN) if has_changed_since else self._whole
        if log / self._whole >= _WORTH_DIVIDING:
            yield self._share(merged, log)

    def each_commit(self) -> Iterator[CommitShare]:
        if len(self._versions) == 1:
            return
        work_tree = Version()
        for stretch, log in self._stretches([*self._versions, work_tree]):
            if log / self._whole >= _LEAST_SHARE:
                yield self._share(stretch, log)

    def _stretches(self, versions: Sequence[Version]) -> Iterator[tuple[Sequence[Version], float]]:
        """Each with the log of its ratio. The first version is the one before them all."""
        size = math.ceil((len(versions) - 1) / _MOST_STRETCHES)
        for start in range(0, len(versions) - 1, size):
            stretch = versions[start : start + size + 1]
            log = self._log_ratio(stretch[0], stretch[-1], _PAIRS)
            if size > 1 and log / self._whole >= _WORTH_DIVIDING:
                yield from self._stretches(stretch)
            else:
                yield stretch[1:], log

    def _log_ratio(self, older: Version, newer: Version, pairs: int) -> float:
        self._project.machine.progress(f"measuring {newer.label}")
        step = self._target.between(older, newer)
        if not step.changes:
            return 0
        old = step.old_subjects()[Against.OLD_SIDE]
        if isinstance(old, Exception):
            raise old
        replay = Pairs(self._project.machine, old, step.subject, self._needs).replay_times(pairs)
        return math.log(ratios(replay).get(self._metric, Ratio(1)).value)

    def _share(self, versions: Sequence[Version], log: float) -> CommitShare:
        last = versions[-1]
        return CommitShare(
            commit=last.commit,
            label=last.label,
            count=len(versions),
            ratio=rounded(math.exp(log)),
            share=round(min(1.0, log / self._whole), 2),
            branch=self._main if self._is_on_main(last) else None,
        )
